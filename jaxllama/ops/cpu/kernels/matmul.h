// x @ weights.T for float weights, with x rounded to their type. Included by variant.h.

constexpr int64_t kMostDotTokens = 64;  // more of them repay packing the inputs into tiles

// Writes sums[row][token], for up to one tile of tokens, to their places in the output.
INLINE void WriteTile(const Matrix& m, int64_t begin, int64_t end, const float* sums,
                      const int64_t* live, int64_t tokens) {
  for (int64_t t = 0, run; t < tokens; t += run) {
    for (run = 1; t + run < tokens && live[t + run] == live[t] + run;) ++run;
    Transpose(m.out + live[t] * m.rows + begin, m.rows, sums + t, kTile, end - begin, run);
  }
}

// Prefill: the inputs are packed into tiles once, and blocks of rows meet each tile in turn.
template <class Math, class W>
void MultiplyMany(const Matmul& op, const std::vector<int64_t>& live) {
  using Element = typename Math::Element;
  constexpr int64_t kBlock = 64;
  static thread_local Scratch scratch;
  const int64_t tokens = live.size(), depth = op.depth, words = depth * sizeof(Element) / 4;
  // Each share would widen the weights again.
  const int64_t shares = std::is_same_v<Element, W> ? TokenShares(tokens) : 1;
  const int64_t each = RoundUp(CeilDiv(tokens, shares), kLanes);
  float* tiles = scratch.Get<float>(shares * RoundUp(each, kTile) * words);
  // Where a token lies in the tiles, of which each share has its own.
  const auto packed = [&](int64_t token) {
    const int64_t t = token % each;
    return tiles + (token / each * RoundUp(each, kTile) + t / kTile * kTile) * words + t % kTile;
  };
  ParallelFor(CeilDiv(tokens, kLanes), [&](int64_t vector) {
    static thread_local Scratch scratch;
    float* rounded = scratch.Get<float>(kLanes * words);
    const int64_t first = vector * kLanes;
    for (int64_t t = 0; t < kLanes; ++t) {
      const float* x = op.x + live[std::min(first + t, tokens - 1)] * depth;
      RoundInput<Math, W>(reinterpret_cast<Element*>(rounded + t * words), x, depth);
    }
    Transpose(packed(first), kTile, rounded, words, kLanes, words);
  });
  ForRowBlocks(op, kBlock, shares, [&](const Matrix& m, int64_t begin, int64_t end, int64_t share) {
    const W* stored = static_cast<const W*>(m.weights) + begin * depth;
    const float* weights = reinterpret_cast<const float*>(stored);
    if constexpr (!std::is_same_v<Element, W>) {
      static thread_local Scratch scratch;
      float* widened = scratch.Get<float>(kBlock * depth);
      Convert(widened, stored, (end - begin) * depth);
      weights = widened;
    }
    alignas(64) float sums[kBlock * kTile];
    const int64_t last = std::min(tokens, (share + 1) * each);
    for (int64_t first = share * each; first < last; first += kTile) {
      const int64_t count = std::min<int64_t>(kTile, last - first);
      const float* tile = packed(first);
      for (int64_t row = 0; row < end - begin; row += kPanel) {
        const float* rows[kPanel];
        for (int r = 0; r < kPanel; ++r) {
          rows[r] = weights + std::min(row + r, end - begin - 1) * words;
        }
        WithConstant<kTileVectors>(CeilDiv(count, kLanes), [&](auto vectors) {
          MultiplyPanel<Math, decltype(vectors)::value>(
              sums + row * kTile, rows, 1, tile, words, rows[0] + kPanel * words);
        });
      }
      WriteTile(m, begin, end, sums, live.data() + first, count);
    }
  });
}

// A token's rounding must not depend on its batch. So a matrix's form follows the padded count.
// An expert's count is that of the tokens that chose it, so its forms must all round alike.
template <class Math, class W>
void Multiply(const Matmul& op, const LivePairs& live) {
  const bool by_dots = op.tokens <= kMostDotTokens || op.reproducible || op.choices.experts;
  by_dots ? MultiplyByDots<Math, W>(op, live) : MultiplyMany<Math, W>(op, live.pairs);
}

inline void MultiplyFloats(const Matmul& op, const LivePairs& live) {
#if HAS_BF16
  if (op.type == Type::kBf16 && op.depth % 2 == 0) return Multiply<PairMath, Bf16>(op, live);
#endif
  WithType(op.type, [&](auto element) { Multiply<FloatMath, decltype(element)>(op, live); });
}
