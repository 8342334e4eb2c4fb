// What attention.cpp offers to the other kernels.
#pragma once

#include "api.h"

// Has each row attend over its own sequence. The queries and the output are [rows][heads][head_size], and may be one.
void attend(const KvPool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            float* output);
