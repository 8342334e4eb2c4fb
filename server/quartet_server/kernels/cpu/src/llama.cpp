// Llama-shaped layers. Each half can also be called alone, since tensor parallelism sums between them.
#include "attention.h"
#include "kv.h"
#include "linear.h"
#include "threads.h"

namespace {

thread_local Scratch wide, narrow;

constexpr Fused kAdd{nullptr, nullptr, 0, kIdentity, true};
Fused after_norm(const float* weight, float epsilon) { return {weight, nullptr, epsilon, kIdentity, false}; }

// Not inlined, so that every row is rounded alike, wherever it falls in a batch.
__attribute__((noinline)) void rotate(float* __restrict low, float* __restrict high, const float* cos, const float* sin,
                                      int half) {
  for (int i = 0; i < half; ++i) {
    const float a = low[i], b = high[i];
    low[i] = a * cos[i] - b * sin[i];
    high[i] = b * cos[half + i] + a * sin[half + i];
  }
}

}  // namespace

void qt_llama_attention(const LlamaLayer* weights, const Pool* pool, int32_t layer, const Batch* batch, const float* cos,
                        const float* sin, const float* hidden, float* output) {
  const int rows = batch->starts[batch->sequences], width = weights->qkv.outputs;
  const int heads = weights->attention.heads, size = pool->head_size;
  float* const qkv = wide.floats(size_t(rows) * width);
  linear(weights->qkv, hidden, rows, qkv, after_norm(weights->attention_norm, weights->epsilon));

  constexpr int kRowsPerTask = 8;
  parallel(divide_up(rows, kRowsPerTask), [&](int task) {
    for (size_t row = task * kRowsPerTask; row < size_t(std::min(rows, (task + 1) * kRowsPerTask)); ++row) {
      float* const queries = qkv + row * width;
      for (int head = 0; head < heads + pool->heads; ++head) {
        float* const x = queries + head * size;
        if (weights->query_norm)
          rms_norm(x, head < heads ? weights->query_norm : weights->key_norm, size, weights->epsilon, x);
        rotate(x, x + size / 2, cos + row * size, sin + row * size, size / 2);
      }
      write_token(*pool, layer, batch->slots[row], queries + heads * size, queries + (heads + pool->heads) * size);
    }
  });

  float* const mixed = narrow.floats(size_t(rows) * heads * size);
  attend(*pool, layer, *batch, weights->attention, qkv, width, mixed);
  linear(weights->out, mixed, rows, output, kAdd);
}

void qt_llama_feed_forward(const LlamaLayer* weights, int32_t rows, const float* hidden, float* output) {
  float* const gated = wide.floats(size_t(rows) * weights->gate_up.outputs);
  linear(weights->gate_up, hidden, rows, gated, after_norm(weights->feed_forward_norm, weights->epsilon));
  linear(weights->down, gated, rows, output, kAdd);
}

void qt_llama_layers(const LlamaLayer* weights, int32_t count, const Pool* pool, const Batch* batch, const float* cos,
                     const float* sin, float* hidden) {
  for (int layer = 0; layer < count; ++layer) {
    qt_llama_attention(weights + layer, pool, layer, batch, cos, sin, hidden, hidden);
    qt_llama_feed_forward(weights + layer, batch->starts[batch->sequences], hidden, hidden);
  }
}
