// Causal attention over a paged cache, reading only the filled slots. Included by variant.h.

constexpr float kHidden = -1e30f;  // not -inf, whose difference from itself is NaN

inline void ZeroPadding(const Attention& op) {
  std::vector<char> is_real(op.tokens);
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.size[row]) std::fill_n(is_real.begin() + op.offset[row], op.size[row], 1);
  }
  const int64_t size = op.heads * op.dim;
  for (int64_t t = 0; t < op.tokens; ++t) {
    if (!is_real[t]) std::fill_n(op.out + t * size, size, 0.f);
  }
}

// Decoding splits each query's context into spans, which threads take apart and which are then
// merged. A span covers all heads, so that it reads whole pages.
constexpr int64_t kSpan = 64;
constexpr int kGroupHeads = kLanes == 16 ? 4 : 2;  // query heads that share one load of a key

struct Span {
  int64_t row, token, position;  // of the query
  int64_t begin, end;            // of the keys
};

// A span is read head by head. Meanwhile the next one is fetched in the order in which it lies,
// kSpan keys and values for each KV head, in runs that stay within a page.
template <class T>
struct Upcoming {
  static constexpr uint64_t kRun = 16;
  const T* runs[kSpan / kRun];

  INLINE const T* Key(uint64_t i, int64_t dim) const { return runs[i / kRun] + i % kRun * dim; }
};

template <class T>
INLINE Upcoming<T> PartOfNextSpan(const Attention& op, const Span& span, int64_t kv_head) {
  Upcoming<T> part;
  for (int64_t i = 0; i < kSpan; i += part.kRun) {
    const int64_t number = kv_head * kSpan + i, position = span.end + number / op.kv_heads;
    const int64_t first = FirstHead(op, span.row, std::min(position, span.position));
    const int64_t head = first + number % op.kv_heads;
    part.runs[i / part.kRun] = static_cast<const T*>(op.keys) + head * op.dim;
    if constexpr (kScaled<T>) {
      for (int64_t half : {0, 8}) __builtin_prefetch(op.scales + 2 * (head + half), 0, 2);
    }
  }
  return part;
}

// scores[h][i] = q[h] . key i, for i below `count` rounded up to 4.
template <int kHeads, class T>
INLINE void ScoreKeys(float* scores, const float* q, const T* keys, const int64_t* offsets,
                      int64_t count, int64_t dim, const Upcoming<T>& upcoming) {
  for (int64_t i = 0; i < count; i += 4) {
    Vec sum[kHeads][4] = {};
    const T* next = upcoming.Key(i, dim);
    const auto accumulate = [&](int64_t d, int64_t size) __attribute__((always_inline)) {
      Vec key[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        key[j] = LoadSome(keys + offsets[i + j] + d, size);
        if (d * sizeof(T) % 64 == 0) __builtin_prefetch(next + j * dim + d, 0, 2);
      }
      UNROLL for (int h = 0; h < kHeads; ++h) {
        const Vec query = LoadSome(q + h * dim + d, size);
        UNROLL for (int j = 0; j < 4; ++j) sum[h][j] += query * key[j];
      }
    };
    int64_t d = 0;
    for (; d + kLanes <= dim; d += kLanes) accumulate(d, kLanes);
    if (d < dim) accumulate(d, dim - d);
    UNROLL for (int h = 0; h < kHeads; ++h) {
      Write(scores + h * kSpan + i, Sum4(sum[h][0], sum[h][1], sum[h][2], sum[h][3]));
    }
  }
}

// out[h][:] = the sum over i of weights[h][i] * value i, for kVectors vectors of features.
template <int kHeads, int kVectors, class T>
INLINE void MixValues(float* out, int64_t stride, const float* weights, const T* values,
                      const int64_t* offsets, int64_t count, int64_t dim, int64_t size,
                      const Upcoming<T>& upcoming, int64_t ahead) {
  Vec sum[kHeads][kVectors] = {};
  for (int64_t i = 0; i < count; ++i) {
    const T* next = upcoming.Key(i, dim) + ahead;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec value = LoadSome(values + offsets[i] + v * kLanes, size);
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(next + v * kLanes, 0, 2);
      UNROLL for (int h = 0; h < kHeads; ++h) sum[h][v] += weights[h * kSpan + i] * value;
    }
  }
  UNROLL for (int h = 0; h < kHeads; ++h) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(out + h * stride + v * kLanes, sum[h][v]);
  }
}

