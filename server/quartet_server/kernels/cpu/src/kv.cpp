// Moves keys and values into the pool and out of it.
#include "kv.h"

#include "threads.h"

namespace {

constexpr int kElementsPerTask = 2048;

// Stores one head of one token.
template <class T>
INLINE void write_head(const LayerPages<T>& pages, int64_t slot, int head, const float* keys, const float* values) {
  const int page = slot / kPanel;
  const int token = slot % kPanel;
  const auto write_panel = [&](int first, const float* some_keys, const float* some_values, int count) {
    T::narrow(some_values, pages.values(page, head, first / kPanel) + token * kPanel);
    T narrow_keys[kPanel];
    T::narrow(some_keys, narrow_keys);
    T* const column = pages.keys(page, head) + first * kPanel + T::place(token);
    for (int i = 0; i < count; ++i) column[i * kPanel] = narrow_keys[T::place(i)];
  };
  const int size = pages.pool.head_size;
  int first = 0;
  for (; first + kPanel <= size; first += kPanel) write_panel(first, keys + first, values + first, kPanel);
  if (first == size) return;
  float padded[2][kPanel] = {};
  std::copy(keys + first, keys + size, padded[0]);
  std::copy(values + first, values + size, padded[1]);
  write_panel(first, padded[0], padded[1], size - first);
}

}  // namespace

// Neighbouring tokens' keys share cache lines, so the threads divide the heads, and not the tokens.
void write_tokens(const KvPool& pool, int layer, const int64_t* slots, int rows, const float* keys, const float* values,
                  size_t stride) {
  const int tasks = std::min<int64_t>(pool.heads, int64_t(rows) * pool.heads * pool.head_size / kElementsPerTask + 1);
  with_type(pool.dtype, [&](auto type) {
    const LayerPages<decltype(type)> pages{pool, layer};
    parallel(tasks, [&](int task) {
      for (int head = pool.heads * task / tasks; head < pool.heads * (task + 1) / tasks; ++head)
        for (int row = 0; row < rows; ++row) {
          const size_t start = row * stride + head * pool.head_size;
          write_head(pages, slots[row], head, keys + start, values + start);
        }
    });
  });
}

void qt_kv_write(const KvPool* pool, int32_t layer, const int64_t* slots, int32_t rows, const float* keys,
                 const float* values) {
  write_tokens(*pool, layer, slots, rows, keys, values, pool->heads * pool->head_size);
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
