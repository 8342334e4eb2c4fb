// A mixture of experts: the router chooses, the rows are sorted by expert, all experts' products run together, and each
// row sums its results in the order of its choices. So a row's result does not depend on the rows beside it.
#include <limits>
#include <numeric>

#include "activations.h"
#include "block.h"

namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

__attribute__((noinline)) float dot(const float* a, const float* b, int size) {
  Vec sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    for (int j = 0; j < 4; ++j) sums[j] += load(a + i + j * kLanes) * load(b + i + j * kLanes);
  float total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < size; ++i) total += a[i] * b[i];
  return total;
}

// Returns the index of the highest merit, and leaves the lowest in its place. The index is valid even among NaN.
int take_best(float* merits, int count) {
  const int best = std::max_element(merits, merits + count) - merits;
  merits[best] = kLowest;
  return best;
}

// Leaves the experts of all but the best groups no merit.
void keep_best_groups(const Router& router, float* merits, float* group_merits) {
  const int size = router.experts / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    float top[] = {kLowest, kLowest};
    for (const float* merit = merits + group * size; merit < merits + (group + 1) * size; ++merit) {
      top[1] = std::max(top[1], std::min(top[0], *merit));
      top[0] = std::max(top[0], *merit);
    }
    group_merits[group] = top[0] + top[1];
  }
  for (int i = 0; i < router.kept_groups; ++i) take_best(group_merits, router.groups);
  for (int group = 0; group < router.groups; ++group)
    if (group_merits[group] != kLowest) std::fill_n(merits + group * size, size, kLowest);
}

// Chooses one row's experts. It turns the logits into scores in place.
__attribute__((noinline)) void choose(const Router& router, float* scores, int64_t* choices, float* weights) {
  static thread_local Scratch scratch;
  const int count = router.experts;
  float* const merits = scratch.floats(count + router.groups);
  std::copy_n(scores, count, merits);  // Logits are in the order of their scores, and have fewer ties.
  if (router.sigmoid) {
    for (int i = 0; i < count; ++i) scores[i] = sigmoid(scores[i]);
  } else {
    const float top = *std::max_element(scores, scores + count);
    for (int i = 0; i < count; ++i) scores[i] = std::exp(scores[i] - top);
    const float total = std::accumulate(scores, scores + count, 0.f);
    for (int i = 0; i < count; ++i) scores[i] /= total;
  }
  if (router.choice_bias || router.groups > 1)
    for (int i = 0; i < count; ++i) merits[i] = scores[i] + (router.choice_bias ? router.choice_bias[i] : 0.f);
  if (router.groups > 1) keep_best_groups(router, merits, merits + count);

  float total = 1e-20f;
  for (int i = 0; i < router.choices; ++i) {
    choices[i] = take_best(merits, count);
    total += scores[choices[i]];
  }
  for (int i = 0; i < router.choices; ++i)
    weights[i] = scores[choices[i]] / (router.normalised ? total : 1.f) * router.scale;
}

// Runs the chosen experts, and calls finish(row, sum) with each row's weighted sum.
template <class Finish>
void run_experts(const Experts& block, const int64_t* choices, const float* weights, int count, int rows,
                 const float* input, const Finish& finish) {
  // A counting sort. `places` says where each choice's row lies among the sorted ones, or is -1 for another rank's.
  const auto is_local = [&](int64_t expert) { return expert >= block.first && expert < block.first + block.count; };
  std::vector<int> starts(block.count + 1);
  for (int i = 0; i < rows * count; ++i)
    if (is_local(choices[i])) ++starts[choices[i] - block.first + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const size_t total = starts.back();
  std::vector<int> next = starts;
  std::vector<int> places(rows * count, -1);
  std::vector<int32_t> row_ids(total);
  for (int i = 0; i < rows * count; ++i)
    if (is_local(choices[i])) {
      places[i] = next[choices[i] - block.first]++;
      row_ids[places[i]] = i / count;
    }

  const int up_width = block.up->row_width;
  const int inner = block.down->inputs;
  const int width = block.down->row_width;
  float* const raised = projected.floats(total * std::max(up_width, width));
  float* const gated = mixed.floats(total * inner);
  float* const lowered = raised;
  std::vector<Product> ups;
  std::vector<Product> downs;
  for (int expert = 0; expert < block.count; ++expert) {
    const size_t start = starts[expert];
    const int chosen = starts[expert + 1] - start;
    if (!chosen) continue;
    ups.push_back({block.up + expert, input, row_ids.data() + start, chosen, raised + start * up_width});
    downs.push_back({block.down + expert, gated + start * inner, nullptr, chosen, lowered + start * width});
  }
  multiply_all(ups.data(), ups.size(), Fused{});
  qt_gate(&block.gate, raised, total, inner, gated);
  multiply_all(downs.data(), downs.size(), Fused{});

  each_row(rows, [&](size_t row) {
    static thread_local Scratch scratch;
    float* const sum = scratch.floats(width);
    std::fill_n(sum, width, 0.f);
    for (size_t i = row * count; i < (row + 1) * count; ++i)
      if (places[i] >= 0)
        add_result({{}, {}, 1}, lowered + size_t(places[i]) * width, weights[i], width, sum);
    finish(row, sum);
  });
}

}  // namespace

void qt_route(const Router* router, const float* input, int32_t rows, int64_t* choices, float* weights) {
  constexpr int kSide = 8;  // A task takes so many rows and so many experts, which stay in the cache together.
  const int count = router->experts;
  const size_t depth = router->inputs;
  const int columns = divide_up(count, kSide);
  float* const logits = projected.floats(size_t(rows) * count);
  parallel(divide_up(rows, kSide) * columns, [&](int task) {
    const int first_row = task / columns * kSide;
    const int first = task % columns * kSide;
    for (int expert = first; expert < std::min(count, first + kSide); ++expert)
      for (int row = first_row; row < std::min(rows, first_row + kSide); ++row)
        logits[size_t(row) * count + expert] = dot(input + row * depth, router->weight + expert * depth, depth) +
                                               (router->bias ? router->bias[expert] : 0.f);
  });
  each_row(rows, [&](size_t row) {
    choose(*router, logits + row * count, choices + row * router->choices, weights + row * router->choices);
  });
}

void qt_routed_experts(const Experts* block, const Router* router, const Residual* residual, int32_t rows,
                       const float* input, float* output) {
  if (residual->before.weight) {
    float* const normed = results.floats(size_t(rows) * router->inputs);
    qt_rms_norm(&residual->before, input, rows, normed);
    input = normed;
  }
  std::vector<int64_t> choices(size_t(rows) * router->choices);
  std::vector<float> weights(choices.size());
  qt_route(router, input, rows, choices.data(), weights.data());
  const int width = block->down->row_width;
  run_experts(*block, choices.data(), weights.data(), router->choices, rows, input,
              [&](size_t row, float* sum) { add_result(*residual, sum, 1, width, output + row * width); });
}

void qt_chosen_experts(const Experts* block, const int64_t* choices, const float* weights, int32_t count, int32_t rows,
                       const float* input, float* output) {
  const int width = block->down->row_width;
  run_experts(*block, choices, weights, count, rows, input,
              [&](size_t row, const float* sum) { std::copy_n(sum, width, output + row * width); });
}
