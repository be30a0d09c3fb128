// The Maths of codes.h that round their inputs to integers. Included by variant.h.

#if LANES > 4
using Register = decltype(SIMD(set1_epi32)(0));
typedef int16_t ShortVec __attribute__((vector_size(4 * LANES)));

// Stops the compiler from reordering a chain of sums into a tree, which overflows the registers.
template <class V>
INLINE V InOrder(V sum) {
  asm("" : "+v"(sum));
  return sum;
}

INLINE IntVec AddProducts(IntVec sum, ShortVec codes, IntVec inputs) {
#if HAS_VNNI
  return InOrder((IntVec)SIMD(dpwssd_epi32)((Register)sum, (Register)codes, (Register)inputs));
#else
  return InOrder(sum + (IntVec)SIMD(madd_epi16)((Register)codes, (Register)inputs));
#endif
}

// Without VNNI, products of bytes are added in 16 bits: two sums for each row.
#if HAS_VNNI
using SmallSum = IntVec;
INLINE SmallSum AddSmall(SmallSum sum, IntVec codes, const int8_t* inputs) {
  const Register x = (Register)Broadcast(inputs);
  return InOrder((IntVec)SIMD(dpbusd_epi32)((Register)sum, (Register)codes, x));
}
INLINE IntVec WidenSmall(SmallSum sum, IntVec = IntVec{}) { return sum; }
#else
using SmallSum = ShortVec;
INLINE SmallSum AddSmall(SmallSum sum, IntVec codes, const int8_t* inputs) {
  const Register products = SIMD(maddubs_epi16)((Register)codes, (Register)Broadcast(inputs));
  return InOrder((ShortVec)SIMD(add_epi16)((Register)sum, products));
}
INLINE IntVec WidenSmall(SmallSum sum, IntVec factors = IntVec{} + 0x10001) {
  return (IntVec)SIMD(madd_epi16)((Register)sum, (Register)factors);
}
#endif
constexpr bool kSumsIn16Bits = std::is_same_v<SmallSum, ShortVec>;

// A group's inputs are rounded in vectors of eight, whatever the variant's own are.
typedef float Eight __attribute__((vector_size(32)));

INLINE Eight Sizes(Eight x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), x); }

// These two compare the bits of sizes, so that a NaN wins.
INLINE Eight Larger(Eight a, Eight b) { return (Eight)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE float Largest(Eight x) {
  x = Larger(x, _mm256_permute2f128_ps(x, x, 1));
  x = Larger(x, _mm256_permute_ps(x, 0x4e));
  return Larger(x, _mm256_permute_ps(x, 0xb1))[0];
}

INLINE float LargestOfGroup(const float* x) {
  const auto sizes = [=](int i) { return Sizes(Read<Eight>(x + 8 * i)); };
  return Largest(Larger(Larger(sizes(0), sizes(1)), Larger(sizes(2), sizes(3))));
}

// The group in whole steps of `scale`, as bytes.
INLINE __m256i RoundGroup(const float* x, float scale) {
  const float inverse = scale > 1e-37f ? 1 / scale : 0;
  const auto eight = [=](int i) { return _mm256_cvtps_epi32(Read<Eight>(x + 8 * i) * inverse); };
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(1)),
                                           _mm256_packs_epi32(eight(2), eight(3)));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// Stores the bytes, their sums times `scale`, and biases for codes that are `centre` too large.
template <int kParts, int kRuns>
INLINE void StoreGroup(InputGroup<int8_t, kParts, kRuns>& to, __m256i bytes, float scale,
                       int centre) {
  Write(to.values, bytes);
  // For each half of the group, the sums of the inputs that meet a row's two small sums.
  __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
  sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 8));
  sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 4));
  const __v8si halves = (__v8si)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
  const __v8si biases = (__v8si)_mm256_mullo_epi16(sums, _mm256_set1_epi16(-centre));
  for (int part = 0; part < kParts; ++part) {
    const int32_t sum = kParts == 2 ? halves[4 * part] : halves[0] + halves[4];
    to.sums[part] = sum * scale;
    if (!kSumsIn16Bits) to.biases[part] = -centre * sum;
  }
  for (int run = 0; kSumsIn16Bits && run < kRuns; ++run) to.biases[run] = biases[4 * run];
}

// The multiplication that widens a sum of 16 bits applies its group's scale too. So that scale is a
// whole multiple of one for the token, which waits until the end of a row.
template <int kParts, int kCentre>
struct SmallCodes {
  static constexpr int kSteps = 8;
  static constexpr bool kTokenScale = kSumsIn16Bits;
  using Input = InputGroup<int8_t, kParts>;

  static INLINE void Prepare(Input& to, const float* x, float largest) {
    const float own = LargestOfGroup(x);
    if constexpr (kTokenScale) {
      const float multiple = own < largest ? std::ceil(own / largest * 32767) : 32767;
      to.scale = largest / (127 * 32767);
      to.multiples[0] = to.multiples[1] = multiple;
      StoreGroup(to, RoundGroup(x, multiple * to.scale), multiple, kCentre);
    } else {
      to.scale = own / 127;
      StoreGroup(to, RoundGroup(x, to.scale), to.scale, kCentre);
    }
  }
  static INLINE Vec Widen(SmallSum sum, const Input& x) {
    return ToFloat(WidenSmall(sum, Broadcast(x.multiples)));
  }
};

