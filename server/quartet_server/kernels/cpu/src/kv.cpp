// Moves keys and values into the pool and out of it.
#include "kv.h"

#include <cstddef>
#include <type_traits>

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

constexpr int kTile = 8;

// Transposes a tile in registers, by shuffling its two halves together once for each bit of a row's number.
template <class Element, class From, class To>
INLINE void transpose(From from, To to) {
  typedef Element Row __attribute__((vector_size(kTile * sizeof(Element))));
  Row rows[kTile];
  for (int i = 0; i < kTile; ++i) std::memcpy(&rows[i], from(i), sizeof(Row));
#pragma GCC unroll 3
  for (int side = kTile; side > 1; side /= 2) {
    Row shuffled[kTile];
    for (int i = 0; i < kTile / 2; ++i) {
      const Row& a = rows[i];
      const Row& b = rows[kTile / 2 + i];
      shuffled[2 * i] = Row{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
      shuffled[2 * i + 1] = Row{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    }
    for (int i = 0; i < kTile; ++i) rows[i] = shuffled[i];
  }
  for (int i = 0; i < kTile; ++i) std::memcpy(to(i), &rows[i], sizeof(Row));
}

// Copies the part of one head that lies in a square of a page's keys and in one of its values. In the block, a token
// is `stride` elements after the one before it. The elements are moved as integers of their size.
template <class T, bool kIntoPool>
struct SquareCopy {
  using Element = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

  Element* pool_keys;
  Element* pool_values;
  Element* keys;
  Element* values;
  size_t stride;
  std::ptrdiff_t next_head;

  static INLINE void copy(Element& in_pool, Element& in_block) {
    if (kIntoPool) in_pool = in_block;
    else in_block = in_pool;
  }

  INLINE void some(int first_token, int tokens, int columns) const {
    for (int row = 0; row < tokens; ++row)
      for (int i = 0; i < columns; ++i) {
        copy(pool_keys[i * kPanel + T::place(first_token + row)], keys[row * stride + i]);
        copy(pool_values[(first_token + row) * kPanel + T::place(i)], values[row * stride + i]);
      }
  }

  INLINE void whole() const {
    constexpr int kStep = T::place(1);  // a row's places hold its columns in order, or its two halves' in turns
    for (int place = 0; place < kPanel; place += kTile)
      for (int column = 0; column < kPanel; column += kTile) {
        const auto in_pool = [&](int i) { return pool_keys + (column + i) * kPanel + place; };
        const auto in_block = [&](int i) { return keys + ((place + i) / kStep + i % kStep * kLanes) * stride + column; };
        if (kIntoPool) transpose<Element>(in_block, in_pool);
        else transpose<Element>(in_pool, in_block);
      }
    for (int token = 0; token < kPanel; ++token) {
      Element* __restrict const value = values + token * stride;
      Element* __restrict const pool_value = pool_values + token * kPanel;
      // The next head is what follows in the pool, and the processor's own prefetching stops at every 4 KiB.
      __builtin_prefetch(pool_keys + token * kPanel + next_head, kIntoPool, 2);
      __builtin_prefetch(pool_value + next_head, kIntoPool, 2);
      if (kStep == 1) {
        std::memcpy(kIntoPool ? pool_value : value, kIntoPool ? value : pool_value, kPanel * sizeof(Element));
        continue;
      }
      for (int i = 0; i < kLanes; ++i) {
        copy(pool_value[2 * i], value[i]);
        copy(pool_value[2 * i + 1], value[kLanes + i]);
      }
    }
  }
};

template <class T, bool kIntoPool>
void copy_block(const KvPool& pool, const KvPart& part, const int64_t* slots, int rows, void* block) {
  using Copy = SquareCopy<T, kIntoPool>;
  using Element = typename Copy::Element;
  const size_t stride = size_t(part.heads) * pool.head_size;
  for (int row = 0, tokens; row < rows; row += tokens) {
    const int page = slots[row] / kPanel;
    const int first_token = slots[row] % kPanel;
    for (tokens = 1; row + tokens < rows && first_token + tokens < kPanel; ++tokens)
      if (slots[row + tokens] != slots[row] + tokens) break;
    for (int layer = 0; layer < part.layers; ++layer) {
      const LayerPages<Element> pages{pool, part.first_layer + layer};
      for (int head = 0; head < part.heads; ++head)
        for (int first = 0; first < pool.head_size; first += kPanel) {
          Element* const keys =
              static_cast<Element*>(block) + (size_t(2) * layer * rows + row) * stride + head * pool.head_size + first;
          const Copy copy{pages.keys(page, part.first_head + head) + first * kPanel,
                          pages.values(page, part.first_head + head, first / kPanel), keys, keys + rows * stride, stride,
                          pages.keys(0, 1) - pages.keys(0, 0)};
          const int columns = std::min(kPanel, pool.head_size - first);
          if (tokens == kPanel && columns == kPanel) copy.whole();
          else copy.some(first_token, tokens, columns);
        }
    }
  }
}

}  // namespace

// Neighbouring tokens' keys share cache lines, so the threads divide the heads, and not the tokens.
void write_tokens(const KvPool& pool, int layer, const int64_t* slots, int rows, const float* keys, const float* values,
                  size_t stride) {
  const int tasks = std::min<int64_t>(pool.heads, int64_t(rows) * pool.heads * pool.head_size / kElementsPerTask + 1);
  with_kv_type(pool.dtype, [&](auto type) {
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

void qt_kv_copy(const KvPool* pool, const KvPart* part, const int64_t* slots, int32_t rows, void* block,
                int32_t into_pool) {
  with_kv_type(pool->dtype, [&](auto type) {
    if (into_pool) copy_block<decltype(type), true>(*pool, *part, slots, rows, block);
    else copy_block<decltype(type), false>(*pool, *part, slots, rows, block);
  });
}
