// Compiles the kernels for one instruction set. The including file defines NAME and LANES and, as
// they apply, TARGET, HAS_VNNI and HAS_BF16.

#include "kernels.h"

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(set) \
  PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#else
#define BEGIN_TARGET(set) PRAGMA(GCC target(set))
#endif

#ifdef TARGET
BEGIN_TARGET(TARGET)
#endif

namespace jaxllama::NAME {
// clang-format off: each needs those above it
#include "simd.h"
#include "tile.h"
#include "row_blocks.h"
#include "dots.h"
#include "matmul.h"
#include "batched_lora.h"
#include "codes.h"
#include "integer_codes.h"
#include "quantized.h"
#include "int4_search.h"
#include "gating.h"
#include "log_softmax.h"
#include "cache.h"
#include "attention.h"
#include "matmul_gradients.h"
#include "attention_gradient.h"
#include "norm_gradient.h"
// clang-format on

inline void RunMatmul(const Matmul& op) {
  const LivePairs live = FindLive(op);
  if (live.pairs.empty()) return;
  op.code == Code::kNone ? MultiplyFloats(op, live) : MultiplyQuantized(op, live);
}

const Variant kVariant = {
    RunMatmul, RunAttention, RunInt4Search, RunGating, RunLogSoftmax, RunExponentials,
    RunBatchedLora,
    RunInputGradient, RunWeightGradient, RunAttentionGradient, RunGatingGradient, RunNormGradient};
}  // namespace jaxllama::NAME

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
