// Paged attention. It reads keys and values where they lie in the pool, through each sequence's table of pages.
//
// Both of its products use the tile of tile.h, because a page is already a panel (see kv.h):
//   1. `score` multiplies the queries by each page of keys. The depth is the head's size, and the columns are tokens.
//   2. `softmax` masks the scores and turns them into weights, in place.
//   3. `mix` multiplies the weights by the pages of values. The depth is tokens, and the columns are the head's size.
//
// A row here is one query head of one token. The query heads that share a KV head are rows of the same tiles, so that
// KV head is read once for all of them. A task is a few such tiles of one sequence. Its tiles take turns on each run of
// pages while that run is in the L2 cache.
#include "attention.h"

#include <limits>

#include "kv.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kMostTiles = 6;         // in a task
constexpr int kRunBytes = 128 << 10;  // the keys or the values in a run of pages
constexpr int kTasksPerThread = 8;    // what to aim for, so that the threads finish together

struct Task {
  int sequence;
  int kv_head;
  int first_row;  // counts through the sequence's [queries][query heads of this KV head]
  int rows;
};

// In these two structs, tokens count from the task's first page. A sliding window skips the pages before that one.

struct Row {
  size_t batch_row;
  int head;
  int begin;  // The row sees the tokens from `begin` up to `end`.
  int end;
  float sink;  // a score that has no value, or -infinity
};

// The working memory of one of a task's tiles.
struct Strip {
  int height;
  int end;         // No row of the tile sees a token from this one on.
  float* queries;  // [head_size / kPanel][height][kPanel]
  float* scores;   // [pages][height][kPanel]
  float* sums;     // [head_size / kPanel][height][kPanel]
};

// Turns a strip's scores into weights that are not yet normalised. `scales` gets the reciprocal of each row's sum.
template <int Rows>
__attribute__((noinline)) void softmax(const Strip& strip, const Row* rows, float softcap, float* scales) {
  constexpr int kPageFloats = Rows * kPanel;
  constexpr int kTogether = Rows % 2 ? 2 : 4;  // vectors for one `exp_each`: those of one row, or of two
  const int pages = divide_up(strip.end, kPanel);
  float* const scores = strip.scores;
  float* const end = scores + pages * kPageFloats;
  if (softcap)  // softcap * tanh(score / softcap)
    for (float* at = scores; at < end; at += kLanes)
      store(at, softcap - 2 * softcap / (exp(load(at) * (2 / softcap)) + 1.f));

  Vec tops[Rows];
  Vec totals[Rows];
  for (int row = 0; row < Rows; ++row) {
    const auto mask = [&](int token) {
      scores[token / kPanel * kPageFloats + row * kPanel + token % kPanel] = -kInfinity;
    };
    for (int token = 0; token < rows[row].begin; ++token) mask(token);
    for (int token = rows[row].end; token < pages * kPanel; ++token) mask(token);
    tops[row] = splat(rows[row].sink);
    totals[row] = Vec{};
  }

  // Each row's top score is subtracted from all of its scores, so that no power overflows.
  for (const float* page = scores; page < end; page += kPageFloats)
    for (int row = 0; row < Rows; ++row)
      tops[row] = max(tops[row], max(load(page + row * kPanel), load(page + row * kPanel + kLanes)));
  for (Vec& top : tops) top = splat(largest_lane(top));

  for (float* page = scores; page < end; page += kPageFloats)
#pragma GCC unroll 1
    for (int first = 0; first < 2 * Rows; first += kTogether) {
      Vec weights[kTogether];
      for (int i = 0; i < kTogether; ++i) weights[i] = load(page + (first + i) * kLanes) - tops[first / 2 + i / 2];
      exp_each(weights);
      for (int i = 0; i < kTogether; ++i) store(page + (first + i) * kLanes, weights[i]);
      for (int i = 0; i < kTogether; i += 2) totals[first / 2 + i / 2] += weights[i] + weights[i + 1];
    }
  for (int row = 0; row < Rows; ++row) {
    const float sink_weight = rows[row].sink == -kInfinity ? 0.f : std::exp(rows[row].sink - tops[row][0]);
    scales[row] = 1 / (sum_of_lanes(totals[row]) + sink_weight);
  }
}

