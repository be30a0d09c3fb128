// x @ weights.T for int8 and int4 weights. Included by variant.h; ops/quantized.py has the layout.
//
// Rows lie along the lanes, so weights are read in sequential streams, no sum crosses lanes, and
// a token rounds the same in decode, in a batch and in prefill.

constexpr int kPanelRows = 16;  // rows stored together: one line holds a word of each
constexpr int kRowVectors = 2;  // that share each load of an input
constexpr int kGroupTokens = kLanes == 16 ? 6 : 4;  // at a time: what the registers allow

// kRowVectors vectors of rows, from `row`, against kTokens tokens.
template <class Math, int kTokens>
void MultiplyRows(const Matrix& m, int64_t row, int64_t groups, const typename Math::Input* x,
                  const int64_t* live) {
  constexpr int kLines = Math::kBits;
  int64_t rows[kRowVectors], places[kRowVectors];  // the second counts a row's groups, as stored
  UNROLL for (int r = 0; r < kRowVectors; ++r) {
    rows[r] = std::min(row + r * kLanes, m.rows - kLanes);
    places[r] = rows[r] / kPanelRows * groups * kPanelRows + rows[r] % kPanelRows;
  }
  const char* codes[kRowVectors];
  UNROLL for (int r = 0; r < kRowVectors; ++r) {
    const int64_t lane = rows[r] % kPanelRows;
    codes[r] = static_cast<const char*>(m.weights) + ((places[r] - lane) * kLines + lane) * 4;
  }
  Vec totals[kTokens][kRowVectors] = {};
  for (int64_t group = 0; group < groups; ++group, x += kTokens) {
    typename Math::Sum sums[kTokens][kRowVectors];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int r = 0; r < kRowVectors; ++r) sums[t][r] = Math::Start(x[t]);
    }
    UNROLL for (int line = 0; line < kLines; ++line) {
      typename Math::Line unpacked[kRowVectors];
      UNROLL for (int r = 0; r < kRowVectors; ++r) {
        const char* from = codes[r] + (group * kLines + line) * 64;
        if (r * kLanes % kPanelRows == 0) __builtin_prefetch(from + kPrefetchBytes, 0, 2);
        unpacked[r] = Math::Unpack(Read<IntVec>(from));
      }
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int r = 0; r < kRowVectors; ++r) {
          sums[t][r] = Math::Add(sums[t][r], unpacked[r], line, x[t]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRowVectors; ++r) {
      if constexpr (Math::kBits == 4) {
        const int64_t at = places[r] + group * kPanelRows;
        __builtin_prefetch(m.scales + at + 256);
        __builtin_prefetch(m.zeros + at + 256);
        const Vec scale = Load(m.scales + at), zero = Load(m.zeros + at);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          totals[t][r] += scale * (Math::Finish(sums[t][r]) * x[t].scale - zero * x[t].sum);
        }
      } else {
        UNROLL for (int t = 0; t < kTokens; ++t) {
          totals[t][r] += Math::Finish(sums[t][r]) * x[t].scale;
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRowVectors; ++r) {
    const Vec scale = Math::kBits == 8 ? Load(m.row_scales + rows[r]) : Splat(1);
    UNROLL for (int t = 0; t < kTokens; ++t) {
      Store(m.out + live[t] * m.rows + rows[r], totals[t][r] * scale);
    }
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
  const int64_t block = tokens > kGroupTokens ? 64 : 32;
  ForRowBlocks(op, block, [&](const Matrix& m, int64_t begin, int64_t end) {
    for (size_t tile = 0; tile + 1 < tiles.size(); ++tile) {
      const int64_t first = tiles[tile];
      WithTileSize(tokens - first, [&](auto size) {
        for (int64_t row = begin; row < end; row += kRowVectors * kLanes) {
          MultiplyRows<Math, decltype(size)::value>(m, row, groups, inputs + first * groups,
                                                    live.data() + first);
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
    return op.fine_inputs ? MultiplyCodes<FineInt8Codes>(op, live) : MultiplyCodes<Int8Codes>(op, live);
  }
#endif
  bits == 4 ? MultiplyCodes<FloatCodes<4>>(op, live) : MultiplyCodes<FloatCodes<8>>(op, live);
}
