// Vectors as wide as the instruction set that this build is compiled for, and the float types that panels hold.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "api.h"

// kLanes is the number of floats in a vector. kTileRows is the most rows of inputs that one tile (see tile.h) takes:
// its sums fill 2 * kTileRows registers, which leaves enough for one row of a panel and one input.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kTileRows = 12;
#else
constexpr int kLanes = 4;
constexpr int kTileRows = 4;
#endif

// The columns of a panel. Each of its rows is two vectors, which the code calls `low` and `high`.
constexpr int kPanel = 2 * kLanes;

// A cast from one of these types to another keeps the bits. __builtin_convertvector keeps the values.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

#define INLINE inline __attribute__((always_inline))

constexpr int divide_up(int count, int divisor) { return (count + divisor - 1) / divisor; }

// Reads the bytes at `from` as a `To`, whatever their type and alignment.
template <class To>
INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// A vector with `value` in every lane.
INLINE Vec splat(float value) { return value - Vec{}; }

#if defined(__AVX2__) && !defined(__AVX512F__)  // against a constant, GCC would compare and blend
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE float sum_of_lanes(Vec lanes) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

INLINE float sum_of_squares(const float* numbers, int size) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += load(numbers + i) * load(numbers + i);
  float total = sum_of_lanes(squares);
  for (; i < size; ++i) total += numbers[i] * numbers[i];
  return total;
}

INLINE float largest_lane(Vec lanes) {
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] = std::max<float>(lanes[i], lanes[i + half]);
  return lanes[0];
}

// Adding 1.5 * 2^23 to a small float rounds it to a whole number, which is then in the low bits of the sum.
constexpr float kRounder = 12582912.f;

// Replaces each x with e^x. Several vectors go step by step together, since one alone would wait for each result.
//
// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r comes from a polynomial that is within 1e-7. Results under e^-60 are
// 0: they would add nothing to a float32 sum, and the subnormal products that they lead to are very slow.
template <int N>
INLINE void exp_each(Vec (&x)[N]) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kBiasedRounder = kRounder + 127;  // leaves n with a float32 exponent's bias added
  Vec r[N];
  Vec power[N];  // 2^n
  Vec series[N];
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) {
    const Vec clamped = min(max(x[i], splat(-60.f)), splat(88.f));
    const Vec shifted = clamped * kLog2E + kBiasedRounder;
    const Vec n = shifted - kBiasedRounder;
    r[i] = clamped - n * 0.693145752f - n * 1.42860677e-6f;  // ln(2) in two parts
    power[i] = x[i] < -60.f ? Vec{} : (Vec)((Bits)shifted << 23);
    series[i] = splat(0.00829023452f);
  }
#pragma GCC unroll 8
  for (float term : {0.0418984113f, 0.166676401f, 0.49999146f, 0.999999705f, 1.f})
    for (int i = 0; i < N; ++i) series[i] = series[i] * r[i] + term;
  for (int i = 0; i < N; ++i) x[i] = series[i] * power[i];
}

INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

// The element types of a panel. Each has the same members:
//   place(column)          says where a column lies in a row of a panel,
//   from(value)            rounds a float32 to the type,
//   narrow(values, row)    rounds kPanel of them to a whole row of a panel,
//   wide()                 gives one element as float32, and
//   widen(row, low, high)  gives a whole row of a panel as float32, in the order of its columns.

struct Float32 {
  float value;

  static constexpr int place(int column) { return column; }
  static INLINE Float32 from(float value) { return {value}; }
  static INLINE void narrow(const float* values, Float32* row) { std::memcpy(row, values, kPanel * sizeof *row); }
  INLINE float wide() const { return value; }

  static INLINE void widen(const Float32* row, Vec& low, Vec& high) {
    low = read<Vec>(row);
    high = read<Vec>(row + kLanes);
  }
};

struct Float16 {
  uint16_t bits;

  static constexpr uint32_t kBiasDifference = 112u << 23;  // float32's exponent bias less float16's, as float32 bits

  static constexpr int place(int column) { return column; }

  // A value that is too large becomes the largest one, and not infinity.
  static INLINE Float16 from(float value) {
    value = std::clamp(value, -65504.f, 65504.f);
#if defined(__F16C__)
    return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)};
#else
    // A subnormal counts units of 2^-24. Any other value drops 13 bits, and rounds to even.
    const float magnitude = std::fabs(value);
    const uint32_t wide = read<uint32_t>(&magnitude);
    const uint32_t narrow = magnitude < 0x1p-14f ? uint32_t(std::nearbyint(magnitude * 0x1p24f))
                                                 : (wide - kBiasDifference + 0xfff + (wide >> 13 & 1)) >> 13;
    return {uint16_t(narrow | (std::signbit(value) ? 0x8000 : 0))};
