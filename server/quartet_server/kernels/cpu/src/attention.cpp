// Attention over pages, in place. The query heads that share a KV head are rows of one tile, and the tiles of a task
// take turns on each run of pages while it is in the L2 cache.
#include "attention.h"

#include <limits>

#include "kv.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kMostTiles = 6;         // in a task
constexpr int kRunBytes = 128 << 10;  // of keys or values

struct Task {
  int sequence, head, first, rows;  // `first` counts through the sequence's [queries][heads of the group]
};

struct Row {
  size_t token;
  int head;
  int begin, end;  // the tokens that it sees
};

// One tile's part of a task. Its tokens count from the task's first page.
struct Strip {
  int height, end;
  float *queries, *scores, *sums;  // [panels][height][kPanel] for each of the head's size, the pages, and the size again
};

// Turns a strip's scores into weights, and gives the reciprocal of each row's sum.
template <int Rows>
__attribute__((noinline)) void softmax(const Strip& strip, const Row* rows, float softcap, float* scales) {
  constexpr int kStride = Rows * kPanel, kTogether = Rows % 2 ? 2 : 4;
  const int pages = divide_up(strip.end, kPanel);
  float *const scores = strip.scores, *const end = scores + pages * kStride;
  if (softcap)
    for (float* at = scores; at < end; at += kLanes)
      store(at, softcap - 2 * softcap / (exp(load(at) * (2 / softcap)) + 1.f));
  Vec tops[Rows], totals[Rows];
  for (int row = 0; row < Rows; ++row) {
    const auto hide = [&](int i) { scores[i / kPanel * kStride + row * kPanel + i % kPanel] = -kInfinity; };
    for (int i = 0; i < rows[row].begin; ++i) hide(i);
    for (int i = rows[row].end; i < pages * kPanel; ++i) hide(i);
    tops[row] = splat(-kInfinity), totals[row] = Vec{};
  }
  for (const float* page = scores; page < end; page += kStride)
    for (int row = 0; row < Rows; ++row)
      tops[row] = max(tops[row], max(load(page + row * kPanel), load(page + row * kPanel + kLanes)));
  for (Vec& top : tops) top = splat(largest(top));
  for (float* page = scores; page < end; page += kStride)
#pragma GCC unroll 1
    for (int first = 0; first < 2 * Rows; first += kTogether) {
      Vec x[kTogether];
      for (int i = 0; i < kTogether; ++i) x[i] = load(page + (first + i) * kLanes) - tops[first / 2 + i / 2];
      exp_each(x);
      for (int i = 0; i < kTogether; ++i) store(page + (first + i) * kLanes, x[i]);
      for (int i = 0; i < kTogether; i += 2) totals[first / 2 + i / 2] += x[i] + x[i + 1];
    }
  for (int row = 0; row < Rows; ++row) scales[row] = 1 / sum(totals[row]);
}

template <class T>
Prefetch prefetch(const T* panel) {
  return {reinterpret_cast<const char*>(panel), kPanel * kPanel * sizeof(T)};
}

// Both products take the pages from `first` up to `last`, and fetch the next ones while they work.
template <int Rows, class T>
__attribute__((noinline)) void score(const Pages<T>& kv, const int32_t* table, int head, const Strip& strip, int first,
                                     int last) {
  const int pages = divide_up(strip.end, kPanel);
  for (int page = first; page < std::min(last, pages); ++page) {
    const Prefetch ahead = prefetch(page + 1 < pages ? kv.keys(table[page + 1], head) : kv.values(table[0], head, 0));
    product<Rows, false>(strip.queries, kv.keys(table[page], head), kv.pool.head_size, ahead,
                         strip.scores + page * Rows * kPanel);
  }
}

template <int Rows, class T>
__attribute__((noinline)) void mix(const Pages<T>& kv, const int32_t* table, int head, const Strip& strip, int first,
                                   int last) {
  const int pages = divide_up(strip.end, kPanel), whole = strip.end / kPanel;
  const T* const values = kv.values(0, head, 0);
  const size_t page_stride = kv.values(1, head, 0) - values;
  for (int panel = 0; panel < kv.value_panels(); ++panel) {
    const auto of = [&](int page) { return values + table[page] * page_stride + panel * kPanel * kPanel; };
    float* const sums = strip.sums + panel * Rows * kPanel;
    Tile<Rows> tile;
    tile.resume(sums);
    for (int page = first; page < std::min(last, whole); ++page)
      tile.add_block(strip.scores + page * Rows * kPanel, of(page), prefetch(of(std::min(page + 2, pages - 1))));
    tile.save(sums);
    // Slots past the end hold other requests' leftovers, and are not read even to be multiplied by zero.
    if (whole < pages && first <= whole && whole < last)
      add_rest<Rows>(strip.scores + whole * Rows * kPanel, of(whole), strip.end % kPanel, sums);
  }
}