// Turns `count` scores into weights relative to their peak, and notes that peak and their total.
INLINE void WeighSpan(float* scores, int64_t count, float scale, float* peak_and_total) {
  std::fill(scores + count, scores + kSpan, kHidden);
  Vec peaks = Splat(kHidden), total = {};
  for (int64_t i = 0; i < kSpan; i += kLanes) peaks = Max(peaks, Load(scores + i));
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = std::max<float>(peak, peaks[lane]);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = Exp((Load(scores + i) - peak) * scale);
    Store(scores + i, weights);
    total += weights;
  }
  peak_and_total[0] = peak * scale;
  peak_and_total[1] = SumLanes(total);
}

// For each head, `stride` floats of `out`: the weighted values, then the weights' peak and total.
// It takes the KV heads from `first_kv` up to `end_kv`.
template <class T>
void AttendSpan(const Attention& op, const Span& span, int64_t first_kv, int64_t end_kv, float* out,
                int64_t stride) {
  const int64_t dim = op.dim, group = op.heads / op.kv_heads, count = span.end - span.begin;
  int64_t firsts[kSpan], offsets[kSpan];
  for (int64_t i = 0; i < RoundUp(count, 4); ++i) {
    firsts[i] = FirstHead(op, span.row, std::min(span.begin + i, span.end - 1));
    offsets[i] = firsts[i] * dim;
  }
  const int64_t to_values = static_cast<const T*>(op.values) - static_cast<const T*>(op.keys);
  Upcoming<T> upcoming = {};
  for (int64_t head = first_kv * group, heads; head < end_kv * group; head += heads) {
    heads = std::min<int64_t>(kGroupHeads, group - head % group);
    const float* q = op.q + (span.token * op.heads + head) * dim;
    const T* keys = static_cast<const T*>(op.keys) + head / group * dim;
    const T* values = static_cast<const T*>(op.values) + head / group * dim;
    float* to = out + head * stride;
    if (head % group == 0) upcoming = PartOfNextSpan<T>(op, span, head / group);
    WithConstant<kGroupHeads>(heads, [&](auto constant) {
      constexpr int kHeads = decltype(constant)::value;
      alignas(64) float scores[kHeads * kSpan];
      ScoreKeys<kHeads>(scores, q, keys, offsets, count, dim, upcoming);
      alignas(64) float key_scales[kSpan], value_scales[kSpan];
      for (int64_t i = 0; kScaled<T> && i < count; ++i) {
        const float* pair = op.scales + 2 * (firsts[i] + head / group);
        key_scales[i] = pair[0];
        value_scales[i] = pair[1];
      }
      for (int h = 0; h < kHeads; ++h) {
        float* own = scores + h * kSpan;
        for (int64_t i = 0; kScaled<T> && i < count; ++i) own[i] *= key_scales[i];
        WeighSpan(own, count, 1 / std::sqrt(float(dim)), to + (h + 1) * stride - 2);
        for (int64_t i = 0; kScaled<T> && i < count; ++i) own[i] *= value_scales[i];
      }
      int64_t d = 0;
      for (; d + 4 * kLanes <= dim; d += 4 * kLanes) {
        MixValues<kHeads, 4>(to + d, stride, scores, values + d, offsets, count, dim, kLanes,
                             upcoming, to_values + d);
      }
      for (; d < dim; d += kLanes) {
        MixValues<kHeads, 1>(to + d, stride, scores, values + d, offsets, count, dim, dim - d,
                             upcoming, to_values + d);
      }
    });
  }
}

// Joins one head's `count` parts, which `AttendSpan` wrote `step` apart. Two inlined copies might
// be compiled to round differently.
__attribute__((noinline)) inline void MergeSpans(float* out, int64_t dim, const float* parts,
                                                 int64_t stride, int64_t count, int64_t step) {
  float peak = kHidden, total = 0;
  for (const float* part = parts; part < parts + count * step; part += step) {
    for (int64_t d = 0; d < dim; d += 16) __builtin_prefetch(part + d);
    peak = std::max(peak, part[stride - 2]);
  }
  std::fill_n(out, dim, 0.f);
  for (const float* part = parts; part < parts + count * step; part += step) {
    const float weight = std::exp(part[stride - 2] - peak);
    total += weight * part[stride - 1];
    for (int64_t d = 0; d < dim; ++d) out[d] += weight * part[d];
  }
  for (int64_t d = 0; d < dim; ++d) out[d] /= total;
}

