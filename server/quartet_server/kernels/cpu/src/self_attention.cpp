// The attention block: its products, the norms and rotation of its heads, and attention over the pool.
#include "activations.h"
#include "attention.h"
#include "block.h"
#include "kv.h"

namespace {

// These are not inlined, so that every row is rounded alike, wherever it falls in a batch.

// Rotates the numbers of a head's two halves in pairs. The tables' entries for the second half start at `second`.
__attribute__((noinline)) void rotate_halves(float* __restrict low, float* __restrict high, const float* cos,
                                             const float* sin, int half, int second) {
  for (int i = 0; i < half; ++i) {
    const float old_low = low[i];
    const float old_high = high[i];
    low[i] = old_low * cos[i] - old_high * sin[i];
    high[i] = old_high * cos[second + i] + old_low * sin[second + i];
  }
}

__attribute__((noinline)) void rotate_neighbours(float* __restrict head, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; ++i) {
    const float even = head[2 * i];
    const float odd = head[2 * i + 1];
    head[2 * i] = even * cos[i] - odd * sin[i];
    head[2 * i + 1] = odd * cos[i] + even * sin[i];
  }
}

int query_width(const Heads& heads) { return (heads.gated ? 2 : 1) * heads.query_heads * heads.size; }

// Norms and rotates some heads of one row, in place.
void place(const Heads& heads, const RmsNorm& norm, int count, const float* cos, const float* sin, size_t row,
           float* vectors) {
  float* const end = vectors + count * heads.size;
  if (norm.weight)
    for (float* run = vectors; run < end; run += norm.size) rms_norm(run, norm.weight, norm.size, norm.epsilon, run);
  if (heads.pairs == kNeither) return;
  const int half = heads.rotated / 2;
  const size_t start = row * (heads.pairs == kHalvesOnHalfTables ? half : heads.rotated);
  for (float* head = vectors; head < end; head += heads.size)
    if (heads.pairs == kNeighbours) rotate_neighbours(head, cos + start, sin + start, half);
    else rotate_halves(head, head + half, cos + start, sin + start, half, heads.pairs == kHalvesOfHead ? half : 0);
}

// Places one row's heads. Its keys stay where they are.
void place_row(const Heads& heads, const float* cos, const float* sin, size_t row, float* qkv, float* queries) {
  const int size = heads.size;
  qkv += row * (query_width(heads) + 2 * heads.kv_heads * size);
  queries += row * heads.query_heads * size;
  for (int head = 0; head < heads.query_heads; ++head)
    std::copy_n(qkv + head * (heads.gated ? 2 : 1) * size, size, queries + head * size);
  float* const keys = qkv + query_width(heads);
  place(heads, heads.query_norm, heads.query_heads, cos, sin, row, queries);
  place(heads, heads.key_norm, heads.kv_heads, cos, sin, row, keys);
}

void gate_head(const float* gates, int size, float* head) {
  for (int first = 0; first < size; first += Run::kSize) {
    Run powers(gates + first, size - first);
    Run values(head + first, size - first);
    for (Vec& x : powers.vectors) x = -x;
    exp_each(powers.vectors);
    for (int i = 0; i < 4; ++i) values.vectors[i] /= 1.f + powers.vectors[i];
    values.write(head + first, size - first);
  }
}

}  // namespace

void qt_place_heads(const Heads* heads, const float* cos, const float* sin, int32_t rows, float* qkv, float* queries) {
  each_row(rows, [&](size_t row) { place_row(*heads, cos, sin, row, qkv, queries); });
}

void qt_self_attention(const SelfAttention* block, const Residual* residual, const KvPool* pool, int32_t layer,
                       const Batch* batch, const float* cos, const float* sin, const float* input, float* output) {
  const Heads& heads = block->heads;
  const int rows = batch->starts[batch->sequences];
  const int width = heads.query_heads * heads.size;
  float* const qkv = run_first(block->qkv, *residual, input, rows);
  // A task of attention reads its queries before it writes their results, so both can lie in one place.
  float* const attended = mixed.floats(size_t(rows) * width);
  qt_place_heads(&heads, cos, sin, rows, qkv, attended);
  const float* const keys = qkv + query_width(heads);
  write_tokens(*pool, layer, batch->slots, rows, keys, keys + heads.kv_heads * heads.size, block->qkv.row_width);
  attend(*pool, layer, *batch, block->attention, attended, attended);
  if (heads.gated)
    each_row(rows, [&](size_t row) {
      for (int head = 0; head < heads.query_heads; ++head)
        gate_head(qkv + row * block->qkv.row_width + (2 * head + 1) * heads.size, heads.size,
                  attended + row * width + head * heads.size);
    });
  run_last(block->out, *residual, attended, rows, output);
}
