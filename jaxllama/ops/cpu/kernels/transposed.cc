// x @ weights, for the gradients of x @ weights.T. Beside a matmul of many tokens, transposing a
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

// Calls body(expert, pairs, count, changes) for each expert, with its own rows of `changes`.
template <class Body>
void ForExperts(const Matmul& op, const float* changes, const Body& body) {
  static thread_local Scratch scratch;
  const int64_t rows = op.matrices[0].rows;
  // Here it is a change of zero, and not an input of zero, that adds nothing.
  Matmul back{changes, op.tokens * op.choices.each, rows, op.type, {}};
  back.choices = {op.choices.experts, op.choices.n_experts, 1};
  const LivePairs live = FindLive(back);
  float* own = scratch.Get<float>(live.longest * rows);
  for (const LivePairs::Run& run : live.runs) {
    const int64_t* pairs = live.pairs.data() + run.first;
    ForRows(run.count,
            [=](int64_t i) { std::copy_n(changes + pairs[i] * rows, rows, own + i * rows); });
    body(run.expert, pairs, run.count, own);
  }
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
    if (first) AddScaled(out, sum, tokens * columns);
  }
}

void InputGradient(const Variant& variant, const Matmul& op, const float* changes, float* out) {
  static thread_local Scratch scratch;
  const Matrix& m = op.matrices[0];
  const int64_t depth = op.depth, bytes = m.rows * depth * (op.type == Type::kF32 ? 4 : 2);
  std::fill_n(out, op.tokens * depth, 0.f);
  ForExperts(op, changes, [&](int64_t expert, const int64_t* pairs, int64_t count, float* own) {
    float* part = scratch.Get<float>(count * depth);
    const char* weights = static_cast<const char*>(m.weights) + expert * bytes;
    MultiplyTransposed(variant, own, count, op.type, weights, m.rows, depth, part);
    for (int64_t i = 0; i < count; ++i) {
      AddScaled(out + pairs[i] / op.choices.each * depth, part + i * depth, depth);
    }
  });
}

void StackGradient(const Variant& variant, const Matmul& op, const float* changes, float* out) {
  static thread_local Scratch scratch;
  const int64_t rows = op.matrices[0].rows, depth = op.depth;
  std::fill_n(out, op.choices.n_experts * rows * depth, 0.f);
  ForExperts(op, changes, [&](int64_t expert, const int64_t* pairs, int64_t count, float* own) {
    float *x = scratch.Get<float>(count * (depth + rows)), *turned = x + count * depth;
    ForRows(count, [&](int64_t i) {
      std::copy_n(op.x + pairs[i] / op.choices.each * depth, depth, x + i * depth);
    });
    Turn(turned, own, count, rows);
    float* gradient = out + expert * rows * depth;
    MultiplyTransposed(variant, turned, rows, Type::kF32, x, count, depth, gradient);
  });
}

}  // namespace jaxllama
