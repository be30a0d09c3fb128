// The small steps between a block's matmuls. They take no time as plain loops, where XLA would
// make several fusions of each, wake its threads for them and compute RoPE's sines in every layer.

#include <functional>
#include <numeric>

#include "kernels.h"

namespace jaxllama {
namespace {

void NormRow(const float* x, const float* gain, int64_t size, float eps, float* out) {
  float sums[16] = {}, total = 0;
  int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += x[i + lane] * x[i + lane];
  }
  for (; i < size; ++i) total += x[i] * x[i];
  for (float sum : sums) total += sum;
  const float scale = 1 / std::sqrt(total / size + eps);
  for (i = 0; i < size; ++i) out[i] = x[i] * scale * gain[i];
}

void RotateHead(const float* x, const float* cos, const float* sin, int64_t half,
                float* __restrict out) {
  for (int64_t i = 0; i < half; ++i) out[i] = x[i] * cos[i] - x[half + i] * sin[i];
  for (int64_t i = 0; i < half; ++i) out[half + i] = x[i] * sin[i] + x[half + i] * cos[i];
}

}  // namespace

void RmsNorm(const float* x, const float* gain, int64_t rows, int64_t size, float eps, float* out) {
  ForRows(rows, [=](int64_t row) { NormRow(x + row * size, gain, size, eps, out + row * size); });
}

void Center(const float* x, int64_t rows, int64_t size, float* out) {
  ForRows(rows, [=](int64_t row) {
    const float* from = x + row * size;
    const float mean = std::accumulate(from, from + size, 0.0) / size;
    for (int64_t i = 0; i < size; ++i) out[row * size + i] = from[i] - mean;
  });
}

void CosAndSin(const float* angles, int64_t rows, int64_t size, float gain, float* cos,
               float* sin) {
  ForRows(rows, [=](int64_t row) {
    for (int64_t i = row * size; i < (row + 1) * size; ++i) {
      const float angle = angles[i];
      cos[i] = std::cos(angle) * gain;
      sin[i] = std::sin(angle) * gain;
    }
  });
}

void AddAndNorm(const float* x, const float* branch, const float* gain, int64_t rows, int64_t size,
                float eps, float* total, float* out) {
  ForRows(rows, [=](int64_t row) {
    const float* from = x + row * size;
    std::transform(from, from + size, branch + row * size, total + row * size, std::plus<>());
    NormRow(total + row * size, gain, size, eps, out + row * size);
  });
}

void Rotate(const float* x, const float* cos, const float* sin, int64_t tokens, int64_t angles,
            int64_t heads, int64_t half, float* out) {
  ForRows(tokens, [=](int64_t token) {
    const float *c = cos + token % angles * half, *s = sin + token % angles * half;
    for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
      RotateHead(x + 2 * head * half, c, s, half, out + 2 * head * half);
    }
  });
}

void AddLowRank(const Variant& variant, const float* x, int64_t tokens, int64_t depth,
                const LowRank& lora, float* out) {
  static thread_local Scratch scratch;
  float* narrow = scratch.Get<float>(tokens * (lora.rank + lora.rows));
  float* wide = narrow + tokens * lora.rank;
  const auto multiply = [&](const float* input, int64_t width, const Matrix& factor) {
    Matmul op{input, tokens, width, Type::kF32, {factor}};
    op.reproducible = lora.reproducible;
    variant.matmul(op);
  };
  multiply(x, depth, {lora.a, narrow, lora.rank});
  for (int64_t i = 0; i < tokens * lora.rank; ++i) narrow[i] *= lora.scale;
  multiply(narrow, lora.rank, {lora.b, wide, lora.rows});
  AddScaled(out, wide, tokens * lora.rows);
}

}  // namespace jaxllama
