// Products with int8 weights. Inputs are rounded to int16, which loses next to nothing and halves the instructions:
// one instruction multiplies two steps of the depth and adds the pair.
//
// Each kGroup weights of one output share a scale, as do each kGroup inputs of one row. A group's sum is exact, so a
// row's result does not depend on the rows beside it.
#pragma once

#include "tile.h"

constexpr int kGroupPairs = kGroup / 2;

// A row's packed group, in 32-bit words: its inputs in pairs, and then their scale.
constexpr int kGroupWords = kGroupPairs + 1;

// kGroup steps of a panel's depth. A column's weights for two successive steps lie side by side.
struct Int8Group {
  Bfloat16 scales[kPanel];
  int8_t weights[kGroupPairs][kPanel][2];
};

// Two int16 in each 32-bit lane.
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));

INLINE Pairs widen_pairs(const int8_t* from) {
#if defined(__AVX512BW__)
  return (Pairs)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Pairs)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Pairs);
#endif
}

// The sum of each lane's two products.
INLINE Ints dot_pairs(Pairs a, Pairs b) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  const auto low = [](Pairs pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
  return low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

INLINE Ints add_in_order(Ints sum, Ints more) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(more));  // or GCC regroups the sums, and runs out of registers
  return sum;
#else
  return sum + more;
#endif
}

// Adds one group to `sums`, which is [Rows][kPanel]. It is summed in integers, and then takes both scales.
template <int Rows>
INLINE void add_group(const float* inputs, const Int8Group& group, Prefetch ahead, float* sums) {
  Ints exact[Rows][2] = {};
#pragma GCC unroll 4
  for (int pair = 0; pair < kGroupPairs; ++pair) {
    __builtin_prefetch(ahead.next + pair * (sizeof group / kGroupPairs), 0, kLanes == 16 ? 3 : 2);
    const Pairs low = widen_pairs(group.weights[pair][0]);
    const Pairs high = widen_pairs(group.weights[pair][kLanes]);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Pairs input = (Pairs)(read<int32_t>(inputs + row * kGroupWords + pair) - Ints{});  // in every lane
      exact[row][0] = add_in_order(exact[row][0], dot_pairs(input, low));
      exact[row][1] = add_in_order(exact[row][1], dot_pairs(input, high));
    }
  }
  Vec weight_scales[2];
  Bfloat16::widen(group.scales, weight_scales[0], weight_scales[1]);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (int half : {0, 1}) {
      float* const sum = sums + row * kPanel + half * kLanes;
      const Vec scale = weight_scales[half] * inputs[row * kGroupWords + kGroupPairs];
      store(sum, load(sum) + __builtin_convertvector(exact[row][half], Vec) * scale);
    }
}

// Rounds one row into the packed inputs of a tile of `rows` rows, which are [groups][rows][kGroupWords].
// `packed` points at that row's first group.
inline void pack_groups(const float* row, int depth, float* packed, int rows) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  for (int first = 0; first < depth; first += kGroup) {
    Vec values[kGroup / kLanes] = {};
    Vec magnitudes{};
    if (first + kGroup <= depth) std::memcpy(values, row + first, sizeof values);
    else std::memcpy(values, row + first, sizeof(float) * (depth - first));
    for (Vec value : values) magnitudes = max(magnitudes, max(value, -value));
    const float scale = std::max(largest_lane(magnitudes), 1e-20f) / INT16_MAX;
    for (int i = 0; i < kGroup / kLanes; ++i) {
      const Shorts rounded = __builtin_convertvector((Ints)(values[i] * (1 / scale) + kRounder), Shorts);
      std::memcpy(packed + i * kLanes / 2, &rounded, sizeof rounded);
    }
    packed[kGroupPairs] = scale;
    packed += rows * kGroupWords;
  }
}
