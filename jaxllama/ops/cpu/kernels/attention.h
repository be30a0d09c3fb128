// Causal attention over a paged cache, reading only the filled slots. Included by variant.h.

#define INLINED __attribute__((always_inline))  // for a lambda

constexpr float kHidden = -1e30f;  // not -inf, whose difference from itself is NaN

// 2^x for x <= 0, within two units in the last place, and 0 below -126.5. Scores are in base 2,
// because this takes half the multiplications of `Exp`.
INLINE Vec Exp2(Vec x) {
  x = Max(Splat(-127), x);
  const Vec shifted = x + (0x1.8p23f + 127);  // leaves the result's exponent in the low bits
  const Vec r = x - (shifted - (0x1.8p23f + 127));
  Vec series = Splat(1.32647272e-3f);
  for (float term : {9.67151299e-3f, 5.55073358e-2f, 0.240222424f, 0.693147004f, 1.f}) {
    series = Fma(series, r, Splat(term));
  }
  return series * (Vec)((BitsVec)shifted << 23);
}

// Decoding splits each query's context into spans, which threads take apart and which are then
// merged. A span covers all heads, so that its keys and then its values are read as they lie.
constexpr int64_t kSpan = 64;
constexpr int64_t kAhead = 16;  // tokens, by which prefetching leads
constexpr int64_t kValueRun = 8;  // tokens, over which sums stay in registers
constexpr int kGroupHeads = kLanes == 16 ? 4 : 3;  // query heads that share one load of a key

struct Span {
  int64_t row, token;  // of the query
  int64_t begin, end;  // of the keys
};

// scores[h][i] = q[h] . key i, for four keys, each of which lies `offset` into its token.
template <int kHeads, class T>
INLINE void ScoreKeys(float* scores, const float* q, const T* const* tokens, int64_t offset,
                      int64_t dim) {
  Vec sum[kHeads][4] = {};
  const auto accumulate = [&](int64_t d, int64_t size) INLINED {
    Vec query[kHeads];
    UNROLL for (int h = 0; h < kHeads; ++h) query[h] = LoadSome(q + h * dim + d, size);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Vec key = LoadSome(tokens[i] + offset + d, size);
      UNROLL for (int h = 0; h < kHeads; ++h) sum[h][i] = Fma(query[h], key, sum[h][i]);
    }
  };
  int64_t d = 0;
  for (; d + kLanes <= dim; d += kLanes) accumulate(d, kLanes);
  if (d < dim) accumulate(d, dim - d);
  UNROLL for (int h = 0; h < kHeads; ++h) {
    Write(scores + h * kSpan, Sum4(sum[h][0], sum[h][1], sum[h][2], sum[h][3]));
  }
}

// out[h][:] += the sum over i of weights[h][i] * value i, for kVectors vectors of features.
template <int kHeads, int kVectors, class T>
INLINE void MixValues(float* out, int64_t stride, const float* weights, const T* const* tokens,
                      int64_t offset, int64_t count, int64_t size) {
  Vec sum[kHeads][kVectors];
  UNROLL for (int h = 0; h < kHeads; ++h) {
    UNROLL for (int v = 0; v < kVectors; ++v) sum[h][v] = Load(out + h * stride + v * kLanes);
  }
  for (int64_t i = 0; i < count; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec value = LoadSome(tokens[i] + offset + v * kLanes, size);
      UNROLL for (int h = 0; h < kHeads; ++h) {
        sum[h][v] = Fma(Splat(weights[h * kSpan + i]), value, sum[h][v]);
      }
    }
  }
  UNROLL for (int h = 0; h < kHeads; ++h) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(out + h * stride + v * kLanes, sum[h][v]);
  }
}

// Turns `count` scores into weights relative to their peak, and notes that peak and their total.
INLINE void WeighSpan(float* scores, int64_t count, float* peak_and_total) {
  std::fill(scores + count, scores + kSpan, kHidden);
  Vec peaks = Splat(kHidden), total = {};
  for (int64_t i = 0; i < kSpan; i += kLanes) peaks = Max(peaks, Load(scores + i));
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = std::max<float>(peak, peaks[lane]);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = Exp2(Load(scores + i) - peak);
    Store(scores + i, weights);
    total += weights;
  }
  peak_and_total[0] = peak;
  peak_and_total[1] = SumLanes(total);
}

