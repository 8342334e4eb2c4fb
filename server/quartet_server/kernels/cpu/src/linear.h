#pragma once

#include "api.h"

struct Fused {
  const float* norm = nullptr;  // the weight of an RMS norm to apply to the input first
  float epsilon = 0;
  bool add = false;  // add to the output instead of replacing it
};

void linear(const Matrix& matrix, const float* input, int rows, float* output, Fused fused = {});

void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output);
