// The inner loop of products in 8 bits: unsigned codes times signed activations, a quad at a time, summed exactly.
//
// Each kind of code has a centre, and what is summed is (code - centre) * activation. The centre's part is known when
// the activations are packed, and the sums start from it.
//
// With VNNI one instruction adds a quad's products to 32 bits. Without it, one multiplies two pairs, and those are
// summed in 16 bits over a run of quads, and only then widened. The sums may wrap around on the way, but must end
// within 16 bits. They always do for codes of up to 6 bits. For wider ones, `pack_bytes` chooses the scale so.
#pragma once

#include "quantized.h"

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
INLINE Shorts multiply_pairs(Bits codes, Bits inputs) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
}
INLINE Ints add_neighbours(Shorts sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
INLINE Bits look_up(const uint8_t (&table)[16], Bits codes) {
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table)), (__m512i)codes);
}
#else
INLINE Shorts multiply_pairs(Bits codes, Bits inputs) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
INLINE Ints add_neighbours(Shorts sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
INLINE Bits look_up(const uint8_t (&table)[16], Bits codes) {
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)codes);
}
#endif

// The additions are in assembly, or GCC regroups them and runs out of registers. VNNI's is, so that one build serves
// processors with it and without it.
template <bool Vnni>
INLINE void add_quads(Bits& sums, Bits codes, Bits inputs) {
  if constexpr (Vnni) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  else asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(multiply_pairs(codes, inputs)));
}

// The inputs that share one scale of a row: `Runs` runs of `RunQuads` quads. The codes have `CodeBits` bits in memory.
template <int CodeBits, int RunQuads, int Runs, bool Vnni>
struct ByteBlock {
  static constexpr int kCodeBits = CodeBits;
  static constexpr int kRunQuads = Vnni ? RunQuads * Runs : RunQuads;
  static constexpr int kRuns = Vnni ? 1 : Runs;
  static constexpr int kQuads = RunQuads * Runs;
  static constexpr int kInputs = kQuads * kQuad;
  static constexpr bool kVnni = Vnni;

  // One row's inputs.
  struct Packed {
    uint32_t quads[kQuads];
    uint32_t starts[kRuns];  // what each run's sums start from
    float scale;
    float sum;  // of the inputs as they are rounded
  };
};

// Rounds one row to 8 bits, into the packed inputs of a tile of `rows` rows.
template <class Block>
void pack_bytes(const float* row, int depth, int centre, float* packed, int rows) {
  using Eight = float __attribute__((vector_size(32)));
  using EightInts = int32_t __attribute__((vector_size(32)));
  constexpr int kEights = Block::kInputs / 8;
  constexpr int kRunEights = kEights / Block::kRuns;
  // Each of these swaps the lanes that are so far apart.
  const auto swap_1 = [](auto x) { return (decltype(x))_mm256_shuffle_epi32((__m256i)x, 0xb1); };
  const auto swap_2 = [](auto x) { return (decltype(x))_mm256_shuffle_epi32((__m256i)x, 0x4e); };
  const auto swap_4 = [](auto x) { return (decltype(x))_mm256_permute4x64_epi64((__m256i)x, 0x4e); };
  const auto add_1 = [&](auto x) { return x + swap_1(x); };
  const auto add_4 = [&](auto x) { return x + swap_4(x); };
  const bool may_overflow = !Block::kVnni && centre * 127 * 2 * Block::kRunQuads > INT16_MAX;

  auto* to = reinterpret_cast<typename Block::Packed*>(packed);
  for (int first = 0; first < depth; first += Block::kInputs, to += rows) {
    Eight values[kEights] = {};
    if (first + Block::kInputs <= depth) std::memcpy(values, row + first, sizeof values);
    else std::memcpy(values, row + first, sizeof(float) * (depth - first));

    // The scale. Rounding adds up to a half to each magnitude, which the bounds on their sums leave room for.
    Eight scales = Eight{} + 1e-30f;
    Eight spoilt{};  // NaN if any input is not finite, so that such a row does not pass for a sound one
    for (int run = 0; run < Block::kRuns; ++run) {
      Eight run_sums{};
      for (int i = run * kRunEights; i < (run + 1) * kRunEights; ++i) {
        const Eight magnitudes = (Eight)((EightInts)values[i] & INT32_MAX);
        const Eight pairs = add_1(magnitudes);
        run_sums += pairs;
        // A pair's product with codes of up to 255 must not saturate.
        scales = _mm256_max_ps(scales, (may_overflow ? pairs : magnitudes) * (1.f / 127));
      }
      spoilt += run_sums * 0.f;
      if (may_overflow)
        scales = _mm256_max_ps(scales, add_4(run_sums) * (1.f / (INT16_MAX / centre - Block::kRunQuads)));
    }
    scales = _mm256_max_ps(scales, swap_4(scales));
    scales = _mm256_max_ps(scales, swap_2(scales));
    scales = _mm256_max_ps(scales, swap_1(scales));
    spoilt = add_4(spoilt);
    to->scale = scales[0] + (spoilt[0] + spoilt[2]);

    const Eight inverse = 1.f / scales;
    __m256i levels[kEights];
    for (int i = 0; i < kEights; ++i) levels[i] = _mm256_cvtps_epi32(values[i] * inverse);
    for (int i = 0; i < kEights; i += 2) {
      const __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(levels[i], levels[i + 1]), 0xd8);
      const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
      std::memcpy(to->quads + 2 * i, &bytes, sizeof bytes);
    }

    uint32_t total = 0;
    for (int run = 0; run < Block::kRuns; ++run) {
      using Unsigned = uint32_t __attribute__((vector_size(32)));
      Unsigned sums{};
      for (int i = run * kRunEights; i < (run + 1) * kRunEights; ++i) sums += (Unsigned)levels[i];
      sums = add_4(add_1(sums));  // lane 0 has the quads' first pairs, and lane 2 their second
      const uint32_t first_start = -centre * sums[0];
      const uint32_t second_start = -centre * sums[2];
      to->starts[run] = Block::kVnni ? first_start + second_start : (first_start & 0xffff) | second_start << 16;
      total += sums[0] + sums[2];
    }
    to->sum = to->scale * int32_t(total);
  }
}

