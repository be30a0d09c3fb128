// x @ weights, for the gradient of x @ weights.T. Beside a matmul of many tokens, transposing a
// stretch of the matrix for the usual kernel costs little.

#include "kernels.h"

namespace jaxllama {
namespace {

constexpr int64_t kStretch = 1600;  // rows at a time, so that the inputs stay in the cache

// A square with 16 bytes in each row.
template <class T, int kSide = 16 / sizeof(T)>
inline void TurnSquare(T* to, int64_t to_stride, const T* from, int64_t from_stride) {
#if defined(__x86_64__)
  __m128i lines[kSide], mixed[kSide];
  for (int i = 0; i < kSide; ++i) std::memcpy(lines + i, from + i * from_stride, 16);
  for (int round = 1; round < kSide; round *= 2) {
    for (int i = 0; i < kSide / 2; ++i) {
      const __m128i a = lines[i], b = lines[i + kSide / 2];
      mixed[2 * i] = kSide == 8 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
      mixed[2 * i + 1] = kSide == 8 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
    }
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, lines + i, 16);
#else
  for (int r = 0; r < kSide; ++r) {
    for (int c = 0; c < kSide; ++c) to[c * to_stride + r] = from[r * from_stride + c];
  }
#endif
}

template <class T>
void Turn(T* to, const T* from, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T), kBand = 4 * kSide;  // a band fills whole cache lines
  ForEach(CeilDiv(rows, kBand), [=](int64_t band) {
    const int64_t first = band * kBand, end = std::min(first + kBand, rows);
    int64_t c = 0;
    for (; end - first == kBand && c + kSide <= columns; c += kSide) {
      for (int64_t r = first; r < end; r += kSide) {
        TurnSquare(to + c * rows + r, rows, from + r * columns + c, columns);
      }
    }
    for (; c < columns; ++c) {
      for (int64_t r = first; r < end; ++r) to[c * rows + r] = from[r * columns + c];
    }
  });
}

}  // namespace

void MultiplyTransposed(const Variant& variant, const float* x, int64_t tokens, Type type,
                        const void* weights, int64_t rows, int64_t columns, float* out) {
  static thread_local Scratch matrices, inputs, sums;
  for (int64_t first = 0; first < rows; first += kStretch) {
    const int64_t depth = std::min(kStretch, rows - first);
    float* turned = matrices.Get<float>(depth * columns);
    if (type == Type::kF32) {
      Turn(turned, static_cast<const float*>(weights) + first * columns, depth, columns);
    } else {
      const auto* halves = static_cast<const uint16_t*>(weights) + first * columns;
      Turn(reinterpret_cast<uint16_t*>(turned), halves, depth, columns);
    }
    if (depth == rows) return variant.matmul({x, tokens, depth, type, {{turned, out, columns}}});
    float *part = inputs.Get<float>(tokens * depth);
    float* sum = first ? sums.Get<float>(tokens * columns) : out;
    for (int64_t t = 0; t < tokens; ++t) std::copy_n(x + t * rows + first, depth, part + t * depth);
    variant.matmul({part, tokens, depth, type, {{turned, sum, columns}}});
    for (int64_t i = 0; first && i < tokens * columns; ++i) out[i] += sum[i];
  }
}

}  // namespace jaxllama
