// The arithmetic on quantised weights, and the rounding of their inputs. Included by variant.h.
//
// A line holds a word of codes for each lane's row. Each Math goes through a group in steps: it
// unpacks a vector of codes, and adds their products with one token's inputs to a sum. At the end it gives
// that sum as floats, for each part of the group that has its own scale.

constexpr int kGroup = 32;      // columns that are stored together
constexpr int kPanelRows = 16;  // rows that are: one line holds a word of each
constexpr int kLineBytes = 64;

constexpr int PartsOf(Code code) { return code == Code::kInt6 ? 2 : 1; }
constexpr float FactorOf(Code code) { return code == Code::kFp8 ? kFp8Factor : 1; }

// One token's inputs in one group, as `values * scale`.
template <class Value, int kParts>
struct InputGroup {
  Value values[kGroup];
  float scale;
  int16_t multiples[2];    // with kTokenScale: the group's, twice. `scale` is then the token's
  float sums[kParts];      // of the inputs, for the offsets
  int32_t biases[kParts];  // cancel what makes the codes unsigned
};

INLINE IntVec Broadcast(const void* word) { return IntVec{} + Read<int32_t>(word); }

// Where a group's codes begin, counted through all panels, for the lanes from `row` of its panel.
template <Code kCode>
INLINE const char* GroupAt(const void* weights, int64_t group, int row) {
  const int word_bytes = kCode == Code::kFp8 ? 1 : 4;
  return static_cast<const char*>(weights) + group * BitsOf(kCode) * kLineBytes + row * word_bytes;
}

INLINE IntVec LineOf(const char* group, int line) { return Read<IntVec>(group + line * kLineBytes); }

// The codes of one column. int4's centre and fp8's factor are left to the scales.
template <Code kCode>
INLINE Vec ColumnOf(const char* group, int column) {
  if constexpr (kCode == Code::kFp8) {
    return Load(reinterpret_cast<const Fp8*>(group) + column * kPanelRows);
  } else if constexpr (kCode == Code::kInt8) {
    const int place = column % 16 * 2 + column / 16;
    return ToFloat((IntVec)((BitsVec)LineOf(group, place / 4) << (24 - place % 4 * 8)) >> 24);
  } else {
    const IntVec low = LineOf(group, column % 16 / 4) >> (column % 4 * 8 + column / 16 * 4) & 15;
    if constexpr (kCode == Code::kInt4) return ToFloat(low);
    const IntVec high = LineOf(group, 4 + column % 8 / 4) >> (column % 4 * 8 + column / 8 * 2) & 3;
    return ToFloat((low | high << 4) - 32);
  }
}

// A weight is `ColumnOf * scale + offset`.
struct GroupScale { Vec scale, offset; };

template <Code kCode>
INLINE bool HasOffsets(const Scales& scales) { return kCode == Code::kInt4 || scales.offsets; }

// Where a panel's scales lie for one part of a group, which is counted as in GroupAt.
template <Code kCode>
INLINE int64_t ScaleIndex(const Scales& scales, int64_t group, int part) {
  return (PartsOf(kCode) == 2 ? 2 * group + part : group >> (scales.group_bits - 5)) * kPanelRows;
}

template <Code kCode>
INLINE GroupScale LoadScale(const Scales& scales, int64_t at, int64_t ahead = 256) {
  const auto load = [&](const void* array) __attribute__((always_inline)) {
    if (scales.wide) return Load(static_cast<const float*>(array) + at);
    __builtin_prefetch(static_cast<const F16*>(array) + at + ahead);
    return Load(static_cast<const F16*>(array) + at);
  };
  const Vec scale = load(scales.by_group);
  if (kCode == Code::kInt4 && scales.zeros) {
    __builtin_prefetch(scales.zeros + at + ahead);
    // The last bits of 2^20 are eighths. That spares a multiplication, of which cores do fewest.
    const Vec zero = (Vec)((IntVec)Splat(0x1p20f) | WidenBytes(scales.zeros + at));
    return {scale, (0x1p20f - zero) * scale};
  }
  const Vec offset = scales.offsets ? load(scales.offsets) : Vec{};
  if constexpr (kCode == Code::kInt4) return {scale, Fma(scale, Splat(-8), offset)};
  return {scale * FactorOf(kCode), offset};
}

// Rounds nothing.
template <Code kOwnCode>
struct FloatCodes {
  static constexpr Code kCode = kOwnCode;
  static constexpr int kParts = PartsOf(kCode), kSteps = kGroup;
  static constexpr bool kTokenScale = false;
  using Input = InputGroup<float, kParts>;
  struct Sum { Vec parts[kParts]; };

