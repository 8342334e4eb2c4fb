// From a checkpoint's rows to panels, which is most of a load's time, and back.
#include "int8.h"
#include "threads.h"

namespace {

constexpr int kBlock = kGroup;  // inputs at a time, so that what is read and what is written both stay in the L1 cache

// Calls visit(panel, column, row, first, end) for each block of each output's row.
template <class T, class Visit>
void each_block(const Matrix& matrix, const Rows* sources, Visit visit) {
  const int width = matrix.gated ? kLanes : kPanel;
  parallel(divide_up(matrix.outputs, width), [&](int panel) {
    for (int first = 0; first < matrix.inputs; first += kBlock)
      for (int column = 0; column < kPanel; ++column) {
        const Rows& source = sources[column / width];
        const int output = panel * width + column % width, end = std::min(first + kBlock, matrix.inputs);
        if (output < matrix.outputs)
          visit(size_t(panel), column, static_cast<const T*>(source.data) + output * source.stride, first, end);
      }
  });
}

Int8Group& group_of(const Matrix& matrix, size_t panel, int input) {
  return static_cast<Int8Group*>(const_cast<void*>(matrix.panels))[panel * divide_up(matrix.inputs, kGroup) + input / kGroup];
}

// As `quantise` in int8.py.
template <class T>
void quantise(Int8Group& group, int column, const T* weights, int count) {
  float values[kGroup], most = 0;
  for (int i = 0; i < count; ++i) values[i] = weights[i].wide(), most = std::max(most, std::fabs(values[i]));
  const float scale = (group.scales[Bfloat16::place(column)] = Bfloat16::from(std::max(most, 1e-20f) / 127)).wide();
  for (int i = 0; i < count; ++i)
    group.weights[i / 2][column][i % 2] = std::clamp(std::nearbyint(values[i] / scale), -127.f, 127.f);
}

}  // namespace

void qt_pack(const Matrix* matrix, const Rows* sources, Dtype dtype) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    each_block<T>(*matrix, sources, [&](size_t panel, int column, const T* row, int first, int end) {
      if (matrix->dtype == kInt8) return quantise(group_of(*matrix, panel, first), column, row + first, end - first);
      T* const to = static_cast<T*>(const_cast<void*>(matrix->panels)) + panel * matrix->inputs * kPanel;
      for (int input = first; input < end; ++input) to[input * kPanel + T::place(column)] = row[input];
    });
  });
}

void qt_rows(const Matrix* matrix, const int64_t* ids, int32_t count, float* output) {
  const int depth = matrix->inputs;
  parallel(count, [&](int row) {
    const size_t panel = ids[row] / kPanel, column = ids[row] % kPanel;
    float* const to = output + size_t(row) * depth;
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