// Adds the products of some blocks to `sums`, which is [Rows][kPanel]. `scales` is [blocks][kPanel].
template <int Rows, class Block>
__attribute__((noinline)) void add_blocks(const typename Block::Packed* inputs, const uint8_t* codes,
                                          const float* scales, int blocks, Prefetch ahead, float* sums) {
  using Codes = Plane<Block::kCodeBits>;
  constexpr int kBlockBytes = Codes::offset(Block::kInputs);
  const auto in_every_lane = [](uint32_t word) { return word - Bits{}; };
  for (; blocks; --blocks) {
    ahead.fetch<locality_for(Rows)>(0, kBlockBytes);
    const Codes plane(codes, 0, 0);
    Ints earlier[Rows][2];  // the sums of the runs before this one
#pragma GCC unroll 4
    for (int run = 0; run < Block::kRuns; ++run) {
      Bits running[Rows][2];
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) running[row][0] = running[row][1] = in_every_lane(inputs[row].starts[run]);
#pragma GCC unroll 8
      for (int quad = run * Block::kRunQuads; quad < (run + 1) * Block::kRunQuads; ++quad) {
        Bits low = plane.quads(quad, 0);
        Bits high = plane.quads(quad, 1);
        asm volatile("" : "+v"(low), "+v"(high));  // so that their loads are not moved ahead of earlier sums
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const Bits input = in_every_lane(inputs[row].quads[quad]);
          add_quads<Block::kVnni>(running[row][0], low, input);
          add_quads<Block::kVnni>(running[row][1], high, input);
        }
      }
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          Ints exact = Block::kVnni ? (Ints)running[row][half] : add_neighbours((Shorts)running[row][half]);
          if (run > 0) exact += earlier[row][half];
          if (run + 1 < Block::kRuns) {
            earlier[row][half] = exact;
            if (Rows > 3) asm volatile("" : "+m"(earlier[row][half]));  // there is no register for it
            continue;
          }
          float* const sum = sums + row * kPanel + half * kLanes;
          const Vec scale = load(scales + half * kLanes) * inputs[row].scale;
          store(sum, multiply_add(load(sum), __builtin_convertvector(exact, Vec), scale));
        }
    }
    inputs += Rows;
    codes += kBlockBytes;
    scales += kPanel;
    ahead.next += ahead.step;
  }
}

// Adds what each block's weights have in common, times the sum of its inputs. `offsets` is [blocks][kPanel].
template <int Rows, class Block>
__attribute__((noinline)) void add_offsets(const typename Block::Packed* inputs, const float* offsets, int blocks,
                                           float* sums) {
  Tile<Rows> tile;
  tile.resume(sums);
  for (; blocks; --blocks, inputs += Rows, offsets += kPanel)
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row)
      for (int half : {0, 1}) {
        Vec& sum = tile.sums[row][half];
        sum = multiply_add(sum, splat(inputs[row].sum), load(offsets + half * kLanes));
      }
  tile.save(sums);
}
