// From a checkpoint's rows to panels. It is most of a load's time.
#include "simd.h"
#include "threads.h"

namespace {

constexpr int kBlock = 64;  // inputs at a time, so that what is read and what is written both stay in the L1 cache

template <class T>
void pack(const Matrix& matrix, const Rows* sources, T* panels) {
  const int width = matrix.gated ? kLanes : kPanel;
  parallel(divide_up(matrix.outputs, width), [&](int panel) {
    T* const to = panels + size_t(panel) * matrix.inputs * kPanel;
    for (int first = 0; first < matrix.inputs; first += kBlock) {
      const int end = std::min(first + kBlock, matrix.inputs);
      for (int column = 0; column < kPanel; ++column) {
        const Rows& source = sources[column / width];
        const int output = panel * width + column % width;
        if (output >= matrix.outputs) continue;
        const T* const row = static_cast<const T*>(source.data) + output * source.stride;
        for (int input = first; input < end; ++input) to[input * kPanel + T::place(column)] = row[input];
      }
    }
  });
}

}  // namespace

void qt_pack(const Matrix* matrix, const Rows* sources) {
  with_type(matrix->dtype, [&](auto type) {
    using T = decltype(type);
    pack(*matrix, sources, static_cast<T*>(const_cast<void*>(matrix->panels)));
  });
}
