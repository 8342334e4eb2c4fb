// The interface between Python and the native kernels.
//
// library.py hands this file to cffi, which makes Python's structs, enums and signatures from it. So it is plain C: no
// macro but EXPORT, and no conditional compilation. The kernels check nothing; Python checks shapes before it calls.
//
// Activations are float32 and row-major. Weights and KV lie in panels. A panel is a strip of a matrix that is kPanel
// columns wide, stored row after row, so that a product reads it once from front to back. kPanel is two vectors, and
// so differs between builds: qt_panel_width() gives it.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Python finds a member by its name: kBfloat16 is torch.bfloat16, and kGeluPytorchTanh is "gelu_pytorch_tanh".
typedef enum { kFloat32, kFloat16, kBfloat16, kInt8, kFloat8E4m3fn } Dtype;
typedef enum { kUint2, kUint3, kUint4, kUint5, kUint6, kUint8, kFp4, kFp8, kIq4 } Encoding;
typedef enum { kIdentity, kGelu, kGeluPytorchTanh, kSilu, kReluSquared } Activation;
typedef enum { kUngated, kHalves, kAlternating } Gating;
typedef enum { kNeither, kHalvesOfHead, kHalvesOnHalfTables, kNeighbours } RotaryPairs;
typedef enum { kShortConvolution, kDeltaRule, kStateSpace } Recurrence;

// How many int8 weights of one output share a scale.
static const int32_t kGroup = 64;

// How many inputs of a quantised matrix are multiplied at a time, at most.
static const int32_t kCodeBlock = 32;

// How many bits of a resampling weight lie after the binary point. Pillow has as many.
static const int32_t kFilterBits = 22;

// How quantised weights follow from their codes. QuantizedWeight in quantized.py has the formula.
//
// A quad is the codes of four successive inputs of one column, a byte each. So the quads of half a panel's columns fill
// a vector. A panel of codes is rows of that many bytes. Each half of each quad of inputs, in turn, takes the next
// field of a row's bytes, from their lowest bits on, and then of the next row's. A field has 8, 4 or 2 bits. Codes of
// 3, 5 or 6 bits have their top one or two in a second plane, which is laid out in the same way. The inputs are padded
// to a multiple of kCodeBlock.
typedef struct {
  const uint8_t* high_codes;   // the second plane, or null
  const int32_t* groups;       // [inputs]
  const void* scales;          // [panels][group_count][kPanel]
  const uint8_t* zeros;        // the same shape, or null if all are `zero`
  const void* minimums;        // the same shape and type as the scales, or null
  const float* factors;        // [panels][kPanel]
  const int32_t* blocks;       // [group_count], or null
  const void* block_scales;    // [panels][block_count][kPanel] in float16, or null
  const void* block_minimums;  // the same, or null
  int32_t group_count;
  int32_t block_count;
  int32_t zero;
  Dtype scale_dtype;
  Encoding encoding;
  // If it is not 0, the activations are rounded to 8 bits. It is kCodeBlock or half of that, and each aligned run of
  // so many inputs must lie in one group.
  int32_t narrow_block;
} Quantization;

// A linear layer. Each of its outputs is one column of a panel.
typedef struct Matrix {
  const void* panels;  // [panels][inputs][kPanel], or in int8 [panels][groups] of Int8Group
  const float* bias;   // [panels][kPanel], or null
  int32_t inputs;
  int32_t outputs;
  Dtype dtype;
  int32_t paired;  // If set, the panels are [inputs / 2][kPanel][2] in bfloat16, to which the inputs are rounded.
  int32_t gated;   // If set, the first half of each panel is a gate, and the second half holds its values.
  const Quantization* quantization;  // If set, the panels hold codes, and `dtype` says nothing.
  int32_t row_width;                 // floats from one row of the output to the next
  const struct Matrix* next;         // the matrix whose outputs follow this one's in each row, or null
  int32_t site;                      // where an adapter has its term for this matrix, or -1
} Matrix;

