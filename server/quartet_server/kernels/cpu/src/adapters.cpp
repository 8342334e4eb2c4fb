// Each row's sums are taken in one order, whatever rows are beside it, so no answer depends on its batch.
#include "adapters.h"

#include <utility>

#include "linear.h"
#include "prefetch.h"

namespace {

constexpr int kRanksAtOnce = 4;
constexpr int kRowsAtOnce = kLanes == 16 ? 4 : 2;  // their sums fill half of the registers
constexpr int kTaskRows = 8;
constexpr int kTaskRanks = 16;

thread_local const AdaptedRows* layouts;
thread_local int layout_count;
thread_local bool found_no_layout;

using Quad = float __attribute__((vector_size(4 * kRanksAtOnce)));

// Returns the sum of each vector's lanes.
INLINE Quad sum_each(const Vec (&vectors)[kRanksAtOnce]) {
  Quad folded[kRanksAtOnce] = {};
  for (int i = 0; i < kRanksAtOnce; ++i)
    for (int first = 0; first < kLanes; first += kRanksAtOnce)
      folded[i] += Quad{vectors[i][first], vectors[i][first + 1], vectors[i][first + 2], vectors[i][first + 3]};
  const auto lane = [&](int i) { return Quad{folded[0][i], folded[1][i], folded[2][i], folded[3][i]}; };
  return (lane(0) + lane(1)) + (lane(2) + lane(3));
}

// Calls body(rows, first) for runs that cover `count` rows. `rows` is a constant, and as large as it can be.
template <class Body>
INLINE void in_runs(int count, const Body& body) {
  int first = 0;
  for (; first + kRowsAtOnce <= count; first += kRowsAtOnce) body(std::integral_constant<int, kRowsAtOnce>{}, first);
  for (; first + 2 <= count; first += 2) body(std::integral_constant<int, 2>{}, first);
  if (first < count) body(std::integral_constant<int, 1>{}, first);
}

// The rows are `stride` floats apart, and padded with zeros to a multiple of kPanel.
template <int Rows, class T>
INLINE void shrink_block(const float* rows, int stride, const T* down, const T* ahead, Quad* results) {
  constexpr int kBlockBytes = kRanksAtOnce * kPanel * sizeof(T);
  Vec sums[Rows][kRanksAtOnce] = {};
  for (int first = 0; first < stride; first += kPanel, down += kRanksAtOnce * kPanel) {
    if (ahead) {
      for (int byte = 0; byte < kBlockBytes; byte += kCacheLineBytes)
        __builtin_prefetch(reinterpret_cast<const char*>(ahead) + byte, 0, 2);
      ahead += kRanksAtOnce * kPanel;
    }
    for (int rank = 0; rank < kRanksAtOnce; ++rank) {
      Vec low, high;
      T::widen(down + rank * kPanel, low, high);
      for (int row = 0; row < Rows; ++row) {
        sums[row][rank] += load(rows + row * stride + first) * low;
        sums[row][rank] += load(rows + row * stride + first + kLanes) * high;
      }
    }
  }
  for (int row = 0; row < Rows; ++row) results[row] = sum_each(sums[row]);
}

// The rows' shrunk values are `stride` floats apart.
template <int Rows, class T>
INLINE void expand_block(const T* up, int depth, const float* for_low, const float* for_high, size_t stride,
                         float* sums) {
  Vec lows[Rows] = {}, highs[Rows] = {};
  for (int rank = 0; rank < depth; ++rank) {
    Vec low, high;
    T::widen(up + rank * kPanel, low, high);
    for (int row = 0; row < Rows; ++row) {
      lows[row] += low * for_low[row * stride + rank];
      highs[row] += high * for_high[row * stride + rank];
    }
  }
  for (int row = 0; row < Rows; ++row, sums += kPanel) {
    store(sums, load(sums) + lows[row]);
    store(sums + kLanes, load(sums + kLanes) + highs[row]);
  }
}

size_t panel_bytes(const LowRank& term) { return size_t(term.depth) * kPanel * (term.dtype == kFloat32 ? 4 : 2); }

}  // namespace

