// SwiGLU's product, and its gradients. Included by variant.h.

constexpr int64_t kGatingTask = 4096;  // elements

// factor / (1 + e^-x), written so that no exponent is positive.
INLINE Vec TimesSigmoid(Vec factor, Vec x) {
  const Vec small = Exp(Min(x, -x));
  return factor * (x < 0 ? small : Splat(1)) / (1 + small);
}

inline void RunGating(const float* gate, const float* up, int64_t size, float* out) {
  ParallelFor(CeilDiv(size, kGatingTask), [=](int64_t task) {
    const int64_t end = std::min((task + 1) * kGatingTask, size);
    for (int64_t i = task * kGatingTask; i < end; i += kLanes) {
      const Vec x = LoadSome(gate + i, end - i);
      StoreSome(out + i, TimesSigmoid(x, x) * LoadSome(up + i, end - i), end - i);
    }
  });
}

inline void RunGatingGradient(const float* gate, const float* up, const float* change, int64_t size,
                              float* d_gate, float* d_up) {
  ParallelFor(CeilDiv(size, kGatingTask), [=](int64_t task) {
    const int64_t end = std::min((task + 1) * kGatingTask, size);
    for (int64_t i = task * kGatingTask; i < end; i += kLanes) {
      const Vec x = LoadSome(gate + i, end - i), sigmoid = TimesSigmoid(Splat(1), x);
      const Vec passed = LoadSome(change + i, end - i) * sigmoid;
      StoreSome(d_gate + i, passed * LoadSome(up + i, end - i) * (1 + x * (1 - sigmoid)), end - i);
      StoreSome(d_up + i, passed * x, end - i);
    }
  });
}
