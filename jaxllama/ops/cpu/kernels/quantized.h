// x @ weights.T for int8 and int4 weights. Included by variant.h; ops/quantized.py has the layout.
//
// Rows lie along the lanes, so weights are read in sequential streams, no sum crosses lanes, and
// a token rounds the same in decode, in a batch and in prefill.

constexpr int kPanelRows = 16;  // rows stored together: one line holds a word of each
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kGroupTokens = kLanes == 16 ? 6 : 4;  // at a time: what the registers allow
// One line of codes in this many is prefetched. A Zen 3 reads int8 a tenth slower if all are.
constexpr int kPrefetchLines = kLanes == 16 ? 1 : 4;

// The rows of kPanels panels against kTokens tokens.
template <class Math, int kPanels, int kTokens>
void MultiplyPanels(const Matrix& m, const int64_t* panels, int64_t groups,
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
        if (v % kPanelVectors == 0 && line % kPrefetchLines == 0) {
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

// A panel from each half of the matrix. A core reads two long streams faster than one.
template <class Math, int kTokens>
INLINE void MultiplyPair(const Matrix& m, int64_t pair, int64_t groups,
                         const typename Math::Input* x, const int64_t* live) {
  constexpr int kPanels = kLanes == 16 || kTokens <= 2 ? 2 : 1;
  const int64_t count = m.rows / kPanelRows;
  const int64_t panels[] = {pair, std::min(pair + CeilDiv(count, 2), count - 1)};
  for (int i = 0; i < 2; i += kPanels) {
    MultiplyPanels<Math, kPanels, kTokens>(m, panels + i, groups, x, live);
  }
}

// Calls body with the size of the next tile of tokens. Few sizes keep the library small.
template <class Body>
INLINE void WithTileSize(int64_t left, const Body& body) {
  if (left >= kGroupTokens) return body(std::integral_constant<int, kGroupTokens>{});
  if (left >= 4) return body(std::integral_constant<int, 4>{});
  WithConstant<2>(left, body);
}

template <class Math>
void MultiplyCodes(const Matmul& op, const std::vector<int64_t>& live) {
  using Input = typename Math::Input;
  static thread_local Scratch scratch;
  const int64_t tokens = live.size(), groups = op.depth / kGroup;
  Input* inputs = scratch.Get<Input>(tokens * groups);  // for each tile: [group][token]
  std::vector<int64_t> tiles = {0};
  while (tiles.back() < tokens) {
    WithTileSize(tokens - tiles.back(), [&](int size) { tiles.push_back(tiles.back() + size); });
  }
  ParallelFor(tiles.size() - 1, [&](int64_t tile) {
    const int64_t first = tiles[tile], size = tiles[tile + 1] - first;
    for (int64_t t = 0; t < size; ++t) {
      for (int64_t g = 0; g < groups; ++g) {
        const float* x = op.x + live[first + t] * op.depth + g * kGroup;
        Math::Prepare(inputs[first * groups + g * size + t], x);
      }
    }
  });
  const int64_t block = tokens > kGroupTokens || op.depth * Math::kBits <= 8192 ? 64 : 32;
  const int64_t count = tiles.size() - 1, shares = TokenShares(tokens);
  ForRowBlocks(op, block, shares, [&](const Matrix& m, int64_t begin, int64_t end, int64_t share) {
    for (int64_t tile = count * share / shares; tile < count * (share + 1) / shares; ++tile) {
      const int64_t first = tiles[tile];
      WithTileSize(tokens - first, [&](auto size) {
        for (int64_t row = begin; row < end; row += 2 * kPanelRows) {
          MultiplyPair<Math, decltype(size)::value>(m, row / (2 * kPanelRows), groups,
                                                    inputs + first * groups, live.data() + first);
        }
      });
    }
  });
}

// In float32 the inputs are not rounded at all.
inline void RunQuantized(const Matmul& op, int bits) {
  const std::vector<int64_t> live = LiveTokens(op);
  if (live.empty()) return;
#if LANES > 4
  if (op.type != Type::kF32) {
    if (bits == 4) return MultiplyCodes<Int4Codes>(op, live);
    if (op.fine_inputs) return MultiplyCodes<FineInt8Codes>(op, live);
    return MultiplyCodes<Int8Codes>(op, live);
  }
#endif
  bits == 4 ? MultiplyCodes<FloatCodes<4>>(op, live) : MultiplyCodes<FloatCodes<8>>(op, live);
}