// One adapter's term for one matrix. It adds up * (scales * (down * input)) to the product, before any activation.
//
// The terms of layers that stand side by side in the matrix are stacked, and each half of a panel takes only `depth`
// of those ranks. Both weights are rows of kPanel numbers, as qt_narrow writes them.
typedef struct {
  const void* down;       // [rank / 4][inputs / kPanel, rounded up][4][kPanel]
  const float* scales;    // [rank]
  const void* up;         // [panels][depth][kPanel]
  const int32_t* starts;  // [panels][2]: the first rank that each half takes
  int32_t rank;           // a multiple of 4, and 0 if the adapter has no term here
  int32_t depth;          // a multiple of 4 too
  Dtype dtype;
} LowRank;

// Which of some rows take which adapter. An adapter is an array of its terms, by site.
typedef struct {
  const LowRank* const* adapters;  // [count]
  const int32_t* ends;             // [count]: where each adapter's rows end in `order`
  const int32_t* order;            // the rows that have an adapter
  int32_t count;
  int32_t rows;
} AdaptedRows;

// A weight as a checkpoint has it: [outputs][inputs].
typedef struct {
  const void* data;
  int64_t stride;  // elements from one output to the next
} WeightRows;

// What a product does to its input first, and to its result after.
typedef struct {
  const float* norm;       // the weight of an RMS norm, or null
  const float* norm_bias;  // If set, the norm is a layer norm.
  float epsilon;
  Activation activation;
  int32_t add;  // If set, the result is added to the output, instead of replacing it.
} Fused;

// One pass of an image's resampling. Output i is a weighted sum of the `taps` inputs from starts[i] on.
typedef struct {
  const int32_t* starts;   // [outputs]
  const int32_t* weights;  // [outputs][taps], in units of 2^-kFilterBits
  int32_t outputs;
  int32_t taps;
} Filter;

// How one row's token is sampled. Each field is filled from the one of the same name in sampling.py, which explains it.
typedef struct {
  double temperature;
  double top_k;
  double top_p;
  double min_p;
  double point;
} SamplingParams;

// The paged KV cache. A page holds kPanel tokens, so that both products of attention read panels, as a Matrix does.
typedef struct {
  // A page holds, for each layer and each head, first the keys and then the values:
  //   [head_size][kPanel tokens]
  //   [head_size / kPanel, rounded up][kPanel tokens][kPanel]
  void* memory;
  int64_t page_stride;  // elements from one page to the next
  int32_t layers;
  int32_t heads;  // KV heads
  int32_t head_size;
  Dtype dtype;
} KvPool;

// Some neighbouring layers of a pool, and some neighbouring heads of each.
typedef struct {
  int32_t first_layer;
  int32_t layers;
  int32_t first_head;
  int32_t heads;
} KvPart;

// The tokens of several sequences, packed into one run of rows.
typedef struct {
  const int32_t* starts;   // [sequences + 1]: each sequence's first row, and then the number of rows
  const int32_t* lengths;  // [sequences]: each sequence's tokens in the pool, these rows included
  const int32_t* tables;   // [sequences][table_width]: each sequence's pages
  const int64_t* slots;    // [rows]: where each row's keys and values go, as page * kPanel + offset
  int32_t sequences;
  int32_t table_width;
} Batch;

typedef struct {
  int32_t heads;  // query heads
  int32_t causal;
  int32_t window;  // how far back a row sees, or 0 for no limit
  int32_t chunk;   // A row sees only its own run of this many tokens. 0 is for no limit.
  float scale;
  float softcap;       // or 0 for none
  const float* sinks;  // [heads]: one more score for each head, which has no value; or null
} Attention;

// The recurrent states of a batch's sequences. Each is one run of floats, which goes on from one page to the next.
typedef struct {
  float* memory;
  int64_t page_stride;     // floats from one page to the next
  int32_t page_size;       // the floats of a page that are used
  const int32_t* tables;   // [sequences][table_width]: each sequence's pages
  const int32_t* starts;   // as in Batch
  const int32_t* lengths;  // as in Batch. A sequence with no tokens before its rows starts from zeros.
  int32_t sequences;
  int32_t table_width;
} States;

// An RMS norm over each run of `size` numbers.
typedef struct {
  const float* weight;  // or null for no norm
  int32_t size;
  float epsilon;
} RmsNorm;

