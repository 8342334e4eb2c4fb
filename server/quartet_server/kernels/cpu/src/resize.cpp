// One pass of an image's resampling, in fixed point. It stays on the calling thread, which is not the inference thread.
#include "simd.h"

namespace {

constexpr int kStrip = 32;  // pixels that are resampled side by side

INLINE uint8_t to_pixel(int32_t sum) { return std::clamp(sum >> kFilterBits, 0, 255); }

// Makes `count` pixels of one output line from `taps` input lines, which start at `from` and are `stride` apart.
INLINE void blend_lines(const uint8_t* from, size_t stride, const int32_t* weights, int taps, int count, uint8_t* to) {
  int32_t sums[kStrip];
  std::fill_n(sums, kStrip, 1 << (kFilterBits - 1));  // a half, so that the shift rounds
  for (int tap = 0; tap < taps; ++tap) {
    for (int i = 0; i < count; ++i) sums[i] += from[i] * weights[tap];
    from += stride;
  }
  for (int i = 0; i < count; ++i) to[i] = to_pixel(sums[i]);
}

}  // namespace

void qt_resize_down(const Filter* filter, const uint8_t* input, int32_t width, uint8_t* output) {
  for (size_t y = 0; y < size_t(filter->outputs); ++y)
    for (int x = 0; x < width; x += kStrip) {
      const uint8_t* const from = input + size_t(filter->starts[y]) * width + x;
      const int32_t* const weights = filter->weights + y * filter->taps;
      // A whole strip has a call of its own, so that its count is a constant.
      if (x + kStrip <= width) blend_lines(from, width, weights, filter->taps, kStrip, output + y * width + x);
      else blend_lines(from, width, weights, filter->taps, width - x, output + y * width + x);
    }
}

// Each strip of rows is transposed, so that its rows are a vector's lanes, then resampled, and transposed back.
void qt_resize_across(const Filter* filter, const uint8_t* input, int32_t height, int32_t width, uint8_t* output) {
  const size_t outputs = filter->outputs;
  std::vector<uint8_t> input_strip(size_t(width) * kStrip);
  std::vector<uint8_t> output_strip(outputs * kStrip);
  uint8_t* const before = input_strip.data();
  uint8_t* const after = output_strip.data();
  for (size_t top = 0; top < size_t(height); top += kStrip) {
    const size_t rows = std::min<size_t>(kStrip, height - top);
    for (size_t y = 0; y < rows; ++y)
      for (size_t x = 0; x < size_t(width); ++x) before[x * kStrip + y] = input[(top + y) * width + x];
    for (size_t x = 0; x < outputs; ++x)
      blend_lines(before + size_t(filter->starts[x]) * kStrip, kStrip, filter->weights + x * filter->taps, filter->taps,
                  kStrip, after + x * kStrip);
    for (size_t y = 0; y < rows; ++y)
      for (size_t x = 0; x < outputs; ++x) output[(top + y) * outputs + x] = after[x * kStrip + y];
  }
}