  static INLINE void Prepare(Input& to, const float* x, float) {
    Vec sums[kParts] = {};
    for (int i = 0; i < kGroup; i += kLanes) sums[i * kParts / kGroup] += Load(x + i);
    for (int part = 0; part < kParts; ++part) to.sums[part] = SumLanes(sums[part]);
    std::memcpy(to.values, x, sizeof to.values);
    to.scale = 1;
  }
  static INLINE IntVec Unpack(const char* group, int step) {
    return (IntVec)ColumnOf<kCode>(group, step);
  }
  static INLINE Sum Start(const Input&) { return {}; }
  static INLINE Sum Add(Sum sum, IntVec column, int step, const Input& x) {
    Vec& own = sum.parts[step * kParts / kSteps];
    own = Fma((Vec)column, Splat(x.values[step]), own);
    return sum;
  }
  static INLINE Vec Finish(Sum sum, int part, const Input&) { return sum.parts[part]; }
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

// Rounds a group so that `peak` becomes 127. Its sums are left unscaled, and its biases suit codes
// that are `centre` too large.
template <int kParts>
INLINE void RoundGroup(InputGroup<int8_t, kParts>& to, const float* x, float peak, int centre) {
  to.scale = peak / 127;
  const float inverse = to.scale > 1e-37f ? 1 / to.scale : 0;
  Vec sums[kParts] = {};
  for (int i = 0; i < kGroup; i += kLanes) {
    const Vec rounded = Round(Load(x + i) * inverse);
    Store(to.values + i, rounded);
    sums[i * kParts / kGroup] += rounded;
  }
  for (int part = 0; part < kParts; ++part) {
    const float sum = SumLanes(sums[part]);
    to.sums[part] = sum;
    to.biases[part] = -uint32_t(centre) * _mm_cvt_ss2si(_mm_set_ss(sum));  // defined for NaN too
  }
}

// Without VNNI, small codes' products are added in 16 bits: two sums for each row.
#if HAS_VNNI
using SmallSum = IntVec;
INLINE SmallSum AddSmall(SmallSum sum, IntVec codes, const int8_t* inputs) {
  return AddProducts(sum, codes, Broadcast(inputs));
}
INLINE IntVec WidenSmall(SmallSum sum) { return sum; }
#else
using SmallSum = ShortVec;
INLINE SmallSum AddSmall(SmallSum sum, IntVec codes, const int8_t* inputs) {
  const Register products = (Register)MultiplyPairs(codes, Broadcast(inputs));
  return InOrder((ShortVec)SIMD(add_epi16)((Register)sum, products));
}
INLINE IntVec WidenSmall(SmallSum sum) { return AddNeighbours(sum); }

// Where a row's two sums start for 16 inputs, to suit codes that are `centre` too large.
INLINE int32_t SmallBias(const int8_t* inputs, int centre) {
  __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(centre), Read<__m128i>(inputs));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
  return _mm_cvtsi128_si32(_mm_sub_epi16(__m128i{}, sums));
}
#endif

// Without VNNI, the multiplication that widens a small sum applies the group's scale too, which is
// therefore a whole multiple of one scale for the token. That scale waits until the end of a row.
struct SmallCodes {
  static constexpr bool kTokenScale = sizeof(SmallSum{}[0]) == 2;

  template <class Input>
  static INLINE void Round(Input& to, const float* x, float largest, int centre) {
    const float own = LargestSize(x, kGroup), unit = largest / 32767;
    const bool is_smaller = kTokenScale && own < largest && unit > 0;
    const float multiple = is_smaller ? std::min(std::ceil(own / unit), 32767.f) : 32767;
    RoundGroup(to, x, kTokenScale ? multiple * unit : own, centre);
    for (float& sum : to.sums) sum *= kTokenScale ? multiple : to.scale;
    if (!kTokenScale) return;
    to.multiples[0] = to.multiples[1] = multiple;
    to.scale = unit / 127;
  }
  template <class Input>
  static INLINE Vec Widen(SmallSum sum, const Input& x) {
    if constexpr (!kTokenScale) return ToFloat((IntVec)sum);
    return ToFloat((IntVec)SIMD(madd_epi16)((Register)sum, (Register)Broadcast(x.multiples)));
  }
};

// The steps take four columns from each half of a group in turn.
INLINE IntVec Nibbles(const char* group, int step) {
  return LineOf(group, step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
}
constexpr int ColumnOfNibbles(int step) { return step % 2 * 16 + step / 2 * 4; }

struct Int4Codes : SmallCodes {
  static constexpr Code kCode = Code::kInt4;
  static constexpr int kSteps = 8;
  using Input = InputGroup<int8_t, 1>;
  using Sum = SmallSum;  // half a group's products come to at most 16 * 15 * 127

  static INLINE void Prepare(Input& to, const float* x, float largest) {
    Round(to, x, largest, 0);
  }
  static INLINE IntVec Unpack(const char* group, int step) { return Nibbles(group, step); }
  static INLINE Sum Start(const Input&) { return Sum{}; }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    return AddSmall(sum, codes, x.values + ColumnOfNibbles(step));
  }
  static INLINE Vec Finish(Sum sum, int, const Input& x) { return Widen(sum, x); }
};

