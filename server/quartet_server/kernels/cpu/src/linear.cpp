#include "linear.h"

#include "int8.h"
#include "threads.h"

namespace {

constexpr int kSlabRows = 64 * kTileRows;  // packed at one time, which bounds the working memory
constexpr int kBlockBytes = 256 << 10;     // of packed inputs, to stay in the L2 cache while the panels pass

// A product of one tile waits for memory, and a core reads half as fast again from four places as from one.
constexpr int kStreams = 4, kStreamAheadBytes = 512;

// A format takes the depth in units, and says how a unit's inputs and weights are laid out.
template <class T>
struct Floats {
  static constexpr int kUnit = kPanel, kUnitWords = kPanel, kFetches = kPanel, kFetchBytes = kPanel * sizeof(T);
  static size_t bytes(int depth) { return size_t(depth) * kFetchBytes; }
  static void pack(const float* row, int depth, float* tile, int rows) { pack_row(row, depth, tile, rows); }
  template <int Rows>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch& ahead, float* sums) {
    Tile<Rows> tile;
    tile.resume(sums);
    tile.add(inputs, reinterpret_cast<const T*>(panel), depth, ahead);
    tile.save(sums);
  }
};

struct Int8s {
  static constexpr int kUnit = kGroup, kUnitWords = kGroupWords, kFetches = kGroup / 2;
  static constexpr int kFetchBytes = sizeof(Int8Group) / kFetches;
  static size_t bytes(int depth) { return divide_up(depth, kGroup) * sizeof(Int8Group); }
  static void pack(const float* row, int depth, float* tile, int rows) { pack_groups(row, depth, tile, rows); }
  template <int Rows>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch& ahead, float* sums) {
    for (int group = 0; group < divide_up(depth, kGroup); ++group)
      add_group<Rows>(inputs + group * Rows * kGroupWords, reinterpret_cast<const Int8Group*>(panel)[group], ahead, sums);
  }
};

using Sums = float[kTileRows * kPanel];

template <int Rows, class Format>
__attribute__((noinline)) void multiply(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
  std::fill_n(sums, Rows * kPanel, 0.f);
  Format::template add<Rows>(inputs, panel, depth, ahead, sums);
}

// The panels are `stride` bytes apart, and take turns unit by unit.
template <int Rows, class Format>
__attribute__((noinline)) void stream(const float* inputs, const char* panel, size_t stride, int panels, int depth,
                                      Sums* sums) {
  for (int i = 0; i < panels; ++i) std::fill_n(sums[i], Rows * kPanel, 0.f);
  for (; depth > 0; depth -= Format::kUnit, inputs += Rows * Format::kUnitWords, panel += Format::bytes(Format::kUnit))
    for (int i = 0; i < panels; ++i) {
      Prefetch ahead{panel + i * stride + std::max<int>(kStreamAheadBytes, Format::bytes(Format::kUnit)), Format::kFetchBytes};
      if (depth >= Format::kUnit) Format::template add<Rows>(inputs, panel + i * stride, Format::kUnit, ahead, sums[i]);
      else Format::template add<Rows>(inputs, panel + i * stride, depth, ahead, sums[i]);
    }
}

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.f + exp(-of)); }

// erfc is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.707106781f, t = 1.f / (1.f + 0.3275911f * z);
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

__attribute__((noinline)) void finish(const Matrix& matrix, const Fused& fused, int panel, const float* sums, int rows,
                                      float* output) {
  const int width = matrix.gated ? kLanes : kPanel, first = panel * width;
  const int columns = std::min(width, matrix.outputs - first);
  output += first;
  for (int row = 0; row < rows; ++row, sums += kPanel, output += matrix.outputs) {
    Vec halves[2] = {load(sums), load(sums + kLanes)};
    if (matrix.bias)
      for (int i : {0, 1}) halves[i] += load(matrix.bias + panel * kPanel + i * kLanes);
    if (matrix.gated) halves[0] = times_sigmoid(halves[0], halves[0]) * halves[1];
    if (fused.activation == kGelu)
      for (Vec& x : halves) x = gelu(x);
    if (fused.activation == kGeluTanh)
      for (Vec& x : halves) x = times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes)
      store(output + column, fused.add ? load(output + column) + halves[column / kLanes] : halves[column / kLanes]);
    for (; column < columns; ++column)
      output[column] = (fused.add ? output[column] : 0.f) + halves[column / kLanes][column % kLanes];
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
      alignas(Vec) Sums sums[kStreams];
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
    const int step = divide_up(Format::kFetchBytes, count);
    alignas(Vec) Sums sums;
    for (int tile = first; tile < first + count; ++tile) {
      const Prefetch ahead{panel + panel_bytes + (tile - first) * units * Format::kFetches * step, step};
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
