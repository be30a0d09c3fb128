// How quantised weights are read, and their arithmetic in floats. Included by variant.h.
//
// A line holds a word of codes for each lane's row. Each Math goes through a group in steps: it
// unpacks a vector of codes, and adds their products with one token's inputs to a sum. At the end it
// gives that sum as floats, for each part of the group that has its own scale. With kTokenScale,
// the input's scale is left for the end of the row.

constexpr int kGroup = 32;      // columns that are stored together
constexpr int kPanelRows = 16;  // rows that are: one line holds a word of each
constexpr int kLineBytes = 64;

constexpr int PartsOf(Code code) { return code == Code::kInt6 ? 2 : 1; }
constexpr float FactorOf(Code code) { return code == Code::kFp8 ? kFp8Factor : 1; }

// One token's inputs in one group, as `values * scale`.
template <class Value, int kParts, int kRuns = kParts>
struct InputGroup {
  Value values[kGroup];
  float scale;
  int16_t multiples[2];   // with kTokenScale, `scale` is the token's, and the group's is this many
  float sums[kParts];     // of the inputs, for the offsets
  int32_t biases[kRuns];  // where the integer sums start, to cancel what makes the codes unsigned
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

// Calls body with the code as a compile-time constant.
template <class Body>
INLINE void WithCode(Code code, const Body& body) {
  if (code == Code::kInt4) return body(std::integral_constant<Code, Code::kInt4>{});
  if (code == Code::kInt6) return body(std::integral_constant<Code, Code::kInt6>{});
  if (code == Code::kInt8) return body(std::integral_constant<Code, Code::kInt8>{});
  body(std::integral_constant<Code, Code::kFp8>{});
}
