// The inner loop of every product here: a few rows of float32 inputs times one panel, summed in registers.
//
// Inputs are packed as [depth / kPanel][Rows][kPanel]. Each sum is one chain, in order of depth, whatever the number of
// rows. So a row's result does not depend, even in its last bit, on the rows beside it.
#pragma once

#include <type_traits>

#include "simd.h"

// On a core that is shared with another thread, every instruction counts, and AVX2's tile has the fewest FMAs to hide
// the loop's own behind. More would only slow the build.
constexpr int kUnroll = kLanes == 8 ? 16 : kLanes == 16 ? 2 : 4;

// Memory to ask for while the loop runs: as much as each block of the panel holds, from `step` bytes further on each time.
struct Prefetch {
  const char* next;
  int step;

  // The lines that begin in this stretch of a block.
  INLINE void fetch(int offset, int size) const {
    for (int line = divide_up(offset, 64) * 64; line < offset + size; line += 64) __builtin_prefetch(next + line, 0, 2);
  }
};

INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));  // left to itself, GCC runs out of registers
#else
  sum += a * b;
#endif
  return sum;
}

template <int Rows>
struct Tile {
  Vec sums[Rows][2] = {};

  // kPanel of the depth.
  template <class T>
  INLINE void add_block(const float* inputs, const T* panel, Prefetch ahead) {
    constexpr int kRowBytes = kPanel * sizeof(T);
#pragma GCC unroll 1
    for (int first = 0; first < kPanel; first += kUnroll, ahead.next += kUnroll * kRowBytes)
#pragma GCC unroll 16
      for (int k = 0; k < kUnroll; ++k) {
        ahead.fetch(k * kRowBytes, kRowBytes);
        Vec low, high;
        if constexpr (std::is_same_v<T, Bfloat16>) T::widen(panel + (first + k) * kPanel, low, high, k > 0);
        else T::widen(panel + (first + k) * kPanel, low, high);
        add_one(inputs + first + k, low, high);
      }
  }

  INLINE void add_one(const float* input, Vec low, Vec high) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Vec x = splat(input[row * kPanel]);
      sums[row][0] = multiply_add(sums[row][0], x, low);
      sums[row][1] = multiply_add(sums[row][1], x, high);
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

// Adds what is left of the depth after its whole blocks to saved sums. It stands apart to keep their loop in registers.
template <int Rows, class T>
__attribute__((noinline)) void add_rest(const float* inputs, const T* panel, int depth, float* sums) {
  Tile<Rows> tile;
  tile.resume(sums);
  for (int k = 0; k < depth; ++k) {
    Vec low, high;
    T::widen(panel + k * kPanel, low, high);
    tile.add_one(inputs + k, low, high);
  }
  tile.save(sums);
}

// A whole product, which goes on from `sums` or replaces them.
template <int Rows, bool Resume, class T>
INLINE void product(const float* inputs, const T* panel, int depth, Prefetch ahead, float* sums) {
  Tile<Rows> tile;
  if (Resume) tile.resume(sums);
  for (; depth >= kPanel; depth -= kPanel, inputs += Rows * kPanel, panel += kPanel * kPanel, ahead.next += ahead.step)
    tile.add_block(inputs, panel, ahead);
  tile.save(sums);
  if (depth) add_rest<Rows>(inputs, panel, depth, sums);
}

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
