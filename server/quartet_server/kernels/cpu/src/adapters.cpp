// Each row's sums are taken in one order, whatever rows are beside it, so no answer depends on its batch.
#include "adapters.h"

#include <utility>

#include "linear.h"

namespace {

constexpr int kRanksAtOnce = 4;
constexpr int kRowsAtOnce = kLanes == 16 ? 4 : 2;  // their sums fill half of the registers
constexpr int kTaskRows = 8;
constexpr int kTaskRanks = 16;
constexpr int kAheadBytes = 4096;
constexpr int kLineBytes = 64;

thread_local const AdaptedRows* layouts;
thread_local int layout_count;
thread_local bool found_no_layout;

// The rows are `stride` floats apart, and padded with zeros to a multiple of kPanel.
template <int Rows, class T>
INLINE void shrink_block(const float* rows, int stride, const T* down, Vec (&sums)[kRowsAtOnce][kRanksAtOnce]) {
  for (int first = 0; first < stride; first += kPanel, down += kRanksAtOnce * kPanel) {
    for (size_t byte = 0; byte < kRanksAtOnce * kPanel * sizeof(T); byte += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(down) + kAheadBytes + byte);
    for (int rank = 0; rank < kRanksAtOnce; ++rank) {
      Vec low, high;
      T::widen(down + rank * kPanel, low, high);
      for (int row = 0; row < Rows; ++row) {
        sums[row][rank] += load(rows + row * stride + first) * low;
        sums[row][rank] += load(rows + row * stride + first + kLanes) * high;
      }
    }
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
    for (int rank = task.first_rank; rank < task.end_rank; rank += kRanksAtOnce)
      for (int first = 0; first < task.rows;) {
        const auto* const down = static_cast<const decltype(type)*>(term.down) + size_t(rank) * stride;
        const int left = task.rows - first;
        const int count = left >= kRowsAtOnce ? kRowsAtOnce : std::min(left, 2);
        Vec sums[kRowsAtOnce][kRanksAtOnce] = {};
        if (count == kRowsAtOnce) shrink_block<kRowsAtOnce>(rows + first * stride, stride, down, sums);
        else if (count == 2) shrink_block<2>(rows + first * stride, stride, down, sums);
        else shrink_block<1>(rows + first * stride, stride, down, sums);
        for (int row = 0; row < count; ++row)
          for (int i = 0; i < kRanksAtOnce; ++i)
            shrunk_[own_rows[first + row] * stride_ + rank + i] = sum_of_lanes(sums[row][i]) * term.scales[rank + i];
        first += count;
      }
  });
}

void Terms::fetch(int panel, int first_row, int rows) const {
  const LowRank* last = nullptr;
  for (int row = first_row; row < first_row + rows; last = by_row_[row++]) {
    const LowRank* const term = by_row_[row];
    if (!term || term == last) continue;
    const char* const up = static_cast<const char*>(term->up) + panel * panel_bytes(*term);
    for (size_t byte = 0; byte < panel_bytes(*term); byte += kLineBytes) __builtin_prefetch(up + byte, 0, 2);
  }
}

void Terms::expand(int panel, int first_row, int rows, float* sums) const {
  for (int row = first_row; row < first_row + rows; ++row, sums += kPanel) {
    const LowRank* const term = by_row_[row];
    if (!term) continue;
    const float* const for_low = &shrunk_[row * stride_ + term->starts[2 * panel]];
    const float* const for_high = &shrunk_[row * stride_ + term->starts[2 * panel + 1]];
    with_type(term->dtype, [&](auto type) {
      using T = decltype(type);
      const T* const up = static_cast<const T*>(term->up) + size_t(panel) * term->depth * kPanel;
      Vec lows[kRanksAtOnce] = {}, highs[kRanksAtOnce] = {};
      for (int rank = 0; rank < term->depth; rank += kRanksAtOnce)
        for (int i = 0; i < kRanksAtOnce; ++i) {
          Vec low, high;
          T::widen(up + (rank + i) * kPanel, low, high);
          lows[i] += low * for_low[rank + i];
          highs[i] += high * for_high[rank + i];
        }
      store(sums, load(sums) + ((lows[0] + lows[1]) + (lows[2] + lows[3])));
      store(sums + kLanes, load(sums + kLanes) + ((highs[0] + highs[1]) + (highs[2] + highs[3])));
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
