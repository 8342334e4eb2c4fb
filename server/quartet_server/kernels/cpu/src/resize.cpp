// One pass of an image's resampling, in fixed point. It stays on the calling thread, which is not the inference thread.
#include "simd.h"

namespace {

constexpr int kBits = 22, kStrip = 32;

INLINE uint8_t level(int32_t sum) { return std::clamp(sum >> kBits, 0, 255); }

// One output line, from the lines at `from`, which are `stride` apart.
INLINE void mix(const uint8_t* from, size_t stride, const int32_t* weights, int taps, int count, uint8_t* to) {
  int32_t sums[kStrip];
  std::fill_n(sums, kStrip, 1 << (kBits - 1));
  for (int tap = 0; tap < taps; ++tap, from += stride)
    for (int i = 0; i < count; ++i) sums[i] += from[i] * weights[tap];
  for (int i = 0; i < count; ++i) to[i] = level(sums[i]);
}

}  // namespace

void qt_resize_down(const Filter* filter, const uint8_t* input, int32_t width, uint8_t* output) {
  for (size_t y = 0; y < size_t(filter->outputs); ++y)
    for (int x = 0; x < width; x += kStrip) {
      const uint8_t* const from = input + size_t(filter->starts[y]) * width + x;
      const int32_t* const weights = filter->weights + y * filter->taps;
      if (x + kStrip <= width) mix(from, width, weights, filter->taps, kStrip, output + y * width + x);
      else mix(from, width, weights, filter->taps, width - x, output + y * width + x);
    }
}

// A strip of rows is turned on its side, so that its rows are a vector's lanes.
void qt_resize_across(const Filter* filter, const uint8_t* input, int32_t height, int32_t width, uint8_t* output) {
  const size_t outputs = filter->outputs;
  std::vector<uint8_t> turned(size_t(width) * kStrip), mixed(outputs * kStrip);
  uint8_t *const before = turned.data(), *const after = mixed.data();
  for (size_t top = 0; top < size_t(height); top += kStrip) {
    const size_t rows = std::min<size_t>(kStrip, height - top);
    for (size_t y = 0; y < rows; ++y)
      for (size_t x = 0; x < size_t(width); ++x) before[x * kStrip + y] = input[(top + y) * width + x];
    for (size_t x = 0; x < outputs; ++x)
      mix(before + size_t(filter->starts[x]) * kStrip, kStrip, filter->weights + x * filter->taps, filter->taps, kStrip,
          after + x * kStrip);
    for (size_t y = 0; y < rows; ++y)
      for (size_t x = 0; x < outputs; ++x) output[(top + y) * outputs + x] = after[x * kStrip + y];
  }
}
