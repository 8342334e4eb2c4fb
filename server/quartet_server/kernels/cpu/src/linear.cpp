// A linear layer, with the norm before it and the bias, activation and residual sum after it.
//
// The rows are taken a slab at a time. A slab's rows are normalised and packed into tiles (see tile.h), every tile is
// multiplied by every panel, and each result is finished while it is still in the cache. How that work is shared among
// threads depends on what limits it:
//   - One tile, as in decoding, waits for the weights to come from memory. Each task streams a few panels.
//   - Many tiles, as in a prompt, wait for arithmetic. Each task takes one panel through a band of tiles.
#include "linear.h"

#include "int8.h"
#include "quantized.h"
#include "threads.h"

namespace {

constexpr int kSlabRows = 64 * kTileRows;  // rows that are packed at one time, which bounds the working memory
constexpr int kBandBytes = 256 << 10;      // packed inputs that stay in the L2 cache while the panels pass

// How many panels a task of one tile reads at once, and how far ahead it prefetches. Zen 3 (AVX2) reads half as fast
// again from four places as from one. Zen 4 (AVX-512) does the opposite.
constexpr int kStreams = kLanes == 16 ? 1 : 4;
constexpr int kStreamAheadBytes = kLanes == 16 ? 8192 : 512;

// A format says how weights of one type, and the inputs that go with them, are laid out and multiplied:
//   kUnit         is how many steps of the depth it takes at a time,
//   kUnitWords    is the size of one row's packed inputs for a unit, in 32-bit words,
//   bytes(depth)  is the size of a panel,
//   pack          copies one row into a tile's packed inputs, and
//   add           multiplies those by a panel, as `product` does.
template <class T>
struct FloatFormat {
  static constexpr int kUnit = kPanel;
  static constexpr int kUnitWords = kPanel;

  static constexpr size_t bytes(int depth) { return size_t(depth) * kPanel * sizeof(T); }
  static void pack(const float* row, int depth, float* packed, int rows) { pack_row(row, depth, packed, rows); }

  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    product<Rows, Resume>(inputs, reinterpret_cast<const T*>(panel), depth, ahead, sums);
  }
};

struct Int8Format {
  static constexpr int kUnit = kGroup;
  static constexpr int kUnitWords = kGroupWords;

  static constexpr size_t bytes(int depth) { return divide_up(depth, kGroup) * sizeof(Int8Group); }
  static void pack(const float* row, int depth, float* packed, int rows) { pack_groups(row, depth, packed, rows); }

  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    if (!Resume)
      for (int i = 0; i < 2 * Rows; ++i) store(sums + i * kLanes, Vec{});
    const Int8Group* const groups = reinterpret_cast<const Int8Group*>(panel);
    for (int group = 0; group < divide_up(depth, kGroup); ++group) {
      add_group<Rows>(inputs + group * Rows * kGroupWords, groups[group], ahead, sums);
      ahead.next += ahead.step;
    }
  }
};

// A tile's sums, with its rows rounded up to a multiple of four for `change_sums`.
using TileSums = float[divide_up(kTileRows, 4) * 4 * kPanel];

// Multiplies one tile by one panel, replacing `sums`.
template <int Rows, class Format>
__attribute__((noinline)) void multiply(const float* inputs, const char* panel, int depth, Prefetch ahead,
                                        float* sums) {
  Format::template add<Rows, false>(inputs, panel, depth, ahead, sums);
}

// Multiplies one tile by several panels, adding to `sums`. They are `stride` bytes apart, and take turns unit by unit.
template <int Rows, class Format>
__attribute__((noinline)) void stream(const float* inputs, const char* first_panel, size_t stride, int panels,
                                      int depth, TileSums* sums) {
  while (depth > 0) {
    for (int i = 0; i < panels; ++i) {
      const Prefetch ahead{first_panel + i * stride + kStreamAheadBytes, 0};
      if (depth >= Format::kUnit)  // a whole unit has a call of its own, so that its depth is a constant
        Format::template add<Rows, true>(inputs, first_panel + i * stride, Format::kUnit, ahead, sums[i]);
      else
        Format::template add<Rows, true>(inputs, first_panel + i * stride, depth, ahead, sums[i]);
    }
    depth -= Format::kUnit;
    inputs += Rows * Format::kUnitWords;
    first_panel += Format::bytes(Format::kUnit);
  }
}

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