bool Terms::plan(const Matrix& matrix, int all_rows, int first, int rows) {
  const auto has_term = [&](const LowRank* adapter) { return adapter[matrix.site].rank > 0; };
  const AdaptedRows* const end = layouts + layout_count;
  const AdaptedRows* const layout = std::find_if(layouts, end, [&](auto& each) { return each.rows == all_rows; });
  if (layout == end) {
    found_no_layout |= std::any_of(layouts->adapters, layouts->adapters + layouts->count, has_term);
    return false;
  }
  by_row_.assign(rows, nullptr);
  order_.clear();
  tasks_.clear();
  stride_ = 0;
  for (int index = 0, start = 0; index < layout->count; start = layout->ends[index++]) {
    if (!has_term(layout->adapters[index])) continue;
    const LowRank& term = layout->adapters[index][matrix.site];
    const int own_start = order_.size();
    for (const int32_t* row = layout->order + start; row < layout->order + layout->ends[index]; ++row)
      if (*row >= first && *row < first + rows) {
        order_.push_back(*row - first);
        by_row_[*row - first] = &term;
      }
    for (int place = own_start; place < int(order_.size()); place += kTaskRows) {
      const int count = std::min<int>(kTaskRows, order_.size() - place);
      const int ranks = count == kTaskRows ? term.rank : kTaskRanks;  // few rows would give too few tasks
      for (int rank = 0; rank < term.rank; rank += ranks)
        tasks_.push_back({place, count, rank, std::min(term.rank, rank + ranks)});
    }
    stride_ = std::max<size_t>(stride_, term.rank);
  }
  shrunk_.resize(std::max(shrunk_.size(), rows * stride_));
  return !tasks_.empty();
}

void Terms::shrink(int index, const Matrix& matrix, const Fused& fused, const float* input) {
  static thread_local Scratch gathered;
  const Task& task = tasks_[index];
  const int* const own_rows = &order_[task.first];
  const LowRank& term = *by_row_[*own_rows];
  const int stride = divide_up(matrix.inputs, kPanel) * kPanel;
  float* const rows = gathered.floats(size_t(kTaskRows) * stride);
  for (int i = 0; i < task.rows; ++i) {
    const float* const row = input + size_t(own_rows[i]) * matrix.inputs;
    if (fused.norm) normalise(fused, row, matrix.inputs, rows + i * stride);
    else std::copy_n(row, matrix.inputs, rows + i * stride);
    std::fill(rows + i * stride + matrix.inputs, rows + (i + 1) * stride, 0.f);
  }
  with_type(term.dtype, [&](auto type) {
    using T = decltype(type);
    const Task& next = tasks_[std::min(index + 1, tasks() - 1)];
    const LowRank& next_term = *by_row_[order_[next.first]];
    for (int rank = task.first_rank; rank < task.end_rank; rank += kRanksAtOnce) {
      const T* const down = static_cast<const T*>(term.down) + size_t(rank) * stride;
      const T* ahead = down + kRanksAtOnce * stride;
      if (rank + kRanksAtOnce == task.end_rank)
        ahead = static_cast<const T*>(next_term.down) + size_t(next.first_rank) * stride;
      in_runs(task.rows, [&](auto count, int first) {
        Quad results[count];
        shrink_block<count>(rows + first * stride, stride, down, first ? nullptr : ahead, results);
        for (int row = 0; row < count; ++row) {
          const Quad scaled = results[row] * read<Quad>(term.scales + rank);
          std::memcpy(&shrunk_[own_rows[first + row] * stride_ + rank], &scaled, sizeof scaled);
        }
      });
    }
  });
}

void Terms::fetch(int panel, int first_row, int rows) const {
  const LowRank* last = nullptr;
  for (int row = first_row; row < first_row + rows; last = by_row_[row++]) {
    const LowRank* const term = by_row_[row];
    if (!term || term == last) continue;
    const char* const up = static_cast<const char*>(term->up) + panel * panel_bytes(*term);
    for (size_t byte = 0; byte < panel_bytes(*term); byte += kCacheLineBytes) __builtin_prefetch(up + byte, 0, 2);
    __builtin_prefetch(term->starts + 2 * panel);
  }
}

void Terms::expand(int panel, int first_row, int rows, float* sums) const {
  for (int start = first_row, end = start; start < first_row + rows; start = end) {
    const LowRank* const term = by_row_[start];
    while (end < first_row + rows && by_row_[end] == term) ++end;
    if (!term) continue;
    with_type(term->dtype, [&](auto type) {
      const auto* const up = static_cast<const decltype(type)*>(term->up) + size_t(panel) * term->depth * kPanel;
      in_runs(end - start, [&](auto count, int first) {
        const float* const shrunk = &shrunk_[(start + first) * stride_];
        expand_block<count>(up, term->depth, shrunk + term->starts[2 * panel], shrunk + term->starts[2 * panel + 1],
                            stride_, sums + (start + first - first_row) * kPanel);
      });
    });
  }
}

bool has_adapters() { return layout_count > 0; }

int32_t qt_use_adapters(const AdaptedRows* new_layouts, int32_t count) {
  layouts = new_layouts;
  layout_count = count;
  return std::exchange(found_no_layout, false);
}

void qt_narrow(const float* rows, int64_t count, Dtype dtype, void* output) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < count; ++row) T::narrow(rows + row * kPanel, static_cast<T*>(output) + row * kPanel);
  });
}
