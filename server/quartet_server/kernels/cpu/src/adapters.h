// LoRA adapters inside a product: `shrink` runs beside the packing of its rows, and `expand` on each tile's sums.
#pragma once

#include "simd.h"

// Tells whether the calling thread's products are to add any terms.
bool has_adapters();

// The adapters' terms for one matrix, over a run of a product's rows.
class Terms {
 public:
  // Finds the terms of `rows` rows from `first` on, in a product of `all_rows`. Returns whether any row has one.
  bool plan(const Matrix& matrix, int all_rows, int first, int rows);

  int tasks() const { return tasks_.size(); }

  // Multiplies a few rows by some ranks of their adapter's `down`. `input` is the first of the run's rows.
  void shrink(int task, const Matrix& matrix, const Fused& fused, const float* input);

  // Asks for the weights that `expand` will read.
  void fetch(int panel, int first_row, int rows) const;

  // Adds the terms of some rows to their sums for a panel.
  void expand(int panel, int first_row, int rows, float* sums) const;

 private:
  struct Task {
    int first;  // in `order_`
    int rows;
    int first_rank;
    int end_rank;
  };

  std::vector<const LowRank*> by_row_;
  std::vector<int> order_;
  std::vector<Task> tasks_;
  std::vector<float> shrunk_;  // [rows][stride_]
  size_t stride_ = 0;
};
