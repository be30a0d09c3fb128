// The gradients of causal attention within whole rows. Included by variant.h.
//
// A task takes one head of one row. It makes the scores again for one tile of queries at a time,
// so its memory grows with a row's length and not with the square.

// sums[r][:] (+)= the sum over i of left[r * stride + i * step] * tile[i][:], in whole panels.
template <bool kAccumulate>
__attribute__((noinline)) void MultiplyTile(float* sums, const float* left, int64_t rows,
                                            int64_t stride, int64_t step, const float* tile,
                                            int64_t depth, int64_t width) {
  WithConstant<kTileVectors>(CeilDiv(width, kLanes), [&](auto vectors) {
    for (int64_t row = 0; row < rows; row += kPanel) {
      const float* panel[kPanel];
      for (int r = 0; r < kPanel; ++r) panel[r] = left + std::min(row + r, rows - 1) * stride;
      MultiplyPanel<FloatMath, decltype(vectors)::value, kAccumulate>(sums + row * kTile, panel,
                                                                      step, tile, depth);
    }
  });
}

// For a vector of queries, turns their scores into weights, and the changes in those weights into
// changes in the scores. Each query sees the keys between its lanes of `first` and `last`.
INLINE void SoftmaxGradient(float* scores, float* changes, int64_t keys, Vec first, Vec last) {
  const auto if_seen = [=](int64_t i, Vec seen, Vec hidden) __attribute__((always_inline)) {
    const Vec key = Splat(i), in_window = key >= first ? seen : hidden;
    return key <= last ? in_window : hidden;
  };
  Vec peak = Splat(kHidden), total = {}, mean = {};
  for (int64_t i = 0; i < keys; ++i) peak = Max(peak, if_seen(i, Load(scores + i * kTile), peak));
  for (int64_t i = 0; i < keys; ++i) {
    const Vec weight = Exp(if_seen(i, Load(scores + i * kTile) - peak, Splat(kHidden)));
    const Vec change = if_seen(i, Load(changes + i * kTile), Vec{});
    Store(scores + i * kTile, weight);
    Store(changes + i * kTile, change);
    total += weight;
    mean += weight * change;
  }
  const Vec share = 1 / total;
  for (int64_t i = 0; i < keys * kTile; i += kTile) {
    const Vec weight = Load(scores + i) * share;
    Store(scores + i, weight);
    Store(changes + i, weight * (Load(changes + i) - mean * share));
  }
}

