// The arithmetic on int8 and int4 codes, and the rounding of their inputs. Included by variant.h.
//
// A line holds a word of codes for each lane's row. Each Math unpacks a line, adds its products
// with one token's inputs to a sum, and at the end of a group gives that sum as floats.

constexpr int kGroup = 32;  // columns that share a scale

// One token's inputs in one group, as `values * scale`.
template <class Value>
struct InputGroup {
  Value values[kGroup];
  float scale;
  union {
    float sum;     // of the inputs, in eighths, like the zero points that it multiplies
    int32_t bias;  // cancels the 128 that makes int8 codes unsigned
  };
};

INLINE IntVec Broadcast(const void* word) { return IntVec{} + Read<int32_t>(word); }

// One of the codes in each word of a line, and its column in the group.
template <int kBits>
INLINE Vec CodesOf(IntVec words, int field) {
  return ToFloat(kBits == 4 ? words >> 4 * field & 15
                            : (IntVec)((BitsVec)words << (24 - 8 * field)) >> 24);
}

template <int kBits>
INLINE int ColumnOf(int line, int field) { return field % 2 * 16 + line * 16 / kBits + field / 2; }

// Rounds nothing.
template <int kWidth>
struct FloatCodes {
  static constexpr int kBits = kWidth;
  using Input = InputGroup<float>;
  using Line = IntVec;
  using Sum = Vec;

  static INLINE void Prepare(Input& to, const float* x) {
    Vec sum = {};
    for (int i = 0; i < kGroup; i += kLanes) sum += Load(x + i);
    std::memcpy(to.values, x, sizeof to.values);
    to.scale = 1;
    to.sum = SumLanes(sum) / 8;
  }
  static INLINE Line Unpack(IntVec words) { return words; }
  static INLINE Sum Start(const Input&) { return Vec{}; }
  static INLINE Sum Add(Sum sum, Line words, int line, const Input& x) {
    UNROLL for (int field = 0; field < 32 / kBits; ++field) {
      sum = Fma(CodesOf<kBits>(words, field), Splat(x.values[ColumnOf<kBits>(line, field)]), sum);
    }
    return sum;
  }
  static INLINE Vec Finish(Sum sum) { return sum; }
};

#if LANES > 4
using Register = decltype(SIMD(set1_epi32)(0));
typedef int16_t ShortVec __attribute__((vector_size(4 * LANES)));

// Each pair of products of unsigned and signed bytes.
INLINE ShortVec MultiplyPairs(IntVec codes, IntVec inputs) {
  return (ShortVec)SIMD(maddubs_epi16)((Register)codes, (Register)inputs);
}

INLINE IntVec AddNeighbours(ShortVec pairs) {
  return (IntVec)SIMD(madd_epi16)((Register)pairs, SIMD(set1_epi16)(1));
}

// Stops the compiler from reordering a chain of sums into a tree, which overflows the registers.
template <class V>
INLINE V InOrder(V sum) {
  asm("" : "+v"(sum));
  return sum;
}

INLINE IntVec AddProducts(IntVec sum, IntVec codes, IntVec inputs) {
#if HAS_VNNI
  return InOrder((IntVec)SIMD(dpbusd_epi32)((Register)sum, (Register)codes, (Register)inputs));
#else
  return InOrder(sum + AddNeighbours(MultiplyPairs(codes, inputs)));
#endif
}

INLINE IntVec AddProducts(IntVec sum, ShortVec codes, IntVec inputs) {
#if HAS_VNNI
  return InOrder((IntVec)SIMD(dpwssd_epi32)((Register)sum, (Register)codes, (Register)inputs));
#else
  return InOrder(sum + (IntVec)SIMD(madd_epi16)((Register)codes, (Register)inputs));
#endif
}

// Rounds a group so that `peak` becomes 127. Gives the sum of the integers.
INLINE float RoundGroup(InputGroup<int8_t>& to, const float* x, float peak) {
  to.scale = peak / 127;
  const float inverse = to.scale > 1e-37f ? 1 / to.scale : 0;
  Vec sum = {};
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec rounded = Round(Load(x + i) * inverse);
    Store(to.values + i, rounded);
    sum += rounded;
  }
  return SumLanes(sum);
}

