// Llama-shaped layers. Each half can also be called alone, since tensor parallelism sums between them.
#include "attention.h"
#include "kv.h"
#include "linear.h"
#include "threads.h"

namespace {

thread_local Scratch projected;  // the result of either half's first product
thread_local Scratch attended;   // the result of attention, or of a gate that no product has applied

constexpr Fused kAddToOutput{nullptr, nullptr, 0, kIdentity, true};

Fused after_rms_norm(const float* weight, float epsilon) { return {weight, nullptr, epsilon, kIdentity, false}; }

// Applies the rotary embedding to the two halves of one head. It is not inlined, so that every row is rounded alike,
// wherever it falls in a batch.
__attribute__((noinline)) void rotate(float* __restrict low, float* __restrict high, const float* cos, const float* sin,
                                      int half) {
  for (int i = 0; i < half; ++i) {
    const float old_low = low[i];
    const float old_high = high[i];
    low[i] = old_low * cos[i] - old_high * sin[i];
    high[i] = old_high * cos[half + i] + old_low * sin[half + i];
  }
}

// Turns rows that have a gate and then its values, each of `size` numbers, into silu(gate) * values.
const float* apply_gate(const float* input, int rows, int size) {
  float* const output = attended.floats(size_t(rows) * size);
  parallel(rows, [&](int row) {
    const float* const gate = input + size_t(row) * 2 * size;
    for (int i = 0; i < size; ++i) output[size_t(row) * size + i] = gate[i] / (1 + std::exp(-gate[i])) * gate[size + i];
  });
  return output;
}

}  // namespace

void qt_llama_attention(const LlamaLayer* weights, const KvPool* pool, int32_t layer, const Batch* batch,
                        const float* cos, const float* sin, const float* hidden, float* output) {
  const int rows = batch->starts[batch->sequences];
  const int width = weights->qkv.row_width;
  const int heads = weights->attention.heads;
  const int head_size = pool->head_size;
  float* const qkv = projected.floats(size_t(rows) * width);
  linear(weights->qkv, hidden, rows, qkv, after_rms_norm(weights->attention_norm, weights->epsilon));

  // A row holds its query heads, then its key heads, then its value heads. The first two kinds are normed and rotated.
  constexpr int kRowsPerTask = 8;
  parallel(divide_up(rows, kRowsPerTask), [&](int task) {
    for (size_t row = task * kRowsPerTask; row < size_t(std::min(rows, (task + 1) * kRowsPerTask)); ++row) {
      float* const queries = qkv + row * width;
      for (int head = 0; head < heads + pool->heads; ++head) {
        float* const vector = queries + head * head_size;
        if (weights->query_norm)
          rms_norm(vector, head < heads ? weights->query_norm : weights->key_norm, head_size, weights->epsilon, vector);
        rotate(vector, vector + head_size / 2, cos + row * head_size, sin + row * head_size, head_size / 2);
      }
      write_token(*pool, layer, batch->slots[row], queries + heads * head_size,
                  queries + (heads + pool->heads) * head_size);
    }
  });

  float* const mixed = attended.floats(size_t(rows) * heads * head_size);
  attend(*pool, layer, *batch, weights->attention, qkv, width, mixed);
  linear(weights->out, mixed, rows, output, kAddToOutput);
}

void qt_llama_feed_forward(const LlamaLayer* weights, int32_t rows, const float* hidden, float* output) {
  float* const inner = projected.floats(size_t(rows) * weights->gate_up.row_width);
  linear(weights->gate_up, hidden, rows, inner, after_rms_norm(weights->feed_forward_norm, weights->epsilon));
  const float* const gated = weights->gate_up.gated ? inner : apply_gate(inner, rows, weights->down.inputs);
  linear(weights->down, gated, rows, output, kAddToOutput);
}

void qt_llama_layers(const LlamaLayer* weights, int32_t count, const KvPool* pool, const Batch* batch, const float* cos,
                     const float* sin, float* hidden) {
  for (int layer = 0; layer < count; ++layer) {
    qt_llama_attention(weights + layer, pool, layer, batch, cos, sin, hidden, hidden);
    qt_llama_feed_forward(weights + layer, batch->starts[batch->sequences], hidden, hidden);
  }
}
