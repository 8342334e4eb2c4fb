// Where a token's keys and values lie in the pool.
//
// For one head, a page's keys are one panel, with a column for each token. Its values are the other way round, with a
// row for each token, and take as many square panels as cover the head's size.
#pragma once

#include "simd.h"

// One layer's pages, whose elements are of type T.
template <class T>
struct LayerPages {
  const KvPool& pool;
  int layer;

  int value_panels() const { return divide_up(pool.head_size, kPanel); }

  T* keys(int page, int head) const {
    const size_t head_elements = size_t(pool.head_size + value_panels() * kPanel) * kPanel;
    return static_cast<T*>(pool.memory) + page * pool.page_stride + (size_t(layer) * pool.heads + head) * head_elements;
  }

  T* values(int page, int head, int panel) const {
    return keys(page, head) + size_t(pool.head_size + panel * kPanel) * kPanel;
  }
};

// Stores tokens' keys and values, rounding them to the pool's dtype. A row is [heads][head_size], and the next one is
// `stride` floats on.
void write_tokens(const KvPool& pool, int layer, const int64_t* slots, int rows, const float* keys, const float* values,
                  size_t stride);