template <class T>
Prefetch prefetch(const T* panel) {
  return {reinterpret_cast<const char*>(panel), kPanel * kPanel * sizeof(T)};
}

// Scores the pages from `first_page` up to `end_page`. It fetches the next keys ahead, and then the first values.
template <int Rows, class T>
__attribute__((noinline)) void score(const LayerPages<T>& kv, const int32_t* table, int kv_head, const Strip& strip,
                                     int first_page, int end_page) {
  const int pages = divide_up(strip.end, kPanel);
  for (int page = first_page; page < std::min(end_page, pages); ++page) {
    const Prefetch ahead =
        prefetch(page + 1 < pages ? kv.keys(table[page + 1], kv_head) : kv.values(table[0], kv_head, 0));
    product<Rows, false>(strip.queries, kv.keys(table[page], kv_head), kv.pool.head_size, ahead,
                         strip.scores + page * Rows * kPanel);
  }
}

// Adds the weighted values of the pages from `first_page` up to `end_page` to the sums, fetching two pages ahead.
template <int Rows, class T>
__attribute__((noinline)) void mix(const LayerPages<T>& kv, const int32_t* table, int kv_head, const Strip& strip,
                                   int first_page, int end_page) {
  const int pages = divide_up(strip.end, kPanel);
  const int full_pages = strip.end / kPanel;
  const T* const values = kv.values(0, kv_head, 0);
  const size_t page_stride = kv.pool.page_stride;
  for (int panel = 0; panel < kv.value_panels(); ++panel) {
    const auto values_of = [&](int page) { return values + table[page] * page_stride + panel * kPanel * kPanel; };
    float* const sums = strip.sums + panel * Rows * kPanel;
    Tile<Rows> tile;
    tile.resume(sums);
    for (int page = first_page; page < std::min(end_page, full_pages); ++page)
      tile.add_block(strip.scores + page * Rows * kPanel, values_of(page),
                     prefetch(values_of(std::min(page + 2, pages - 1))));
    tile.save(sums);
    // Slots past the end hold other requests' leftovers, and are not read even to be multiplied by zero.
    if (full_pages < pages && first_page <= full_pages && full_pages < end_page)
      add_partial_block<Rows>(strip.scores + full_pages * Rows * kPanel, values_of(full_pages), strip.end % kPanel,
                              sums);
  }
}

