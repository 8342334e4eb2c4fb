// The parts that all blocks share, and the feed-forward, which has little else.
#include "block.h"

#include "activations.h"

thread_local Scratch projected;
thread_local Scratch mixed;
thread_local Scratch results;

namespace {

Fused normed_by(const RmsNorm& norm) { return {norm.weight, nullptr, norm.epsilon, kIdentity, false}; }

void gate_row(const Gate& gate, const float* input, int size, float* output) {
  const int stride = gate.gating == kAlternating ? 2 : 1;
  const float* const values = input + (gate.gating == kAlternating ? 1 : size);
  const Vec limit = splat(gate.limit);
  for (int first = 0; first < size; first += Run::kSize) {
    const int count = size - first;
    Run run(input + first * stride, count, stride);
    for (Vec& x : run.vectors) x = (x > limit ? limit : x) * gate.slope;
    activate(gate.activation, run.vectors);
    for (Vec& x : run.vectors) x *= 1 / gate.slope;
    if (gate.gating != kUngated) {
      Run factors(values + first * stride, count, stride);
      for (Vec& x : factors.vectors) x = (x > limit ? limit : x < -limit ? -limit : x) + gate.offset;
      run.multiply(factors);
    }
    run.write(output + first, count);
  }
}

}  // namespace

float* run_first(const Matrix& first, const Residual& residual, const float* input, int rows) {
  float* const output = projected.floats(size_t(rows) * first.row_width);
  linear(first, input, rows, output, normed_by(residual.before));
  return output;
}

void run_last(const Matrix& last, const Residual& residual, const float* input, int rows, float* output) {
  if (!residual.after.weight && residual.scale == 1)
    return linear(last, input, rows, output, {nullptr, nullptr, 0, kIdentity, true});
  const int width = last.row_width;
  float* const result = results.floats(size_t(rows) * width);
  linear(last, input, rows, result, Fused{});
  each_row(rows, [&](size_t row) { add_result(residual, result + row * width, 1, width, output + row * width); });
}

__attribute__((noinline)) void add_result(const Residual& residual, float* result, float weight, int size,
                                          float* output) {
  if (residual.after.weight) rms_norm(result, residual.after.weight, size, residual.after.epsilon, result);
  const float scale = residual.scale * weight;
  for (int i = 0; i < size; ++i) output[i] += scale * result[i];
}

void qt_rms_norm(const RmsNorm* norm, const float* input, int32_t rows, float* output) {
  const int size = norm->size;
  each_row(rows, [&](size_t row) {
    rms_norm(input + row * size, norm->weight, size, norm->epsilon, output + row * size);
  });
}

void qt_gate(const Gate* gate, const float* input, int32_t rows, int32_t outputs, float* output) {
  const int width = gate->gating == kUngated ? outputs : 2 * outputs;
  each_row(rows, [&](size_t row) { gate_row(*gate, input + row * width, outputs, output + row * outputs); });
}

void qt_feed_forward(const FeedForward* block, const Residual* residual, int32_t rows, const float* input,
                     float* output) {
  const Matrix& down = block->down;
  const float* inner = run_first(block->up, *residual, input, rows);
  if (!block->up.gated) {
    float* const gated = mixed.floats(size_t(rows) * down.inputs);
    qt_gate(&block->gate, inner, rows, down.inputs, gated);
    inner = gated;
  }
  if (!block->weight) return run_last(down, *residual, inner, rows, output);

  const int width = down.row_width;
  float* const result = results.floats(size_t(rows) * (width + 1));
  float* const logits = result + size_t(rows) * width;
  linear(*block->weight, input, rows, logits, normed_by(residual->before));
  linear(down, inner, rows, result, Fused{});
  each_row(rows, [&](size_t row) {
    add_result(*residual, result + row * width, sigmoid(logits[row]), width, output + row * width);
  });
}

void qt_llama_layers(const LlamaLayer* weights, int32_t count, const KvPool* pool, const Batch* batch, const float* cos,
                     const float* sin, float* hidden) {
  const int rows = batch->starts[batch->sequences];
  for (int index = 0; index < count; ++index) {
    const LlamaLayer& layer = weights[index];
    qt_self_attention(&layer.attention, &layer.around_attention, pool, index, batch, cos, sin, hidden, hidden);
    qt_feed_forward(&layer.feed_forward, &layer.around_feed_forward, rows, hidden, hidden);
  }
}
