// Samples tokens from logits, as `sample_in_torch` in sampling.py does.
//
// A token's weight is its probability, scaled so that the likeliest token's is 1. Each of top-k, top-p and min-p then
// keeps the weights from some threshold up. Those thresholds are found by bisection, so nothing is sorted.
#include <limits>

#include "simd.h"
#include "threads.h"

namespace {

constexpr int kRun = 32 * kLanes;  // weights that are summed in float32, before their sum goes into a double
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr int kNoToken = -1;

// Measures the weights of one run that reach `threshold`: how many they are with `count`, and otherwise their sum.
INLINE float kept_in_run(const float* weights, float threshold, bool count) {
  Vec totals[4] = {};
  for (int i = 0; i < kRun; i += 4 * kLanes)
    for (int j = 0; j < 4; ++j) {
      const Vec weight = load(weights + i + j * kLanes);
      const Vec measure = count ? splat(1) : weight;
      totals[j] += weight >= threshold ? measure : Vec{};
    }
  return sum_of_lanes(totals[0] + totals[1] + totals[2] + totals[3]);
}

// Measures all the weights that reach `threshold`, in the same two ways.
template <bool Count>
double kept(const float* weights, int size, float threshold) {
  double total = 0;
  for (int i = 0; i < size; i += kRun) total += kept_in_run(weights + i, threshold, Count);
  return total;
}

// Finds the highest threshold, from `least` up, that keeps `wanted`: a count for top-k, and a sum for top-p. It bisects
// the threshold's bits, since positive floats are ordered as their bits are.
template <bool Count>
float find_threshold(const float* weights, int size, float least, double wanted) {
  const float one = 1;
  uint32_t low = read<uint32_t>(&least);
  uint32_t high = read<uint32_t>(&one);
  double kept_above_high = 0;
  double kept_from_low = kept<Count>(weights, size, least);
  while (low < high) {
    if (!Count && kept_from_low - kept_above_high < 1.5 * read<float>(&low)) break;  // only one weight lies between
    const uint32_t middle = low + (high - low + 1) / 2;
    const double kept_from_middle = kept<Count>(weights, size, read<float>(&middle));
    if (kept_from_middle >= wanted) {
      low = middle;
      kept_from_low = kept_from_middle;
    } else {
      high = middle - 1;
      kept_above_high = kept_from_middle;
    }
    if (kept_from_middle == wanted) break;
  }
  return read<float>(&low);
}

int sample(const float* logits, int vocabulary, const SamplingParams& params) {
  // Each `max` here passes over a logit that is NaN, and gives its other argument.
  Vec tops = splat(kMinusInfinity);
  int i = 0;
  for (; i + kLanes <= vocabulary; i += kLanes) tops = max(load(logits + i), tops);
  for (; i < vocabulary; ++i) tops[0] = std::max<float>(tops[0], logits[i]);
  const float top = largest_lane(tops);
  if (!std::isfinite(top)) return kNoToken;
  const float temperature = params.temperature;
  const auto greedy = [&] { return std::find(logits, logits + vocabulary, top) - logits; };
  if (!(temperature > 0)) return greedy();

  // The weights are padded with zeros to a whole number of runs.
  static thread_local Scratch scratch;
  const int size = divide_up(vocabulary, kRun) * kRun;
  float* const weights = scratch.floats(size);
  float* const padding = std::copy_n(logits, vocabulary, weights);
  std::fill(padding, weights + size, kMinusInfinity);
  for (i = 0; i < size; i += kLanes)
    store(weights + i, exp((max(load(weights + i), splat(kMinusInfinity)) - top) / temperature));

  float threshold = 0;
  if (params.top_k > 0 && params.top_k < vocabulary)
    threshold = find_threshold<true>(weights, size, threshold, params.top_k);
  if (params.top_p < 1)
    threshold = find_threshold<false>(weights, size, threshold, params.top_p * kept<false>(weights, size, threshold));
  threshold = std::max<float>(threshold, params.min_p);

  // Walk through the kept weights as far as the random point: run by run, and then token by token.
  double remaining = params.point * kept<false>(weights, size, threshold);
  for (int first = 0; first < size; first += kRun) {
    const float run_weight = kept_in_run(weights + first, threshold, false);
    if (remaining < run_weight) {
      int token = 0;
      for (i = first; i < std::min(first + kRun, vocabulary) && remaining >= 0; ++i)
        if (weights[i] > 0 && weights[i] >= threshold) {
          token = i;
          remaining -= weights[i];
        }
      return token;
    }
    remaining -= run_weight;
  }
  return greedy();
}

}  // namespace

void qt_sample(const float* logits, int32_t rows, int32_t vocabulary, const SamplingParams* params, int64_t* tokens) {
  parallel(rows, [&](int row) { tokens[row] = sample(logits + size_t(row) * vocabulary, vocabulary, params[row]); });
}