template <class T>
void run_task(const LayerPages<T>& kv, const Batch& batch, const Attention& attention, const Task& task,
              const float* queries, int stride, float* output) {
  const int head_size = kv.pool.head_size;
  const int group = attention.heads / kv.pool.heads;  // the query heads that share a KV head
  const int start = batch.starts[task.sequence];
  const int length = batch.lengths[task.sequence];
  const int earlier_tokens = length - (batch.starts[task.sequence + 1] - start);

  // Find which tokens each row sees.
  Row rows[kMostTiles * kTileRows];
  int skipped_tokens = 0;
  for (int i = 0; i < task.rows; ++i) {
    const int query = (task.first_row + i) / group;
    const int position = std::max(0, earlier_tokens + query);  // in cross-attention, rows may outnumber tokens
    const int end = attention.causal ? position + 1 : length;
    const int begin = std::max(attention.window ? std::max(0, position + 1 - attention.window) : 0,
                               attention.chunk ? position / attention.chunk * attention.chunk : 0);
    const int head = task.kv_head * group + (task.first_row + i) % group;
    if (i == 0) skipped_tokens = begin / kPanel * kPanel;
    rows[i] = {size_t(start + query), head, begin - skipped_tokens, end - skipped_tokens,
               attention.sinks ? attention.sinks[head] : -kInfinity};
  }
  const int32_t* const table = batch.tables + size_t(task.sequence) * batch.table_width + skipped_tokens / kPanel;
  const int pages = divide_up(rows[task.rows - 1].end, kPanel);
  const int padded_size = kv.value_panels() * kPanel;

  // Give each tile a strip, which holds its scaled queries, its sums and its scores, in that order.
  static thread_local Scratch scratch;
  float* memory = scratch.floats(task.rows * (2 * padded_size + size_t(pages) * kPanel));
  const int height = tile_height(task.rows);
  const int tiles = divide_up(task.rows, height);
  Strip strips[kMostTiles];
  for (int tile = 0; tile < tiles; ++tile) {
    const int count = std::min(height, task.rows - tile * height);
    const Row* const tile_rows = rows + tile * height;
    strips[tile] = {count, tile_rows[count - 1].end, memory, memory + 2 * count * padded_size,
                    memory + count * padded_size};
    std::fill_n(memory, 2 * count * padded_size, 0.f);
    for (int i = 0; i < count; ++i)
      pack_row(queries + tile_rows[i].batch_row * stride + tile_rows[i].head * head_size, head_size,
               memory + i * kPanel, count);
    for (int i = 0; i < count * padded_size; ++i) memory[i] *= attention.scale;
    memory += count * (2 * padded_size + size_t(pages) * kPanel);
  }

  // Score, weigh and mix.
  const int run_pages = std::max<int>(1, kRunBytes / (padded_size * kPanel * sizeof(T)));
  const auto in_runs = [&](auto multiply) {
    for (int first = 0; first < pages; first += run_pages)
      for (int tile = 0; tile < tiles; ++tile)
        with_rows(strips[tile].height, [&](auto count) { multiply(count, strips[tile], first, first + run_pages); });
  };
  in_runs([&](auto count, const Strip& strip, int first, int end) {
    score<count>(kv, table, task.kv_head, strip, first, end);
  });
  float scales[kMostTiles * kTileRows];
  for (int tile = 0; tile < tiles; ++tile)
    with_rows(strips[tile].height, [&](auto count) {
      softmax<count>(strips[tile], rows + tile * height, attention.softcap, scales + tile * height);
    });
  in_runs([&](auto count, const Strip& strip, int first, int end) {
    mix<count>(kv, table, task.kv_head, strip, first, end);
  });

  // Normalise the sums on their way to the output.
  for (int i = 0; i < task.rows; ++i) {
    const Strip& strip = strips[i / height];
    float* const to = output + (rows[i].batch_row * attention.heads + rows[i].head) * head_size;
    for (int first = 0; first < head_size; first += kPanel) {
      const float* const sums = strip.sums + first * strip.height + i % height * kPanel;
      for (int column = 0; column < std::min(kPanel, head_size - first); ++column)
        to[first + column] = sums[column] * scales[i];
    }
  }
}

}  // namespace

void attend(const KvPool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            int stride, float* output) {
  // A taller task reads the KV fewer times, so tasks are as tall as they can be while every thread still gets several.
  const int64_t all_rows = int64_t(batch.starts[batch.sequences]) * attention.heads;
  const int tallest =
      kTileRows * std::clamp<int64_t>(all_rows / (kTasksPerThread * kTileRows * thread_count()), 1, kMostTiles);
  std::vector<Task> tasks;
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int rows = (batch.starts[sequence + 1] - batch.starts[sequence]) * (attention.heads / pool.heads);
    // Rows that make no more than two tasks are split evenly.
    const int height = rows > 2 * tallest ? tallest : divide_up(rows, std::max(1, divide_up(rows, tallest)));
    for (int kv_head = 0; kv_head < pool.heads; ++kv_head)
      for (int first = 0; first < rows; first += height)
        tasks.push_back({sequence, kv_head, first, std::min(height, rows - first)});
  }
  with_type(pool.dtype, [&](auto type) {
    const LayerPages<decltype(type)> kv{pool, layer};
    parallel(tasks.size(), [&](int task) { run_task(kv, batch, attention, tasks[task], queries, stride, output); });
  });
}

void qt_attend(const KvPool* pool, int32_t layer, const Batch* batch, const Attention* attention, const float* queries,
               float* output) {
  attend(*pool, layer, *batch, *attention, queries, attention->heads * pool->head_size, output);
}
