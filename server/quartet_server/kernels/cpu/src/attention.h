#pragma once

#include "api.h"

// A row's queries start `stride` floats after those of the row before. The output is [rows][heads][head_size].
void attend(const Pool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            int stride, float* output);
