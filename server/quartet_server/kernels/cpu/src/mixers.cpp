// Recurrent layers. Each goes through a sequence's rows one by one, from and to the state in that sequence's pages, so
// its results do not depend on how a prompt is cut into steps.
//
// A row of the input holds, for each kind:
//   a short convolution (LFM2)        two gates, and the values that the first one scales before the convolution;
//   the gated delta rule (Qwen3.5)    queries, keys, values, a gate, and for each head a strength and a step;
//   a state space (Mamba-2)           a gate, values, keys (B), queries (C), and for each head a step.
#include "activations.h"
#include "block.h"

namespace {

thread_local Scratch convolved_rows;

// One sequence of a batch.
struct Sequence {
  const States& states;
  int index;

  int first_row() const { return states.starts[index]; }
  int rows() const { return states.starts[index + 1] - first_row(); }
  bool goes_on() const { return states.lengths[index] > rows(); }

  void read(size_t start, int count, float* to) const {
    if (!goes_on()) return void(std::fill_n(to, count, 0.f));
    in_pages(start, count, [&](float* stored, int done, int size) { std::copy_n(stored, size, to + done); });
  }

  void write(size_t start, int count, const float* from) const {
    in_pages(start, count, [&](float* stored, int done, int size) { std::copy_n(from + done, size, stored); });
  }

