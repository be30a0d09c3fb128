// From one row's logits to its token. It selects, which unlike a sort is linear in the vocabulary.

#include <array>
#include <numeric>

#include "kernels.h"

namespace jaxllama {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kColdest = 1e-20f;  // as in ops/sampling.py

struct Candidate {
  float logit;
  int32_t id;

  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : id < other.id;
  }
};

// Leaves the best k, in no order, in `found`. A NaN counts as infinite.
void FindBest(const float* x, int64_t size, int64_t k, std::vector<Candidate>& found) {
  constexpr int64_t kRun = 64;  // few runs have a candidate, and the test for one is vectorised
  float floor = std::numeric_limits<float>::quiet_NaN();  // which lets all pass
  found.clear();
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t end = std::min(first + kRun, size);
    int32_t any = 0;
    for (int64_t i = first; i < end; ++i) any |= !(x[i] <= floor);
    for (int32_t i = first; any && i < end; ++i) {
      if (!(x[i] <= floor)) found.push_back({std::isnan(x[i]) ? kInfinity : x[i], i});
    }
    if (int64_t(found.size()) < 2 * k && end < size) continue;
    std::nth_element(found.begin(), found.begin() + k - 1, found.end());
    found.resize(k);
    floor = found.back().logit;
  }
}

float Sum(const float* x, int64_t size) {
  float sums[8] = {};
  int64_t i = 0;
  for (; i + 8 <= size; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += x[i + lane];
  }
  for (; i < size; ++i) sums[0] += x[i];
  return std::accumulate(sums, sums + 8, 0.f);
}

// Zeroes the weights outside top-k, and then outside top-p of what is left.
void KeepBest(const float* logits, float* weights, int64_t size, int64_t top_k, float top_p) {
  const bool by_count = top_k > 0 && top_k < size;
  if (!by_count && top_p >= 1) return;
  static thread_local std::vector<Candidate> found;
  const auto mass_of = [=](auto begin, auto end) {
    double mass = 0;
    for (; begin < end; ++begin) mass += weights[begin->id];
    return mass;
  };
  double mass = 0;
  if (by_count) {
    FindBest(logits, size, top_k, found);
    mass = mass_of(found.begin(), found.end());
  } else {
    constexpr int64_t kRun = 256;  // a longer sum in float32 would lose its small terms
    for (int64_t i = 0; i < size; i += kRun) mass += Sum(weights + i, std::min(kRun, size - i));
    // Tokens this light hold, all together, less than the mass that top-p leaves out.
    const float floor = mass * (1 - double(top_p)) / size / 2;
    found.clear();
    for (int32_t i = 0; i < size; ++i) {
      if (weights[i] > floor) found.push_back({logits[i], i});
    }
  }
  // Those before `kept` are in; the last one needed is in [kept, end).
  double missing = mass * top_p;
  auto end = found.end();
  for (auto kept = found.begin(); top_p < 1 && end - kept > 1;) {
    const auto middle = kept + (end - kept) / 2;
    std::nth_element(kept, middle, end);
    const double better = mass_of(kept, middle);
    if (better >= missing) {
      end = middle;
    } else {
      missing -= better;
      kept = middle;
    }
  }
  found.erase(end, found.end());
  std::vector<float> kept;
  for (const Candidate& c : found) kept.push_back(weights[c.id]);
  std::fill_n(weights, size, 0.f);
  for (size_t i = 0; i < kept.size(); ++i) weights[found[i].id] = kept[i];
}

using Key = std::array<uint32_t, 2>;

// Threefry-2x32 with 20 rounds, as in `jax.random`, of the words 0 and `counter`.
Key Threefry(Key key, uint32_t counter) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  uint32_t a = keys[0], b = counter + keys[1];
  for (int group = 0; group < 5; ++group) {
    for (int bits : kRotations[group % 2]) {
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[(group + 1) % 3];
    b += keys[(group + 2) % 3] + group + 1;
  }
  return {a, b};
}

// Picks by weight, with the entries of `jax.random.gumbel(key, ...)` from `first` on.
int64_t Pick(const float* weights, int64_t size, Key key, int64_t first) {
  int64_t best = 0;
  float highest = -kInfinity;
  for (int64_t i = 0; i < size; ++i) {
    if (weights[i] == 0) continue;
    const auto [a, b] = Threefry(key, first + i);
    const float uniform = std::max(((a ^ b) >> 9) * 0x1p-23f, std::numeric_limits<float>::min());
    const float score = std::log(weights[i]) - std::log(-std::log(uniform));
    if (score > highest) highest = score, best = i;
  }
  return best;
}

// Picks a block of the vocabulary, and then a token in it.
int64_t Draw(const Variant& variant, const float* logits, int64_t size, float peak,
             const Sampling& row) {
  static thread_local Scratch scratch;
  const int64_t side = int64_t(std::sqrt(double(size - 1))) + 1;
  float* weights = scratch.Get<float>(side * side + side);
  float* totals = weights + side * side;
  variant.exponentials(logits, size, peak, row.temperature, weights);
  std::fill(weights + size, totals, 0.f);
  KeepBest(logits, weights, size, row.top_k, row.top_p);
  const float min_p = row.min_p;
  for (int64_t i = 0; min_p > 0 && i < size; ++i) weights[i] = weights[i] < min_p ? 0 : weights[i];

  const Key key = Threefry({row.key[0], row.key[1]}, row.position);
  for (int64_t block = 0; block < side; ++block) totals[block] = Sum(weights + block * side, side);
  const int64_t first = Pick(totals, side, key, 0) * side;
  return first + Pick(weights + first, side, key, side);
}

}  // namespace

void TopK(const float* x, int64_t size, int64_t k, float* values, int32_t* ids) {
  static thread_local std::vector<Candidate> found;
  FindBest(x, size, k, found);
  std::sort(found.begin(), found.end());
  for (int64_t i = 0; i < k; ++i) values[i] = x[ids[i] = found[i].id];
}

float Sample(const Variant& variant, const float* logits, const float* raw, int64_t size,
             const Sampling& row, int32_t* token) {
  float peak;
  TopK(logits, size, 1, &peak, token);
  if (!std::isfinite(peak)) return std::numeric_limits<float>::quiet_NaN();
  if (row.temperature >= kColdest) *token = Draw(variant, logits, size, peak, row);
  static thread_local Scratch scratch;
  float* logprobs = scratch.Get<float>(size);
  variant.log_softmax(raw, size, logprobs);
  return logprobs[*token];
}

}  // namespace jaxllama