// A block is a layer's attention, feed-forward, experts or mixer. Each has a first product, a core, and a last product.
// This is what surrounds one: output += scale * after(block(before(input))).
typedef struct {
  RmsNorm before;
  RmsNorm after;
  float scale;
} Residual;

// The core of a feed-forward: activation(slope * gate) / slope * (value + offset), or just the first factor.
typedef struct {
  Activation activation;
  Gating gating;  // where a row has its gates and its values
  float slope;
  float offset;
  float limit;  // The gate is held below it, and the value within it.
} Gate;

typedef struct {
  Matrix up;
  Matrix down;
  Gate gate;             // It is passed over if `up` is `gated`.
  const Matrix* weight;  // If set, the sigmoid of its one output scales the result.
} FeedForward;

// Chooses each row's experts.
typedef struct {
  const float* weight;       // [experts][inputs]
  const float* bias;         // [experts], or null
  const float* choice_bias;  // [experts], or null. It is added to the scores for the choice, and not for the weights.
  int32_t inputs;
  int32_t experts;
  int32_t choices;  // for each row
  int32_t groups;   // Only the best `kept_groups` of them, by the sum of their top two scores, are chosen from.
  int32_t kept_groups;
  int32_t sigmoid;     // If not set, the scores are a softmax.
  int32_t normalised;  // If set, a row's weights sum to `scale`. Otherwise they are the scores times `scale`.
  float scale;
} Router;

// One rank's experts. A choice of any other adds nothing.
typedef struct {
  const Matrix* up;    // [count]
  const Matrix* down;  // [count]
  int32_t first;
  int32_t count;
  Gate gate;
} Experts;

// What is done to the heads between their product and attention. A row has its queries, its keys, and its values.
typedef struct {
  int32_t query_heads;
  int32_t kv_heads;
  int32_t size;
  int32_t gated;  // If set, each query head is followed by a gate, whose sigmoid scales that head's result.
  RmsNorm query_norm;  // over each head, or over all of them
  RmsNorm key_norm;
  RotaryPairs pairs;
  int32_t rotated;  // the numbers at the start of a head that are rotated
} Heads;

typedef struct {
  Matrix qkv;
  Matrix out;
  Heads heads;
  Attention attention;
} SelfAttention;

// The core of a recurrent layer. mixers.cpp says what a row of its input holds, for each kind.
typedef struct {
  Recurrence recurrence;
  const float* taps;      // [tap_count][channels]: a causal convolution of each channel alone
  const float* tap_bias;  // [channels], or null
  int32_t channels;
  int32_t tap_count;
  int32_t convolution_start;  // where a state has the last inputs, as [channels][tap_count]
  int32_t recurrent_start;    // where it has a matrix for each head
  int32_t heads;
  int32_t key_heads;
  int32_t key_size;
  int32_t value_size;
  const float* rates;      // [heads]: a state decays by exp(rate * step)
  const float* step_bias;  // [heads]
  const float* skip;       // [heads], for a state space
  float least_step;
  float most_step;
  RmsNorm norm;
} MixerCore;

typedef struct {
  Matrix first;
  Matrix out;
  MixerCore core;
} Mixer;

typedef struct {
  Residual around_attention;
  SelfAttention attention;
  Residual around_feed_forward;
  FeedForward feed_forward;
} LlamaLayer;

// The SHA-256 of this file, as it was when the library was built.
EXPORT const char* qt_header_digest(void);
EXPORT int32_t qt_panel_width(void);
// Whether this build multiplies bytes, without which `narrow_block` must be 0.
EXPORT int32_t qt_multiplies_bytes(void);
// Whether this build and this processor multiply bfloat16. If not, a `paired` matrix is right, but slow.
EXPORT int32_t qt_multiplies_bfloat16(void);
// Sets how many threads share a kernel's work, the calling one included.
EXPORT void qt_set_threads(int32_t threads);

