// x @ weights.T for int8 and int4 weights. Included by variant.h; ops/quantized.py has the layout.
//
// Rows lie along the lanes, so weights are read in sequential streams, no sum crosses lanes, and
// a token rounds the same in decode, in a batch and in prefill.

constexpr int kPanelRows = 16;  // rows stored together: one line holds a word of each
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kGroupTokens = kLanes == 16 ? 6 : 4;  // at a time: what the registers allow

// The rows of kPanels panels against kTokens tokens.
template <class Math, int kPanels, int kTokens>
__attribute__((noinline)) void MultiplyPanels(const Matrix& m, const int64_t* panels, int64_t groups,
                                              const typename Math::Input* x, const int64_t* live) {
  constexpr int kLines = Math::kBits, kVectors = kPanels * kPanelVectors;
  Vec totals[kTokens][kVectors] = {};
  for (int64_t group = 0; group < groups; ++group, x += kTokens) {
    typename Math::Sum sums[kTokens][kVectors];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] = Math::Start(x[t]);
    }
    UNROLL for (int line = 0; line < kLines; ++line) {
      typename Math::Line codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t first_line = (panels[v / kPanelVectors] * groups + group) * kLines;
        const char* from = static_cast<const char*>(m.weights) + (first_line + line) * 64;
        if (v % kPanelVectors == 0 && (kPrefetchStreams || kPanels == 1)) {
          __builtin_prefetch(from + kPrefetchBytes, 0, 2);
        }
        codes[v] = Math::Unpack(Read<IntVec>(from + v % kPanelVectors * sizeof(IntVec)));
      }
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[t][v] = Math::Add(sums[t][v], codes[v], line, x[t]);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (Math::kBits == 4) {
        const int64_t at = (panels[v / kPanelVectors] * groups + group) * kPanelRows +
                           v % kPanelVectors * kLanes;
        if (v % kPanelVectors == 0) {
          __builtin_prefetch(m.scales + at + 256);
          __builtin_prefetch(m.zeros + at + 256);
        }
        const Vec scale = Load(m.scales + at), zero = Load(m.zeros + at);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          const Vec sum = Fma(Math::Finish(sums[t][v]), Splat(x[t].scale), -(zero * x[t].sum));
          totals[t][v] = Fma(scale, sum, totals[t][v]);
        }
      } else {
        UNROLL for (int t = 0; t < kTokens; ++t) {
          totals[t][v] = Fma(Math::Finish(sums[t][v]), Splat(x[t].scale), totals[t][v]);
        }
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t row = panels[v / kPanelVectors] * kPanelRows + v % kPanelVectors * kLanes;
    const Vec scale = Math::kBits == 8 ? Load(m.row_scales + row) : Splat(1);
    UNROLL for (int t = 0; t < kTokens; ++t) {
      Store(m.out + live[t] * m.rows + row, totals[t][v] * scale);
    }
  }
}

// A core reads a few long streams faster than one.
constexpr int Streams(int64_t tokens) { return kLanes == 8 && tokens == 1 ? 4 : 2; }

// A panel from each of those parts of the matrix. A last panel that is padded is in none.
template <class Math, int kTokens>
INLINE void MultiplyStreams(const Matrix& m, int64_t index, int64_t groups,
                            const typename Math::Input* x, const int64_t* live) {
  constexpr int kStreams = Streams(kTokens), kPanels = kLanes == 16 || kTokens <= 2 ? kStreams : 1;
  const int64_t count = m.rows / kPanelRows;
  int64_t panels[kStreams];
  for (int i = 0; i < kStreams; ++i) {
    panels[i] = std::min(index + i * CeilDiv(count, kStreams), count - 1);
  }
  for (int i = 0; i < kStreams; i += kPanels) {
    MultiplyPanels<Math, kPanels, kTokens>(m, panels + i, groups, x, live);
  }
}

// One expert of a stack, from `row` on, which begins a panel.
template <int kBits>
INLINE Matrix PartOf(Matrix stack, int64_t expert, int64_t row, int64_t groups) {
  const int64_t skipped = (expert * RoundUp(stack.rows, kPanelRows) + row) * groups;
  stack.weights = static_cast<const char*>(stack.weights) + skipped * kGroup * kBits / 8;
  if constexpr (kBits == 4) {
    stack.scales += skipped;
    stack.zeros += skipped;
  } else {
    stack.row_scales += expert * stack.rows + row;
  }
  return stack;
}

// The padded panel goes through a buffer. A branch for it would slow every other panel's loop.
template <class Math, int kTokens>
INLINE void MultiplyLastRows(const Matrix& m, int64_t groups, const typename Math::Input* x,
                             const int64_t* live) {
  const int64_t count = m.rows % kPanelRows, first = m.rows - count;
  float out[kTokens * kPanelRows], scales[kPanelRows] = {};
  int64_t in_order[kTokens];
  for (int t = 0; t < kTokens; ++t) in_order[t] = t;
  const Matrix last = PartOf<Math::kBits>(m, 0, first, groups);
  if (Math::kBits == 8) std::copy_n(last.row_scales, count, scales);
  const Matrix panel{last.weights, out, kPanelRows, last.scales, last.zeros, scales};
  MultiplyStreams<Math, kTokens>(panel, 0, groups, x, in_order);
  for (int t = 0; t < kTokens; ++t) {
    std::copy_n(out + t * kPanelRows, count, m.out + live[t] * m.rows + first);
  }
}