// Changes every `Stride`th vector of a tile's sums, four at a time. TileSums has room for that.
template <int Stride, class Change>
INLINE void change_sums(float* sums, int rows, Change change) {
  for (float* first = sums; first < sums + rows * kPanel; first += 4 * Stride * kLanes) {
    Vec vectors[4];
    for (int i = 0; i < 4; ++i) vectors[i] = load(first + i * Stride * kLanes);
    change(vectors);
    for (int i = 0; i < 4; ++i) store(first + i * Stride * kLanes, vectors[i]);
  }
}

// Applies the bias and the activation to a tile's sums, and writes them to the panel's columns of the output.
__attribute__((noinline)) void finish(const Matrix& matrix, const Fused& fused, int panel, float* sums, int rows,
                                      float* output) {
  if (matrix.bias)
    for (int i = 0; i < 2 * rows; ++i)
      store(sums + i * kLanes, load(sums + i * kLanes) + load(matrix.bias + panel * kPanel + i % 2 * kLanes));
  if (matrix.gated)  // SiLU, on the gate, which is every other vector
    change_sums<2>(sums, rows, [](auto& vectors) { times_sigmoid(vectors, [](Vec x) { return x; }); });
  if (fused.activation == kGelu)
    change_sums<1>(sums, rows, [](auto& vectors) {
      for (Vec& x : vectors) x = gelu(x);
    });
  if (fused.activation == kGeluPytorchTanh)
    change_sums<1>(sums, rows, [](auto& vectors) {
      times_sigmoid(vectors, [](Vec x) { return x * (1.59576912f + 0.0713548163f * x * x); });
    });

  const int width = matrix.gated ? kLanes : kPanel;
  const int first_column = panel * width;
  const int columns = std::min(width, matrix.outputs - first_column);
  output += first_column;
  for (int row = 0; row < rows; ++row) {
    if (matrix.gated) store(sums, load(sums) * load(sums + kLanes));
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes)
      store(output + column, fused.add ? load(output + column) + load(sums + column) : load(sums + column));
    for (; column < columns; ++column) output[column] = (fused.add ? output[column] : 0.f) + sums[column];
    sums += kPanel;
    output += matrix.row_width;
  }
}

// Applies the fused norm to one row. A layer norm is an RMS norm of the row less its mean, and then a bias.
void normalise(const Fused& fused, const float* row, int size, float* output) {
  if (!fused.norm_bias) return rms_norm(row, fused.norm, size, fused.epsilon, output);
  Vec totals{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) totals += load(row + i);
  float total = sum_of_lanes(totals);
  for (; i < size; ++i) total += row[i];
  for (i = 0; i < size; ++i) output[i] = row[i] - total / size;
  rms_norm(output, fused.norm, size, fused.epsilon, output);
  for (i = 0; i < size; ++i) output[i] += fused.norm_bias[i];
}

// Multiplies packed tiles by quantised weights. Each task takes one panel through a band of tiles, and widens each
// stretch of it once, into memory that stays in the L1 cache.
void multiply_quantized(const Matrix& matrix, const float* packed, size_t tile_words, int rows, float* output,
                        const Fused& fused) {
  constexpr int kStretch = 128;
  constexpr int kBandTiles = 12;
  const int height = tile_height(rows);
  const int tiles = divide_up(rows, height);
  const int bands = divide_up(tiles, kBandTiles);
  const int panels = divide_up(matrix.outputs, matrix.gated ? kLanes : kPanel);
  parallel(bands * panels, [&](int task) {
    const int panel = task % panels;
    const int first_tile = tiles * (task / panels) / bands;
    const int end_tile = tiles * (task / panels + 1) / bands;
    alignas(Vec) float weights[kStretch * kPanel];
    alignas(Vec) TileSums sums[kBandTiles];
    std::memset(sums, 0, (end_tile - first_tile) * sizeof(TileSums));
    for (int first = 0; first < matrix.inputs; first += kStretch) {
      const int depth = std::min(kStretch, matrix.inputs - first);
      widen_stretch(matrix, panel, first, first + depth, weights);
      for (int tile = first_tile; tile < end_tile; ++tile)
        with_rows(std::min(height, rows - tile * height), [&](auto tile_rows) {
          stream<tile_rows, FloatFormat<Float32>>(packed + tile * tile_words + first * tile_rows,
                                                  reinterpret_cast<const char*>(weights), 0, 1, depth,
                                                  sums + tile - first_tile);
        });
    }
    for (int tile = first_tile; tile < end_tile; ++tile)
      finish(matrix, fused, panel, sums[tile - first_tile], std::min(height, rows - tile * height),
             output + size_t(tile) * height * matrix.row_width);
  });
}

