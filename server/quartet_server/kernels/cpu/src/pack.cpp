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

// The group of an int8 panel that holds the weights of this input.
Int8Group& group_of(const Matrix& matrix, size_t panel, int input) {
  Int8Group* const groups = static_cast<Int8Group*>(const_cast<void*>(matrix.panels));
  return groups[panel * divide_up(matrix.inputs, kGroup) + input / kGroup];
}

// Fills one column of a group. It gives the same levels and scale as `quantise` in int8.py.
template <class T>
void quantise(Int8Group& group, int column, const T* weights, int count) {
  float values[kGroup];
  float magnitude = 0;
  for (int i = 0; i < count; ++i) {
    values[i] = weights[i].wide();
    magnitude = std::max(magnitude, std::fabs(values[i]));
  }
  group.scales[Bfloat16::place(column)] = Bfloat16::from(std::max(magnitude, 1e-20f) / 127);
  const float scale = group.scales[Bfloat16::place(column)].wide();
  for (int i = 0; i < count; ++i)
    group.weights[i / 2][column][i % 2] = std::clamp(std::nearbyint(values[i] / scale), -127.f, 127.f);
}

}  // namespace

void qt_pack(const Matrix* matrix, const WeightRows* sources, Dtype dtype) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    each_stretch<T>(*matrix, sources, [&](size_t panel, int column, const T* row, int first, int end) {
      if (matrix->dtype == kInt8) return quantise(group_of(*matrix, panel, first), column, row + first, end - first);
      T* const to = static_cast<T*>(const_cast<void*>(matrix->panels)) + panel * matrix->inputs * kPanel;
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
