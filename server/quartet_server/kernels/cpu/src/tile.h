// The inner loop of every product here: a few rows of float32 inputs times one panel, summed in registers.
//
// A product's depth is the dimension that it sums over. A panel is [depth][kPanel], and a tile is the [Rows][kPanel]
// results that some rows of inputs give with it. For each step of the depth, the loop loads one row of the panel,
// widens it, and multiplies it by one input of every row. So each weight is read once for the whole tile.
//
// The depth is walked in blocks of kPanel steps, and the inputs are packed to match, as [blocks][Rows][kPanel]. That is
// also how tiles lie side by side, so attention feeds one product's results to the next without moving them.
//
// Each sum is one chain, in order of depth, whatever the number of rows. So a row's result does not depend, even in its
// last bit, on the rows beside it.
#pragma once

#include <type_traits>

#include "prefetch.h"

// The steps of a block that are unrolled. On a core that is shared with another thread, every instruction counts, and
// AVX2's tile has the fewest FMAs to hide the loop's own behind. AVX-512's must cover one piece of a prefetch. More
// would only slow the build.
constexpr int kUnroll = kLanes == 16 ? 8 : kLanes == 8 ? 16 : 4;

INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // left to itself, GCC runs out of registers
#else
  sum += a * b;
#endif
  return sum;
}

// Two successive steps of the depth, in the 32 bits that one float32 would take. So a tile walks half as many steps.
// With `Native`, one instruction of AVX-512 multiplies and adds both.
template <bool Native>
struct Bfloat16Pair {
  uint32_t bits;

  static INLINE void widen(const Bfloat16Pair* row, Vec& low, Vec& high) {
    low = read<Vec>(row);
    high = read<Vec>(row + kLanes);
  }
};

// What a product with elements of type T does with a vector of inputs and one of weights.
template <class T>
INLINE Vec add_products(Vec sum, Vec a, Vec b) {
  if constexpr (std::is_same_v<T, Bfloat16Pair<true>>) {
#if defined(__AVX512F__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
  } else if constexpr (std::is_same_v<T, Bfloat16Pair<false>>) {
    sum += (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
    return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
  } else {
    return multiply_add(sum, a, b);
  }
}

// A tile's running sums. Every method is inlined and unrolled, so that they stay in registers.
template <int Rows>
struct Tile {
  Vec sums[Rows][2] = {};

  // Adds one block, which is kPanel steps of the depth.
  template <class T>
  INLINE void add_block(const float* inputs, const T* panel, Prefetch ahead) {
    constexpr int kRowBytes = kPanel * sizeof(T);
    constexpr int kSteps = std::is_same_v<T, Bfloat16Pair<false>> ? 1 : kUnroll;  // it is not there for speed
#pragma GCC unroll 1
    for (int first = 0; first < kPanel; first += kSteps) {
#pragma GCC unroll 16
      for (int step = 0; step < kSteps; ++step) {
        ahead.fetch<locality_for(Rows)>(step * kRowBytes, kRowBytes);
        if constexpr (kLanes == 16 && Rows > 6) {  // a deep product's operands are too large to stay in the L1 cache
          __builtin_prefetch(panel + (first + step + 12) * kPanel);
          __builtin_prefetch(inputs + Rows * (kPanel + first + step));
        }
        Vec low;
        Vec high;
        if constexpr (std::is_same_v<T, Bfloat16>) T::widen(panel + (first + step) * kPanel, low, high, step > 0);
        else T::widen(panel + (first + step) * kPanel, low, high);
        add_step<T>(inputs + first + step, low, high);
      }
      ahead.next += kSteps * kRowBytes;
    }
  }

  // Adds one step of the depth: a row of the panel, times one input of each of the tile's rows.
  template <class T>
  INLINE void add_step(const float* inputs, Vec low, Vec high) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Vec input = splat(inputs[row * kPanel]);
      sums[row][0] = add_products<T>(sums[row][0], input, low);
      sums[row][1] = add_products<T>(sums[row][1], input, high);
    }
  }

  // Goes on from sums that `save` wrote.
  INLINE void resume(const float* from) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] = load(from + row * kPanel);
      sums[row][1] = load(from + row * kPanel + kLanes);
    }
  }

  // Writes the sums as [Rows][kPanel].
  INLINE void save(float* to) const {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      store(to + row * kPanel, sums[row][0]);
      store(to + row * kPanel + kLanes, sums[row][1]);
    }
  }
};

// Adds what is left of the depth after its whole blocks to saved sums. It stands apart to keep their loop in registers.
template <int Rows, class T>
__attribute__((noinline)) void add_partial_block(const float* inputs, const T* panel, int depth, float* sums) {
  Tile<Rows> tile;
  tile.resume(sums);
  for (int step = 0; step < depth; ++step) {
    Vec low;
    Vec high;
    T::widen(panel + step * kPanel, low, high);
    tile.template add_step<T>(inputs + step, low, high);
  }
  tile.save(sums);
}

// Multiplies packed inputs by a panel. With `Resume` the result is added to `sums`, and otherwise it replaces them.
template <int Rows, bool Resume, class T>
INLINE void product(const float* inputs, const T* panel, int depth, Prefetch ahead, float* sums) {
  Tile<Rows> tile;
  if (Resume) tile.resume(sums);
  while (depth >= kPanel) {
    tile.add_block(inputs, panel, ahead);
    depth -= kPanel;
    inputs += Rows * kPanel;
    panel += kPanel * kPanel;
    ahead.next += ahead.step;
  }
  tile.save(sums);
  if (depth) add_partial_block<Rows>(inputs, panel, depth, sums);
}

// Calls `body` with the number of rows as a compile-time constant, so that each height of tile gets its own code.
template <int Rows = kTileRows, class Body>
INLINE void with_rows(int rows, Body body) {
  if (rows == Rows) body(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// The rows per tile that cover `rows` with the fewest tiles, evenly: 16 rows run better as 8 + 8 than as 12 + 4.
constexpr int tile_height(int rows) { return divide_up(rows, divide_up(rows, kTileRows)); }

// Copies one row into the packed inputs of a tile of `rows` rows. `packed` points at that row's first block.
INLINE void pack_row(const float* row, int depth, float* packed, int rows) {
  int first = 0;
  for (; first + kPanel <= depth; first += kPanel)
    std::memcpy(packed + first * rows, row + first, sizeof(float) * kPanel);
  if (first < depth) std::memcpy(packed + first * rows, row + first, sizeof(float) * (depth - first));
}