// The steps take four columns from each half of a group in turn.
INLINE IntVec Nibbles(const char* group, int step) {
  return LineOf(group, step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
}
constexpr int ColumnOfNibbles(int step) { return step % 2 * 16 + step / 2 * 4; }

struct Int4Codes : SmallCodes<1, 0> {
  static constexpr Code kCode = Code::kInt4;
  using Sum = SmallSum;  // half a group's products come to at most 16 * 15 * 127

  static INLINE IntVec Unpack(const char* group, int step) { return Nibbles(group, step); }
  static INLINE Sum Start(const Input&) { return Sum{}; }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    return AddSmall(sum, codes, x.values + ColumnOfNibbles(step));
  }
  static INLINE Vec Finish(Sum sum, int, const Input& x) { return Widen(sum, x); }
};

// A sum of 16 bits may wrap around on the way, but with its bias it ends within 8 * 32 * 127.
struct Int6Codes : SmallCodes<2, 32> {
  static constexpr Code kCode = Code::kInt6;
  struct Sum { SmallSum parts[2]; };

  static INLINE IntVec Unpack(const char* group, int step) {
    const BitsVec high = (BitsVec)LineOf(group, 4 + step / 2 % 2);
    const int field = step / 4 * 2;
    const BitsVec moved = step % 2 ? high >> field : high << (4 - field);
    return Nibbles(group, step) | (IntVec)(moved & 0x30303030);
  }
  static INLINE Sum Start(const Input& x) {
    return {(SmallSum)Broadcast(x.biases), (SmallSum)Broadcast(x.biases + 1)};
  }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    sum.parts[step % 2] = AddSmall(sum.parts[step % 2], codes, x.values + ColumnOfNibbles(step));
    return sum;
  }
  static INLINE Vec Finish(Sum sum, int part, const Input& x) {
    return Widen(sum.parts[part], x);
  }
};

// Without VNNI, eight products of each row are added in 16 bits, which spares three in four of the
// multiplications that widen them. Such a sum may wrap around on the way, but with its bias it
// ends within 128 times the sum of the eight inputs' sizes, and Prepare keeps that below 2^15.
struct Int8Codes {
  static constexpr Code kCode = Code::kInt8;
  static constexpr int kSteps = 8, kRuns = kSumsIn16Bits ? 2 : 1;
  static constexpr bool kTokenScale = false;
  using Input = InputGroup<int8_t, 1, kRuns>;
  struct Sum { SmallSum running; IntVec done; };

  // The sizes that must round to at most 127, for eight columns and those 16 further on.
  static INLINE Eight Limits(const float* x) {
    // Column i shares a pair with 16 + i, and a pair of products saturates at 16 bits.
    const Eight a = Read<Eight>(x), b = Read<Eight>(x + kGroup / 2);
    const Eight pair = Larger(Larger(Sizes(a), Sizes(b)), Sizes(a + b));
    // The even pairs share a sum, and so do the odd. Rounding adds at most 4 to their 251.
    Eight sum = Sizes(a) + Sizes(b);
    sum += _mm256_permute_ps(sum, 0x4e);
    sum += _mm256_permute2f128_ps(sum, sum, 1);
    return Larger(pair, Sizes(sum * (127.f / 251)));
  }
  static INLINE void Prepare(Input& to, const float* x, float) {
    const float peak = kSumsIn16Bits ? Largest(Larger(Limits(x), Limits(x + 8))) : LargestOfGroup(x);
    to.scale = peak / 127;
    // The codes alternate between the group's halves.
    const __m256i bytes = RoundGroup(x, to.scale);
    const __m128i first = _mm256_castsi256_si128(bytes);
    const __m128i second = _mm256_extracti128_si256(bytes, 1);
    const __m256i mixed =
        _mm256_setr_m128i(_mm_unpacklo_epi8(first, second), _mm_unpackhi_epi8(first, second));
    StoreGroup(to, mixed, to.scale, 128);
  }
  static INLINE IntVec Unpack(const char* group, int step) {
    return LineOf(group, step) ^ int32_t(0x80808080);
  }
  static INLINE Sum Start(const Input& x) { return {(SmallSum)Broadcast(x.biases), IntVec{}}; }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    if (step == kSteps / kRuns) sum = {(SmallSum)Broadcast(x.biases + 1), WidenSmall(sum.running)};
    return {AddSmall(sum.running, codes, x.values + 4 * step), sum.done};
  }
  static INLINE Vec Finish(Sum sum, int, const Input&) {
    return ToFloat(sum.done + WidenSmall(sum.running));
  }
};

// Inputs in int16, at half the rate. It takes no offsets.
struct FineInt8Codes {
  static constexpr Code kCode = Code::kInt8;
  static constexpr int kSteps = 16;
  static constexpr bool kTokenScale = false;
  using Input = InputGroup<int16_t, 1>;
  using Sum = IntVec;

  static INLINE void Prepare(Input& to, const float* x, float) {
    to.scale = LargestOfGroup(x) / 32767;
    const float inverse = to.scale > 1e-37f ? 1 / to.scale : 0;
    for (int i = 0; i < kGroup; i += kLanes) {
      const Vec shifted = Load(x + i) * inverse + 0x1.8p23f;  // the low bits are the integer
      Write(to.values + i, __builtin_convertvector((IntVec)shifted, HalfVec));
    }
  }
  static INLINE IntVec Unpack(const char* group, int step) {
    const Register words = (Register)LineOf(group, step / 2);
    return (IntVec)((ShortVec)(step % 2 ? words : SIMD(slli_epi16)(words, 8)) >> 8);
  }
  static INLINE Sum Start(const Input&) { return Sum{}; }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    return AddProducts(sum, (ShortVec)codes, Broadcast(x.values + step % 2 * 16 + step / 2 * 2));
  }
  static INLINE Vec Finish(Sum sum, int, const Input&) { return ToFloat(sum); }
};
#endif
