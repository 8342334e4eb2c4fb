// What linear.cpp offers to the other kernels.
#pragma once

#include "api.h"

// Some rows times a matrix, and times those that follow it.
struct Product {
  const Matrix* matrix;
  const float* input;      // [any][inputs]
  const int32_t* row_ids;  // [rows]: which of the input's rows to take, or null for the first ones
  int rows;
  float* output;  // [rows][row_width]
};

// Runs several products at once, so that the threads wait for each other once for all of them.
void multiply_all(const Product* products, int count, const Fused& fused);

// Multiplies [rows][inputs] by the matrix, giving [rows][row_width].
inline void linear(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused) {
  const Product product{&matrix, input, nullptr, rows, output};
  multiply_all(&product, 1, fused);
}

// Normalises one row. `output` may be `input`.
void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output);

// Applies the fused norm to one row.
void normalise(const Fused& fused, const float* row, int size, float* output);