// `firsts` has where each query's spans begin, and where the last ones end.
template <class T>
__attribute__((noinline)) void AttendQueries(const Attention& op, const std::vector<Span>& spans,
                                             const std::vector<int64_t>& firsts) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, stride = RoundUp(dim, kLanes) + kLanes, size = op.heads * stride;
  float* parts = scratch.Get<float>(spans.size() * size);
  // A lone span would leave the other threads idle, so its heads are divided.
  const int64_t cuts = spans.size() == 1 ? std::min<int64_t>(2, op.kv_heads) : 1;
  ParallelFor(spans.size() * cuts, [&](int64_t task) {
    const int64_t i = task / cuts, cut = task % cuts;
    AttendSpan<T>(op, spans[i], op.kv_heads * cut / cuts, op.kv_heads * (cut + 1) / cuts,
                  parts + i * size, stride);
  });

  // A task merges one head of one query. With few spans, that is not worth sharing.
  const auto merge = [&](int64_t task) {
    const int64_t query = task / op.heads, head = task % op.heads, first = firsts[query];
    MergeSpans(op.out + (spans[first].token * op.heads + head) * dim, dim,
               parts + first * size + head * stride, stride, firsts[query + 1] - first, size);
  };
  const int64_t tasks = (firsts.size() - 1) * op.heads;
  if (spans.size() > 4) return ParallelFor(tasks, merge);
  for (int64_t task = 0; task < tasks; ++task) merge(task);
}

// A query's result depends on nothing but its own keys and values. Queries go in waves, because
// the parts of a whole prompt's would fill much memory.
template <class T>
void AttendDecoding(const Attention& op) {
  constexpr size_t kWave = 512;  // spans
  std::vector<Span> spans;
  std::vector<int64_t> firsts = {0};
  for (int64_t row = 0; row < op.rows; ++row) {
    for (int64_t i = 0; op.decoding[row] && i < op.size[row]; ++i) {
      if (spans.size() >= kWave) {
        AttendQueries<T>(op, spans, firsts);
        spans.clear();
        firsts.resize(1);
      }
      const int64_t position = op.start[row] + i;
      for (int64_t begin = op.window.FirstVisible(position); begin <= position; begin += kSpan) {
        const int64_t end = std::min(begin + kSpan, position + 1);
        spans.push_back({row, op.offset[row] + i, position, begin, end});
      }
      firsts.push_back(spans.size());
    }
  }
  AttendQueries<T>(op, spans, firsts);
}

