// Linear layers, with the norm before them and the bias, activation and residual sum after them.
//
// The rows are taken a slab at a time. A slab's rows are normalised and packed into tiles (see tile.h), every tile is
// multiplied by every panel, and each result is finished while it is still in the cache. How that work is shared among
// threads depends on what limits it:
//   - One tile, as in decoding, waits for the weights to come from memory. Each task streams a few panels.
//   - Many tiles, as in a prompt, wait for arithmetic. Each task takes one panel through a band of tiles.
//
// A slab may hold the rows of several products, as those of a layer's experts. method.h leads to the arithmetic.
#include "linear.h"

#include <deque>

#include "activations.h"
#include "method.h"
#include "threads.h"

namespace {

constexpr int kSlabRows = 64 * kTileRows;  // rows that are packed at one time, which bounds the working memory
constexpr int kBandBytes = 256 << 10;      // packed inputs that stay in the L2 cache while the panels pass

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

Method method_of(const Matrix& matrix) {
  if (!matrix.quantization) return plain_method(matrix);
  return matrix.quantization->narrow_block ? narrow_method(matrix) : widening_method();
}

// The jobs that are run together.
class Slab {
 public:
  int rows() const { return rows_; }

  // The product is a part of one with `all_rows`, from row `first` on.
  void add(const Product& product, const Fused& fused, int first, int all_rows) {
    rows_ += product.rows;
    float* output = product.output;
    for (const Matrix* matrix = product.matrix; matrix; matrix = matrix->next) {
      const Method method = method_of(*matrix);
      const int height = tile_height(product.rows);
      const size_t tile_words = size_t(height) * divide_up(matrix->inputs, method.packing.unit) * method.packing.words;
      const Job job{*matrix, fused, product.rows, height, tile_words, nullptr, output,
                    plan_terms(*matrix, all_rows, first, product.rows)};
      Entry entry{job, method, product, divide_up(product.rows, height)};
      if (matrix != product.matrix && packs_alike(entries_.back().method.packing, method.packing)) {
        entry.first_word = entries_.back().first_word;
      } else {
        entry.first_word = words_;
        words_ += entry.tiles * tile_words;
        tiles_ += entry.tiles;
      }
      tasks_ += entry.plan_tasks();
      if (job.terms) shrinks_ += job.terms->tasks();
      entry.end_shrink = shrinks_;
      entry.end_tile = tiles_;
      entry.end_task = tasks_;
      entries_.push_back(entry);
      output += matrix->outputs;
    }
  }

  // Runs the jobs, and empties the slab.
  void run() {
    float* const packed = packed_.floats(words_);
    for (Entry& entry : entries_) entry.job.packed = packed + entry.first_word;
    parallel(tiles_ + shrinks_, [&](int tile) {
      if (tile >= tiles_) {
        const Entry& entry = owner(&Entry::end_shrink, tile - tiles_);
        const int task = entry.job.terms->tasks() - (entry.end_shrink - (tile - tiles_));
        return entry.job.terms->shrink(task, entry.job.matrix, entry.job.fused, entry.product.input);
      }
      const Entry& entry = owner(&Entry::end_tile, tile);
      entry.pack(tile - (entry.end_tile - entry.tiles), packed + entry.first_word);
    });
    parallel(tasks_, [&](int task) {
      const Entry& entry = owner(&Entry::end_task, task);
      entry.method.multiply(entry.job, entry.share(task - (entry.end_task - entry.tasks)));
    });
    entries_.clear();
    rows_ = tiles_ = shrinks_ = tasks_ = 0;
    words_ = used_terms_ = 0;
  }

 private:
  struct Entry {
    Job job;
    Method method;
    Product product;
    int tiles;
    int panels = 0;
    int bands = 0;
    int tasks = 0;
    size_t first_word = 0;
    int end_tile = 0;  // These three count through the slab.
    int end_shrink = 0;
    int end_task = 0;

    int plan_tasks() {
      panels = divide_up(job.matrix.outputs, job.matrix.gated ? kLanes : kPanel);
      const int fitting_tiles = std::max<int>(4, kBandBytes / (job.tile_words * sizeof(float)));
      bands = divide_up(tiles, std::min(fitting_tiles, method.most_tiles));
      const int threads = thread_count();
      return tasks = tiles > 1 ? bands * panels : std::min(panels, divide_up(panels, kStreams * threads) * threads);
    }

    // With one tile, a task's panels are `tasks` apart. So a thread's successive tasks read on where the last stopped.
    Share share(int task) const {
      if (tiles == 1) return {task, tasks, divide_up(panels - task, tasks), 0, 1};
      const int band = task / panels;
      const int first_tile = tiles * band / bands;
      return {task % panels, 0, 1, first_tile, tiles * (band + 1) / bands - first_tile};
    }

