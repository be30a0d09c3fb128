// The best token, and top-k and top-p by selection, which unlike a sort is linear in the vocabulary.

#include "kernels.h"

namespace jaxllama {
namespace {

struct Candidate {
  float score, weight;
  int32_t index;

  bool operator<(const Candidate& other) const {
    return score != other.score ? score > other.score : index < other.index;
  }
};

double Mass(const Candidate* begin, const Candidate* end) {
  double mass = 0;
  for (; begin < end; ++begin) mass += begin->weight;
  return mass;
}

}  // namespace

int64_t Argmax(const float* x, int64_t size) {
  constexpr int64_t kRun = 64;  // few runs hold a better value, and the test for one is vectorised
  int64_t best = 0;
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t end = std::min(first + kRun, size);
    int32_t better = 0;
    for (int64_t i = first; i < end; ++i) better |= !(x[i] <= x[best]);
    for (int64_t i = first; better && i < end; ++i) {
      if (std::isnan(x[i])) return i;
      if (x[i] > x[best]) best = i;
    }
  }
  return best;
}

void KeepBest(const float* scores, const float* weights, int64_t size, int64_t top_k, float top_p,
              float* out) {
  const bool by_count = top_k > 0 && top_k < size;
  if (!by_count && top_p >= 1) return void(std::copy_n(weights, size, out));

  double mass = 0, floor = 0;
  if (!by_count) {
    double sums[8] = {};
    for (int64_t i = 0; i + 8 <= size; i += 8) {
      for (int lane = 0; lane < 8; ++lane) sums[lane] += weights[i + lane];
    }
    for (int64_t i = size / 8 * 8; i < size; ++i) mass += weights[i];
    for (double sum : sums) mass += sum;
    // Tokens this light hold, all together, less than the mass that top-p leaves out.
    floor = mass * (1 - double(top_p)) / size / 2;
  }
  static thread_local Scratch scratch;
  Candidate *const begin = scratch.Get<Candidate>(size), *end = begin;
  for (int32_t i = 0; i < size; ++i) {
    if (weights[i] > float(floor)) *end++ = {scores[i], weights[i], i};  // never a NaN
  }
  if (by_count) {
    if (top_k < end - begin) std::partial_sort(begin, begin + top_k, end);
    end = std::min(end, begin + top_k);
    mass = Mass(begin, end);
  }
  // Those before `kept` are in; the last one needed is in [kept, end).
  double missing = mass * top_p;
  for (Candidate* kept = begin; top_p < 1 && end - kept > 1;) {
    Candidate* middle = kept + (end - kept) / 2;
    std::nth_element(kept, middle, end);
    const double better = Mass(kept, middle);
    if (better >= missing) {
      end = middle;
    } else {
      missing -= better;
      kept = middle;
    }
  }
  std::fill_n(out, size, 0.f);
  for (const Candidate* c = begin; c < end; ++c) out[c->index] = c->weight;
}

}  // namespace jaxllama