template <class T>
void run(const Pages<T>& kv, const Batch& batch, const Attention& attention, const Task& task, const float* queries,
         int stride, float* output) {
  const int size = kv.pool.head_size, group = attention.heads / kv.pool.heads;
  const int start = batch.starts[task.sequence], length = batch.lengths[task.sequence];
  const int before = length - (batch.starts[task.sequence + 1] - start);
  Row rows[kMostTiles * kTileRows];
  int skipped = 0;
  for (int i = 0; i < task.rows; ++i) {
    const int query = (task.first + i) / group, end = attention.causal ? before + query + 1 : length;
    const int begin = attention.window ? std::max(0, end - attention.window) : 0;
    if (i == 0) skipped = begin / kPanel * kPanel;
    rows[i] = {size_t(start + query), task.head * group + (task.first + i) % group, begin - skipped, end - skipped};
  }
  const int32_t* const table = batch.tables + size_t(task.sequence) * batch.table_width + skipped / kPanel;
  const int pages = divide_up(rows[task.rows - 1].end, kPanel), width = kv.value_panels() * kPanel;

  static thread_local Scratch scratch;
  float* memory = scratch.floats(task.rows * (2 * width + size_t(pages) * kPanel));
  const int height = tile_height(task.rows), tiles = divide_up(task.rows, height);
  Strip strips[kMostTiles];
  for (int tile = 0; tile < tiles; ++tile) {
    const int n = std::min(height, task.rows - tile * height);
    const Row* const own = rows + tile * height;
    strips[tile] = {n, own[n - 1].end, memory, memory + 2 * n * width, memory + n * width};
    std::fill_n(memory, 2 * n * width, 0.f);
    for (int i = 0; i < n; ++i) pack_row(queries + own[i].token * stride + own[i].head * size, size, memory + i * kPanel, n);
    for (int i = 0; i < n * width; ++i) memory[i] *= attention.scale;
    memory += n * (2 * width + size_t(pages) * kPanel);
  }

  const int run_pages = std::max<int>(1, kRunBytes / (width * kPanel * sizeof(T)));
  const auto in_runs = [&](auto product) {
    for (int first = 0; first < pages; first += run_pages)
      for (int tile = 0; tile < tiles; ++tile)
        with_rows(strips[tile].height, [&](auto n) { product(n, strips[tile], first, first + run_pages); });
  };
  in_runs([&](auto n, const Strip& strip, int first, int last) { score<n>(kv, table, task.head, strip, first, last); });
  float scales[kMostTiles * kTileRows];
  for (int tile = 0; tile < tiles; ++tile)
    with_rows(strips[tile].height, [&](auto n) {
      softmax<n>(strips[tile], rows + tile * height, attention.softcap, scales + tile * height);
    });
  in_runs([&](auto n, const Strip& strip, int first, int last) { mix<n>(kv, table, task.head, strip, first, last); });

  for (int i = 0; i < task.rows; ++i) {
    const Strip& strip = strips[i / height];
    float* const to = output + (rows[i].token * attention.heads + rows[i].head) * size;
    for (int first = 0; first < size; first += kPanel) {
      const float* const sums = strip.sums + first * strip.height + i % height * kPanel;
      for (int d = 0; d < std::min(kPanel, size - first); ++d) to[first + d] = sums[d] * scales[i];
    }
  }
}

}  // namespace

void attend(const Pool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            int stride, float* output) {
  // Tasks are as tall as leaves each thread several.
  const int64_t all_rows = int64_t(batch.starts[batch.sequences]) * attention.heads;
  const int tallest = kTileRows * std::clamp<int64_t>(all_rows / (8 * kTileRows * thread_count()), 1, kMostTiles);
  std::vector<Task> tasks;
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int rows = (batch.starts[sequence + 1] - batch.starts[sequence]) * (attention.heads / pool.heads);
    const int height = rows > 2 * tallest ? tallest : divide_up(rows, std::max(1, divide_up(rows, tallest)));
    for (int head = 0; head < pool.heads; ++head)
      for (int first = 0; first < rows; first += height)
        tasks.push_back({sequence, head, first, std::min(height, rows - first)});
  }
  with_type(pool.dtype, [&](auto type) {
    const Pages<decltype(type)> kv{pool, layer};
    parallel(tasks.size(), [&](int i) { run(kv, batch, attention, tasks[i], queries, stride, output); });
  });
}

void qt_attend(const Pool* pool, int32_t layer, const Batch* batch, const Attention* attention, const float* queries,
               float* output) {
  attend(*pool, layer, *batch, *attention, queries, attention->heads * pool->head_size, output);
}
