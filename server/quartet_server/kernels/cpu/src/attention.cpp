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
//
// One stream with a long context has too few tasks for the threads. Then they share each stage: `score` by runs of
// pages, and `mix` by panels of values. No sum is split, so the results are the same to the last bit.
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
constexpr int kLongTokens = 1024;     // From here on, sharing each stage gains more than its waits cost.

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

// Adds one panel of the weighted values, of the pages from `first_page` up to `end_page`. It fetches two pages ahead.
template <int Rows, class T>
__attribute__((noinline)) void mix(const LayerPages<T>& kv, const int32_t* table, int kv_head, const Strip& strip,
                                   int panel, int first_page, int end_page) {
  const int pages = divide_up(strip.end, kPanel);
  const int full_pages = strip.end / kPanel;
  const T* const values = kv.values(0, kv_head, panel);
  const size_t page_stride = kv.pool.page_stride;
  const auto values_of = [&](int page) { return values + table[page] * page_stride; };
  float* const sums = strip.sums + panel * Rows * kPanel;
  Tile<Rows> tile;
  tile.resume(sums);
  for (int page = first_page; page < std::min(end_page, full_pages); ++page)
    tile.add_block(strip.scores + page * Rows * kPanel, values_of(page),
                   prefetch(values_of(std::min(page + 2, pages - 1))));
  tile.save(sums);
  // Slots past the end hold other requests' leftovers, and are not read even to be multiplied by zero.
  if (full_pages < pages && first_page <= full_pages && full_pages < end_page)
    add_partial_block<Rows>(strip.scores + full_pages * Rows * kPanel, values_of(full_pages), strip.end % kPanel, sums);
}

// A task that is under way. Its stages are called in the order in which they stand here.
template <class T>
class Work {
 public:
  Work(const LayerPages<T>& kv, const Batch& batch, const Attention& attention, const Task& task)
      : kv_(kv), attention_(attention), task_(task), height_(tile_height(task.rows)) {
    const int group = attention.heads / kv.pool.heads;  // the query heads that share a KV head
    const int start = batch.starts[task.sequence];
    const int length = batch.lengths[task.sequence];
    const int earlier_tokens = length - (batch.starts[task.sequence + 1] - start);
    int skipped_tokens = 0;
    for (int i = 0; i < task.rows; ++i) {
      const int query = (task.first_row + i) / group;
      const int position = std::max(0, earlier_tokens + query);  // in cross-attention, rows may outnumber tokens
      const int end = attention.causal ? position + 1 : length;
      const int begin = std::max(attention.window ? std::max(0, position + 1 - attention.window) : 0,
                                 attention.chunk ? position / attention.chunk * attention.chunk : 0);
      const int head = task.kv_head * group + (task.first_row + i) % group;
      if (i == 0) skipped_tokens = begin / kPanel * kPanel;
      rows_[i] = {size_t(start + query), head, begin - skipped_tokens, end - skipped_tokens,
                  attention.sinks ? attention.sinks[head] : -kInfinity};
    }
    table_ = batch.tables + size_t(task.sequence) * batch.table_width + skipped_tokens / kPanel;
    pages_ = divide_up(rows_[task.rows - 1].end, kPanel);
  }

  size_t floats() const { return task_.rows * row_floats(); }
  int runs() const { return divide_up(pages_, run_pages()); }

  // Gives each tile a strip of the memory, which holds its scaled queries, its sums and its scores, in that order.
  void start(const float* queries, float* memory) {
    const int size = padded_size();
    for (int tile = 0; tile * height_ < task_.rows; ++tile) {
      const int count = std::min(height_, task_.rows - tile * height_);
      const Row* const rows = rows_ + tile * height_;
      strips_[tile] = {count, rows[count - 1].end, memory, memory + 2 * count * size, memory + count * size};
      std::fill_n(memory, 2 * count * size, 0.f);
      for (int i = 0; i < count; ++i)
        pack_row(queries + offset(rows[i]), kv_.pool.head_size, memory + i * kPanel, count);
      for (int i = 0; i < count * size; ++i) memory[i] *= attention_.scale;
      memory += count * row_floats();
    }
  }

  void score_run(int run) const {
    each_strip([&](auto count, int tile) {
      score<count>(kv_, table_, task_.kv_head, strips_[tile], run * run_pages(), (run + 1) * run_pages());
    });
  }

