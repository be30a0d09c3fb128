// Rounds weights to int4. Included by variant.h; quantization/rounding.py has the reference, and the
// method. Rows lie along the lanes, so each row's result depends on that row alone.

constexpr float kTopCode = 15;

// The codes `x * gain + zero` for one group of each row.
struct Grid {
  Vec gain, zero;

  INLINE Vec Nearest(Vec x) const {
    return Round(Min(Max(x * gain + zero, Vec{}), Splat(kTopCode)));
  }
};

INLINE Vec Inverse(Vec scale) { return scale > 1e-30f ? 1 / scale : Vec{}; }

// The weighted moments of a grid's codes.
struct Moments {
  Vec average = {}, variance = {}, covariance = {};

  INLINE Moments(const Grid& grid, const Vec* x, const float* weights, const Vec* centred) {
    for (int i = 0; i < kGroup; ++i) {
      const Vec code = grid.Nearest(x[i]), weighted = code * weights[i];
      average += weighted;
      variance += weighted * code;
      covariance += centred[i] * code;
    }
    variance -= average * average;
  }
};

// Gives the scale, which float16 holds, and the zero point in eighths.
INLINE void SearchGroup(const Int4Search& op, const Vec* x, const float* weights, Vec& scale,
                        Vec& eighths) {
  Vec low = {}, high = {}, mean = {}, centred[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    low = Min(low, x[i]);
    high = Max(high, x[i]);
    mean += x[i] * weights[i];
  }
  for (int i = 0; i < kGroup; ++i) centred[i] = (x[i] - mean) * weights[i];

  Grid best = {};
  Vec most = Splat(-1);
  for (int64_t c = 0; c < op.candidates; ++c) {
    const Vec gain = Inverse((high - low) / (kTopCode + op.under[c] + op.over[c]));
    const Grid grid = {gain, -low * gain - op.under[c]};
    const Moments codes(grid, x, weights, centred);
    const Vec explained = codes.covariance * codes.covariance / Max(codes.variance, Splat(1e-2f));
    best = {explained > most ? grid.gain : best.gain, explained > most ? grid.zero : best.zero};
    most = Max(explained, most);
  }

  const Moments codes(best, x, weights, centred);
  const Vec slope = codes.covariance / codes.variance, zero = codes.average - mean / slope;
  const Vec ratio = slope * best.gain;
  const Vec outside = Max(Max(0.5f - ratio, ratio - 1.5f), Max(-zero, zero - kTopCode));
  const Vec plain = (high - low) / kTopCode + mean * 0;  // a NaN reaches the scale through the mean
  const Vec misfit = outside + (ratio + zero) * 0;       // NaN where no line fits
  F16 halves[kLanes];
  Store(halves, misfit <= 0 ? slope : plain);
  scale = Load(halves);
  eighths = Round((misfit <= 0 ? zero : -low * Inverse(plain)) * 8);
}

template <class W>
void SearchRows(const Int4Search& op, int64_t first) {
  const int64_t count = std::min<int64_t>(kLanes, op.rows - first), groups = op.depth / kGroup;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t corner = first * op.depth + group * kGroup;
    float by_row[kLanes][kGroup] = {};
    for (int64_t r = 0; r < count; ++r) {
      Convert(by_row[r], static_cast<const W*>(op.values) + corner + r * op.depth, kGroup);
    }
    Vec x[kGroup], scale, eighths;
    Transpose(reinterpret_cast<float*>(x), kLanes, by_row[0], kGroup, kLanes, kGroup);
    SearchGroup(op, x, op.weights + group * kGroup, scale, eighths);

    F16 scales[kLanes];
    int8_t zeros[kLanes];
    Store(scales, scale);
    Store(zeros, eighths);
    const Vec gain = Inverse(scale);
    for (int64_t r = 0; r < count; ++r) {
      op.scales[(first + r) * groups + group] = scales[r];
      op.zeros[(first + r) * groups + group] = zeros[r];
      const Grid grid = {Splat(gain[r]), Splat(eighths[r] / 8)};
      for (int i = 0; i < kGroup; i += kLanes) {
        Store(op.codes + corner + r * op.depth + i, grid.Nearest(Load(by_row[r] + i)));
      }
    }
  }
}

// On the calling thread. Were a thread of Python's to start the pool, its workers would not flush
// subnormals as XLA's threads do.
inline void RunInt4Search(const Int4Search& op) {
  WithType(op.type, [&](auto element) {
    for (int64_t row = 0; row < op.rows; row += kLanes) SearchRows<decltype(element)>(op, row);
  });
}
