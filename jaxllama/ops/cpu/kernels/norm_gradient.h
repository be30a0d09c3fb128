// The gradients of RMSNorm. Included by variant.h.

inline void RunNormGradient(const float* x, const float* gain, const float* change, int64_t rows,
                            int64_t size, float eps, float* d_x, float* d_gain) {
  constexpr int64_t kRows = 32;  // in a task, which has its own share of d_gain
  static thread_local Scratch scratch;
  const int64_t tasks = CeilDiv(rows, kRows), padded = RoundUp(size, kLanes);
  float* shares = scratch.Get<float>(tasks * padded);
  ParallelFor(tasks, [=](int64_t task) {
    float* share = shares + task * padded;
    std::fill_n(share, padded, 0.f);
    const int64_t end = std::min((task + 1) * kRows, rows) * size;
    for (int64_t at = task * kRows * size; at < end; at += size) {
      Vec squares = {}, products = {};
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec value = LoadSome(x + at + i, size - i);
        squares += value * value;
        products += value * LoadSome(change + at + i, size - i) * LoadSome(gain + i, size - i);
      }
      const float scale = 1 / std::sqrt(SumLanes(squares) / size + eps);
      const float along = SumLanes(products) / size * scale * scale * scale;
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec value = LoadSome(x + at + i, size - i);
        const Vec scaled = LoadSome(change + at + i, size - i) * scale;
        StoreSome(d_x + at + i, scaled * LoadSome(gain + i, size - i) - value * along, size - i);
        Store(share + i, Load(share + i) + scaled * value);
      }
    }
  });
  std::fill_n(d_gain, size, 0.f);
  for (int64_t task = 0; task < tasks; ++task) AddScaled(d_gain, shares + task * padded, size);
}