// Calls body with the size of the next tile of tokens. Few sizes keep the library small.
template <class Body>
INLINE void WithTileSize(int64_t left, const Body& body) {
  if (left >= kGroupTokens) return body(std::integral_constant<int, kGroupTokens>{});
  if (left >= 4) return body(std::integral_constant<int, 4>{});
  WithConstant<2>(left, body);
}

// Rounds each token once, and copies it to the tiles of all its experts. `tiles` has where each
// begins among the live pairs, and where the last one ends. A tile is stored as [group][token].
template <class Math>
void FillTiles(const Matmul& op, const LivePairs& live, const std::vector<int64_t>& tiles,
               typename Math::Input* inputs) {
  struct Place { int64_t first, step; };  // the step is 0 for a pair that is not live
  const int64_t groups = op.depth / kGroup, each = op.choices.each;
  std::vector<Place> places(op.tokens * each);
  for (size_t tile = 0; tile + 1 < tiles.size(); ++tile) {
    const int64_t first = tiles[tile], size = tiles[tile + 1] - first;
    for (int64_t t = 0; t < size; ++t) places[live.pairs[first + t]] = {first * groups + t, size};
  }
  // Whole tiles of a single matrix, so that no two threads write to one line of the cache.
  const int64_t batch = RoundUp(CeilDiv(4096, op.depth), kGroupTokens);
  ParallelFor(CeilDiv(op.tokens, batch), [&](int64_t task) {
    for (int64_t token = task * batch; token < std::min((task + 1) * batch, op.tokens); ++token) {
      Place done = {};
      for (int64_t pair = token * each; pair < (token + 1) * each; ++pair) {
        const Place to = places[pair];
        for (int64_t g = 0; to.step && g < groups; ++g) {
          if (done.step) inputs[to.first + g * to.step] = inputs[done.first + g * done.step];
          else Math::Prepare(inputs[to.first + g * to.step], op.x + token * op.depth + g * kGroup);
        }
        if (!done.step) done = to;
      }
    }
  });
}

template <class Math>
void MultiplyCodes(const Matmul& op, const LivePairs& live) {
  using Input = typename Math::Input;
  struct Share { int64_t expert, first_tile, end_tile; };
  static thread_local Scratch scratch;
  std::vector<int64_t> tiles = {0};
  std::vector<Share> shares;
  for (const LivePairs::Run& run : live.runs) {
    const int64_t first = tiles.size() - 1, end = run.first + run.count;
    while (tiles.back() < end) {
      WithTileSize(end - tiles.back(), [&](int size) { tiles.push_back(tiles.back() + size); });
    }
    const int64_t count = tiles.size() - 1 - first, parts = TokenShares(run.count);
    for (int64_t i = 0; i < parts; ++i) {
      shares.push_back({run.expert, first + count * i / parts, first + count * (i + 1) / parts});
    }
  }
  const int64_t groups = op.depth / kGroup;
  Input* inputs = scratch.Get<Input>(live.pairs.size() * groups);
  FillTiles<Math>(op, live, tiles, inputs);
  const bool takes_more = live.longest > kGroupTokens || op.depth * Math::kBits <= 8192;
  const int64_t block = takes_more ? 64 : Streams(1) * kPanelRows;
  const auto multiply = [&](const Matrix& stack, int64_t begin, int64_t end, int64_t share) {
    const Matrix m = PartOf<Math::kBits>(stack, shares[share].expert, 0, groups);
    for (int64_t tile = shares[share].first_tile; tile < shares[share].end_tile; ++tile) {
      const Input* x = inputs + tiles[tile] * groups;
      const int64_t* pairs = &live.pairs[tiles[tile]];
      WithTileSize(tiles[tile + 1] - tiles[tile], [&](auto size) {
        constexpr int kTokens = decltype(size)::value, kStep = Streams(kTokens) * kPanelRows;
        for (int64_t row = begin; row + kPanelRows <= end; row += kStep) {
          MultiplyStreams<Math, kTokens>(m, row / kStep, groups, x, pairs);
        }
        if (end % kPanelRows) MultiplyLastRows<Math, kTokens>(m, groups, x, pairs);
      });
    }
  };
  ForRowBlocks(op, block, shares.size(), multiply);
}

// In float32 the inputs are not rounded at all.
inline void RunQuantized(const Matmul& op, int bits) {
  const LivePairs live = FindLive(op);
  if (live.pairs.empty()) return;
#if LANES > 4
  if (op.type != Type::kF32) {
    if (bits == 4) return MultiplyCodes<Int4Codes>(op, live);
    if (op.fine_inputs) return MultiplyCodes<FineInt8Codes>(op, live);
    return MultiplyCodes<Int8Codes>(op, live);
  }
#endif
  bits == 4 ? MultiplyCodes<FloatCodes<4>>(op, live) : MultiplyCodes<FloatCodes<8>>(op, live);
}
