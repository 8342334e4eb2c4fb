// Packs a checkpoint's rows into panels, which takes most of a load's time, and reads rows back from them.
//
// An output's weights are a row in the checkpoint and a column of a panel, so packing is a transposition.
#include "int8.h"
#include "quantized.h"
#include "threads.h"

namespace {

// The inputs to move at a time, so that what is read and what is written both stay in the L1 cache.
constexpr int kStretch = kGroup;

// Calls visit(panel, column, row, first, end) for each stretch of each output's row.
template <class T, class Visit>
void each_stretch(const Matrix& matrix, const WeightRows* sources, Visit visit) {
  const int width = matrix.gated ? kLanes : kPanel;  // the columns that each source has in a panel
  parallel_when_idle(divide_up(matrix.outputs, width), [&](int panel) {
    for (int first = 0; first < matrix.inputs; first += kStretch)
      for (int column = 0; column < kPanel; ++column) {
        const WeightRows& source = sources[column / width];
        const int output = panel * width + column % width;
        const int end = std::min(first + kStretch, matrix.inputs);
        if (output < matrix.outputs)
          visit(size_t(panel), column, static_cast<const T*>(source.data) + output * source.stride, first, end);
      }
  });
}

// Where a weight lies among the elements of a paired matrix.
size_t paired_place(const Matrix& matrix, size_t panel, int column, int input) {
  return ((panel * divide_up(matrix.inputs, 2) + input / 2) * kPanel + column) * 2 + input % 2;
}

// The group of an int8 panel that holds the weights of this input.
Int8Group& group_of(const Matrix& matrix, size_t panel, int input) {
  Int8Group* const groups = static_cast<Int8Group*>(const_cast<void*>(matrix.panels));
  return groups[panel * divide_up(matrix.inputs, kGroup) + input / kGroup];
}

// Rounds up to kGroup weights to levels, and returns their scale. Both are as `quantise` in int8.py gives them.
template <class T>
Bfloat16 quantise(const T* weights, int count, int8_t (&levels)[kGroup]) {
  float values[kGroup] = {};
  for (int i = 0; i < count; ++i) values[i] = weights[i].wide();
  Vec magnitudes{};
  for (int i = 0; i < kGroup; i += kLanes) magnitudes = max(magnitudes, max(load(values + i), -load(values + i)));
  const Bfloat16 scale = Bfloat16::from(std::max(largest_lane(magnitudes), 1e-20f) / 127);
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec level = min(max(load(values + i) / scale.wide(), splat(-127.f)), splat(127.f));
    const Ints rounded = (Ints)(level + kRounder);
    for (int lane = 0; lane < kLanes; ++lane) levels[i + lane] = rounded[lane];
  }
  return scale;
}

// Fills one column of a group, from its input `first` on.
template <class T>
void pack_int8(const Matrix& matrix, size_t panel, int column, const T* weights, int first, int count) {
  int8_t levels[kGroup];
  const Bfloat16 scale = quantise(weights, count, levels);
  if (!matrix.quantization) {
    Int8Group& group = group_of(matrix, panel, first);
    group.scales[Bfloat16::place(column)] = scale;
    for (int i = 0; i < count; ++i) group.weights[i / 2][column][i % 2] = levels[i];
    return;
  }
  Bfloat16* const scales = static_cast<Bfloat16*>(const_cast<void*>(matrix.quantization->scales));
  scales[(panel * matrix.quantization->group_count + first / kGroup) * kPanel + column] = scale;
  uint8_t* const codes = const_cast<uint8_t*>(Plane<8>(matrix.panels, panel, matrix.inputs).at(first));
  for (int i = 0; i < count; i += kQuad) {
    const uint32_t quad = read<uint32_t>(levels + i) ^ 0x80808080;  // a code is its level plus 128
    std::memcpy(codes + i * kPanel + column * kQuad, &quad, sizeof quad);
  }
}

}  // namespace

void qt_pack(const Matrix* matrix, const WeightRows* sources, Dtype dtype) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    each_stretch<T>(*matrix, sources, [&](size_t panel, int column, const T* row, int first, int end) {
      if (matrix->dtype == kInt8 || matrix->quantization)
        return pack_int8(*matrix, panel, column, row + first, first, end - first);
      T* const panels = static_cast<T*>(const_cast<void*>(matrix->panels));
      if (matrix->paired) {
        for (int input = first; input < end; ++input) panels[paired_place(*matrix, panel, column, input)] = row[input];
        return;
      }
      T* const to = panels + panel * matrix->inputs * kPanel;
      for (int input = first; input < end; ++input) to[input * kPanel + T::place(column)] = row[input];
    });
  });
}

void qt_rows(const Matrix* matrix, const int64_t* ids, int32_t count, float* output) {
  const int depth = matrix->inputs;
  parallel(count, [&](int row) {
    const size_t panel = ids[row] / kPanel;
    const size_t column = ids[row] % kPanel;
    float* const to = output + size_t(row) * depth;
    if (matrix->quantization) {
      for (int i = 0; i < depth; ++i) {
        float weights[kPanel];
        widen_stretch(*matrix, panel, i, i + 1, weights);
        to[i] = weights[column];
      }
      return;
    }
    if (matrix->paired) {
      const Bfloat16* const panels = static_cast<const Bfloat16*>(matrix->panels);
      for (int i = 0; i < depth; ++i) to[i] = panels[paired_place(*matrix, panel, column, i)].wide();
      return;
    }
    if (matrix->dtype == kInt8) {
      for (int i = 0; i < depth; ++i) {
        const Int8Group& group = group_of(*matrix, panel, i);
        to[i] = group.weights[i % kGroup / 2][column][i % 2] * group.scales[Bfloat16::place(column)].wide();
      }
      return;
    }
    with_type(matrix->dtype, [&](auto type) {
      using T = decltype(type);
      const T* const from = static_cast<const T*>(matrix->panels) + panel * depth * kPanel + T::place(column);
      for (int i = 0; i < depth; ++i) to[i] = from[i * kPanel].wide();
    });
  });
}