// For each head, `stride` floats of `out`: the weighted values, then the weights' peak and total.
// It takes the KV heads from `first_kv` up to `end_kv`. The `next` span is likely to follow.
template <class T>
void AttendSpan(const Attention& op, const Span& span, const Span& next, int64_t first_kv,
                int64_t end_kv, float* out, int64_t stride) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, group = op.heads / op.kv_heads, count = span.end - span.begin;
  const int64_t padded = RoundUp(count, 4);
  const float* q = op.out + span.token * op.heads * dim;
  float* scores = scratch.Get<float>(op.heads * kSpan);

  int64_t firsts[kSpan];
  const T* tokens[2 * kSpan + kAhead];  // the keys, the values and the next span's first keys
  for (int64_t i = 0; i < padded; ++i) {
    firsts[i] = FirstHead(op, span.row, std::min(span.begin + i, span.end - 1));
    tokens[i] = static_cast<const T*>(op.keys) + firsts[i] * dim;
    tokens[padded + i] = static_cast<const T*>(op.values) + firsts[i] * dim;
    if (kScaled<T>) FetchRange(op.scales + 2 * firsts[i], 2 * op.kv_heads);
  }
  for (int64_t i = 0; i < kAhead; ++i) {
    const int64_t first = FirstHead(op, next.row, std::min(next.begin + i, next.end - 1));
    tokens[2 * padded + i] = static_cast<const T*>(op.keys) + first * dim;
  }

  // Calls body(number of heads, first head, offset in a token) to take `size` tokens from `run`.
  const auto for_heads = [&](const T* const* run, int64_t size, const auto& body) INLINED {
    for (int64_t kv = first_kv; kv < end_kv; ++kv) {
      for (int64_t i = 0; i < size; ++i) FetchRange(run[kAhead + i] + kv * dim, dim);
      for (int64_t head = kv * group; head < (kv + 1) * group; head += kGroupHeads) {
        WithConstant<kGroupHeads>((kv + 1) * group - head,
                                  [&](auto heads) INLINED { body(heads, head, kv * dim); });
      }
    }
  };
  for (int64_t i = 0; i < padded; i += 4) {
    for_heads(tokens + i, 4, [&](auto heads, int64_t head, int64_t at) INLINED {
      constexpr int kHeads = decltype(heads)::value;
      ScoreKeys<kHeads>(scores + head * kSpan + i, q + head * dim, tokens + i, at, dim);
    });
  }
  for (int64_t head = first_kv * group; head < end_kv * group; ++head) {
    float* own = scores + head * kSpan;
    const float* pairs = kScaled<T> ? op.scales + 2 * (head / group) : nullptr;
    for (int64_t i = 0; kScaled<T> && i < count; ++i) own[i] *= pairs[2 * firsts[i]];
    std::fill_n(out + head * stride, stride, 0.f);
    WeighSpan(own, count, out + (head + 1) * stride - 2);
    for (int64_t i = 0; kScaled<T> && i < count; ++i) own[i] *= pairs[2 * firsts[i] + 1];
  }
  for (int64_t i = 0; i < count; i += kValueRun) {
    const T* const* run = tokens + padded + i;
    const int64_t size = std::min(kValueRun, count - i);
    for_heads(run, size, [&](auto heads, int64_t head, int64_t at) INLINED {
      const float* weights = scores + head * kSpan + i;
      float* to = out + head * stride;
      int64_t d = 0;
      for (; d + 4 * kLanes <= dim; d += 4 * kLanes) {
        MixValues<decltype(heads)::value, 4>(to + d, stride, weights, run, at + d, size, kLanes);
      }
      for (; d < dim; d += kLanes) {
        MixValues<decltype(heads)::value, 1>(to + d, stride, weights, run, at + d, size, dim - d);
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
    FetchRange(part, dim);
    peak = std::max(peak, part[stride - 2]);
  }
  std::fill_n(out, dim, 0.f);
  for (const float* part = parts; part < parts + count * step; part += step) {
    const float weight = std::exp2(part[stride - 2] - peak);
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
    const Span& next = spans[std::min<size_t>(i + 1, spans.size() - 1)];
    AttendSpan<T>(op, spans[i], next, op.kv_heads * cut / cuts, op.kv_heads * (cut + 1) / cuts,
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
        spans.push_back({row, op.offset[row] + i, begin, end});
      }
      firsts.push_back(spans.size());
    }
  }
  AttendQueries<T>(op, spans, firsts);
}

// Prefill takes the (token, head) pairs that share a KV head in tiles, by an online softmax over
// blocks of keys. Blocks begin at fixed positions, so how a prompt is chunked changes no rounding.
constexpr int64_t kKeys = 64;

struct QueryTile {
  float positions[kTile], firsts[kTile];  // each pair sees the keys between these two
  Vec peak[kTileVectors], total[kTileVectors];
  int64_t count;
  float *q, *mixed;  // (dim, kTile)
};

// Adds `size` widened keys and values, from position `begin` on and `stride` apart.
template <int kVectors>
__attribute__((noinline)) void AttendBlock(QueryTile& tile, const float* keys, const float* values,
                                           int64_t begin, int64_t size, int64_t dim,
                                           int64_t stride) {
  alignas(64) float scores[kKeys * kTile];
  float* mixed = tile.mixed;
  const float* rows[kPanel];
  for (int64_t i = 0; i < size; i += kPanel) {
    for (int r = 0; r < kPanel; ++r) rows[r] = keys + std::min(i + r, size - 1) * stride;
    MultiplyPanel<FloatMath, kVectors>(scores + i * kTile, rows, 1, tile.q, dim);
  }
  const bool all_visible =
      begin + size - 1 <= tile.positions[0] && begin >= tile.firsts[tile.count - 1];
  for (int64_t i = 0; !all_visible && i < size; ++i) {
    for (int t = 0; t < kVectors * kLanes; t += kLanes) {
      float* score = scores + i * kTile + t;
      const Vec key = Splat(begin + i);
      const Vec in_window = key >= Load(tile.firsts + t) ? Load(score) : Splat(kHidden);
      Store(score, key <= Load(tile.positions + t) ? in_window : Splat(kHidden));
    }
  }
  Vec peak[kVectors], sum[kVectors] = {}, decay[kVectors];
  std::copy_n(tile.peak, kVectors, peak);
  for (float* line = scores; line < scores + size * kTile; line += kTile) {
    UNROLL for (int v = 0; v < kVectors; ++v) peak[v] = Max(peak[v], Load(line + v * kLanes));
  }
  for (float* line = scores; line < scores + size * kTile; line += kTile) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec weight = Exp2(Load(line + v * kLanes) - peak[v]);
      Store(line + v * kLanes, weight);
      sum[v] += weight;
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    decay[v] = Exp2(tile.peak[v] - peak[v]);
    tile.peak[v] = peak[v];
    tile.total[v] = Fma(tile.total[v], decay[v], sum[v]);
  }
  for (int64_t d = 0; d < dim; d += kPanel) {
    for (int r = 0; r < kPanel; ++r) {
      float* line = mixed + (d + r) * kTile;
      rows[r] = values + d + r;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Store(line + v * kLanes, Load(line + v * kLanes) * decay[v]);
      }
    }
    MultiplyPanel<FloatMath, kVectors, true>(mixed + d * kTile, rows, stride, scores, size);
  }
}

