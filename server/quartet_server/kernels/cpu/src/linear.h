#pragma once

#include "api.h"

void linear(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused);
void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output);