// Prefill: one tile of the (token, head) pairs that share a KV head, by an online softmax over
// blocks of keys. Blocks begin at fixed positions, so how a prompt is chunked changes no rounding.
template <int kVectors, class T>
void AttendTile(const Attention& op, int64_t row, int64_t kv_head, int64_t first, int64_t count) {
  constexpr int64_t kKeys = 64;
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, padded = RoundUp(dim, kPanel), group = op.heads / op.kv_heads;
  float* q = scratch.Get<float>((2 * padded + kKeys) * kTile + 2 * kKeys * padded);
  float* mixed = q + padded * kTile;
  float* scores = mixed + padded * kTile;
  float* keys = scores + kKeys * kTile;
  float* values = keys + kKeys * padded;
  float* by_pair = keys;  // (kTile, dim): the queries before the blocks, and the results after them

  alignas(64) float positions[kTile], firsts[kTile];  // each sees the keys between these two
  int64_t places[kTile];
  const float scale = 1 / std::sqrt(float(dim));
  for (int64_t t = 0; t < kVectors * kLanes; ++t) {
    const int64_t pair = first + std::min(t, count - 1), token = pair / group;
    places[t] = ((op.offset[row] + token) * op.heads + kv_head * group + pair % group) * dim;
    positions[t] = op.start[row] + token;
    firsts[t] = op.window.FirstVisible(op.start[row] + token);
    Convert(by_pair + t * dim, op.q + places[t], dim, scale);
  }
  Transpose(q, kTile, by_pair, dim, kVectors * kLanes, dim);
  std::fill_n(mixed, padded * kTile, 0.f);
  Vec peak[kVectors], total[kVectors] = {};
  for (Vec& lanes : peak) lanes = Splat(kHidden);

  const int64_t length = int64_t(positions[count - 1]) + 1;
  const int64_t earliest = firsts[0];
  for (int64_t begin = earliest / kKeys * kKeys; begin < length; begin += kKeys) {
    const int64_t size = std::min(kKeys, length - begin);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t head = FirstHead(op, row, std::max(begin + i, earliest)) + kv_head;
      const int64_t later = std::clamp(begin + i + kKeys, earliest, length - 1);
      PrefetchHead<T>(op, FirstHead(op, row, later) + kv_head);
      LoadHead<T>(op, head, keys + i * padded, values + i * padded);
    }
    const float* rows[kPanel];
    for (int64_t i = 0; i < size; i += kPanel) {
      for (int r = 0; r < kPanel; ++r) rows[r] = keys + std::min(i + r, size - 1) * padded;
      MultiplyPanel<FloatMath, kVectors>(scores + i * kTile, rows, 1, q, dim);
    }
    for (int v = 0; v < kVectors; ++v) {
      float* column = scores + v * kLanes;
      const Vec position = Load(positions + v * kLanes), first_seen = Load(firsts + v * kLanes);
      Vec highest = peak[v], sum = {};
      const bool all_visible = begin + size - 1 <= positions[0] && begin >= firsts[count - 1];
      for (int64_t i = 0; all_visible && i < size; ++i) {
        highest = Max(highest, Load(column + i * kTile));
      }
      for (int64_t i = 0; !all_visible && i < size; ++i) {
        const Vec key = Splat(begin + i);
        const Vec in_window = key >= first_seen ? Load(column + i * kTile) : Splat(kHidden);
        const Vec score = key <= position ? in_window : Splat(kHidden);
        Store(column + i * kTile, score);
        highest = Max(highest, score);
      }
      for (int64_t i = 0; i < size; ++i) {
        const Vec weight = Exp(Load(column + i * kTile) - highest);
        Store(column + i * kTile, weight);
        sum += weight;
      }
      const Vec decay = Exp(peak[v] - highest);
      for (float* m = mixed + v * kLanes; m < mixed + dim * kTile; m += kTile) {
        Store(m, Load(m) * decay);
      }
      peak[v] = highest;
      total[v] = total[v] * decay + sum;
    }
    for (int64_t d = 0; d < dim; d += kPanel) {
      for (int r = 0; r < kPanel; ++r) rows[r] = values + d + r;
      MultiplyPanel<FloatMath, kVectors, true>(mixed + d * kTile, rows, padded, scores, size);
    }
  }
  Transpose(by_pair, dim, mixed, kTile, dim, kVectors * kLanes);
  for (int64_t t = 0; t < count; ++t) {
    Convert(op.out + places[t], by_pair + t * dim, dim, 1 / total[t / kLanes][t % kLanes]);
  }
}

template <class T>
void AttendPrompts(const Attention& op) {
  struct Tile { int64_t row, kv_head, first, count; };
  std::vector<Tile> tiles;
  for (int64_t row = 0; row < op.rows; ++row) {
    const int64_t pairs = op.decoding[row] ? 0 : op.size[row] * (op.heads / op.kv_heads);
    for (int64_t kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
      for (int64_t first = 0; first < pairs; first += kTile) {
        tiles.push_back({row, kv_head, first, std::min<int64_t>(kTile, pairs - first)});
      }
    }
  }
  ParallelFor(tiles.size(), [&](int64_t i) {
    const Tile& tile = tiles[i];
    WithConstant<kTileVectors>(CeilDiv(tile.count, kLanes), [&](auto vectors) {
      AttendTile<decltype(vectors)::value, T>(op, tile.row, tile.kv_head, tile.first, tile.count);
    });
  });
}

inline void RunAttention(const Attention& op) {
  ZeroPadding(op);
  const auto run = [&](auto element) {
    using T = decltype(element);
    StoreNewTokens<T>(op);
    AttendDecoding<T>(op);
    AttendPrompts<T>(op);
  };
  op.scales ? run(int8_t{}) : WithType(op.type, run);
}
