// What linear.cpp offers to the other kernels.
#pragma once

#include "api.h"

// Multiplies [rows][inputs] by the matrix, giving [rows][outputs].
void linear(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused);

// Normalises one row. `output` may be `input`.
void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output);
