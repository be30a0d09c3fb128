// x @ weights.T for float weights, with x rounded to their type. Included by variant.h.

constexpr int64_t kFewTokens = 8;  // up to here, reading the weights is the cost
constexpr int kDotTokens = kLanes == 16 ? 4 : 2;
constexpr int64_t kPrefetchBytes = 1536;  // ahead, in each stream of weights

// The tokens that are not all zero. The others are padding, whose result is written here.
inline std::vector<int64_t> LiveTokens(const Matmul& op) {
  std::vector<int64_t> live;
  for (int64_t t = 0; t < op.tokens; ++t) {
    const float* x = op.x + t * op.depth;
    uint32_t bits = Read<uint32_t>(x) << 1;
    if (!bits) {
      for (int64_t i = 0; i < op.depth; ++i) bits |= Read<uint32_t>(x + i) << 1;
    }
    if (bits) {
      live.push_back(t);
    } else {
      for (const Matrix& m : op.matrices) std::memset(m.out + t * m.rows, 0, m.rows * 4);
    }
  }
  return live;
}

// Many tokens meet the weights in shares, so that a thread's inputs and results stay in its cache.
INLINE int64_t TokenShares(int64_t tokens) { return CeilDiv(tokens, 128); }

// Runs body(matrix, first row, end row, share) in parallel over blocks of rows of all the matrices.
template <class Body>
void ForRowBlocks(const Matmul& op, int64_t block, int64_t shares, const Body& body) {
  int64_t blocks = 0;
  for (const Matrix& m : op.matrices) blocks += CeilDiv(m.rows, block);
  ParallelFor(shares * blocks, [&](int64_t task) {
    const Matrix* m = op.matrices.data();
    int64_t i = task % blocks;
    for (; i >= CeilDiv(m->rows, block); ++m) i -= CeilDiv(m->rows, block);
    body(*m, i * block, std::min((i + 1) * block, m->rows), task / blocks);
  });
}

// Rounds x to W, and stores it as Math's elements.
template <class Math, class W>
INLINE void RoundInput(typename Math::Element* to, const float* x, int64_t depth) {
  if constexpr (std::is_same_v<typename Math::Element, W>) {
    Convert(to, x, depth);
  } else {
    static thread_local Scratch scratch;
    W* rounded = scratch.Get<W>(depth);
    Convert(rounded, x, depth);
    Convert(to, rounded, depth);
  }
}

template <class Math, class W>
INLINE Vec LoadWords(const W* from) {
  if constexpr (std::is_same_v<typename Math::Element, W>) return Read<Vec>(from);
  else return Load(from);
}

// Four rows of weights against kTokens inputs, each zero-padded to `stride`.
template <class Math, int kTokens, class W>
INLINE void DotRows(Quad* out, const W* const* rows, const typename Math::Element* x,
                    int64_t stride, int64_t depth) {
  constexpr int64_t kStep = sizeof(Vec) / sizeof(typename Math::Element);
  Vec sum[kTokens][4] = {}, w[4];
  const auto accumulate = [&](int64_t i) __attribute__((always_inline)) {
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Vec input = Read<Vec>(x + t * stride + i);
      UNROLL for (int r = 0; r < 4; ++r) sum[t][r] = Math::MultiplyAdd(sum[t][r], w[r], input);
    }
  };
  int64_t i = 0;
  for (; i + kStep <= depth; i += kStep) {
    UNROLL for (int r = 0; r < 4; ++r) {
      const char* upcoming = reinterpret_cast<const char*>(rows[r] + i) + kPrefetchBytes;
      if (i * sizeof(W) % 64 == 0) __builtin_prefetch(upcoming, 0, 2);
    }
    UNROLL for (int r = 0; r < 4; ++r) w[r] = LoadWords<Math>(rows[r] + i);
    accumulate(i);
  }
  if (i < depth) {
    W tail[4][kStep] = {};
    for (int r = 0; r < 4; ++r) std::memcpy(tail[r], rows[r] + i, (depth - i) * sizeof(W));
    UNROLL for (int r = 0; r < 4; ++r) w[r] = LoadWords<Math>(tail[r]);
    accumulate(i);
  }
  UNROLL for (int t = 0; t < kTokens; ++t) {
    out[t] = Sum4(sum[t][0], sum[t][1], sum[t][2], sum[t][3]);
  }
}

// Decoding: each row of weights streams past the inputs once.
template <class Math, class W>
void MultiplyFew(const Matmul& op, const std::vector<int64_t>& live) {
  using Element = typename Math::Element;
  static thread_local Scratch scratch;
  const int64_t tokens = live.size(), depth = op.depth, stride = RoundUp(depth, 32);
  Element* x = scratch.Get<Element>(tokens * stride);
  for (int64_t t = 0; t < tokens; ++t) {
    RoundInput<Math, W>(x + t * stride, op.x + live[t] * depth, depth);
    std::fill(x + t * stride + depth, x + (t + 1) * stride, Element{});
  }
  // Even an adapter's small factor is shared between threads, since one alone reads too slowly.
  const int64_t block = std::min(RoundUp(CeilDiv(32768, depth * sizeof(W)), 16),
                                 RoundUp(CeilDiv(op.matrices[0].rows, 4), 4));
  ForRowBlocks(op, block, 1, [&](const Matrix& m, int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin / 4; i < CeilDiv(end, 4); ++i) {
      // A row from each quarter of the matrix, so that each of the four is a long stream.
      int64_t numbers[4];
      const W* rows[4];
      for (int r = 0; r < 4; ++r) {
        numbers[r] = std::min(i + r * CeilDiv(m.rows, 4), m.rows - 1);
        rows[r] = static_cast<const W*>(m.weights) + numbers[r] * depth;
      }
      Quad out[kFewTokens];
      for (int64_t t = 0; t < tokens; t += kDotTokens) {
        WithConstant<kDotTokens>(tokens - t, [&](auto count) {
          DotRows<Math, decltype(count)::value>(out + t, rows, x + t * stride, stride, depth);
        });
      }
      for (int64_t t = 0; t < tokens; ++t) {
        for (int r = 0; r < 4; ++r) m.out[live[t] * m.rows + numbers[r]] = out[t][r];
      }
    }
  });
}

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

