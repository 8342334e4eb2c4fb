// From logits to tokens, as in drawing.py. The filters' threshold is found by bisection, so nothing is sorted.
#include <limits>

#include "simd.h"
#include "threads.h"

namespace {

constexpr int kRun = 32 * kLanes;  // weights that are summed in float32, before their sum goes into a double
constexpr float kNever = -std::numeric_limits<float>::infinity();

// Of one run, the weights from `least` up: their sum, or how many they are.
INLINE float kept(const float* weights, float least, bool count) {
  Vec totals[4] = {};
  for (int i = 0; i < kRun; i += 4 * kLanes)
    for (int j = 0; j < 4; ++j) {
      const Vec weight = load(weights + i + j * kLanes);
      totals[j] += weight >= least ? (count ? splat(1) : weight) : Vec{};
    }
  return sum(totals[0] + totals[1] + totals[2] + totals[3]);
}

template <bool Count>
double total(const float* weights, int size, float least) {
  double found = 0;
  for (int i = 0; i < size; i += kRun) found += kept(weights + i, least, Count);
  return found;
}

// The highest threshold, from `least` up, that keeps this much. Positive floats are ordered as their bits are.
template <bool Count>
float threshold(const float* weights, int size, float least, double wanted) {
  const float one = 1;
  uint32_t low = read<uint32_t>(&least), high = read<uint32_t>(&one);
  for (double above = 0, from = total<Count>(weights, size, least); low < high;) {
    if (!Count && from - above < 1.5 * read<float>(&low)) break;  // one weight is left between the two
    const uint32_t middle = low + (high - low + 1) / 2;
    const double found = total<Count>(weights, size, read<float>(&middle));
    if (found >= wanted) low = middle, from = found;
    else high = middle - 1, above = found;
    if (found == wanted) break;
  }
  return read<float>(&low);
}

int draw(const float* logits, int vocabulary, const Draw& options) {
  Vec most = splat(kNever);
  int i = 0;
  for (; i + kLanes <= vocabulary; i += kLanes) most = max(load(logits + i), most);
  for (; i < vocabulary; ++i) most[0] = std::max<float>(most[0], logits[i]);
  const float top = largest(most), temperature = options.temperature;
  const auto best = [&] { return (std::find(logits, logits + vocabulary, top) - logits) % vocabulary; };
  if (!temperature) return best();

  static thread_local Scratch scratch;
  const int size = divide_up(vocabulary, kRun) * kRun;
  float* const weights = scratch.floats(size);
  std::fill(std::copy_n(logits, vocabulary, weights), weights + size, kNever);
  for (i = 0; i < size; i += kLanes) store(weights + i, exp((load(weights + i) - top) / temperature));

  float least = 0;
  if (options.top_k > 0 && options.top_k < vocabulary) least = threshold<true>(weights, size, least, options.top_k);
  if (options.top_p < 1) least = threshold<false>(weights, size, least, options.top_p * total<false>(weights, size, least));
  least = std::max<float>(least, options.min_p);

  double left = options.point * total<false>(weights, size, least);
  for (int first = 0; first < size; first += kRun) {
    const float run = kept(weights + first, least, false);
    if (left < run) {
      int token = 0;
      for (i = first; i < first + kRun && left >= 0; ++i)
        if (weights[i] > 0 && weights[i] >= least) left -= weights[token = i];
      return token;
    }
    left -= run;
  }
  return best();
}

}  // namespace

void qt_draw(const float* logits, int32_t rows, int32_t vocabulary, const Draw* draws, int64_t* tokens) {
  parallel(rows, [&](int row) { tokens[row] = draw(logits + size_t(row) * vocabulary, vocabulary, draws[row]); });
}
