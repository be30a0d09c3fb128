// SwiGLU's product. Included by variant.h.

// x / (1 + e^-x), written so that no exponent is positive.
INLINE Vec Silu(Vec x) {
  const Vec small = Exp(Min(x, -x));
  return x * (x < 0 ? small : Splat(1)) / (1 + small);
}

inline void RunGating(const float* gate, const float* up, int64_t size, float* out) {
  constexpr int64_t kTask = 16384;
  ParallelFor(CeilDiv(size, kTask), [=](int64_t task) {
    const int64_t end = std::min((task + 1) * kTask, size);
    for (int64_t i = task * kTask; i < end; i += kLanes) {
      StoreSome(out + i, Silu(LoadSome(gate + i, end - i)) * LoadSome(up + i, end - i), end - i);
    }
  });
}