#endif
  }

  static INLINE void narrow(const float* values, Float16* row) {
#if defined(__F16C__)
    for (int i = 0; i < kPanel; i += 8) {
      // In this order of operands, a NaN stays.
      const __m256 raised = _mm256_max_ps(_mm256_set1_ps(-65504.f), _mm256_loadu_ps(values + i));
      const __m128i bits = _mm256_cvtps_ph(_mm256_min_ps(_mm256_set1_ps(65504.f), raised), _MM_FROUND_TO_NEAREST_INT);
      std::memcpy(row + i, &bits, sizeof bits);
    }
#else
    for (int i = 0; i < kPanel; ++i) row[i] = from(values[i]);
#endif
  }

  // Widens kLanes elements.
  static INLINE Vec widen(const Float16* elements) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(elements));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(read<__m128i>(elements));
#else
    using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
    const Bits bits = __builtin_convertvector(read<Shorts>(elements), Bits);
    const Bits magnitude = bits & 0x7fff;
    const Vec normal = (Vec)((magnitude << 13) + kBiasDifference);
    const Vec subnormal = __builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f;
    return (Vec)((Bits)(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
  }

  INLINE float wide() const {
    const Float16 lanes[kLanes] = {*this};
    return widen(lanes)[0];
  }

  static INLINE void widen(const Float16* row, Vec& low, Vec& high) {
    low = widen(row);
    high = widen(row + kLanes);
  }
};

// A bfloat16 is the high half of a float32. Columns i and i + kLanes share a 32-bit lane, so that a shift and a mask
// widen a whole row.
struct Bfloat16 {
  uint16_t bits;

  static constexpr int place(int column) { return column % kLanes * 2 + column / kLanes; }

  // Rounds to even.
  static INLINE Bfloat16 from(float value) {
    const uint32_t wide = read<uint32_t>(&value);
    return {uint16_t((wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }

  static INLINE void narrow(const float* values, Bfloat16* row) {
    for (int i = 0; i < kPanel; ++i) row[place(i)] = from(values[i]);
  }

  INLINE float wide() const {
    const uint32_t shifted = uint32_t(bits) << 16;
    return read<float>(&shifted);
  }

  // Where the element before the row may be read, a load from there takes the place of the shift.
  static INLINE void widen(const Bfloat16* row, Vec& low, Vec& high, bool may_read_before = false) {
    const Bits pairs = read<Bits>(row);
    low = (Vec)(may_read_before && kLanes == 8 ? read<Bits>(row - 1) & 0xffff0000 : pairs << 16);
    high = (Vec)(pairs & 0xffff0000);
  }
};

// A float of 1 + 4 + 3 bits, which only KV is kept in. Shifted by 7 bits, it is a float16 that is 256 times too small.
struct Float8 {
  uint8_t bits;

  static constexpr int place(int column) { return column; }

  // Rounds to even. A value that is too large, or a NaN, becomes the largest one.
  static INLINE Float8 from(float value) {
    const uint32_t sign = read<uint32_t>(&value) >> 24 & 0x80;
    const float magnitude = std::fabs(value) < 448.f ? std::fabs(value) : 448.f;
    const uint32_t wide = read<uint32_t>(&magnitude);
    const float units = magnitude + 0x1p14f;  // its last bit counts 2^-9, as a subnormal's does
    const uint32_t normal = (wide - (120u << 23) + 0x7ffff + (wide >> 20 & 1)) >> 20;
    return {uint8_t(sign | (magnitude < 0x1p-6f ? read<uint32_t>(&units) & 0xf : normal))};
  }

  static INLINE void narrow(const float* values, Float8* row) {
    for (int i = 0; i < kPanel; ++i) row[i] = from(values[i]);
  }

  static INLINE void widen(const Float8* row, Vec& low, Vec& high) {
    using Bytes = int8_t __attribute__((vector_size(kPanel)));
    using Shorts = int16_t __attribute__((vector_size(2 * kPanel)));
    const Shorts halves = __builtin_convertvector(read<Bytes>(row), Shorts) << 7 & int16_t(0xbf80);
    Float16 wider[kPanel];
    std::memcpy(wider, &halves, sizeof wider);
    Float16::widen(wider, low, high);
    low *= 256.f;
    high *= 256.f;
  }
};

// Calls `body` with a value of the element type that `dtype` names, so that `body` is compiled for each of them.
template <class Body>
INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == kFloat32) body(Float32{});
  else if (dtype == kFloat16) body(Float16{});
  else body(Bfloat16{});
}

template <class Body>
INLINE void with_kv_type(Dtype dtype, Body body) {
  if (dtype == kFloat8E4m3fn) body(Float8{});
  else with_type(dtype, body);
}

// Working memory that is kept between calls, aligned for vectors.
class Scratch {
 public:
  float* floats(size_t count) {
    if (vectors_.size() * kLanes < count) vectors_.resize(count / kLanes + 1);
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Vec> vectors_;
};