// Fills the matrix's panels, which must be zeros, from one source, or from a gate and its values.
// `dtype` is the type of the sources. A matrix with a quantization gets 8-bit codes, in groups of kGroup.
EXPORT void qt_pack(const Matrix* matrix, const WeightRows* sources, Dtype dtype);
// Reads the weights of some outputs back from the panels, as [count][inputs].
EXPORT void qt_rows(const Matrix* matrix, const int64_t* ids, int32_t count, float* output);
// Multiplies [rows][inputs] by the matrix, giving [rows][row_width]. `fused` may be null.
EXPORT void qt_linear(const Matrix* matrix, const Fused* fused, const float* input, int32_t rows, float* output);
// Multiplies the rows up to ends[0] by the first of `count` matrices of one shape, those up to ends[1] by the next...
EXPORT void qt_grouped_linear(const Matrix* matrices, int32_t count, const int32_t* ends, const float* input,
                              float* output);

// Has the calling thread's products add adapters' terms, by the first of these layouts that has their number of rows.
// Returns whether, since the last call, a product that has a term has found no layout.
EXPORT int32_t qt_use_adapters(const AdaptedRows* layouts, int32_t count);
// Rounds rows of kPanel floats to a type, in the order that a panel of that type has.
EXPORT void qt_narrow(const float* rows, int64_t count, Dtype dtype, void* output);

// Samples a token for each row of logits. It passes over NaN, and gives -1 for a row whose top logit is not finite.
EXPORT void qt_sample(const float* logits, int32_t rows, int32_t vocabulary, const SamplingParams* params,
                    int64_t* tokens);

// These resample a plane of bytes: the first changes its width, and the second its height.
EXPORT void qt_resize_across(const Filter* filter, const uint8_t* input, int32_t height, int32_t width,
                             uint8_t* output);
EXPORT void qt_resize_down(const Filter* filter, const uint8_t* input, int32_t width, uint8_t* output);

// Stores one layer's keys and values, each [rows][heads][head_size].
EXPORT void qt_kv_write(const KvPool* pool, int32_t layer, const int64_t* slots, int32_t rows, const float* keys,
                        const float* values);
// Copies between the pool and a block of [layers][keys, values][rows][heads][head_size] in the pool's dtype. It uses
// only the calling thread, and so can run beside a step.
EXPORT void qt_kv_copy(const KvPool* pool, const KvPart* part, const int64_t* slots, int32_t rows, void* block,
                       int32_t into_pool);
// Has each row attend over its own sequence. The queries and the output are [rows][heads][head_size].
EXPORT void qt_attend(const KvPool* pool, int32_t layer, const Batch* batch, const Attention* attention,
                      const float* queries, float* output);

// These run the cores of the blocks alone, so that they can be compared with a model's own code.
EXPORT void qt_rms_norm(const RmsNorm* norm, const float* input, int32_t rows, float* output);
EXPORT void qt_gate(const Gate* gate, const float* input, int32_t rows, int32_t outputs, float* output);
// `choices` and `weights` are [rows][router->choices].
EXPORT void qt_route(const Router* router, const float* input, int32_t rows, int64_t* choices, float* weights);
// Changes the keys in place, and writes the queries as [rows][query_heads][size]. cos and sin have a row for each row.
EXPORT void qt_place_heads(const Heads* heads, const float* cos, const float* sin, int32_t rows, float* qkv,
                           float* queries);
// It may overwrite its input.
EXPORT void qt_mix(const MixerCore* core, const States* states, float* input, float* output);

// These run a whole block. Each adds its result to `output`, which may be `input`.
EXPORT void qt_self_attention(const SelfAttention* block, const Residual* residual, const KvPool* pool, int32_t layer,
                              const Batch* batch, const float* cos, const float* sin, const float* input,
                              float* output);
EXPORT void qt_feed_forward(const FeedForward* block, const Residual* residual, int32_t rows, const float* input,
                            float* output);
EXPORT void qt_routed_experts(const Experts* block, const Router* router, const Residual* residual, int32_t rows,
                              const float* input, float* output);
EXPORT void qt_mixer(const Mixer* block, const Residual* residual, const States* states, const float* input,
                     float* output);
// Gives the weighted sum of the experts that each row has chosen already. Both are [rows][count].
EXPORT void qt_chosen_experts(const Experts* block, const int64_t* choices, const float* weights, int32_t count,
                              int32_t rows, const float* input, float* output);
// Runs the first `count` layers whole, in place.
EXPORT void qt_llama_layers(const LlamaLayer* weights, int32_t count, const KvPool* pool, const Batch* batch,
                            const float* cos, const float* sin, float* hidden);
