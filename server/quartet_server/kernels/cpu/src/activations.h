// Activation functions, on a few vectors at a time.
#pragma once

#include "simd.h"

// Replaces each x with x * sigmoid(argument(x)). SiLU has this form, and so has GELU's tanh approximation.
template <int N, class Argument>
INLINE void times_sigmoid(Vec (&x)[N], Argument argument) {
  Vec powers[N];
  for (int i = 0; i < N; ++i) powers[i] = -argument(x[i]);
  exp_each(powers);
  for (int i = 0; i < N; ++i) x[i] /= 1.f + powers[i];
}

// The exact GELU. Its erfc is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.707106781f;
  const Vec t = 1.f / (1.f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

template <int N>
INLINE void activate(Activation activation, Vec (&vectors)[N]) {
  if (activation == kSilu) times_sigmoid(vectors, [](Vec x) { return x; });
  if (activation == kGeluPytorchTanh)
    times_sigmoid(vectors, [](Vec x) { return x * (1.59576912f + 0.0713548163f * x * x); });
  if (activation == kGelu)
    for (Vec& x : vectors) x = gelu(x);
  if (activation == kReluSquared)
    for (Vec& x : vectors) x *= x < 0.f ? Vec{} : x;
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A short run of a row's numbers, in vectors. Its end is padded with zeros, so every number is computed alike.
struct Run {
  static constexpr int kSize = 4 * kLanes;
  Vec vectors[4];

  // Reads `count` numbers, or kSize if that is fewer.
  INLINE Run(const float* from, int count, int stride = 1) {
    if (count >= kSize && stride == 1) {
      for (int i = 0; i < 4; ++i) vectors[i] = load(from + i * kLanes);
      return;
    }
    float numbers[kSize] = {};
    for (int i = 0; i < std::min(count, kSize); ++i) numbers[i] = from[i * stride];
    std::memcpy(vectors, numbers, sizeof vectors);
  }

  INLINE void multiply(const Run& other) {
    for (int i = 0; i < 4; ++i) vectors[i] *= other.vectors[i];
  }

  INLINE void write(float* to, int count) const {
    if (count >= kSize) std::memcpy(to, vectors, sizeof vectors);
    else std::memcpy(to, vectors, sizeof(float) * count);
  }
};

// Multiplies each value by the SiLU of its gate.
inline void times_silu(float* values, const float* gates, int count) {
  for (int first = 0; first < count; first += Run::kSize) {
    Run run(gates + first, count - first);
    activate(kSilu, run.vectors);
    run.multiply(Run(values + first, count - first));
    run.write(values + first, count - first);
  }
}
