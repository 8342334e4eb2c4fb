// Attention over pages, in place. The query heads that share a KV head are rows of one tile, so it is read once.
#include "attention.h"

#include <limits>

#include "kv.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Task {
  int sequence, head, first, rows;  // `first` counts through the sequence's [queries][heads of the group]
};

struct Row {
  size_t token;
  int head;
  int begin, end;  // the tokens that it sees
};

// Turns one row's scores for `pages` pages, of which it sees [begin, end), into weights. Returns their sum.
float softmax(float* scores, int stride, int pages, int begin, int end, float softcap) {
  const auto each = [&](auto change) {
    for (int page = 0; page < pages; ++page)
      for (int half : {0, kLanes}) store(scores + page * stride + half, change(load(scores + page * stride + half)));
  };
  if (softcap) each([&](Vec x) { return softcap - 2 * softcap / (exp(x * (2 / softcap)) + 1.f); });
  for (int i = 0; i < begin; ++i) scores[i / kPanel * stride + i % kPanel] = -kInfinity;
  for (int i = end; i < pages * kPanel; ++i) scores[i / kPanel * stride + i % kPanel] = -kInfinity;
  Vec most = splat(-kInfinity), total{};
  each([&](Vec x) { return most = max(most, x), x; });
  const float top = largest(most);
  each([&](Vec x) { return x = exp(x - top), total += x, x; });
  return sum(total);
}

template <class T>
Prefetch prefetch(const T* panel) {
  return {reinterpret_cast<const char*>(panel), kPanel * sizeof(T)};
}

// `end` counts from the start of table[0]. Both products fetch the next page while they work on this one.
template <int Rows, class T>
__attribute__((noinline)) void score(const Pages<T>& kv, const int32_t* table, int end, int head, const float* queries,
                                     float* scores) {
  for (int page = 0, pages = divide_up(end, kPanel); page < pages; ++page) {
    Prefetch ahead = prefetch(page + 1 < pages ? kv.keys(table[page + 1], head) : kv.values(table[0], head, 0));
    Tile<Rows> tile;
    tile.add(queries, kv.keys(table[page], head), kv.pool.head_size, ahead);
    tile.save(scores + page * Rows * kPanel);
  }
}

template <int Rows, class T>
__attribute__((noinline)) void mix(const Pages<T>& kv, const int32_t* table, int end, int head, int panel,
                                   const float* weights, float* sums) {
  Tile<Rows> tile;
  for (int page = 0, pages = divide_up(end, kPanel); page < pages; ++page) {
    Prefetch ahead = prefetch(kv.values(table[std::min(page + 2, pages - 1)], head, panel));
    // Slots past `end` hold other requests' leftovers, and are not read even to be multiplied by zero.
    tile.add(weights + page * Rows * kPanel, kv.values(table[page], head, panel), std::min(kPanel, end - page * kPanel),
             ahead);
  }
  tile.save(sums);
}

template <class T>
void run(const Pages<T>& kv, const Batch& batch, const Attention& attention, const Task& task, const float* queries,
         int stride, float* output) {
  const int size = kv.pool.head_size, group = attention.heads / kv.pool.heads, n = task.rows;
  const int start = batch.starts[task.sequence], length = batch.lengths[task.sequence];
  const int before = length - (batch.starts[task.sequence + 1] - start);
  Row rows[kTileRows] = {};
  for (int i = 0; i < n; ++i) {
    const int query = (task.first + i) / group, end = attention.causal ? before + query + 1 : length;
    rows[i] = {size_t(start + query), task.head * group + (task.first + i) % group,
               attention.window ? std::max(0, end - attention.window) : 0, end};
  }
  const int skipped = rows[0].begin / kPanel * kPanel, end = rows[n - 1].end - skipped, pages = divide_up(end, kPanel);
  const int32_t* const table = batch.tables + size_t(task.sequence) * batch.table_width + skipped / kPanel;

  static thread_local Scratch scratch;
  const int packed_size = n * kv.value_panels() * kPanel;
  float* const packed = scratch.floats(packed_size + size_t(pages) * n * kPanel);
  float* const scores = packed + packed_size;
  for (int i = 0; i < n; ++i) pack_row(queries + rows[i].token * stride + rows[i].head * size, size, packed + i * kPanel, n);
  for (int i = 0; i < packed_size; ++i) packed[i] *= attention.scale;
  with_rows(n, [&](auto height) { score<height>(kv, table, end, task.head, packed, scores); });

  float scales[kTileRows];
  for (int i = 0; i < n; ++i)
    scales[i] = 1 / softmax(scores + i * kPanel, n * kPanel, pages, rows[i].begin - skipped, rows[i].end - skipped,
                            attention.softcap);

  alignas(Vec) float sums[kTileRows * kPanel];
  for (int panel = 0; panel < kv.value_panels(); ++panel) {
    with_rows(n, [&](auto height) { mix<height>(kv, table, end, task.head, panel, scores, sums); });
    for (int i = 0; i < n; ++i) {
      float* const to = output + (rows[i].token * attention.heads + rows[i].head) * size + panel * kPanel;
      for (int d = 0; d < std::min(kPanel, size - panel * kPanel); ++d) to[d] = sums[i * kPanel + d] * scales[i];
    }
  }
}

}  // namespace

void attend(const Pool& pool, int layer, const Batch& batch, const Attention& attention, const float* queries,
            int stride, float* output) {
  std::vector<Task> tasks;
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int rows = (batch.starts[sequence + 1] - batch.starts[sequence]) * (attention.heads / pool.heads);
    for (int head = 0; head < pool.heads; ++head)
      for (int first = 0; first < rows; first += tile_height(rows))
        tasks.push_back({sequence, head, first, std::min(tile_height(rows), rows - first)});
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
