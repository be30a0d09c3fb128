// Sends tokens to their experts, and adds up what comes back.

#include <numeric>

#include "kernels.h"

namespace jaxllama {
namespace {

bool IsZero(const float* x, int64_t size) {
  const auto magnitude = [=](int64_t i) {
    uint32_t bits;
    std::memcpy(&bits, x + i, sizeof bits);
    return bits << 1;
  };
  if (magnitude(0)) return false;
  uint32_t any = 0;
  for (int64_t i = 0; i < size; ++i) any |= magnitude(i);
  return !any;
}

// A NaN beats every number, so that it reaches the result.
bool Beats(float a, float b) { return !(a <= b) && !std::isnan(b); }

// Best first, by insertion. Ties go to the lower expert.
void ChooseBest(const float* logits, int64_t n_experts, int64_t top_k, int32_t* best) {
  for (int32_t expert = 0; expert < n_experts; ++expert) {
    int64_t place = std::min<int64_t>(expert, top_k);
    for (; place > 0 && Beats(logits[expert], logits[best[place - 1]]); --place) {
      if (place < top_k) best[place] = best[place - 1];
    }
    if (place < top_k) best[place] = expert;
  }
}

}  // namespace

LivePairs FindLive(const Matmul& op) {
  const int32_t* experts = op.choices.experts;
  const int64_t n_experts = op.choices.n_experts, each = op.choices.each;
  std::vector<int64_t> owners(op.tokens * each, -1), places(n_experts);
  ForRows(op.tokens, [&](int64_t token) {
    const bool is_padding = IsZero(op.x + token * op.depth, op.depth);
    for (int64_t pair = token * each; pair < (token + 1) * each; ++pair) {
      const int64_t expert = experts ? experts[pair] : 0;
      if (is_padding || expert < 0 || expert >= n_experts) {
        for (const Matrix& m : op.matrices) std::fill_n(m.out + pair * m.rows, m.rows, 0.f);
      } else {
        owners[pair] = expert;
      }
    }
  });
  for (int64_t expert : owners) {
    if (expert >= 0) ++places[expert];
  }
  // Each expert's count becomes the place of its next pair.
  LivePairs live;
  int64_t total = 0;
  for (int64_t expert = 0; expert < n_experts; ++expert) {
    const int64_t count = places[expert];
    if (count) live.runs.push_back({expert, total, count});
    live.longest = std::max(live.longest, count);
    places[expert] = total;
    total += count;
  }
  live.pairs.resize(total);
  for (size_t pair = 0; pair < owners.size(); ++pair) {
    if (owners[pair] >= 0) live.pairs[places[owners[pair]]++] = pair;
  }
  return live;
}

void Route(const float* x, const float* logits, int64_t tokens, int64_t depth, int64_t n_experts,
           int64_t top_k, Routing routing, int32_t* experts, float* weights) {
  ForRows(tokens, [=](int64_t token) {
    const float* own = logits + token * n_experts;
    int32_t* best = experts + token * top_k;
    float* weight = weights + token * top_k;
    ChooseBest(own, n_experts, top_k, best);
    if (routing == Routing::kSigmoid) {
      for (int64_t k = 0; k < top_k; ++k) weight[k] = 1 / (1 + std::exp(-own[best[k]]));
    } else {
      const float peak = own[best[0]];
      for (int64_t k = 0; k < top_k; ++k) weight[k] = std::exp(own[best[k]] - peak);
      double total = 0;
      if (routing == Routing::kRenormalized) total = std::accumulate(weight, weight + top_k, 0.0);
      else for (int64_t e = 0; e < n_experts; ++e) total += std::exp(own[e] - peak);
      for (int64_t k = 0; k < top_k; ++k) weight[k] /= total;
    }
    if (IsZero(x + token * depth, depth)) std::fill_n(best, top_k, -1);
  });
}

void Combine(const float* outputs, const float* weights, int64_t tokens, int64_t top_k,
             int64_t size, float* out) {
  ForRows(tokens, [=](int64_t token) {
    float* sum = out + token * size;
    std::fill_n(sum, size, 0.f);
    for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
      AddScaled(sum, outputs + pair * size, size, weights[pair]);
    }
  });
}

}  // namespace jaxllama
