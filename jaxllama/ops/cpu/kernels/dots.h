// x @ weights.T for float weights, as dot products along the lanes. Included by variant.h.
//
// The weights are read where they lie and widened in registers, so a few dozen tokens run at nearly
// the rate of hundreds. A token's sums have one order, whatever tokens it shares a tile with.

// A tile of sums fills the registers. With few tokens it takes four rows.
constexpr int kDotRows = kLanes == 16 ? 4 : 3, kDotTokens = kLanes == 16 ? 6 : 4;
constexpr int kFewDotTokens = kLanes == 16 ? 6 : 2;
constexpr int64_t kDotBlock = 48;  // rows, a multiple of both sizes of tile

// Columns, so many that a tile's inputs for them stay in the first cache.
template <class Math>
constexpr int64_t kDotChunk = 4096 / sizeof(typename Math::Element);

// A vector of bfloat16 gives its even and its odd columns as floats, by one instruction each.
template <class Math, class W>
constexpr bool kTakesEvenThenOdd = std::is_same_v<W, Bf16> && std::is_same_v<Math, FloatMath>;

// The columns that one load of weights gives.
template <class Math, class W>
constexpr int64_t kDotStep =
    sizeof(Vec) / (kTakesEvenThenOdd<Math, W> ? sizeof(W) : sizeof(typename Math::Element));

// The gap keeps rows whose size is a power of two out of each other's sets of the cache.
INLINE int64_t PaddedStride(int64_t depth) { return RoundUp(depth, 32) + 32; }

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

// Puts x, which has zeros up to PaddedStride, in the order in which WordsOf gives the weights.
template <class Math, class W>
INLINE void OrderInput(typename Math::Element* x, int64_t depth) {
  if constexpr (kTakesEvenThenOdd<Math, W>) {
    for (int64_t i = 0; i < depth; i += 2 * kLanes) {
      float own[2 * kLanes];
      std::memcpy(own, x + i, sizeof own);
      for (int lane = 0; lane < kLanes; ++lane) {
        x[i + lane] = own[2 * lane];
        x[i + kLanes + lane] = own[2 * lane + 1];
      }
    }
  }
}

template <class Math, class W>
INLINE Vec WordsOf(const W* from, bool odd) {
  if constexpr (kTakesEvenThenOdd<Math, W>) {
    // Volatile so that it is loaded each time, since no register is free to hold it.
    static const volatile BitsVec kHighHalves = BitsVec{} + 0xffff0000;
    return (Vec)(odd ? Read<BitsVec>(from) & kHighHalves : Read<BitsVec>(from) << 16);
  } else if constexpr (std::is_same_v<typename Math::Element, W>) {
    return Read<Vec>(from);
  } else {
    return Load(from);
  }
}

// out[t * kRows + r] += rows[r] . x[t], over at least one whole step. It is a function of its own,
// with nothing else in it, because otherwise compilers keep some of the sums in memory.
template <class Math, int kRows, int kTokens, class W>
__attribute__((noinline)) void AddDotSteps(float* out, const W* const* rows,
                                           const typename Math::Element* const* x, int64_t begin,
                                           int64_t end, Prefetch prefetch) {
  constexpr int kSums = (kRows * kTokens + 3) / 4 * 4;
  Vec sums[kSums] = {};
  int64_t i = begin, at = prefetch.first;
  do {
    UNROLL for (int r = 0; r < kRows; ++r) {
      const char* line = reinterpret_cast<const char*>(rows[r]) + at;
      kRows == 4 ? FetchToPass(line) : FetchToKeep(line);
    }
    at += prefetch.step;
    UNROLL for (int odd = 0; odd <= kTakesEvenThenOdd<Math, W>; ++odd) {
      Vec words[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) words[r] = WordsOf<Math>(rows[r] + i, odd);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        const Vec input = Read<Vec>(x[t] + i + odd * kLanes);
        UNROLL for (int r = 0; r < kRows; ++r) {
          sums[t * kRows + r] = Math::MultiplyAdd(sums[t * kRows + r], words[r], input);
        }
      }
    }
  } while ((i += kDotStep<Math, W>) < end);
  UNROLL for (int s = 0; s < kSums; s += 4) {
    Write(out + s, Read<Quad>(out + s) + Sum4(sums[s], sums[s + 1], sums[s + 2], sums[s + 3]));
  }
}

