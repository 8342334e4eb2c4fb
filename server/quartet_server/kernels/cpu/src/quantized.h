// Widens a checkpoint's quantised weights to float32, a stretch of a panel at a time, for the float product to read.
#pragma once

#include "tile.h"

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
  return (Vec)((Bits)(magnitude < (1 << MantissaBits) ? subnormal : normal) | (Bits)(codes ^ magnitude) << (32 - Width));
}

// Widens kLanes scales, from the one at `index` on.
INLINE Vec widen_scales(const Quantization& quantization, size_t index) {
  if (quantization.scale_dtype == kFloat32) return load(static_cast<const float*>(quantization.scales) + index);
  const Float16* const scales = static_cast<const Float16*>(quantization.scales) + index;
  if (quantization.scale_dtype == kFloat16) return Float16::widen(scales);
  using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
  return (Vec)(__builtin_convertvector(read<Shorts>(scales), Bits) << 16);
}

template <Encoding kEncoding>
void widen_codes(const Matrix& matrix, size_t panel, int first, int end, float* weights) {
  constexpr bool kHalves = kEncoding == kUint4 || kEncoding == kFp4;
  constexpr int kRowBytes = kHalves ? kLanes : kPanel;
  constexpr int kAheadBytes = 4096;
  const Quantization& quantization = *matrix.quantization;
  const uint8_t* row = static_cast<const uint8_t*>(matrix.panels) + (panel * matrix.inputs + first) * kRowBytes;
  for (int input = first; input < end;) {
    const int group = quantization.groups[input];
    Vec scales[2];
    Ints zeros[2];
    for (int half : {0, 1}) {
      const size_t index = (panel * quantization.group_count + group) * kPanel + half * kLanes;
      scales[half] = widen_scales(quantization, index) * load(quantization.factors + panel * kPanel + half * kLanes);
      zeros[half] = quantization.zeros ? widen_bytes(quantization.zeros + index) : quantization.zero - Ints{};
    }
    for (; input < end && quantization.groups[input] == group; ++input, row += kRowBytes, weights += kPanel) {
      __builtin_prefetch(row + kAheadBytes);
      const Ints bytes = widen_bytes(row);
      const Ints codes[2] = {kHalves ? bytes & 15 : bytes, kHalves ? bytes >> 4 : widen_bytes(row + kLanes)};
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Vec values;
        if constexpr (kEncoding == kFp4) values = widen_small_floats<4, 1>(codes[half]);
        else if constexpr (kEncoding == kFp8) values = widen_small_floats<8, 3>(codes[half]);
        else values = __builtin_convertvector(codes[half] - zeros[half], Vec);
        store(weights + half * kLanes, values * scales[half]);
      }
    }
  }
}

// Writes the weights of one panel's inputs from `first` up to `end`, as [inputs][kPanel].
inline void widen_stretch(const Matrix& matrix, size_t panel, int first, int end, float* weights) {
  switch (matrix.quantization->encoding) {
    case kUint4: return widen_codes<kUint4>(matrix, panel, first, end, weights);
    case kFp4: return widen_codes<kFp4>(matrix, panel, first, end, weights);
    case kUint8: return widen_codes<kUint8>(matrix, panel, first, end, weights);
    case kFp8: return widen_codes<kFp8>(matrix, panel, first, end, weights);
  }
}
