// What attention.cpp offers to the other kernels.
#pragma once

#include "api.h"

// Has each row attend over its own sequence. A row's queries start `stride` floats after those of the row before, so
// they can be read from among its keys and values. The output is [rows][heads][head_size].
void attend(const KvPool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            int stride, float* output);