  void weigh() {
    each_strip([&](auto count, int tile) {
      softmax<count>(strips_[tile], rows_ + tile * height_, attention_.softcap, scales_ + tile * height_);
    });
  }

  // Mixes some panels of the values, and normalises their sums on the way to the output.
  void mix_panels(int first_panel, int end_panel, float* output) const {
    for (int first = 0; first < pages_; first += run_pages())
      each_strip([&](auto count, int tile) {
        for (int panel = first_panel; panel < end_panel; ++panel)
          mix<count>(kv_, table_, task_.kv_head, strips_[tile], panel, first, first + run_pages());
      });
    for (int i = 0; i < task_.rows; ++i) {
      const Strip& strip = strips_[i / height_];
      float* const to = output + offset(rows_[i]);
      for (int first = first_panel * kPanel; first < end_panel * kPanel; first += kPanel) {
        const float* const sums = strip.sums + first * strip.height + i % height_ * kPanel;
        const int columns = std::min(kPanel, kv_.pool.head_size - first);
        const float scale = scales_[i];
        for (int column = 0; column < columns; ++column) to[first + column] = sums[column] * scale;
      }
    }
  }

 private:
  int padded_size() const { return kv_.value_panels() * kPanel; }
  size_t row_floats() const { return 2 * padded_size() + size_t(pages_) * kPanel; }
  int run_pages() const { return std::max<int>(1, kRunBytes / (padded_size() * kPanel * sizeof(T))); }
  size_t offset(const Row& row) const { return (row.batch_row * attention_.heads + row.head) * kv_.pool.head_size; }

  template <class Body>
  void each_strip(Body body) const {
    for (int tile = 0; tile * height_ < task_.rows; ++tile)
      with_rows(strips_[tile].height, [&](auto count) { body(count, tile); });
  }

  const LayerPages<T>& kv_;
  const Attention& attention_;
  const Task& task_;
  int height_;
  const int32_t* table_;
  int pages_;
  Row rows_[kMostTiles * kTileRows];
  Strip strips_[kMostTiles];
  float scales_[kMostTiles * kTileRows];
};

thread_local Scratch scratch;

template <class T>
void run_whole_tasks(const LayerPages<T>& kv, const Batch& batch, const Attention& attention,
                     const std::vector<Task>& tasks, const float* queries, float* output) {
  parallel(tasks.size(), [&](int task) {
    Work<T> work(kv, batch, attention, tasks[task]);
    work.start(queries, scratch.floats(work.floats()));
    for (int run = 0; run < work.runs(); ++run) work.score_run(run);
    work.weigh();
    work.mix_panels(0, kv.value_panels(), output);
  });
}

template <class T>
void run_stage_by_stage(const LayerPages<T>& kv, const Batch& batch, const Attention& attention,
                        const std::vector<Task>& tasks, const float* queries, float* output) {
  std::vector<Work<T>> works;
  size_t floats = 0;
  int runs = 0;
  for (const Task& task : tasks) {
    const Work<T>& work = works.emplace_back(kv, batch, attention, task);
    floats += work.floats();
    runs = std::max(runs, work.runs());
  }
  float* memory = scratch.floats(floats);
  for (Work<T>& work : works) {
    work.start(queries, memory);
    memory += work.floats();
  }
  const int count = works.size();
  const int panels = kv.value_panels();
  parallel(count * runs, [&](int i) { works[i / runs].score_run(i % runs); });
  parallel(count, [&](int i) { works[i].weigh(); });
  parallel(count * panels, [&](int i) { works[i / panels].mix_panels(i % panels, i % panels + 1, output); });
}

}  // namespace

void attend(const KvPool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            float* output) {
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
  const bool is_few = int(tasks.size()) < 2 * thread_count() && tasks.size() % thread_count();
  const bool is_long = std::any_of(batch.lengths, batch.lengths + batch.sequences,
                                   [](int length) { return length >= kLongTokens; });
  with_kv_type(pool.dtype, [&](auto type) {
    const LayerPages<decltype(type)> kv{pool, layer};
    if (is_few && is_long) run_stage_by_stage(kv, batch, attention, tasks, queries, output);
    else run_whole_tasks(kv, batch, attention, tasks, queries, output);
  });
}

void qt_attend(const KvPool* pool, int32_t layer, const Batch* batch, const Attention* attention, const float* queries,
               float* output) {
  attend(*pool, layer, *batch, *attention, queries, output);
}
