// Vectors of LANES floats, and conversions to and from the 16-bit types. Included by variant.h.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

constexpr int kLanes = LANES;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t IntVec __attribute__((vector_size(4 * LANES)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

template <class T>
INLINE T Read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void Write(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

INLINE Vec Splat(float x) { return x - Vec{}; }
INLINE Vec ToFloat(IntVec x) { return __builtin_convertvector(x, Vec); }

// With a NaN, Max and Min give b. Round takes ties to even, and sizes up to 2^22.
#if LANES == 16
#define SIMD(name) _mm512_##name
INLINE Vec Round(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
#define SIMD(name) _mm256_##name
INLINE Vec Round(Vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE Vec Round(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }
#endif
#if LANES > 4
INLINE Vec Max(Vec a, Vec b) { return SIMD(max_ps)(a, b); }
INLINE Vec Min(Vec a, Vec b) { return SIMD(min_ps)(a, b); }
#else
INLINE Vec Max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec Min(Vec a, Vec b) { return a < b ? a : b; }
#endif

// a * b + c. Left to the compiler, it might be fused in one size of tile and not in another.
#if LANES > 4
INLINE Vec Fma(Vec a, Vec b, Vec c) { return SIMD(fmadd_ps)(a, b, c); }
#else
INLINE Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif

INLINE BitsVec Widen(const void* from) {
#if LANES == 16
  return (BitsVec)_mm512_cvtepu16_epi32(Read<__m256i>(from));
#elif LANES == 8
  return (BitsVec)_mm256_cvtepu16_epi32(Read<__m128i>(from));
#else
  return __builtin_convertvector(Read<HalfVec>(from), BitsVec);
#endif
}

INLINE Vec Load(const float* from) { return Read<Vec>(from); }
INLINE Vec Load(const Bf16* from) { return (Vec)(Widen(from) << 16); }
INLINE Vec Load(const F16* from) {
#if LANES == 16
  return _mm512_cvtph_ps(Read<__m256i>(from));
#elif LANES == 8
  return _mm256_cvtph_ps(Read<__m128i>(from));
#else
  const BitsVec bits = Widen(from), magnitude = (bits & 0x7fff) << 13;
  // XLA flushes float32 subnormals to zero, so float16's are converted as integers.
  const Vec small = __builtin_convertvector((IntVec)(bits & 0x3ff), Vec) * 0x1p-24f;
  const BitsVec normal = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : magnitude + 0x38000000;
  return (Vec)((magnitude < 0x00800000 ? (BitsVec)small : normal) | (bits & 0x8000) << 16);
#endif
}

// Gives the value divided by this, which is what its bits mean at the top of a float16.
constexpr float kFp8Factor = 256;
INLINE Vec Load(const Fp8* from) {
#if LANES == 16
  const HalfVec widened = (HalfVec)_mm256_cvtepi8_epi16(Read<__m128i>(from));
#elif LANES == 8
  const HalfVec widened = (HalfVec)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Read<int64_t>(from)));
#else
  typedef int8_t ByteVec __attribute__((vector_size(LANES)));
  const HalfVec widened = __builtin_convertvector(Read<ByteVec>(from), HalfVec);
#endif
  const HalfVec halves = widened << 7 & 0xbf80;
  return Load(reinterpret_cast<const F16*>(&halves));
}

template <class Byte>
INLINE IntVec WidenBytes(const Byte* from) {
#if LANES == 16
  const __m128i bytes = Read<__m128i>(from);
  return (IntVec)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif LANES == 8
  const __m128i bytes = _mm_cvtsi64_si128(Read<int64_t>(from));
  return (IntVec)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return IntVec{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Vec Load(const int8_t* from) { return ToFloat(WidenBytes(from)); }

// The other stores round to nearest, ties to even.
INLINE void Store(float* to, Vec x) { Write(to, x); }
INLINE void Store(Bf16* to, Vec x) {
  const BitsVec bits = (BitsVec)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Write(to, __builtin_convertvector(x == x ? rounded : BitsVec{} + 0x7fc0, HalfVec));
}
INLINE void Store(F16* to, Vec x) {
#if LANES == 16
  Write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif LANES == 8
  Write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const BitsVec size = (BitsVec)x & 0x7fffffff;
  // Adding a half leaves a float16 subnormal's bits, rounded, at the end of the mantissa.
  BitsVec bits = (BitsVec)((Vec)size + 0.5f) - 0x3f000000;
  bits = size >= 0x38800000 ? (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13 : bits;
  bits = size >= 0x47800000 ? BitsVec{} + 0x7c00 : bits;
  bits = size > 0x7f800000 ? BitsVec{} + 0x7e00 : bits;
  Write(to, __builtin_convertvector(bits | ((BitsVec)x >> 16 & 0x8000), HalfVec));
#endif
}

INLINE void Store(int8_t* to, Vec x) {
  const IntVec shifted = (IntVec)(x + 0x1.8p23f);  // the low bits are the integer
#if LANES == 8
  const __m256i words = (__m256i)(shifted & 0xff);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words),
                                          _mm256_extracti128_si256(words, 1));
  Write(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  typedef int8_t ByteVec __attribute__((vector_size(LANES)));
  Write(to, __builtin_convertvector(shifted, ByteVec));
#endif
}

// Reads `count` elements, at most a vector's; the other lanes are zero.
template <class T>
INLINE Vec LoadSome(const T* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <class T>
INLINE void StoreSome(T* to, Vec x, int64_t count) {
  if (count >= kLanes) return Store(to, x);
  T padded[kLanes];
  Store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Without a factor, the multiplication by 1 is compiled away.
template <class To, class From>
INLINE void Convert(To* to, const From* from, int64_t count, float factor = 1) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(to + i, Load(from + i) * factor);
  if (i < count) StoreSome(to + i, LoadSome(from + i, count - i) * factor, count - i);
}

// Compares bits, so that a NaN wins.
INLINE float LargestSize(const float* x, int64_t count) {
  uint32_t peak = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, Read<uint32_t>(x + i) & 0x7fffffff);
  return Read<float>(&peak);
}

// The sum of the lanes of each of four vectors.
INLINE Quad Sum4(Vec a, Vec b, Vec c, Vec d) {
#if LANES == 16
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif LANES == 8
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  return Quad{a[0], b[0], c[0], d[0]} + Quad{a[1], b[1], c[1], d[1]} +
         (Quad{a[2], b[2], c[2], d[2]} + Quad{a[3], b[3], c[3], d[3]});
#endif
}

INLINE float SumLanes(Vec x) { return Sum4(x, x, x, x)[0]; }

// e^x for x <= 0, within two units in the last place: 2^n times a series on the remainder.
INLINE Vec Exp(Vec x) {
  const Vec shifted = x * 1.44269504f + 0x1.8p23f;  // rounds to an integer, left in the low bits
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, split to keep r exact
  Vec series = Splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  return x < -87.f ? Vec{} : series * (Vec)(((BitsVec)shifted + 127) << 23);
}

// Transposes 32-bit words: to[c][r] = from[r][c].
INLINE void Transpose(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                      int64_t rows, int64_t columns) {
#if defined(__x86_64__)
  const int64_t in_squares = rows % 4 ? 0 : columns / 4 * 4;
  for (int64_t c = 0; c < in_squares; c += 4) {
    for (int64_t r = 0; r < rows; r += 4) {
      __m128 m[4];
      UNROLL for (int i = 0; i < 4; ++i) m[i] = Read<__m128>(from + (r + i) * from_stride + c);
      _MM_TRANSPOSE4_PS(m[0], m[1], m[2], m[3]);
      UNROLL for (int i = 0; i < 4; ++i) Write(to + (c + i) * to_stride + r, m[i]);
    }
  }
#else
  const int64_t in_squares = 0;
#endif
  for (int64_t c = in_squares; c < columns; ++c) {
    for (int64_t r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

template <class Task>
void CallTask(const void* task, int64_t index) { (*static_cast<const Task*>(task))(index); }

template <class Task>
void ParallelFor(int64_t count, const Task& task) { RunTasks(count, CallTask<Task>, &task); }

// Calls body with `value`, which is in [1, kMost], as a compile-time constant.
template <int kMost, class Body>
INLINE void WithConstant(int64_t value, const Body& body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return WithConstant<kMost - 1>(value, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Calls body with a value of the C++ type that `type` names.
template <class Body>
INLINE void WithType(Type type, const Body& body) {
  if (type == Type::kBf16) return body(Bf16{});
  if (type == Type::kF16) return body(F16{});
  body(float{});
}