struct Int4Codes {
  static constexpr int kBits = 4;
  using Input = InputGroup<int8_t>;
  struct Line { IntVec low, high; };
#if HAS_VNNI
  using Sum = IntVec;
#else
  using Sum = ShortVec;  // half a group's products come to at most 16 * 15 * 127
#endif

  static INLINE void Prepare(Input& to, const float* x) {
    const float sum = RoundGroup(to, x, LargestSize(x, kGroup));
    to.sum = sum * to.scale / 8;
  }
  static INLINE Line Unpack(IntVec words) { return {words & 0x0f0f0f0f, words >> 4 & 0x0f0f0f0f}; }
  static INLINE Sum Start(const Input&) { return Sum{}; }
  static INLINE Sum Add(Sum sum, Line codes, int line, const Input& x) {
    const IntVec low = Broadcast(x.values + 4 * line), high = Broadcast(x.values + 16 + 4 * line);
#if HAS_VNNI
    return AddProducts(AddProducts(sum, codes.low, low), codes.high, high);
#else
    return InOrder(InOrder(sum + MultiplyPairs(codes.low, low)) + MultiplyPairs(codes.high, high));
#endif
  }
  static INLINE Vec Finish(IntVec sum) { return ToFloat(sum); }
  static INLINE Vec Finish(ShortVec sum) { return ToFloat(AddNeighbours(sum)); }
};

struct Int8Codes {
  static constexpr int kBits = 8;
  using Input = InputGroup<int8_t>;
  using Line = IntVec;
  using Sum = IntVec;

  static INLINE void Prepare(Input& to, const float* x) {
#if HAS_VNNI
    const float peak = LargestSize(x, kGroup);
#else
    // A pair of products must fit 16 bits, so the pair's two inputs share the range of one.
    float pairs[kGroup / 2];
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = std::abs(x[i]) + std::abs(x[kGroup / 2 + i]);
    const float peak = LargestSize(pairs, kGroup / 2);
#endif
    to.bias = -128u * _mm_cvt_ss2si(_mm_set_ss(RoundGroup(to, x, peak)));  // defined for NaN too
    // The codes alternate between the group's halves.
    const __m128i first = Read<__m128i>(to.values), second = Read<__m128i>(to.values + 16);
    Write(to.values, _mm_unpacklo_epi8(first, second));
    Write(to.values + 16, _mm_unpackhi_epi8(first, second));
  }
  static INLINE Line Unpack(IntVec words) { return words ^ int32_t(0x80808080); }
  static INLINE Sum Start(const Input& x) { return Broadcast(&x.bias); }
  static INLINE Sum Add(Sum sum, Line codes, int line, const Input& x) {
    return AddProducts(sum, codes, Broadcast(x.values + 4 * line));
  }
  static INLINE Vec Finish(Sum sum) { return ToFloat(sum); }
};

// Inputs in int16, at half the rate.
struct FineInt8Codes {
  static constexpr int kBits = 8;
  using Input = InputGroup<int16_t>;
  struct Line { ShortVec even, odd; };
  using Sum = IntVec;

  static INLINE void Prepare(Input& to, const float* x) {
    to.scale = LargestSize(x, kGroup) / 32767;
    const float inverse = to.scale > 1e-37f ? 1 / to.scale : 0;
    for (int i = 0; i < kGroup; i += kLanes) {
      const Vec shifted = Load(x + i) * inverse + 0x1.8p23f;  // the low bits are the integer
      Write(to.values + i, __builtin_convertvector((IntVec)shifted, HalfVec));
    }
  }
  static INLINE Line Unpack(IntVec words) {
    return {(ShortVec)SIMD(slli_epi16)((Register)words, 8) >> 8, (ShortVec)words >> 8};
  }
  static INLINE Sum Start(const Input&) { return Sum{}; }
  static INLINE Sum Add(Sum sum, Line codes, int line, const Input& x) {
    sum = AddProducts(sum, codes.even, Broadcast(x.values + 2 * line));
    return AddProducts(sum, codes.odd, Broadcast(x.values + 16 + 2 * line));
  }
  static INLINE Vec Finish(Sum sum) { return ToFloat(sum); }
};
#endif