    void pack(int tile, float* packed) const {
      static thread_local Scratch normed;
      const Packing& packing = method.packing;
      const int depth = job.matrix.inputs;
      for (int i = 0; i < job.rows_of(tile); ++i) {
        const int index = tile * job.height + i;
        const float* row = product.input + size_t(product.row_ids ? product.row_ids[index] : index) * depth;
        if (job.fused.norm) {
          normalise(job.fused, row, depth, normed.floats(depth));
          row = normed.floats(depth);
        }
        packing.pack(row, depth, packing.centre, packed + tile * job.tile_words + i * packing.words, job.rows_of(tile));
      }
    }
  };

  Terms* plan_terms(const Matrix& matrix, int all_rows, int first, int rows) {
    if (matrix.site < 0 || !has_adapters()) return nullptr;
    if (used_terms_ == terms_.size()) terms_.emplace_back();
    return terms_[used_terms_].plan(matrix, all_rows, first, rows) ? &terms_[used_terms_++] : nullptr;
  }

  static bool packs_alike(const Packing& a, const Packing& b) { return a.pack == b.pack && a.centre == b.centre; }

  const Entry& owner(int Entry::*end, int index) const {
    const auto ends_before = [&](const Entry& entry) { return entry.*end <= index; };
    return *std::partition_point(entries_.begin(), entries_.end(), ends_before);
  }

  std::vector<Entry> entries_;
  Scratch packed_;
  std::deque<Terms> terms_;  // They are kept for their memory.
  size_t used_terms_ = 0;
  int shrinks_ = 0;
  int rows_ = 0;
  int tiles_ = 0;
  int tasks_ = 0;
  size_t words_ = 0;
};

}  // namespace

void Job::fetch_output(int panel, int tile) const {
  const int width = matrix.gated ? kLanes : kPanel;
  const float* first = output + size_t(tile) * height * matrix.row_width + panel * width;
  for (int row = 0; row < rows_of(tile); ++row, first += matrix.row_width)
    for (int column = 0; column < width; column += kCacheLineBytes / sizeof(float)) __builtin_prefetch(first + column);
  if (terms) terms->fetch(panel, tile * height, rows_of(tile));
}

void Job::finish(int panel, int tile, float* sums) const {
  const int count = rows_of(tile);
  if (terms) terms->expand(panel, tile * height, count, sums);
  if (matrix.bias)
    for (int i = 0; i < 2 * count; ++i)
      store(sums + i * kLanes, load(sums + i * kLanes) + load(matrix.bias + panel * kPanel + i % 2 * kLanes));
  if (matrix.gated)  // the gate is every other vector
    change_sums<2>(sums, count, [](auto& vectors) { activate(kSilu, vectors); });
  if (fused.activation != kIdentity)
    change_sums<1>(sums, count, [&](auto& vectors) { activate(fused.activation, vectors); });

  const int width = matrix.gated ? kLanes : kPanel;
  const int first_column = panel * width;
  const int columns = std::min(width, matrix.outputs - first_column);
  const bool add = fused.add;
  float* to = output + size_t(tile) * height * matrix.row_width + first_column;
  for (int row = 0; row < count; ++row) {
    if (matrix.gated) store(sums, load(sums) * load(sums + kLanes));
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes)
      store(to + column, add ? load(to + column) + load(sums + column) : load(sums + column));
    for (; column < columns; ++column) to[column] = (add ? to[column] : 0.f) + sums[column];
    sums += kPanel;
    to += matrix.row_width;
  }
}

// A layer norm is an RMS norm of the row less its mean, and then a bias.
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

void rms_norm(const float* input, const float* weight, int size, float epsilon, float* output) {
  const float scale = 1.f / std::sqrt(sum_of_squares(input, size) / size + epsilon);
  for (int i = 0; i < size; ++i) output[i] = input[i] * scale * weight[i];
}

void multiply_all(const Product* products, int count, const Fused& fused) {
  static thread_local Slab slab;
  for (const Product* product = products; product < products + count; ++product)
    for (int first = 0; first < product->rows; first += kSlabRows) {
      Product part = *product;
      part.rows = std::min(kSlabRows, product->rows - first);
      part.output += size_t(first) * part.matrix->row_width;
      if (part.row_ids) part.row_ids += first;
      else part.input += size_t(first) * part.matrix->inputs;
      if (slab.rows() + part.rows > kSlabRows) slab.run();
      slab.add(part, fused, first, product->rows);
    }
  slab.run();
}

const char* qt_header_digest() { return HEADER_DIGEST; }

int32_t qt_panel_width() { return kPanel; }

void qt_linear(const Matrix* matrix, const Fused* fused, const float* input, int32_t rows, float* output) {
  linear(*matrix, input, rows, output, fused ? *fused : Fused{});
}

void qt_grouped_linear(const Matrix* matrices, int32_t count, const int32_t* ends, const float* input, float* output) {
  std::vector<Product> products;
  for (int index = 0, start = 0; index < count; start = ends[index++]) {
    const Matrix& matrix = matrices[index];
    products.push_back({&matrix, input + size_t(start) * matrix.inputs, nullptr, ends[index] - start,
                        output + size_t(start) * matrix.row_width});
  }
  multiply_all(products.data(), count, Fused{});
}