// The same for any columns. `out` is in whole fours, and the inputs are padded and ordered.
template <class Math, int kRows, int kTokens, class W>
INLINE void AddDots(float* out, const W* const* rows, const typename Math::Element* const* x,
                    int64_t begin, int64_t end, Prefetch prefetch) {
  constexpr int64_t kStep = kDotStep<Math, W>;
  const int64_t whole = end / kStep * kStep;
  if (begin < whole) AddDotSteps<Math, kRows, kTokens>(out, rows, x, begin, whole, prefetch);
  if (whole == end) return;
  W padded[kRows][kStep] = {};
  const W* last_rows[kRows];
  const typename Math::Element* last_x[kTokens];
  for (int r = 0; r < kRows; ++r) {
    std::memcpy(padded[r], rows[r] + whole, (end - whole) * sizeof(W));
    last_rows[r] = padded[r];
  }
  for (int t = 0; t < kTokens; ++t) last_x[t] = x[t] + whole;
  AddDotSteps<Math, kRows, kTokens>(out, last_rows, last_x, 0, kStep, {});
}

// For rows that stream past a single tile of tokens.
template <class Math, class W>
INLINE Prefetch JustAhead(int64_t column) {
  return {column * int64_t(sizeof(W)) + PrefetchBytes(4), kDotStep<Math, W> * sizeof(W)};
}

// One expert's matrix, with the inputs that chose it and their rows of the output.
template <class Math, class W>
struct Product {
  const W* weights;
  int64_t rows, depth, tokens;
  const typename Math::Element* const* x;
  const int64_t* pairs;
  float* out;
};

// A tile takes the row `index` from each of kRows parts of the matrix, so that each part is read as
// one long stream.
template <int kRows, class Math, class W>
INLINE void FindRows(const W** rows, const Product<Math, W>& p, int64_t index) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    rows[r] = p.weights + std::min(index + r * CeilDiv(p.rows, kRows), p.rows - 1) * p.depth;
  }
}

// Writes one token's sums, which are `stride` apart for the indices from `first` to `last`.
template <int kRows, class Math, class W>
INLINE void WriteSums(const Product<Math, W>& p, int64_t token, const float* sums, int64_t stride,
                      int64_t first, int64_t last) {
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = first + r * CeilDiv(p.rows, kRows);
    const int64_t count = std::min(last - first, p.rows - row);
    float* to = p.out + p.pairs[token] * p.rows + row;
    for (int64_t i = 0; i < count; ++i) to[i] = sums[i * stride + r];
  }
}

// One tile of tokens: the weights stream past it once.
template <class Math, class W>
void MultiplyOneTile(const Product<Math, W>& p, int64_t begin, int64_t end) {
  WithConstant<kFewDotTokens>(p.tokens, [&](auto count) {
    for (int64_t index = begin / 4; index < CeilDiv(end, 4); ++index) {
      const W* rows[4];
      FindRows<4>(rows, p, index);
      float sums[4 * decltype(count)::value] = {};
      for (int64_t chunk = 0; chunk < p.depth; chunk += kDotChunk<Math>) {
        const int64_t stop = std::min(chunk + kDotChunk<Math>, p.depth);
        const Prefetch prefetch = JustAhead<Math, W>(chunk);
        AddDots<Math, 4, decltype(count)::value>(sums, rows, p.x, chunk, stop, prefetch);
      }
      for (int t = 0; t < count; ++t) WriteSums<4>(p, t, sums + 4 * t, 0, index, index + 1);
    }
  });
}

