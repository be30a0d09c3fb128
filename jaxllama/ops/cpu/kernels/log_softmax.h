// One row's log-probabilities, and its weights for sampling. Included by variant.h.

constexpr float kNever = -std::numeric_limits<float>::infinity();

// Lanes past `count` get no probability.
INLINE Vec LoadLogits(const float* x, int64_t count) {
  if (count >= kLanes) return Load(x);
  Vec tail = Splat(kNever);
  for (int lane = 0; lane < count; ++lane) tail[lane] = x[lane];
  return tail;
}

// A NaN or a positive infinity makes the whole row NaN.
inline void RunLogSoftmax(const float* x, int64_t size, float* out) {
  constexpr int64_t kRun = 32 * kLanes;  // a longer sum in float32 would lose its small terms
  Vec peaks = Splat(kNever);
  for (int64_t i = 0; i < size; i += kLanes) peaks = Max(LoadLogits(x + i, size - i), peaks);
  float peak = kNever;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max<float>(peak, peaks[lane]);
  double total = 0;
  for (int64_t first = 0; first < size; first += kRun) {
    Vec sum = {};
    for (int64_t i = first; i < std::min(first + kRun, size); i += kLanes) {
      sum += Exp(LoadLogits(x + i, size - i) - peak);
    }
    total += SumLanes(sum);
  }
  const float log_total = std::log(total);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] - peak - log_total;
}

inline void RunExponentials(const float* x, int64_t size, float peak, float temperature,
                            float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreSome(out + i, Exp((LoadLogits(x + i, size - i) - peak) / temperature), size - i);
  }
}
