#include "linear.h"

#include "threads.h"
#include "tile.h"

namespace {

constexpr int kSlabRows = 64 * kTileRows;  // packed at one time, which bounds the working memory
constexpr int kBlockBytes = 256 << 10;     // of packed inputs, to stay in the L2 cache while the panels pass
constexpr int kStreamBytes = 4096;         // how far ahead a product that only reads each panel once prefetches

template <int Rows, class T>
__attribute__((noinline)) void multiply(const float* inputs, const T* panel, int depth, Prefetch ahead, float* sums) {
  Tile<Rows> tile;
  tile.add(inputs, panel, depth, ahead);
  tile.save(sums);
}

void finish(const Matrix& matrix, int panel, const float* sums, int rows, float* output, bool add) {
  const int width = matrix.gated ? kLanes : kPanel, first = panel * width;
  const int columns = std::min(width, matrix.outputs - first);
  output += first;
  for (int row = 0; row < rows; ++row, sums += kPanel, output += matrix.outputs) {
    Vec halves[2] = {load(sums), load(sums + kLanes)};
    if (matrix.bias)
      for (int i : {0, 1}) halves[i] += load(matrix.bias + panel * kPanel + i * kLanes);
    if (matrix.gated) halves[0] = halves[0] / (1.f + exp(-halves[0])) * halves[1];
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes)
      store(output + column, add ? load(output + column) + halves[column / kLanes] : halves[column / kLanes]);
    for (; column < columns; ++column)
      output[column] = (add ? output[column] : 0.f) + halves[column / kLanes][column % kLanes];
  }
}

template <class T>
void slab(const Matrix& matrix, const float* input, int rows, float* output, Fused fused) {
  const int depth = matrix.inputs, padded = divide_up(depth, kPanel) * kPanel;
  const int height = tile_height(rows), tiles = divide_up(rows, height);
  const auto rows_of = [&](int tile) { return std::min(height, rows - tile * height); };

  static thread_local Scratch packing;
  float* const packed = packing.floats(size_t(rows) * padded);
  parallel(tiles, [&](int tile) {
    static thread_local Scratch normed;
    for (int i = 0; i < rows_of(tile); ++i) {
      const float* row = input + size_t(tile * height + i) * depth;
      if (fused.norm) {
        rms_norm(row, fused.norm, depth, fused.epsilon, normed.floats(depth));
        row = normed.floats(depth);
      }
      pack_row(row, depth, packed + size_t(tile) * height * padded + i * kPanel, rows_of(tile));
    }
  });

  const int panels = divide_up(matrix.outputs, matrix.gated ? kLanes : kPanel);
  const int blocks = divide_up(tiles, std::max(4, kBlockBytes / (height * padded * 4)));
  const int row_bytes = kPanel * sizeof(T);
  parallel(blocks * panels, [&](int task) {
    const int block = task / panels, index = task % panels;
    const int first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
    const T* const panel = static_cast<const T*>(matrix.panels) + size_t(index) * depth * kPanel;
    // With several tiles, each fetches its share of the next panel, so that memory is read while they compute.
    const int step = divide_up(row_bytes, count);
    const char* const ahead = reinterpret_cast<const char*>(panel) + (count == 1 ? kStreamBytes : depth * row_bytes);
    alignas(Vec) float sums[kTileRows * kPanel];
    for (int tile = first; tile < first + count; ++tile) {
      const Prefetch prefetch{ahead + (tile - first) * depth * step, step};
      with_rows(rows_of(tile), [&](auto n) {
        multiply<n>(packed + size_t(tile) * height * padded, panel, depth, prefetch, sums);
      });
      finish(matrix, index, sums, rows_of(tile), output + size_t(tile) * height * matrix.outputs, fused.add);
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

void linear(const Matrix& matrix, const float* input, int rows, float* output, Fused fused) {
  with_type(matrix.dtype, [&](auto type) {
    for (int row = 0; row < rows; row += kSlabRows)
      slab<decltype(type)>(matrix, input + size_t(row) * matrix.inputs, std::min(kSlabRows, rows - row),
                           output + size_t(row) * matrix.outputs, fused);
  });
}

int32_t qt_panel_width() { return kPanel; }

void qt_linear(const Matrix* matrix, const float* input, int32_t rows, float* output) {
  linear(*matrix, input, rows, output);
}
