// The inner loop of every product here: a few rows of float32 inputs times one panel, summed in registers.
//
// Inputs are packed as [depth / kPanel][Rows][kPanel]. Each sum is one chain, in order of depth, whatever the number of
// rows. So a row's result does not depend, even in its last bit, on the rows beside it.
#pragma once

#include <type_traits>

#include "simd.h"

// Memory to ask for while the loop runs: `step` bytes further on for each row of the panel.
struct Prefetch {
  const char* next;
  int step;

  INLINE void fetch() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

template <int Rows>
struct Tile {
  Vec sums[Rows][2] = {};

  template <class T>
  INLINE void add(const float* inputs, const T* panel, int depth, Prefetch& ahead) {
    for (; depth > 0; depth -= kPanel, inputs += Rows * kPanel) {
      const float* const end = inputs + std::min(depth, kPanel);
#pragma GCC unroll 2
      for (const float* input = inputs; input != end; ++input, panel += kPanel) {
        if constexpr (kPanel * sizeof(T) > 64) __builtin_prefetch(ahead.next + 64, 0, 2);
        ahead.fetch();
        Vec low, high;
        T::widen(panel, low, high);
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const Vec x = splat(input[row * kPanel]);
          sums[row][0] += x * low;
          sums[row][1] += x * high;
        }
      }
    }
  }

  INLINE void resume(const float* from) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] = load(from + row * kPanel);
      sums[row][1] = load(from + row * kPanel + kLanes);
    }
  }

  INLINE void save(float* to) const {  // [Rows][kPanel]
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      store(to + row * kPanel, sums[row][0]);
      store(to + row * kPanel + kLanes, sums[row][1]);
    }
  }
};

// Calls `body` with the number of rows as a compile-time constant.
template <int Rows = kTileRows, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == Rows) body(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// The rows per tile that cover `rows` with the fewest tiles, evenly: 16 rows run better as 8 + 8 than as 12 + 4.
constexpr int tile_height(int rows) { return divide_up(rows, divide_up(rows, kTileRows)); }

// Puts one row into a tile of `rows` rows. `tile` points at that row's first block.
INLINE void pack_row(const float* row, int depth, float* tile, int rows) {
  int k = 0;
  for (; k + kPanel <= depth; k += kPanel) std::memcpy(tile + k * rows, row + k, sizeof(float) * kPanel);
  if (k < depth) std::memcpy(tile + k * rows, row + k, sizeof(float) * (depth - k));
}
