// What Python calls. library.py mirrors these structures field for field. Activations are float32, row-major.
#pragma once

#include <cstdint>

enum Dtype : int32_t { kFloat32, kFloat16, kBfloat16, kInt8 };
enum Activation : int32_t { kIdentity, kGelu, kGeluTanh };

// [panels][inputs][kPanel], or in int8 [panels][groups] of Int8Group.
// A gated matrix has its gate in the first half of each panel and its values in the second.
struct Matrix {
  const void* panels;
  const float* bias;  // [panels][kPanel], or null
  int32_t inputs, outputs;
  Dtype dtype;
  int32_t gated;
};

// What a product does to its input first, and to its result after.
struct Fused {
  const float* norm;       // the weight of an RMS norm, or null
  const float* norm_bias;  // with this, it is a layer norm
  float epsilon;
  Activation activation;
  int32_t add;  // to the output, instead of replacing it
};

// Output i of a resampling is made of the `taps` inputs from starts[i] on.
struct Filter {
  const int32_t* starts;
  const int32_t* weights;  // [outputs][taps], in units of 2^-22
  int32_t outputs, taps;
};

struct Draw {
  double temperature, top_k, top_p, min_p, point;
};

// [outputs][inputs], with `stride` elements from one output to the next.
struct Rows {
  const void* data;
  int64_t stride;
};

// A page holds kPanel tokens, so that both products of attention read panels, as a matrix product does.
struct Pool {
  void* keys;    // [layers][pages][heads][head_size][kPanel tokens]
  void* values;  // [layers][pages][heads][head_size / kPanel, rounded up][kPanel tokens][kPanel]
  int32_t layers, pages, heads, head_size;
  Dtype dtype;
};

struct Batch {
  const int32_t* starts;   // [sequences + 1]: each sequence's first row
  const int32_t* lengths;  // [sequences]: its tokens in the pool, these rows included
  const int32_t* tables;   // [sequences][table_width]: its pages
  const int64_t* slots;    // [rows]: page * kPanel + offset
  int32_t sequences, table_width;
};

struct Attention {
  int32_t heads;
  int32_t causal;
  int32_t window;  // 0: none
  float scale;
  float softcap;  // 0: none
};

struct LlamaLayer {
  Matrix qkv, out, gate_up, down;
  const float *attention_norm, *feed_forward_norm;
  const float *query_norm, *key_norm;  // both or neither
  float epsilon;
  Attention attention;
};

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int32_t qt_panel_width();
EXPORT void qt_set_threads(int32_t threads);
// Fills the matrix's panels, which must be zeros, from one source, or from a gate and its values.
EXPORT void qt_pack(const Matrix* matrix, const Rows* sources, Dtype dtype);
EXPORT void qt_rows(const Matrix* matrix, const int64_t* ids, int32_t count, float* output);
EXPORT void qt_linear(const Matrix* matrix, const Fused* fused, const float* input, int32_t rows, float* output);
EXPORT void qt_draw(const float* logits, int32_t rows, int32_t vocabulary, const Draw* draws, int64_t* tokens);
EXPORT void qt_resize_across(const Filter* filter, const uint8_t* input, int32_t height, int32_t width, uint8_t* output);
EXPORT void qt_resize_down(const Filter* filter, const uint8_t* input, int32_t width, uint8_t* output);

EXPORT void qt_kv_write(const Pool* pool, int32_t layer, const int64_t* slots, int32_t rows, const float* keys,
                        const float* values);
// Between the pool and [layers][rows][heads][head_size] in the pool's dtype.
EXPORT void qt_kv_copy(const Pool* pool, const int64_t* slots, int32_t rows, void* keys, void* values, int32_t into_pool);
EXPORT void qt_attend(const Pool* pool, int32_t layer, const Batch* batch, const Attention* attention,
                      const float* queries, float* output);
// The two halves of a layer. Each adds its result to `output`, which may be `hidden`.
// cos and sin are [rows][head_size].
EXPORT void qt_llama_attention(const LlamaLayer* weights, const Pool* pool, int32_t layer, const Batch* batch,
                               const float* cos, const float* sin, const float* hidden, float* output);
EXPORT void qt_llama_feed_forward(const LlamaLayer* weights, int32_t rows, const float* hidden, float* output);
// The first `count` layers whole, in place.
EXPORT void qt_llama_layers(const LlamaLayer* weights, int32_t count, const Pool* pool, const Batch* batch,
                            const float* cos, const float* sin, float* hidden);