// A sum of 16 bits may wrap around on the way, but with its bias it ends within 8 * 32 * 127.
struct Int6Codes : SmallCodes {
  static constexpr Code kCode = Code::kInt6;
  static constexpr int kSteps = 8;
  using Input = InputGroup<int8_t, 2>;
  struct Sum { SmallSum parts[2]; };

  static INLINE void Prepare(Input& to, const float* x, float largest) {
    Round(to, x, largest, 32);
#if !HAS_VNNI
    for (int part = 0; part < 2; ++part) to.biases[part] = SmallBias(to.values + 16 * part, 32);
#endif
  }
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
  static INLINE Vec Finish(Sum sum, int part, const Input& x) { return Widen(sum.parts[part], x); }
};

// Without VNNI, eight products of each row are added in 16 bits, which spares three in four of the
// multiplications that widen them. Such a sum may wrap around on the way, but with its bias it
// ends within 128 times the sum of the eight inputs' sizes, and Prepare keeps that below 2^15.
struct Int8Codes {
  static constexpr Code kCode = Code::kInt8;
  static constexpr int kSteps = 8, kRuns = sizeof(SmallSum{}[0]) == 2 ? 2 : 1;
  static constexpr bool kTokenScale = false;
  using Input = InputGroup<int8_t, kRuns>;
  struct Sum { SmallSum running; IntVec done; };

  static INLINE void Prepare(Input& to, const float* x, float) {
#if HAS_VNNI
    RoundGroup(to, x, LargestSize(x, kGroup), 128);
#else
    // Column i shares a pair with 16 + i, and a run with the even or the odd ones of its eight.
    typedef float Eight __attribute__((vector_size(32)));
    float limits[kGroup / 2];
    for (int i = 0; i < kGroup / 2; i += 8) {
      const Eight a = Read<Eight>(x + i), b = Read<Eight>(x + kGroup / 2 + i);
      const Eight size_a = _mm256_andnot_ps(-Eight{}, a), size_b = _mm256_andnot_ps(-Eight{}, b);
      Eight run = size_a + size_b;
      run += _mm256_permute_ps(run, 0x4e);
      run += _mm256_permute2f128_ps(run, run, 1);
      const Eight pair = _mm256_max_ps(_mm256_max_ps(size_a, size_b), _mm256_andnot_ps(-Eight{}, a + b));
      Write(limits + i, _mm256_max_ps(pair, run * (127.f / 251)));  // rounding adds at most 4
    }
    RoundGroup(to, x, LargestSize(limits, kGroup / 2), 0);
    to.sums[0] += to.sums[1];
#endif
    to.sums[0] *= to.scale;
    // The codes alternate between the group's halves.
    const __m128i first = Read<__m128i>(to.values), second = Read<__m128i>(to.values + 16);
    Write(to.values, _mm_unpacklo_epi8(first, second));
    Write(to.values + 16, _mm_unpackhi_epi8(first, second));
#if !HAS_VNNI
    for (int run = 0; run < kRuns; ++run) to.biases[run] = SmallBias(to.values + 16 * run, 128);
#endif
  }
  static INLINE IntVec Unpack(const char* group, int step) {
    return LineOf(group, step) ^ int32_t(0x80808080);
  }
  static INLINE Sum Start(const Input& x) { return {(SmallSum)Broadcast(x.biases), IntVec{}}; }
  static INLINE Sum Add(Sum sum, IntVec codes, int step, const Input& x) {
    if (step == kSteps / kRuns) sum = {(SmallSum)Broadcast(x.biases + 1), WidenSmall(sum.running)};
    return {AddSmall(sum.running, codes, x.values + 4 * step), sum.done};
  }
  static INLINE Vec Finish(Sum sum, int, const Input&) { return ToFloat(sum.done + WidenSmall(sum.running)); }
};

// Inputs in int16, at half the rate. It takes no offsets.
struct FineInt8Codes {
  static constexpr Code kCode = Code::kInt8;
  static constexpr int kSteps = 16;
  static constexpr bool kTokenScale = false;
  using Input = InputGroup<int16_t, 1>;
  using Sum = IntVec;

  static INLINE void Prepare(Input& to, const float* x, float) {
    to.scale = LargestSize(x, kGroup) / 32767;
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

// Calls body with the code as a compile-time constant.
template <class Body>
INLINE void WithCode(Code code, const Body& body) {
  if (code == Code::kInt4) return body(std::integral_constant<Code, Code::kInt4>{});
  if (code == Code::kInt6) return body(std::integral_constant<Code, Code::kInt6>{});
  if (code == Code::kInt8) return body(std::integral_constant<Code, Code::kInt8>{});
  body(std::integral_constant<Code, Code::kFp8>{});
}