// Four rows against kTokens inputs, all `stride` apart and zero-padded. Each sum takes the same
// terms in the same order as in DotRows.
template <class Math, int kTokens>
INLINE void DotTile(Quad* out, const typename Math::Element* rows, const typename Math::Element* x,
                    int64_t stride, int64_t depth) {
  constexpr int64_t kStep = sizeof(Vec) / sizeof(typename Math::Element);
  Vec sum[kTokens][4] = {};
  for (int64_t i = 0; i < depth; i += kStep) {
    Vec inputs[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) inputs[t] = Read<Vec>(x + t * stride + i);
    UNROLL for (int r = 0; r < 4; ++r) {
      const Vec w = Read<Vec>(rows + r * stride + i);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        sum[t][r] = Math::MultiplyAdd(sum[t][r], w, inputs[t]);
      }
    }
  }
  UNROLL for (int t = 0; t < kTokens; ++t) {
    out[t] = Sum4(sum[t][0], sum[t][1], sum[t][2], sum[t][3]);
  }
}

// Prefill with the bits of decoding: a block of rows is widened once, and meets every token.
template <class Math, class W>
void MultiplyManyAsFew(const Matmul& op, const std::vector<int64_t>& live) {
  using Element = typename Math::Element;
  constexpr int kTokens = kLanes == 16 ? 6 : 3;  // what the registers allow
  constexpr int64_t kBlockBytes = 256 << 10;     // to stay in the second cache
  static thread_local Scratch scratch;
  // The gap keeps rows whose size is a power of two out of each other's sets of the cache.
  const int64_t tokens = live.size(), depth = op.depth, stride = RoundUp(depth, 32) + 32;
  Element* x = scratch.Get<Element>(tokens * stride);
  ParallelFor(tokens, [&](int64_t t) {
    RoundInput<Math, W>(x + t * stride, op.x + live[t] * depth, depth);
    std::fill(x + t * stride + depth, x + (t + 1) * stride, Element{});
  });
  const int64_t fitting = kBlockBytes / (stride * sizeof(Element));
  const int64_t block = std::clamp<int64_t>(fitting / 16 * 16, 16, 64);
  ForRowBlocks(op, block, 1, [&](const Matrix& m, int64_t begin, int64_t end, int64_t) {
    static thread_local Scratch scratch;
    Element* rows = scratch.Get<Element>(block * stride);
    for (int64_t r = 0; r < RoundUp(end - begin, 4); ++r) {
      const W* stored = static_cast<const W*>(m.weights) + std::min(begin + r, end - 1) * depth;
      if constexpr (std::is_same_v<Element, W>) std::copy_n(stored, depth, rows + r * stride);
      else Convert(rows + r * stride, stored, depth);
      std::fill(rows + r * stride + depth, rows + (r + 1) * stride, Element{});
    }
    for (int64_t first = 0; first < tokens; first += kTokens) {
      WithConstant<kTokens>(tokens - first, [&](auto constant) {
        constexpr int kCount = decltype(constant)::value;
        for (int64_t row = begin; row < end; row += 4) {
          Quad out[kCount];
          const Element* four = rows + (row - begin) * stride;
          DotTile<Math, kCount>(out, four, x + first * stride, stride, depth);
          UNROLL for (int t = 0; t < kCount; ++t) {
            float* to = m.out + live[first + t] * m.rows + row;
            if (row + 4 <= end) Write(to, out[t]);
            else for (int r = 0; row + r < end; ++r) to[r] = out[t][r];
          }
        }
      });
    }
  });
}

// The form follows the padded count, so that a token's rounding does not depend on its batch.
// Where it must not depend on that count either, both forms round alike.
template <class Math, class W>
void Multiply(const Matmul& op, const std::vector<int64_t>& live) {
  if (op.tokens <= kFewTokens) return MultiplyFew<Math, W>(op, live);
  op.reproducible ? MultiplyManyAsFew<Math, W>(op, live) : MultiplyMany<Math, W>(op, live);
}

inline void RunMatmul(const Matmul& op) {
  const std::vector<int64_t> live = LiveTokens(op);
  if (live.empty()) return;
#if HAS_BF16
  if (op.type == Type::kBf16 && op.depth % 2 == 0) return Multiply<PairMath, Bf16>(op, live);
#endif
  WithType(op.type, [&](auto element) { Multiply<FloatMath, decltype(element)>(op, live); });
}
