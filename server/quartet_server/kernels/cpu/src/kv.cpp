#include "kv.h"

#include "threads.h"

void write_token(const Pool& pool, int layer, int64_t slot, const float* keys, const float* values) {
  with_type(pool.dtype, [&](auto type) {
    using T = decltype(type);
    Pages<T>{pool, layer}.each(slot, [&](int i, T& key, T& value) {
      key = T::from(keys[i]);
      value = T::from(values[i]);
    });
  });
}

void qt_kv_write(const Pool* pool, int32_t layer, const int64_t* slots, int32_t rows, const float* keys,
                 const float* values) {
  const size_t width = pool->heads * pool->head_size;
  parallel(divide_up(rows, kPanel), [&](int task) {
    for (int row = task * kPanel; row < std::min(rows, (task + 1) * kPanel); ++row)
      write_token(*pool, layer, slots[row], keys + row * width, values + row * width);
  });
}

void qt_kv_copy(const Pool* pool, const int64_t* slots, int32_t rows, void* keys, void* values, int32_t into_pool) {
  const size_t width = pool->heads * pool->head_size;
  with_type(pool->dtype, [&](auto type) {
    using T = decltype(type);
    parallel(pool->layers, [&](int layer) {
      const Pages<T> pages{*pool, layer};
      for (int row = 0; row < rows; ++row) {
        T* const k = static_cast<T*>(keys) + (size_t(layer) * rows + row) * width;
        T* const v = static_cast<T*>(values) + (size_t(layer) * rows + row) * width;
        if (into_pool) pages.each(slots[row], [&](int i, T& key, T& value) { key = k[i], value = v[i]; });
        else pages.each(slots[row], [&](int i, T& key, T& value) { k[i] = key, v[i] = value; });
      }
    });
  });
}
