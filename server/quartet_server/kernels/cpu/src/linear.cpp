#include "linear.h"

#include "int8.h"
#include "threads.h"

namespace {

constexpr int kSlabRows = 64 * kTileRows;  // packed at one time, which bounds the working memory
constexpr int kBlockBytes = 256 << 10;     // of packed inputs, to stay in the L2 cache while the panels pass

// A product of one tile waits for memory. Zen 3 (AVX2) reads half as fast again from four places as from one. Zen 4
// (AVX-512) does the opposite.
constexpr int kStreams = kLanes == 16 ? 1 : 4, kStreamAheadBytes = kLanes == 16 ? 8192 : 512;

// A format takes the depth in units, and says how a unit's inputs and weights are laid out.
template <class T>
struct Floats {
  static constexpr int kUnit = kPanel, kUnitWords = kPanel;
  static constexpr size_t bytes(int depth) { return size_t(depth) * kPanel * sizeof(T); }
  static void pack(const float* row, int depth, float* tile, int rows) { pack_row(row, depth, tile, rows); }
  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    product<Rows, Resume>(inputs, reinterpret_cast<const T*>(panel), depth, ahead, sums);
  }
};

struct Int8s {
  static constexpr int kUnit = kGroup, kUnitWords = kGroupWords;
  static constexpr size_t bytes(int depth) { return divide_up(depth, kGroup) * sizeof(Int8Group); }
  static void pack(const float* row, int depth, float* tile, int rows) { pack_groups(row, depth, tile, rows); }
  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    if (!Resume)
      for (int i = 0; i < 2 * Rows; ++i) store(sums + i * kLanes, Vec{});
    for (int group = 0; group < divide_up(depth, kGroup); ++group, ahead.next += ahead.step)
      add_group<Rows>(inputs + group * Rows * kGroupWords, reinterpret_cast<const Int8Group*>(panel)[group], ahead, sums);
  }
};

using Sums = float[divide_up(kTileRows, 4) * 4 * kPanel];

template <int Rows, class Format>
__attribute__((noinline)) void multiply(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
  Format::template add<Rows, false>(inputs, panel, depth, ahead, sums);
}

// Adds to `sums`. The panels are `stride` bytes apart, and take turns unit by unit.
template <int Rows, class Format>
__attribute__((noinline)) void stream(const float* inputs, const char* panel, size_t stride, int panels, int depth,
                                      Sums* sums) {
  for (; depth > 0; depth -= Format::kUnit, inputs += Rows * Format::kUnitWords, panel += Format::bytes(Format::kUnit))
    for (int i = 0; i < panels; ++i) {
      const Prefetch ahead{panel + i * stride + kStreamAheadBytes, 0};
      if (depth >= Format::kUnit) Format::template add<Rows, true>(inputs, panel + i * stride, Format::kUnit, ahead, sums[i]);
      else Format::template add<Rows, true>(inputs, panel + i * stride, depth, ahead, sums[i]);
    }
}

// Multiplies each x by the sigmoid of its `of`.
template <int N, class Of>
INLINE void times_sigmoid(Vec (&x)[N], Of of) {
  Vec powers[N];
  for (int i = 0; i < N; ++i) powers[i] = -of(x[i]);
  exp_each(powers);
  for (int i = 0; i < N; ++i) x[i] /= 1.f + powers[i];
}

// erfc is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.707106781f, t = 1.f / (1.f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Changes every `Stride`th vector of a tile's sums, four at a time. Sums has room for that.
template <int Stride, class Change>
INLINE void change_sums(float* sums, int rows, Change change) {
  for (float* at = sums; at < sums + rows * kPanel; at += 4 * Stride * kLanes) {
    Vec x[4];
    for (int i = 0; i < 4; ++i) x[i] = load(at + i * Stride * kLanes);
    change(x);
    for (int i = 0; i < 4; ++i) store(at + i * Stride * kLanes, x[i]);
  }
}

__attribute__((noinline)) void finish(const Matrix& matrix, const Fused& fused, int panel, float* sums, int rows,
                                      float* output) {
  if (matrix.bias)
    for (int i = 0; i < 2 * rows; ++i)
      store(sums + i * kLanes, load(sums + i * kLanes) + load(matrix.bias + panel * kPanel + i % 2 * kLanes));
  if (matrix.gated) change_sums<2>(sums, rows, [](auto& x) { times_sigmoid(x, [](Vec it) { return it; }); });
  if (fused.activation == kGelu) change_sums<1>(sums, rows, [](auto& x) { for (Vec& it : x) it = gelu(it); });
  if (fused.activation == kGeluTanh)
    change_sums<1>(sums, rows, [](auto& x) {
      times_sigmoid(x, [](Vec it) { return it * (1.59576912f + 0.0713548163f * it * it); });
    });

  const int width = matrix.gated ? kLanes : kPanel, first = panel * width;
  const int columns = std::min(width, matrix.outputs - first);
  output += first;
  for (int row = 0; row < rows; ++row, sums += kPanel, output += matrix.outputs) {
    if (matrix.gated) store(sums, load(sums) * load(sums + kLanes));
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes)
      store(output + column, fused.add ? load(output + column) + load(sums + column) : load(sums + column));
    for (; column < columns; ++column) output[column] = (fused.add ? output[column] : 0.f) + sums[column];
  }
}

