// Where a token's keys and values lie in the pool.
#pragma once

#include "simd.h"

template <class T>
struct Pages {
  const Pool& pool;
  int layer;

  size_t index(int page, int head) const { return (size_t(layer) * pool.pages + page) * pool.heads + head; }
  int value_panels() const { return divide_up(pool.head_size, kPanel); }

  T* keys(int page, int head) const { return static_cast<T*>(pool.keys) + index(page, head) * pool.head_size * kPanel; }

  T* values(int page, int head, int panel) const {
    return static_cast<T*>(pool.values) + (index(page, head) * value_panels() + panel) * kPanel * kPanel;
  }

  // Calls visit(i, key, value) on the stored elements of one token, where i counts through [heads][head_size].
  template <class Visit>
  INLINE void each(int64_t slot, Visit visit) const {
    const int page = slot / kPanel, token = slot % kPanel, size = pool.head_size;
    for (int head = 0; head < pool.heads; ++head) {
      T* const key = keys(page, head) + T::place(token);
      T* const value = values(page, head, 0) + token * kPanel;
      for (unsigned d = 0; d < unsigned(size); ++d)
        visit(head * size + d, key[d * kPanel], value[d / kPanel * kPanel * kPanel + T::place(d % kPanel)]);
    }
  }
};

void write_token(const Pool& pool, int layer, int64_t slot, const float* keys, const float* values);