template <class Format>
void multiply_slab(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused) {
  const int depth = matrix.inputs;
  const int units = divide_up(depth, Format::kUnit);
  const int height = tile_height(rows);
  const int tiles = divide_up(rows, height);
  const size_t tile_words = size_t(height) * units * Format::kUnitWords;
  const size_t panel_bytes = Format::bytes(depth);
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

  if (matrix.quantization) return multiply_quantized(matrix, packed, tile_words, rows, output, fused);

  const char* const weights = static_cast<const char*>(matrix.panels);
  const int panels = divide_up(matrix.outputs, matrix.gated ? kLanes : kPanel);
  if (tiles == 1) {
    // A task takes up to kStreams panels, `tasks` apart. So a thread's successive tasks read on where the last stopped.
    const int threads = thread_count();
    const int tasks = std::min(panels, divide_up(panels, kStreams * threads) * threads);
    return parallel(tasks, [&](int task) {
      alignas(Vec) TileSums sums[kStreams] = {};
      const int streams = divide_up(panels - task, tasks);
      with_rows(rows, [&](auto tile_rows) {
        stream<tile_rows, Format>(packed, weights + task * panel_bytes, tasks * panel_bytes, streams, depth, sums);
      });
      for (int i = 0; i < streams; ++i) finish(matrix, fused, task + i * tasks, sums[i], rows, output);
    });
  }

  const int bands = divide_up(tiles, std::max<int>(4, kBandBytes / (tile_words * sizeof(float))));
  parallel(bands * panels, [&](int task) {
    const int band = task / panels;
    const int panel_index = task % panels;
    const int first_tile = tiles * band / bands;
    const int band_tiles = tiles * (band + 1) / bands - first_tile;
    const char* const panel = weights + panel_index * panel_bytes;
    // Each tile fetches its share of the next panel, so that memory is read while they compute.
    const int step = divide_up(Format::bytes(Format::kUnit), band_tiles);
    alignas(Vec) TileSums sums = {};
    for (int tile = first_tile; tile < first_tile + band_tiles; ++tile) {
      const Prefetch ahead{panel + panel_bytes + (tile - first_tile) * units * step, step};
      with_rows(rows_of(tile), [&](auto tile_rows) {
        multiply<tile_rows, Format>(packed + tile * tile_words, panel, depth, ahead, sums);
      });
      finish(matrix, fused, panel_index, sums, rows_of(tile), output + size_t(tile) * height * matrix.row_width);
    }
  });
}

}  // namespace

void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += load(input + i) * load(input + i);
  float total = sum_of_lanes(squares);
  for (; i < size; ++i) total += input[i] * input[i];
  const float scale = 1.f / std::sqrt(total / size + epsilon);
  for (i = 0; i < size; ++i) output[i] = input[i] * scale * weight[i];
}

void linear(const Matrix& matrix, const float* input, int rows, float* output, const Fused& fused) {
  const auto in_slabs = [&](auto format) {
    for (int row = 0; row < rows; row += kSlabRows)
      multiply_slab<decltype(format)>(matrix, input + size_t(row) * matrix.inputs, std::min(kSlabRows, rows - row),
                                      output + size_t(row) * matrix.row_width, fused);
  };
  if (matrix.quantization) in_slabs(FloatFormat<Float32>{});
  else if (matrix.dtype == kInt8) in_slabs(Int8Format{});
  else with_type(matrix.dtype, [&](auto type) { in_slabs(FloatFormat<decltype(type)>{}); });
  if (matrix.next) linear(*matrix.next, input, rows, output + matrix.outputs, fused);
}

const char* qt_header_digest() { return HEADER_DIGEST; }

int32_t qt_panel_width() { return kPanel; }

void qt_linear(const Matrix* matrix, const Fused* fused, const float* input, int32_t rows, float* output) {
  linear(*matrix, input, rows, output, fused ? *fused : Fused{});
}

void qt_grouped_linear(const Matrix* matrices, int32_t count, const int32_t* ends, const float* input, float* output) {
  for (int index = 0, start = 0; index < count; start = ends[index++]) {
    const Matrix& matrix = matrices[index];
    linear(matrix, input + size_t(start) * matrix.inputs, ends[index] - start,
           output + size_t(start) * matrix.row_width, Fused{});
  }
}
