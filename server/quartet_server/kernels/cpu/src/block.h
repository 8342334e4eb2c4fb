// What all blocks share: the way in through a norm, and the way out onto the residual stream.
#pragma once

#include "linear.h"
#include "simd.h"
#include "threads.h"

// Working memory, for the result of a block's first product, of its core, and of its last product.
extern thread_local Scratch projected;
extern thread_local Scratch mixed;
extern thread_local Scratch results;

// Runs body(row) for each row. A task has several rows, so that a small step wakes no other thread.
template <class Body>
void each_row(int rows, const Body& body) {
  constexpr int kRowsPerTask = 4;
  parallel(divide_up(rows, kRowsPerTask), [&](int task) {
    for (size_t row = task * kRowsPerTask; row < size_t(std::min(rows, (task + 1) * kRowsPerTask)); ++row) body(row);
  });
}

// Returns the first product of the normed input, in `projected`.
float* run_first(const Matrix& first, const Residual& residual, const float* input, int rows);

// Adds the last product of the core's result to the output.
void run_last(const Matrix& last, const Residual& residual, const float* input, int rows, float* output);

// Adds one row of a block's result, times `weight`, to a row of the output. It may overwrite the result.
void add_result(const Residual& residual, float* result, float weight, int size, float* output);
