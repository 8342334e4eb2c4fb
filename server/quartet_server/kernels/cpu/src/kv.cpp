// Moves keys and values into the pool and out of it.
#include "kv.h"

#include "threads.h"

void write_token(const KvPool& pool, int layer, int64_t slot, const float* keys, const float* values) {
  with_type(pool.dtype, [&](auto type) {
    using T = decltype(type);
    LayerPages<T>{pool, layer}.each_element(slot, [&](int i, T& key, T& value) {
      key = T::from(keys[i]);
      value = T::from(values[i]);
    });
  });
}

void qt_kv_write(const KvPool* pool, int32_t layer, const int64_t* slots, int32_t rows, const float* keys,
                 const float* values) {
  const size_t width = pool->heads * pool->head_size;
  parallel(divide_up(rows, kPanel), [&](int task) {
    for (int row = task * kPanel; row < std::min(rows, (task + 1) * kPanel); ++row)
      write_token(*pool, layer, slots[row], keys + row * width, values + row * width);
  });
}

void qt_kv_copy(const KvPool* pool, const int64_t* slots, int32_t rows, void* keys, void* values, int32_t into_pool) {
  const size_t width = pool->heads * pool->head_size;
  with_type(pool->dtype, [&](auto type) {
    using T = decltype(type);
    parallel(pool->layers, [&](int layer) {
      const LayerPages<T> pages{*pool, layer};
      for (int row = 0; row < rows; ++row) {
        T* const row_keys = static_cast<T*>(keys) + (size_t(layer) * rows + row) * width;
        T* const row_values = static_cast<T*>(values) + (size_t(layer) * rows + row) * width;
        if (into_pool) {
          pages.each_element(slots[row], [&](int i, T& key, T& value) {
            key = row_keys[i];
            value = row_values[i];
          });
        } else {
          pages.each_element(slots[row], [&](int i, T& key, T& value) {
            row_keys[i] = key;
            row_values[i] = value;
          });
        }
      }
    });
  });
}