// A layer norm is an RMS norm of the row less its mean, and then a bias.
void normalise(const Fused& fused, const float* row, int size, float* output) {
  if (!fused.norm_bias) return rms_norm(row, fused.norm, size, fused.epsilon, output);
  Vec totals{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) totals += load(row + i);
  float total = sum(totals);
  for (; i < size; ++i) total += row[i];
  for (i = 0; i < size; ++i) output[i] = row[i] - total / size;
  rms_norm(output, fused.norm, size, fused.epsilon, output);
  for (i = 0; i < size; ++i) output[i] += fused.norm_bias[i];
}

template <class Format>
void slab(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused) {
  const int depth = matrix.inputs, units = divide_up(depth, Format::kUnit);
  const int height = tile_height(rows), tiles = divide_up(rows, height);
  const size_t tile_words = size_t(height) * units * Format::kUnitWords, panel_bytes = Format::bytes(depth);
  const auto rows_of = [&](int tile) { return std::min(height, rows - tile * height); };

  static thread_local Scratch packing;
  float* const packed = packing.floats(tiles * tile_words);
  parallel(tiles, [&](int tile) {
    static thread_local Scratch normed;
    for (int i = 0; i < rows_of(tile); ++i) {
      const float* row = input + size_t(tile * height + i) * depth;
      if (fused.norm) {
        normalise(fused, row, depth, normed.floats(depth));
        row = normed.floats(depth);
      }
      Format::pack(row, depth, packed + tile * tile_words + i * Format::kUnitWords, rows_of(tile));
    }
  });

  const char* const weights = static_cast<const char*>(matrix.panels);
  const int panels = divide_up(matrix.outputs, matrix.gated ? kLanes : kPanel);
  if (tiles == 1) {
    const int threads = thread_count();
    const int tasks = std::min(panels, divide_up(panels, kStreams * threads) * threads);
    return parallel(tasks, [&](int task) {
      alignas(Vec) Sums sums[kStreams] = {};
      const int count = divide_up(panels - task, tasks);
      with_rows(rows, [&](auto n) {
        stream<n, Format>(packed, weights + task * panel_bytes, tasks * panel_bytes, count, depth, sums);
      });
      for (int i = 0; i < count; ++i) finish(matrix, fused, task + i * tasks, sums[i], rows, output);
    });
  }

  const int blocks = divide_up(tiles, std::max<int>(4, kBlockBytes / (tile_words * sizeof(float))));
  parallel(blocks * panels, [&](int task) {
    const int block = task / panels, index = task % panels;
    const int first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
    const char* const panel = weights + index * panel_bytes;
    // Each tile fetches its share of the next panel, so that memory is read while they compute.
    const int step = divide_up(Format::bytes(Format::kUnit), count);
    alignas(Vec) Sums sums = {};
    for (int tile = first; tile < first + count; ++tile) {
      const Prefetch ahead{panel + panel_bytes + (tile - first) * units * step, step};
      with_rows(rows_of(tile), [&](auto n) { multiply<n, Format>(packed + tile * tile_words, panel, depth, ahead, sums); });
      finish(matrix, fused, index, sums, rows_of(tile), output + size_t(tile) * height * matrix.outputs);
    }
  });
}

}  // namespace

void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += load(input + i) * load(input + i);
  float total = sum(squares);
  for (; i < size; ++i) total += input[i] * input[i];
  const float scale = 1.f / std::sqrt(total / size + epsilon);
  for (i = 0; i < size; ++i) output[i] = input[i] * scale * weight[i];
}

void linear(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused) {
  const auto run = [&](auto format) {
    for (int row = 0; row < rows; row += kSlabRows)
      slab<decltype(format)>(matrix, input + size_t(row) * matrix.inputs, std::min(kSlabRows, rows - row),
                             output + size_t(row) * matrix.outputs, fused);
  };
  if (matrix.dtype == kInt8) run(Int8s{});
  else with_type(matrix.dtype, [&](auto type) { run(Floats<decltype(type)>{}); });
}

int32_t qt_panel_width() { return kPanel; }

void qt_linear(const Matrix* matrix, const Fused* fused, const float* input, int32_t rows, float* output) {
  linear(*matrix, input, rows, output, fused ? *fused : Fused{});
}