// Several: a chunk of the block stays in the second cache and meets each tile in turn. Meanwhile
// each tile fetches its share of the next chunk, so that the memory is as busy as the arithmetic.
template <class Math, class W>
void MultiplyTiles(const Product<Math, W>& p, int64_t begin, int64_t end) {
  constexpr int64_t kSums = kDotRows * kDotTokens, kSize = sizeof(W);
  static thread_local Scratch scratch;
  const int64_t tiles = CeilDiv(p.tokens, kDotTokens);
  const int64_t first = begin / kDotRows, count = CeilDiv(end, kDotRows) - first;
  const auto token_of = [&](int64_t tile) { return p.tokens * tile / tiles; };
  float* sums = scratch.Get<float>(tiles * count * kSums);
  std::fill_n(sums, tiles * count * kSums, 0.f);
  const W* rows[kDotBlock / kDotRows][kDotRows];
  for (int64_t i = 0; i < count; ++i) FindRows<kDotRows>(rows[i], p, first + i);
  for (int64_t chunk = 0; chunk < p.depth; chunk += kDotChunk<Math>) {
    const int64_t stop = std::min(chunk + kDotChunk<Math>, p.depth);
    const int64_t next = (stop < p.depth ? stop : count * p.depth) * kSize;
    const int64_t bytes = std::min(kDotChunk<Math>, p.depth - stop % p.depth) * kSize;
    const int64_t step = CeilDiv(bytes, tiles * CeilDiv(stop - chunk, kDotStep<Math, W>));
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const Prefetch prefetch{next + bytes * tile / tiles, step};
      const auto* x = p.x + token_of(tile);
      WithConstant<kDotTokens>(token_of(tile + 1) - token_of(tile), [&](auto tokens) {
        for (int64_t i = 0; i < count; ++i) {
          float* own = sums + (tile * count + i) * kSums;
          AddDots<Math, kDotRows, decltype(tokens)::value>(own, rows[i], x, chunk, stop, prefetch);
        }
      });
    }
  }
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const float* own = sums + tile * count * kSums;
    for (int64_t t = token_of(tile), last = token_of(tile + 1); t < last; ++t, own += kDotRows) {
      WriteSums<kDotRows>(p, t, own, kSums, first, first + count);
    }
  }
}

template <class Math, class W>
void MultiplyByDots(const Matmul& op, const LivePairs& live) {
  using Element = typename Math::Element;
  static thread_local Scratch scratch;
  const int64_t depth = op.depth, stride = PaddedStride(depth);
  Element* rounded = scratch.Get<Element>(op.tokens * stride);
  std::vector<const Element*> x;
  std::vector<char> is_live(op.tokens);
  for (int64_t pair : live.pairs) {
    x.push_back(rounded + pair / op.choices.each * stride);
    is_live[pair / op.choices.each] = true;
  }
  ParallelFor(CeilDiv(op.tokens, 4), [&](int64_t task) {
    for (int64_t t = task * 4; t < std::min((task + 1) * 4, op.tokens); ++t) {
      if (!is_live[t]) continue;
      RoundInput<Math, W>(rounded + t * stride, op.x + t * depth, depth);
      std::fill(rounded + t * stride + depth, rounded + (t + 1) * stride, Element{});
      OrderInput<Math, W>(rounded + t * stride, depth);
    }
  });
  // Even an adapter's small factor is shared between threads, since one alone reads too slowly.
  const int64_t most = live.longest <= kFewDotTokens ? CeilDiv(32768, depth * sizeof(W)) : kDotBlock;
  const int64_t block = RoundUp(std::clamp<int64_t>(CeilDiv(op.matrices[0].rows, 4), 1, most), 12);
  const int64_t shares = live.runs.size();
  ForRowBlocks(op, block, shares, [&](const Matrix& m, int64_t begin, int64_t end, int64_t share) {
    const auto [expert, first, count] = live.runs[share];
    const W* weights = static_cast<const W*>(m.weights) + expert * m.rows * depth;
    const Product<Math, W> p{weights, m.rows, depth, count, &x[first], &live.pairs[first], m.out};
    count <= kFewDotTokens ? MultiplyOneTile(p, begin, end) : MultiplyTiles(p, begin, end);
  });
}
