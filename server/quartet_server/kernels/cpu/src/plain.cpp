// Products with weights that are read as they lie: floats, pairs of bfloat16, and int8 groups.
#include <climits>

#include "int8.h"
#include "method.h"

namespace {

// A format says how weights of one type, and the inputs that go with them, are laid out and multiplied:
//   kUnit         is how many steps of the depth it takes at a time,
//   kUnitWords    is the size of one row's packed inputs for a unit, in 32-bit words,
//   bytes(depth)  is the size of a panel, and
//   add           multiplies a tile's packed inputs by a panel, as `product` does.
template <class T>
struct FloatFormat {
  static constexpr int kUnit = kPanel;
  static constexpr int kUnitWords = kPanel;

  static constexpr size_t bytes(int depth) { return size_t(depth) * kPanel * sizeof(T); }

  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    product<Rows, Resume>(inputs, reinterpret_cast<const T*>(panel), depth, ahead, sums);
  }
};

template <bool Native>
struct PairedFormat {
  using Pair = Bfloat16Pair<Native>;
  static constexpr int kUnit = 2 * kPanel;
  static constexpr int kUnitWords = kPanel;

  static constexpr size_t bytes(int depth) { return size_t(divide_up(depth, 2)) * kPanel * sizeof(Pair); }

  template <int Rows, bool Resume>
  static INLINE void add(const float* inputs, const char* panel, int depth, Prefetch ahead, float* sums) {
    product<Rows, Resume>(inputs, reinterpret_cast<const Pair*>(panel), divide_up(depth, 2), ahead, sums);
  }
};

struct Int8Format {
  static constexpr int kUnit = kGroup;
  static constexpr int kUnitWords = kGroupWords;

  static constexpr size_t bytes(int depth) { return divide_up(depth, kGroup) * sizeof(Int8Group); }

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
      const Prefetch ahead = Prefetch::along(first_panel + i * stride, kStreamAheadBytes, 0);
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

template <class Format>
void multiply_share(const Job& job, const Share& share) {
  const int depth = job.matrix.inputs;
  const size_t panel_bytes = Format::bytes(depth);
  const char* const panel = static_cast<const char*>(job.matrix.panels) + share.first_panel * panel_bytes;
  if (job.rows == job.height) {
    alignas(Vec) TileSums sums[kStreams] = {};
    for (int i = 0; job.terms && i < share.panels; ++i)
      job.terms->fetch(share.first_panel + i * share.panel_step, 0, job.rows);
    with_rows(job.rows, [&](auto rows) {
      stream<rows, Format>(job.packed, panel, share.panel_step * panel_bytes, share.panels, depth, sums);
    });
    for (int i = 0; i < share.panels; ++i) job.finish(share.first_panel + i * share.panel_step, 0, sums[i]);
    return;
  }
  // Each tile fetches its share of the next panel, so that memory is read while they compute.
  const int step = divide_up(Format::bytes(Format::kUnit), share.tiles);
  alignas(Vec) TileSums sums = {};
  for (int i = 0; i < share.tiles; ++i) {
    const int tile = share.first_tile + i;
    const Prefetch ahead = Prefetch::along(panel + i * divide_up(depth, Format::kUnit) * step, panel_bytes, step);
    job.fetch_output(share.first_panel, tile);
    with_rows(job.rows_of(tile),
              [&](auto rows) { multiply<rows, Format>(job.inputs_of(tile), panel, depth, ahead, sums); });
    job.finish(share.first_panel, tile, sums);
  }
}

void pack_int16(const float* row, int depth, int, float* packed, int rows) { pack_groups(row, depth, packed, rows); }

void pack_pairs(const float* row, int depth, int, float* packed, int rows) {
  constexpr int kUnit = 2 * kPanel;
  for (int first = 0; first < depth; first += kUnit, packed += rows * kPanel) {
    float wide[kUnit] = {};
    std::memcpy(wide, row + first, sizeof(float) * std::min(kUnit, depth - first));
    Bfloat16 narrow[kUnit];
    for (int i = 0; i < kUnit; ++i) narrow[i] = Bfloat16::from(wide[i]);
    std::memcpy(packed, narrow, sizeof narrow);
  }
}

}  // namespace

int32_t qt_multiplies_bfloat16() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

Method plain_method(const Matrix& matrix) {
  if (matrix.paired) {
    const auto multiply = qt_multiplies_bfloat16() ? multiply_share<PairedFormat<kLanes == 16>>
                                                   : multiply_share<PairedFormat<false>>;
    return {{2 * kPanel, kPanel, 0, pack_pairs}, INT_MAX, multiply};
  }
  if (matrix.dtype == kInt8) return {{kGroup, kGroupWords, 0, pack_int16}, INT_MAX, multiply_share<Int8Format>};
  Method method{kFloatPacking, INT_MAX, nullptr};
  with_type(matrix.dtype, [&](auto type) { method.multiply = multiply_share<FloatFormat<decltype(type)>>; });
  return method;
}