  template <class Visit>
  void in_pages(size_t start, int count, Visit visit) const {
    const int32_t* page = states.tables + size_t(index) * states.table_width + start / states.page_size;
    for (int done = 0, offset = start % states.page_size; done < count; offset = 0) {
      const int size = std::min(count - done, states.page_size - offset);
      visit(states.memory + *page++ * states.page_stride + offset, done, size);
      done += size;
    }
  }
};

// Runs body(sequence, part) for each of the parts of each sequence.
template <class Body>
void each_part(const States& states, int parts, const Body& body) {
  const int count = states.sequences;
  parallel(count * parts, [&](int task) { body(Sequence{states, task % count}, task / count); });
}

// Convolves the channels, which start each `width` floats in the input, into [rows][channels].
void convolve(const MixerCore& core, const States& states, const float* input, size_t width, Activation activation,
              float* output) {
  constexpr int kChannels = 256;  // of a task
  const int taps = core.tap_count;
  each_part(states, divide_up(core.channels, kChannels), [&](const Sequence& sequence, int part) {
    static thread_local Scratch scratch;
    const int first = part * kChannels;
    const int count = std::min(kChannels, core.channels - first);
    float* const stored = scratch.floats(2 * taps * kChannels);  // [channels][taps]
    float* const earlier = stored + taps * kChannels;            // [taps][channels]
    const size_t start = core.convolution_start + size_t(first) * taps;
    sequence.read(start, count * taps, stored);
    for (int tap = 0; tap < taps; ++tap)
      for (int i = 0; i < count; ++i) earlier[tap * kChannels + i] = stored[i * taps + tap];
    const auto inputs_at = [&](int row) -> const float* {
      return row < 0 ? earlier + (taps + row) * kChannels : input + (sequence.first_row() + row) * width + first;
    };

    for (int row = 0; row < sequence.rows(); ++row)
      for (int i = 0; i < count; i += Run::kSize) {
        const int size = count - i;
        Run sums(core.tap_bias ? core.tap_bias + first + i : nullptr, core.tap_bias ? size : 0);
        for (int tap = 0; tap < taps; ++tap) {
          const Run weights(core.taps + size_t(tap) * core.channels + first + i, size);
          const Run values(inputs_at(row - (taps - 1) + tap) + i, size);
          for (int j = 0; j < 4; ++j) sums.vectors[j] += weights.vectors[j] * values.vectors[j];
        }
        activate(activation, sums.vectors);
        sums.write(output + size_t(sequence.first_row() + row) * core.channels + first + i, size);
      }

    for (int tap = 0; tap < taps; ++tap) {
      const float* const kept = inputs_at(sequence.rows() - taps + tap);
      for (int i = 0; i < count; ++i) stored[i * taps + tap] = kept[i];
    }
    sequence.write(start, count * taps, stored);
  });
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One head's state, copied from the pages. Its lines are padded with zeros to whole runs.
struct HeadState {
  const Sequence& sequence;
  size_t start;
  int lines;
  int length;
  int padded = divide_up(length, Run::kSize) * Run::kSize;
  int stride = padded + 16;  // A cache line more, so that a column of runs does not crowd into few sets of the cache.
  float* numbers = nullptr;

  // Returns room for `more` floats besides.
  float* read(size_t more) {
    static thread_local Scratch scratch;
    numbers = scratch.floats(size_t(lines) * stride + more);
    for (int line = 0; line < lines; ++line) {
      sequence.read(start + size_t(line) * length, length, numbers + line * stride);
      std::fill(numbers + line * stride + length, numbers + line * stride + padded, 0.f);
    }
    return numbers + size_t(lines) * stride;
  }

  void write() const {
    for (int line = 0; line < lines; ++line)
      sequence.write(start + size_t(line) * length, length, numbers + line * stride);
  }
};

void scale_to_unit(float* vector, int size, float length) {
  const float scale = length / std::sqrt(sum_of_squares(vector, size) + 1e-6f);
  for (int i = 0; i < size; ++i) vector[i] *= scale;
}

// One token of the delta rule, on one run of columns of a state of [key_size][value_size]. It returns the output.
INLINE Run delta_step(float* state, int stride, int lines, const float* query, const float* key, float decay,
                      float strength, Run values) {
  Vec recalled[2][4] = {};  // two chains for each vector, of the even lines and of the odd ones
  const auto recall = [&](int line, Vec (&sums)[4]) {
    for (int j = 0; j < 4; ++j) sums[j] += key[line] * load(state + line * stride + j * kLanes);
  };
  for (int line = 0; line + 1 < lines; line += 2) {
    recall(line, recalled[0]);
    recall(line + 1, recalled[1]);
  }
  if (lines % 2) recall(lines - 1, recalled[0]);

  Vec changes[4];
  for (int j = 0; j < 4; ++j) {
    changes[j] = (values.vectors[j] - decay * (recalled[0][j] + recalled[1][j])) * strength;
    values.vectors[j] = Vec{};
  }
  for (int line = 0; line < lines; ++line) {
    const Vec key_here = splat(key[line]);
    const Vec query_here = splat(query[line]);
    for (int j = 0; j < 4; ++j) {
      float* const at = state + line * stride + j * kLanes;
      const Vec changed = load(at) * decay + key_here * changes[j];
      store(at, changed);
      values.vectors[j] += query_here * changed;
    }
  }
  return values;
}

void mix_by_delta_rule(const MixerCore& core, const States& states, const float* input, int rows, float* output) {
  const int key_width = core.key_heads * core.key_size;
  const size_t value_width = core.heads * core.value_size;
  const size_t width = core.channels + value_width + 2 * core.heads;
  float* const convolved = convolved_rows.floats(size_t(rows) * core.channels);
  convolve(core, states, input, width, kSilu, convolved);
  each_row(rows, [&](size_t row) {
    for (int head = 0; head < 2 * core.key_heads; ++head)
      scale_to_unit(convolved + row * core.channels + head * core.key_size, core.key_size,
                    head < core.key_heads ? 1 / std::sqrt(float(core.key_size)) : 1.f);
  });

  each_part(states, core.heads, [&](const Sequence& sequence, int head) {
    const int size = core.value_size;
    const size_t first_row = sequence.first_row();
    HeadState state{sequence, core.recurrent_start + size_t(head) * core.key_size * size, core.key_size, size};
    float* const decays = state.read(2 * sequence.rows());
    float* const strengths = decays + sequence.rows();
    for (int i = 0; i < sequence.rows(); ++i) {
      const float* const by_head = input + (first_row + i) * width + core.channels + value_width + head;
      strengths[i] = sigmoid(by_head[0]);
      decays[i] = std::exp(std::max(core.rates[head] * softplus(by_head[core.heads] + core.step_bias[head]), -40.f));
    }
    // The columns do not affect each other, so each run of them goes through all rows while it is in the L1 cache.
    for (int first = 0; first < size; first += Run::kSize)
      for (int i = 0; i < sequence.rows(); ++i) {
        const float* const row = convolved + (first_row + i) * core.channels;
        const float* const query = row + head / (core.heads / core.key_heads) * core.key_size;
        const Run values(row + 2 * key_width + head * size + first, size - first);
        delta_step(state.numbers + first, state.stride, state.lines, query, query + key_width, decays[i], strengths[i],
                   values)
            .write(output + (first_row + i) * value_width + head * size + first, size - first);
      }
    state.write();
    for (size_t row = first_row; row < first_row + sequence.rows(); ++row) {
      float* const result = output + row * value_width + head * size;
      rms_norm(result, core.norm.weight, size, core.norm.epsilon, result);
      times_silu(result, input + row * width + core.channels + head * size, size);
    }
  });
}

void mix_by_state_space(const MixerCore& core, const States& states, const float* input, int rows, float* output) {
  const int key_width = core.key_heads * core.key_size;
  const size_t value_width = core.heads * core.value_size;
  const size_t width = value_width + core.channels + core.heads;
  float* const convolved = convolved_rows.floats(size_t(rows) * core.channels);
  convolve(core, states, input + value_width, width, kSilu, convolved);

  each_part(states, core.heads, [&](const Sequence& sequence, int head) {
    const int size = core.value_size;
    HeadState state{sequence, core.recurrent_start + size_t(head) * size * core.key_size, size, core.key_size};
    float* const key = state.read(2 * state.padded);
    float* const query = key + state.padded;
    std::fill_n(key, 2 * state.padded, 0.f);
    const bool is_limited = sequence.rows() > 1 || !sequence.goes_on();  // as in transformers, whose decoding is not
    for (size_t row = sequence.first_row(); row < size_t(sequence.first_row() + sequence.rows()); ++row) {
      const float* const values = convolved + row * core.channels + head * size;
      const float* const keys = convolved + row * core.channels + value_width;
      const int group = head / (core.heads / core.key_heads);
      std::copy_n(keys + group * core.key_size, core.key_size, key);
      std::copy_n(keys + key_width + group * core.key_size, core.key_size, query);
      float step = softplus(input[row * width + value_width + core.channels + head] + core.step_bias[head]);
      if (is_limited) step = std::min(std::max(step, core.least_step), core.most_step);
      const float decay = std::exp(std::max(core.rates[head] * step, -40.f));
      for (int line = 0; line < size; ++line) {
        float* const numbers = state.numbers + line * state.stride;
        const float written = step * values[line];
        Vec sums[4] = {};
        for (int first = 0; first < state.padded; first += Run::kSize)
          for (int j = 0; j < 4; ++j) {
            const int at = first + j * kLanes;
            const Vec changed = load(numbers + at) * decay + written * load(key + at);
            store(numbers + at, changed);
            sums[j] += changed * load(query + at);
          }
        output[row * value_width + head * size + line] =
            sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + core.skip[head] * values[line];
      }
    }
    state.write();
  });

  each_row(rows, [&](size_t row) {
    float* const result = output + row * value_width;
    times_silu(result, input + row * width, value_width);
    for (size_t first = 0; first < value_width; first += core.norm.size)
      rms_norm(result + first, core.norm.weight + first, core.norm.size, core.norm.epsilon, result + first);
  });
}

void mix_by_convolution(const MixerCore& core, const States& states, float* input, int rows, float* output) {
  const size_t size = core.channels;
  each_row(rows, [&](size_t row) {
    for (float* gate = input + row * 3 * size; gate < input + (row * 3 + 1) * size; ++gate) *gate *= gate[2 * size];
  });
  convolve(core, states, input, 3 * size, kIdentity, output);
  each_row(rows, [&](size_t row) {
    for (size_t i = 0; i < size; ++i) output[row * size + i] *= input[(row * 3 + 1) * size + i];
  });
}

}  // namespace

void qt_mix(const MixerCore* core, const States* states, float* input, float* output) {
  const int rows = states->starts[states->sequences];
  switch (core->recurrence) {
    case kShortConvolution: return mix_by_convolution(*core, *states, input, rows, output);
    case kDeltaRule: return mix_by_delta_rule(*core, *states, input, rows, output);
    case kStateSpace: return mix_by_state_space(*core, *states, input, rows, output);
  }
}

void qt_mixer(const Mixer* block, const Residual* residual, const States* states, const float* input, float* output) {
  const int rows = states->starts[states->sequences];
  float* const inner = mixed.floats(size_t(rows) * block->out.inputs);
  qt_mix(&block->core, states, run_first(block->first, *residual, input, rows), inner);
  run_last(block->out, *residual, inner, rows, output);
}