// Writes d_q. This head's shares of d_k and d_v go to `sums`, each as (strips, length, kTile),
// where a strip is kTile features.
inline void HeadGradient(const AttentionGradient& op, int64_t row, int64_t head, int64_t length,
                         float* sums) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, width = op.width, padded = RoundUp(dim, kTile);
  float* kv = scratch.Get<float>(2 * length * (padded + kTile) + 5 * kTile * padded);
  float* by_key = kv + 2 * length * padded;  // the weights, and the changes in the scores
  float* by_query = by_key + 2 * length * kTile;
  float* by_feature = by_query + kTile * padded;  // these two hold q, and then the output's change
  float* strips = by_feature + 2 * kTile * padded;
  float *weights = by_key, *d_scores = by_key + length * kTile;

  const int64_t kv_head = head / (op.heads / op.kv_heads);
  WithType(op.type, [&](auto element) {  // rounded as the forward pass read them
    for (int64_t i = 0; i < 2 * width; ++i) {
      const int64_t at = ((row * width + i % width) * op.kv_heads + kv_head) * dim;
      RoundInput<FloatMath, decltype(element)>(kv + i * dim, (i < width ? op.k : op.v) + at, dim);
    }
  });
  std::fill_n(sums, 2 * length * padded, 0.f);
  const float scale = 1 / std::sqrt(float(dim));
  for (int64_t query = 0; query < width; query += kTile) {
    const int64_t count = std::min<int64_t>(kTile, width - query), lanes = RoundUp(count, kLanes);
    const int64_t begin = op.window.FirstVisible(query), keys = query + count - begin;
    const auto place = [&](int64_t t) {
      return ((row * width + query + std::min(t, count - 1)) * op.heads + head) * dim;
    };
    // Scores are keys times queries, and the weights' changes are values times the output's.
    for (int side = 0; side < 2; ++side) {
      float *turned = by_feature + side * kTile * padded, *own = strips + side * kTile * padded;
      for (int64_t t = 0; t < lanes; ++t) {
        float* line = by_query + t * padded;
        Convert(line, (side ? op.change : op.q) + place(t), dim, side ? 1 : scale);
        for (int64_t d = 0; d < dim; d += kTile) Convert(own + (d + t) * kTile, line + d, kTile);
      }
      Transpose(turned, kTile, by_query, padded, lanes, dim);
      const float* seen = kv + (side * width + begin) * dim;
      MultiplyTile<false>(side ? d_scores : weights, seen, keys, dim, 1, turned, dim, count);
    }
    for (int64_t t = 0; t < count; t += kLanes) {
      Vec first, last;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t position = query + std::min(t + lane, count - 1);
        first[lane] = op.window.FirstVisible(position) - begin;
        last[lane] = position - begin;
      }
      SoftmaxGradient(weights + t, d_scores + t, keys, first, last);
    }
    // d_k is the scores' changes times q, and d_v is the weights times the output's change.
    const int64_t whole = RoundUp(keys, kPanel);  // the keys that fill it up must gain nothing
    for (int side = 0; side < 2; ++side) {
      float* factors = side ? weights : d_scores;
      std::fill(factors + keys * kTile, factors + whole * kTile, 0.f);
      for (int64_t d = 0; d < dim; d += kTile) {
        const int64_t strip = side * padded + d;
        MultiplyTile<true>(sums + strip * length + begin * kTile, factors, whole, kTile, 1,
                           strips + strip * kTile, count, dim - d);
      }
    }
    MultiplyTile<false>(by_feature, kv + begin * dim, dim, 1, dim, d_scores, keys, count);
    Transpose(by_query, padded, by_feature, kTile, dim, lanes);
    for (int64_t t = 0; t < count; ++t) {
      Convert(op.d_q + place(t), by_query + t * padded, dim, scale);
    }
  }
}

inline void RunAttentionGradient(const AttentionGradient& op) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, padded = RoundUp(dim, kTile), group = op.heads / op.kv_heads;
  const int64_t length = op.width + kPanel, size = 2 * length * padded;
  // Rows go in waves, so that the heads' shares are added up while they are in the cache.
  const int64_t wave = CeilDiv(256, op.width);
  float* shares = scratch.Get<float>(std::min(wave, op.rows) * op.heads * size);
  for (int64_t first = 0; first < op.rows; first += wave) {
    const int64_t rows = std::min(wave, op.rows - first);
    ParallelFor(rows * op.heads, [&](int64_t i) {
      HeadGradient(op, first + i / op.heads, i % op.heads, length, shares + i * size);
    });
    ParallelFor(2 * rows * op.kv_heads, [&](int64_t task) {
      const int64_t side = task % 2, i = task / 2, row = first + i / op.kv_heads;
      const float* own = shares + i * group * size + side * padded * length;
      float* to = (side ? op.d_v : op.d_k) + (row * op.width * op.kv_heads + i % op.kv_heads) * dim;
      for (int64_t key = 0; key < op.width; ++key, to += op.kv_heads * dim) {
        for (int64_t d = 0; d < dim; d += kLanes) {
          const float* from = own + (d / kTile * length + key) * kTile + d % kTile;
          Vec sum = {};
          for (int64_t head = 0; head < group; ++head) sum += Load(from + head * size);
          StoreSome(to + d, sum, dim - d);
        }
      }
    });
  }
}
