// The register tile behind every matmul of many tokens. Included by variant.h.
//
// Tokens lie along the lanes and the other operand is broadcast, so weights are used as they are
// stored and no sum crosses lanes. A token's result does not depend on its place in the tile.

constexpr int kPanel = kLanes == 16 ? 8 : 4;  // broadcast rows: what the registers allow
constexpr int kTileVectors = 3;
constexpr int kTile = kTileVectors * kLanes;  // tokens

// The arithmetic on a 32-bit word of each operand: one float, or a pair of bfloat16.
struct FloatMath {
  using Element = float;
  static INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) { return Fma(a, b, sum); }
};

#if HAS_BF16
struct PairMath {
  using Element = Bf16;
  static INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};
#endif

// sums[r][t] (+)= the sum over i of rows[r][i * step] * tile[i][t]. Lines of `sums` and `tile` are
// kTile long. Memory from `upcoming` on is prefetched at the rate that the rows are read.
template <class Math, int kVectors, bool kAccumulate = false>
INLINE void MultiplyPanel(float* sums, const float* const* rows, int64_t step, const float* tile,
                          int64_t depth, const float* upcoming = nullptr) {
  Vec sum[kPanel][kVectors];
  UNROLL for (int r = 0; r < kPanel; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = kAccumulate ? Load(sums + r * kTile + v * kLanes) : Vec{};
    }
  }
  for (int64_t i = 0; i < depth; ++i) {
    if (upcoming) __builtin_prefetch(upcoming + i * kPanel, 0, 2);
    Vec tokens[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) tokens[v] = Load(tile + i * kTile + v * kLanes);
    UNROLL for (int r = 0; r < kPanel; ++r) {
      const Vec word = (Vec)(BitsVec{} + Read<uint32_t>(rows[r] + i * step));
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = Math::MultiplyAdd(sum[r][v], word, tokens[v]);
      }
    }
  }
  UNROLL for (int r = 0; r < kPanel; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) Store(sums + r * kTile + v * kLanes, sum[r][v]);
  }
}
