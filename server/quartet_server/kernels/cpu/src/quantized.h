// Reads quantised weights from their panels, and widens them to float32, a stretch of a panel at a time.
#pragma once

#include "tile.h"

constexpr int kQuad = 4;  // the inputs whose codes share a lane
constexpr int kVectorBytes = sizeof(Vec);

INLINE Ints widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

// Widens floats of `Width` bits that have no infinity.
template <int Width, int MantissaBits>
INLINE Vec widen_small_floats(Ints codes) {
  constexpr int kBias = (1 << (Width - MantissaBits - 2)) - 1;
  const Ints magnitude = codes & ((1 << (Width - 1)) - 1);
  const Vec normal = (Vec)((magnitude << (23 - MantissaBits)) + ((127 - kBias) << 23));
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * (1.f / (1 << (kBias + MantissaBits - 1)));
  const Bits sign = (Bits)(codes ^ magnitude) << (32 - Width);
  return (Vec)((Bits)(magnitude < (1 << MantissaBits) ? subnormal : normal) | sign);
}

// The sixteen levels of GGUF's IQ4 types.
constexpr float kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE Vec widen_iq4(Ints codes) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, load(kIq4Levels));
#elif defined(__AVX2__)
  const Vec low = _mm256_permutevar8x32_ps(load(kIq4Levels), (__m256i)codes);
  const Vec high = _mm256_permutevar8x32_ps(load(kIq4Levels + 8), (__m256i)codes);
  return codes < 8 ? low : high;
#else
  Vec values{};
  for (int i = 0; i < kLanes; ++i) values[i] = kIq4Levels[codes[i]];
  return values;
#endif
}

// Widens kLanes scales or minimums, from the one at `index` on.
INLINE Vec widen_table(const void* table, Dtype dtype, size_t index) {
  if (dtype == kFloat32) return load(static_cast<const float*>(table) + index);
  if (dtype == kInt8)
    return __builtin_convertvector((widen_bytes(static_cast<const uint8_t*>(table) + index) ^ 128) - 128, Vec);
  const Float16* const numbers = static_cast<const Float16*>(table) + index;
  if (dtype == kFloat16) return Float16::widen(numbers);
  using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
  return (Vec)(__builtin_convertvector(read<Shorts>(numbers), Bits) << 16);
}

// What half of a panel's columns have for one group.
struct GroupNumbers {
  Vec scales;
  Vec minimums;
  Ints zeros;
};

INLINE GroupNumbers read_group(const Quantization& quantization, size_t panel, int group, int half) {
  const size_t index = (panel * quantization.group_count + group) * kPanel + half * kLanes;
  const Dtype dtype = quantization.scale_dtype;
  Vec scales = widen_table(quantization.scales, dtype, index);
  Vec minimums = quantization.minimums ? widen_table(quantization.minimums, dtype, index) : Vec{};
  if (quantization.blocks) {
    const size_t in_block = (panel * quantization.block_count + quantization.blocks[group]) * kPanel + half * kLanes;
    scales *= widen_table(quantization.block_scales, kFloat16, in_block);
    if (quantization.block_minimums) minimums *= widen_table(quantization.block_minimums, kFloat16, in_block);
  }
  return {scales * load(quantization.factors + panel * kPanel + half * kLanes), minimums,
          quantization.zeros ? widen_bytes(quantization.zeros + index) : quantization.zero - Ints{}};
}

// One panel of a plane whose fields have `Width` bits.
template <int Width>
class Plane {
 public:
  Plane(const void* panels, size_t panel, int inputs)
      : bytes_(static_cast<const uint8_t*>(panels) + panel * offset(divide_up(inputs, kCodeBlock) * kCodeBlock)) {}

  // The bytes that so many inputs take.
  static constexpr size_t offset(size_t inputs) { return inputs * kPanel * Width / 8; }

  const uint8_t* at(size_t input) const { return bytes_ + offset(input); }

  // Reads a quad's fields for half of the columns, into the lowest bits of each byte. The other bits are anything.
  INLINE Bits unmasked(size_t quad, int half) const {
    const size_t bit = (2 * quad + half) * Width;
    return ::read<Bits>(bytes_ + bit / 8 * kVectorBytes) >> int(bit % 8);
  }

  INLINE Bits quads(size_t quad, int half) const { return unmasked(quad, half) & kMask * 0x01010101u; }

  // Reads one input's fields, for both halves of the columns.
  INLINE void read(size_t input, Ints (&fields)[2]) const {
    __builtin_prefetch(at(input) + kAheadBytes);
    for (int half : {0, 1}) fields[half] = (Ints)(unmasked(input / kQuad, half) >> int(input % kQuad * 8) & kMask);
  }

 private:
  static constexpr uint32_t kMask = (1 << Width) - 1;
  static constexpr int kAheadBytes = 4096;
  const uint8_t* bytes_;
};

template <Encoding kEncoding, int LowBits, int HighBits = 0>
void widen_codes(const Matrix& matrix, size_t panel, int first, int end, float* weights) {
  const Quantization& quantization = *matrix.quantization;
  const Plane<LowBits> low_plane(matrix.panels, panel, matrix.inputs);
  const Plane<HighBits> high_plane(quantization.high_codes, panel, matrix.inputs);
  for (int input = first; input < end;) {
    const int group = quantization.groups[input];
    const GroupNumbers numbers[] = {read_group(quantization, panel, group, 0),
                                    read_group(quantization, panel, group, 1)};
    for (; input < end && quantization.groups[input] == group; ++input, weights += kPanel) {
      Ints low[2];
      Ints high[2] = {};
      low_plane.read(input, low);
      if constexpr (HighBits > 0) high_plane.read(input, high);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Ints codes = low[half] | high[half] << LowBits;
        Vec values;
        if constexpr (kEncoding == kFp4) values = widen_small_floats<4, 1>(codes);
        else if constexpr (kEncoding == kFp8) values = widen_small_floats<8, 3>(codes);
        else if constexpr (kEncoding == kIq4) values = widen_iq4(codes);
        else values = __builtin_convertvector(codes - numbers[half].zeros, Vec);
        store(weights + half * kLanes, values * numbers[half].scales - numbers[half].minimums);
      }
    }
  }
}

// Writes the weights of one panel's inputs from `first` up to `end`, as [inputs][kPanel].
inline void widen_stretch(const Matrix& matrix, size_t panel, int first, int end, float* weights) {
  switch (matrix.quantization->encoding) {
    case kUint2: return widen_codes<kUint2, 2>(matrix, panel, first, end, weights);
    case kUint3: return widen_codes<kUint3, 2, 1>(matrix, panel, first, end, weights);
    case kUint4: return widen_codes<kUint4, 4>(matrix, panel, first, end, weights);
    case kUint5: return widen_codes<kUint5, 4, 1>(matrix, panel, first, end, weights);
    case kUint6: return widen_codes<kUint6, 4, 2>(matrix, panel, first, end, weights);
    case kUint8: return widen_codes<kUint8, 8>(matrix, panel, first, end, weights);
    case kFp4: return widen_codes<kFp4, 4>(matrix, panel, first, end, weights);
    case kFp8: return widen_codes<kFp8, 8>(matrix, panel, first, end, weights);
    case kIq4: return widen_codes<kIq4, 4>(matrix, panel, first, end, weights);
  }
}