// Several tiles of pairs, which share the work of fetching and widening each block.
struct Queries {
  static constexpr int64_t kMostTiles = 12;
  int64_t row, kv_head, first, count;
};

template <class T>
void AttendTiles(const Attention& op, const Queries& own) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, stride = RoundUp(dim, kPanel), group = op.heads / op.kv_heads;
  const int64_t row = own.row, n_tiles = CeilDiv(own.count, kTile);
  float* keys = scratch.Get<float>(2 * (kKeys + n_tiles * kTile) * stride);
  float* values = keys + kKeys * stride;
  float* by_pair = keys;  // (kTile, dim): a tile's queries before the blocks, and results after
  const auto place = [&](int64_t pair) {
    const int64_t token = op.offset[row] + pair / group;
    return op.out + (token * op.heads + own.kv_head * group + pair % group) * dim;
  };

  QueryTile tiles[Queries::kMostTiles];
  for (int64_t n = 0; n < n_tiles; ++n) {
    QueryTile& tile = tiles[n] = {};
    tile.count = std::min<int64_t>(kTile, own.count - n * kTile);
    tile.q = values + (kKeys + 2 * n * kTile) * stride;
    tile.mixed = tile.q + kTile * stride;
    for (int64_t t = 0; t < kTile; ++t) {
      const int64_t pair = own.first + n * kTile + std::min(t, tile.count - 1);
      tile.positions[t] = op.start[row] + pair / group;
      tile.firsts[t] = op.window.FirstVisible(op.start[row] + pair / group);
      Convert(by_pair + t * dim, place(pair), dim);
    }
    Transpose(tile.q, kTile, by_pair, dim, kTile, dim);
    std::fill_n(tile.mixed, kTile * stride, 0.f);
    for (Vec& lanes : tile.peak) lanes = Splat(kHidden);
  }

  const int64_t earliest = tiles[0].firsts[0], last = tiles[n_tiles - 1].positions[kTile - 1];
  const auto head_at = [&](int64_t position) {
    return FirstHead(op, row, std::clamp(position, earliest, last)) + own.kv_head;
  };
  for (int64_t begin = earliest / kKeys * kKeys; begin <= last; begin += kKeys) {
    for (int64_t i = 0; i < std::min(kKeys, last + 1 - begin); ++i) {
      LoadHead<T>(op, head_at(begin + i), keys + i * stride, values + i * stride);
    }
    for (int64_t n = 0; n < n_tiles; ++n) {
      for (int64_t i = n; i < kKeys; i += n_tiles) PrefetchHead<T>(op, head_at(begin + kKeys + i));
      QueryTile& tile = tiles[n];
      const int64_t size = std::min(kKeys, int64_t(tile.positions[kTile - 1]) + 1 - begin);
      if (size <= 0 || begin + kKeys <= tile.firsts[0]) continue;
      WithConstant<kTileVectors>(CeilDiv(tile.count, kLanes), [&](auto vectors) {
        AttendBlock<decltype(vectors)::value>(tile, keys, values, begin, size, dim, stride);
      });
    }
  }

  for (int64_t n = 0; n < n_tiles; ++n) {
    Transpose(by_pair, dim, tiles[n].mixed, kTile, dim, kTile);
    for (int64_t t = 0; t < tiles[n].count; ++t) {
      const float total = tiles[n].total[t / kLanes][t % kLanes];
      Convert(place(own.first + n * kTile + t), by_pair + t * dim, dim, 1 / total);
    }
  }
}

template <class T>
void AttendPrompts(const Attention& op) {
  const int64_t wanted = 8 * ThreadCount();  // tasks, for the threads to end together
  const int64_t group = op.heads / op.kv_heads, all_tiles = op.tokens * op.heads / kTile;
  const int64_t most = kTile * std::clamp<int64_t>(all_tiles / wanted, 1, Queries::kMostTiles);
  std::vector<Queries> tasks;
  for (int64_t row = 0; row < op.rows; ++row) {
    const int64_t pairs = op.decoding[row] ? 0 : op.size[row] * group;
    if (!pairs) continue;
    const int64_t each = RoundUp(CeilDiv(pairs, CeilDiv(pairs, most)), kTile);
    for (int64_t kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
      for (int64_t first = 0; first < pairs; first += each) {
        tasks.push_back({row, kv_head, first, std::min(each, pairs - first)});
      }
    }
  }
  ParallelFor(tasks.size(), [&](int64_t i) { AttendTiles<T>(op, tasks[i]); });
}

inline void RunAttention(const Attention& op) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    TakeNewTokens<T>(op);
    AttendDecoding<T>(op);
    AttendPrompts<T>(op);
  };
  op.scales ? run(int8_t{}) : WithType(op.type, run);
}
