// Products of quantised weights with float32 activations. Each stretch of a panel is widened once for all of a task's
// tiles, into memory that stays in the L1 cache.
#include "method.h"
#include "quantized.h"

namespace {

constexpr int kStretch = 128;

template <int Rows>
__attribute__((noinline)) void add_stretch(const float* inputs, const float* weights, int depth, float* sums) {
  const Prefetch nothing_new{reinterpret_cast<const char*>(weights), 0};
  product<Rows, true>(inputs, reinterpret_cast<const Float32*>(weights), depth, nothing_new, sums);
}

void multiply_share(const Job& job, const Share& share) {
  alignas(Vec) float weights[kStretch * kPanel];
  alignas(Vec) TileSums sums[kMostSums];
  for (int i = 0; i < share.panels; ++i) {
    const int panel = share.first_panel + i * share.panel_step;
    std::memset(sums, 0, share.tiles * sizeof(TileSums));
    for (int first = 0; first < job.matrix.inputs; first += kStretch) {
      const int depth = std::min(kStretch, job.matrix.inputs - first);
      widen_stretch(job.matrix, panel, first, first + depth, weights);
      for (int tile = 0; tile < share.tiles; ++tile)
        with_rows(job.rows_of(share.first_tile + tile), [&](auto rows) {
          add_stretch<rows>(job.inputs_of(share.first_tile + tile) + first * rows, weights, depth, sums[tile]);
        });
    }
    for (int tile = 0; tile < share.tiles; ++tile) job.finish(panel, share.first_tile + tile, sums[tile]);
  }
}

}  // namespace

Method widening_method() { return {kFloatPacking, kMostSums, multiply_share}; }
