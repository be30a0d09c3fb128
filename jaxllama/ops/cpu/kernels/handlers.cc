// XLA's handlers over the kernels.

#include "handlers.h"

#include <cinttypes>
#include <cstdio>
#include <numeric>
#include <string_view>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace jaxllama {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bools = ffi::Buffer<ffi::PRED>;

// Unless `n_experts` is 0, the matrices are stacks and the last argument is (tokens, top_k): the
// experts. x is then (tokens, 1 or top_k, depth).
Matmul Describe(Floats x, ffi::RemainingArgs arrays, std::string_view dtype, int64_t n_experts) {
  const int64_t depth = x.dimensions().back();
  Matmul op{x.typed_data(), int64_t(x.element_count()) / depth, depth, ParseType(dtype), {}};
  if (n_experts) {
    const Ints experts = *arrays.get<Ints>(arrays.size() - 1);
    const int64_t each = experts.element_count() / std::max<int64_t>(op.tokens, 1);
    op.choices = {experts.typed_data(), n_experts, each};
  }
  return op;
}

Code ParseCode(std::string_view name) {
  if (name == "int4") return Code::kInt4;
  if (name == "int6") return Code::kInt6;
  return name == "int8" ? Code::kInt8 : name == "fp8" ? Code::kFp8 : Code::kNone;
}

// Takes `count` arrays from `next` on: a float matrix, or codes, scales and perhaps zeros or
// offsets. Scales are by row if there is no `group_size`. False if they do not match the input and
// the output.
bool AddMatrix(Matmul& op, ffi::RemainingArgs arrays, size_t& next, int count, int group_size,
               Floats out) {
  const auto take = [&] { return *arrays.get<ffi::AnyBuffer>(next++); };
  const ffi::AnyBuffer weights = take();
  op.matrices.push_back({weights.untyped_data(), out.typed_data(), out.dimensions().back()});
  const int64_t rows = op.matrices.back().rows, experts = op.choices.n_experts;
  if (op.code == Code::kNone) return int64_t(weights.element_count()) == experts * rows * op.depth;

  const int64_t size = experts * RoundUp(rows, 16) * op.depth;
  if (op.depth % std::max(group_size, 32)) return false;
  if (int64_t(weights.size_bytes()) * 8 != size * BitsOf(op.code)) return false;
  Scales& scales = op.matrices.back().scales;
  const ffi::AnyBuffer first = take();
  scales.wide = first.element_type() == ffi::F32;
  if (!group_size) {
    scales.by_row = static_cast<const float*>(first.untyped_data());
    return scales.wide && int64_t(first.element_count()) == experts * rows;
  }
  scales.by_group = first.untyped_data();
  scales.group_bits = __builtin_ctz(group_size);
  if (count > 2) {
    const ffi::AnyBuffer shift = take();
    if (shift.element_count() != first.element_count()) return false;
    if (shift.element_type() == first.element_type()) scales.offsets = shift.untyped_data();
    else scales.zeros = static_cast<const uint8_t*>(shift.untyped_data());
  }
  return int64_t(first.element_count()) * group_size == size;
}

ffi::Error Mismatch() {
  return ffi::Error::InvalidArgument("the weights do not match the input and output");
}

ffi::Error MatmulHandler(Floats x, ffi::RemainingArgs arrays, ffi::RemainingRets outs,
                         std::string_view variant, std::string_view dtype, int32_t n_experts,
                         std::string_view code, int32_t n_arrays, int32_t group_size,
                         bool fine_inputs, bool reproducible) {
  Matmul op = Describe(x, arrays, dtype, n_experts);
  op.code = ParseCode(code);
  op.fine_inputs = fine_inputs;
  op.reproducible = reproducible;
  for (size_t i = 0, next = 0; i < outs.size(); ++i) {
    if (!AddMatrix(op, arrays, next, n_arrays, group_size, **outs.get<Floats>(i))) return Mismatch();
  }
  Find(variant).matmul(op);
  return ffi::Error::Success();
}

// Each matrix's arrays follow the gradient of its output.
ffi::Error InputGradientHandler(ffi::RemainingArgs arrays, ffi::Result<Floats> out,
                                std::string_view variant, std::string_view dtype,
                                int32_t n_experts, std::string_view code, int32_t n_arrays,
                                int32_t group_size) {
  Matmul op = Describe(*out, arrays, dtype, n_experts);
  op.code = ParseCode(code);
  for (size_t next = 0; next + (n_experts > 0) < arrays.size();) {
    const Floats change = *arrays.get<Floats>(next++);
    if (!AddMatrix(op, arrays, next, n_arrays, group_size, change)) return Mismatch();
  }
  Find(variant).input_gradient(op, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error WeightGradientHandler(Floats x, Floats change, ffi::RemainingArgs experts,
                                 ffi::Result<ffi::AnyBuffer> out, std::string_view variant,
                                 std::string_view dtype, int32_t n_experts) {
  Matmul op = Describe(x, experts, dtype, n_experts);
  op.matrices.push_back({nullptr, change.typed_data(), change.dimensions().back()});
  Find(variant).weight_gradient(op, out->untyped_data());
  return ffi::Error::Success();
}

ffi::Error RouteHandler(Floats x, Floats logits, ffi::Result<Ints> experts,
                        ffi::Result<Floats> weights, std::string_view routing) {
  const Routing rule = routing == "sigmoid"   ? Routing::kSigmoid
                       : routing == "softmax" ? Routing::kSoftmax
                                              : Routing::kRenormalized;
  const auto shape = logits.dimensions();
  const int64_t top_k = experts->dimensions()[1];
  if (x.dimensions()[0] != shape[0] || top_k > shape[1]) {
    return ffi::Error::InvalidArgument("sizes differ");
  }
  Route(x.typed_data(), logits.typed_data(), shape[0], x.dimensions()[1], shape[1], top_k, rule,
        experts->typed_data(), weights->typed_data());
  return ffi::Error::Success();
}

ffi::Error CombineHandler(Floats outputs, Floats weights, ffi::Result<Floats> out) {
  const auto shape = outputs.dimensions();
  if (int64_t(weights.element_count()) != shape[0] * shape[1]) {
    return ffi::Error::InvalidArgument("sizes differ");
  }
  Combine(outputs.typed_data(), weights.typed_data(), shape[0], shape[1], shape[2],
          out->typed_data());
  return ffi::Error::Success();
}

bool RowFits(const Attention& op, int64_t row, int64_t pool_pages) {
  const int64_t offset = op.offset[row], size = op.size[row], start = op.start[row];
  if (size == 0) return true;
  const int64_t pages = CeilDiv(start + size, op.page_size);
  if (std::min({offset, size, start}) < 0 || offset + size > op.tokens || pages > op.table_width) {
    return false;
  }
  const int32_t* table = op.table + row * op.table_width;
  return std::all_of(table + op.window.FirstVisible(start) / op.page_size, table + pages,
                     [&](int32_t page) { return page >= 0 && page < pool_pages; });
}

// The remaining results alias the first remaining arguments: the keys, the values and any scales.
// Any further arguments are the rotation's cosines and sines.
ffi::Error AttentionHandler(Floats q, Floats k, Floats v, Ints table, Ints offset, Ints size,
                            Ints start, Bools decoding, Ints window, ffi::RemainingArgs rest,
                            ffi::Result<Floats> out, ffi::RemainingRets cache,
                            std::string_view variant, std::string_view dtype, bool chunked) {
  ffi::Result<ffi::AnyBuffer> keys = *cache.get<ffi::AnyBuffer>(0);
  ffi::Result<ffi::AnyBuffer> values = *cache.get<ffi::AnyBuffer>(1);
  float* scales = cache.size() > 2 ? (*cache.get<Floats>(2))->typed_data() : nullptr;
  const auto shape = q.dimensions(), pool = keys->dimensions(), pages = table.dimensions();
  // A table of slots is one of pages that hold a single token.
  const int64_t parts = pages.size() == 3 ? pool[1] : 1;
  Attention op{q.typed_data(), k.typed_data(), v.typed_data(),
               keys->untyped_data(), values->untyped_data(), scales, table.typed_data(),
               offset.typed_data(), size.typed_data(), start.typed_data(),
               decoding.typed_data(), out->typed_data(),
               shape[0], pages[0], shape[1], pool[2], shape[2],
               pool[1] / parts, pages[1] * parts, {*window.typed_data(), chunked},
               ParseType(dtype)};
  if (rest.size() > cache.size()) {
    const Floats cos = *rest.get<Floats>(cache.size()), sin = *rest.get<Floats>(cache.size() + 1);
    if (int64_t(cos.element_count() + sin.element_count()) != op.tokens * op.dim) {
      return ffi::Error::InvalidArgument("the angles do not match the tokens");
    }
    op.cos = cos.typed_data(), op.sin = sin.typed_data();
  }
  for (int64_t row = 0; row < op.rows; ++row) {
    if (!RowFits(op, row, pool[0] * parts)) {
      return ffi::Error::InvalidArgument("a row reaches outside the cache");
    }
  }
  Find(variant).attention(op);
  return ffi::Error::Success();
}

ffi::Error AttentionGradientHandler(Floats q, Floats k, Floats v, Floats change, Ints window,
                                    ffi::Result<Floats> d_q, ffi::Result<Floats> d_k,
                                    ffi::Result<Floats> d_v, std::string_view variant,
                                    std::string_view dtype, bool chunked) {
  const auto shape = q.dimensions();
  Find(variant).attention_gradient(
      {q.typed_data(), k.typed_data(), v.typed_data(), change.typed_data(), d_q->typed_data(),
       d_k->typed_data(), d_v->typed_data(), shape[0], shape[1], shape[2], k.dimensions()[2],
       shape[3], {*window.typed_data(), chunked}, ParseType(dtype)});
  return ffi::Error::Success();
}

ffi::Error SampleHandler(Floats logits, Floats raw, ffi::Buffer<ffi::U32> integers, Floats floats,
                         Ints position, ffi::Result<Ints> tokens, ffi::Result<Floats> logprobs,
                         std::string_view variant) {
  const int64_t size = logits.dimensions().back();
  ForEach(tokens->element_count(), [&](int64_t i) {
    const uint32_t* n = integers.typed_data() + i * integers.dimensions()[1];
    const float* x = floats.typed_data() + i * floats.dimensions()[1];
    const Sampling row{n, position.typed_data()[i], int32_t(n[2]), x[0], x[1], x[2]};
    logprobs->typed_data()[i] = Sample(Find(variant), logits.typed_data() + i * size,
                                       raw.typed_data() + i * size, size, row,
                                       tokens->typed_data() + i);
  });
  return ffi::Error::Success();
}

ffi::Error TopKHandler(Floats x, ffi::Result<Floats> values, ffi::Result<Ints> ids) {
  const int64_t size = x.dimensions()[1], k = ids->dimensions()[1];
  if (k < 1 || k > size) return ffi::Error::InvalidArgument("k is out of range");
  ForEach(x.dimensions()[0], [&](int64_t i) {
    TopK(x.typed_data() + i * size, size, k, values->typed_data() + i * k, ids->typed_data() + i * k);
  });
  return ffi::Error::Success();
}

ffi::Error RmsNormHandler(Floats x, Floats gain, ffi::Result<Floats> out, float eps) {
  const int64_t size = x.dimensions().back();
  if (int64_t(gain.element_count()) != size) return ffi::Error::InvalidArgument("widths differ");
  RmsNorm(x.typed_data(), gain.typed_data(), x.element_count() / size, size, eps, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error AddAndNormHandler(Floats x, Floats branch, Floats gain, ffi::Result<Floats> total,
                             ffi::Result<Floats> out, float eps) {
  const int64_t size = x.dimensions().back();
  if (int64_t(gain.element_count()) != size || branch.element_count() != x.element_count()) {
    return ffi::Error::InvalidArgument("sizes differ");
  }
  AddAndNorm(x.typed_data(), branch.typed_data(), gain.typed_data(), x.element_count() / size, size,
             eps, total->typed_data(), out->typed_data());
  return ffi::Error::Success();
}

ffi::Error NormGradientHandler(Floats x, Floats gain, Floats change, ffi::Result<Floats> d_x,
                               ffi::Result<Floats> d_gain, std::string_view variant, float eps) {
  const int64_t size = gain.element_count();
  Find(variant).norm_gradient(x.typed_data(), gain.typed_data(), change.typed_data(),
                              x.element_count() / size, size, eps, d_x->typed_data(),
                              d_gain->typed_data());
  return ffi::Error::Success();
}

ffi::Error GatingHandler(Floats gate, Floats up, ffi::Result<Floats> out,
                         std::string_view variant) {
  const size_t size = gate.element_count();
  if (up.element_count() != size) return ffi::Error::InvalidArgument("sizes differ");
  Find(variant).gating(gate.typed_data(), up.typed_data(), size, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error GatingGradientHandler(Floats gate, Floats up, Floats change, ffi::Result<Floats> d_gate,
                                 ffi::Result<Floats> d_up, std::string_view variant) {
  Find(variant).gating_gradient(gate.typed_data(), up.typed_data(), change.typed_data(),
                                gate.element_count(), d_gate->typed_data(), d_up->typed_data());
  return ffi::Error::Success();
}

ffi::Error LogSoftmaxHandler(Floats x, ffi::Result<Floats> out, std::string_view variant) {
  const int64_t size = x.dimensions().back();
  const auto log_softmax = Find(variant).log_softmax;
  ForEach(x.element_count() / size, [&](int64_t row) {
    log_softmax(x.typed_data() + row * size, size, out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

ffi::Error ScaleHandler(Floats x, ffi::Result<Floats> out, float factor) {
  std::transform(x.typed_data(), x.typed_data() + x.element_count(), out->typed_data(),
                 [=](float value) { return value * factor; });
  return ffi::Error::Success();
}

ffi::Error CenterHandler(Floats x, ffi::Result<Floats> out) {
  const int64_t size = x.dimensions().back();
  Center(x.typed_data(), x.element_count() / size, size, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error CosAndSinHandler(Floats angles, ffi::Result<Floats> cos, ffi::Result<Floats> sin,
                            float gain) {
  const int64_t size = angles.dimensions().back();
  CosAndSin(angles.typed_data(), angles.element_count() / size, size, gain, cos->typed_data(),
            sin->typed_data());
  return ffi::Error::Success();
}

ffi::Error RotateHandler(Floats cos, Floats sin, ffi::RemainingArgs arrays, ffi::RemainingRets outs) {
  const int64_t half = cos.dimensions().back();
  for (size_t i = 0; i < outs.size(); ++i) {
    const Floats x = *arrays.get<Floats>(i);
    const auto shape = x.dimensions();
    Rotate(x.typed_data(), cos.typed_data(), sin.typed_data(), shape[0] * shape[1],
           cos.element_count() / half, shape[2], half, (*outs.get<Floats>(i))->typed_data());
  }
  return ffi::Error::Success();
}

// After x come the outputs, which the results alias, and then a, b and the scale of each.
ffi::Error LowRankHandler(Floats x, ffi::RemainingArgs parts, ffi::RemainingRets outs,
                          std::string_view variant, bool reproducible) {
  const int64_t depth = x.dimensions().back();
  for (size_t i = 0, next = outs.size(); i < outs.size(); ++i, next += 3) {
    const Floats a = *parts.get<Floats>(next), b = *parts.get<Floats>(next + 1);
    ffi::Result<Floats> out = *outs.get<Floats>(i);
    const LowRank lora{a.typed_data(), b.typed_data(), *parts.get<Floats>(next + 2)->typed_data(),
                       a.dimensions()[0], out->dimensions().back(), reproducible};
    if (a.dimensions()[1] != depth || int64_t(b.element_count()) != lora.rows * lora.rank) {
      return ffi::Error::InvalidArgument("the factors do not match the input and output");
    }
    AddLowRank(Find(variant), x.typed_data(), x.element_count() / depth, depth, lora,
               out->typed_data());
  }
  return ffi::Error::Success();
}

// The remaining arguments are the outputs, which the results alias, and then each one's stack.
ffi::Error BatchedLoraHandler(Floats x, Ints slots, Ints layer, ffi::RemainingArgs parts,
                              ffi::RemainingRets outs, std::string_view variant) {
  const int64_t depth = x.dimensions().back(), tokens = slots.element_count();
  const ffi::AnyBuffer first = *parts.get<ffi::AnyBuffer>(outs.size());
  const int64_t layers = first.dimensions()[0], n_slots = first.dimensions()[1];
  const int64_t index = std::clamp<int64_t>(*layer.typed_data(), 0, layers - 1);
  BatchedLora op{x.typed_data(), slots.typed_data(), tokens, depth, n_slots, index * n_slots,
                 first.element_type() == ffi::F32 ? Type::kF32 : Type::kBf16, {}};
  for (size_t i = 0, next = outs.size(); i < outs.size(); ++i, next += 3) {
    const auto a = *parts.get<ffi::AnyBuffer>(next), b = *parts.get<ffi::AnyBuffer>(next + 1);
    const Ints ranks = *parts.get<Ints>(next + 2);
    ffi::Result<Floats> out = *outs.get<Floats>(i);
    const int64_t rank = a.dimensions()[2], size = out->dimensions().back();
    const auto has = [](const auto& y, int64_t n) { return int64_t(y.element_count()) == n; };
    const int64_t rows = layers * n_slots * rank;
    if (rank % 4 || !has(a, rows * depth) || !has(b, rows * size) || !has(ranks, layers * n_slots) ||
        !has(x, tokens * depth) || !has(*out, tokens * size)) {
      return Mismatch();
    }
    op.stacks.push_back(
        {a.untyped_data(), b.untyped_data(), ranks.typed_data(), out->typed_data(), rank, size});
  }
  Find(variant).batched_lora(op);
  return ffi::Error::Success();
}

ffi::Error TakeRowsHandler(ffi::AnyBuffer table, Ints ids, ffi::Result<ffi::AnyBuffer> out) {
  const int64_t rows = table.dimensions()[0], bytes = table.size_bytes() / rows;
  for (size_t i = 0; i < ids.element_count(); ++i) {
    const int64_t row = std::clamp<int64_t>(ids.typed_data()[i], 0, rows - 1);
    std::memcpy(static_cast<char*>(out->untyped_data()) + i * bytes,
                static_cast<const char*>(table.untyped_data()) + row * bytes, bytes);
  }
  return ffi::Error::Success();
}

// Leaves its result untouched, so that the system backs only the pages that are later written.
ffi::Error AllocateHandler(ffi::RemainingRets) { return ffi::Error::Success(); }

// Asks for huge pages for the mapping that holds `marker`, which it leaves untouched. The other
// result aliases the argument, so that what uses it waits.
ffi::Error HugePagesHandler(ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>,
                            ffi::Result<ffi::AnyBuffer> marker) {
#if defined(MADV_HUGEPAGE)
  // A smaller one, as a checkpointed pass has, gains little and would hold more memory.
  constexpr uintptr_t kSmallest = 256 << 20;
  if (std::FILE* maps = std::fopen("/proc/self/maps", "re")) {
    const auto place = reinterpret_cast<uintptr_t>(marker->untyped_data());
    uintptr_t begin = 0, end = 0;
    while (end <= place) {
      if (std::fscanf(maps, "%" SCNxPTR "-%" SCNxPTR "%*[^\n]", &begin, &end) != 2) break;
    }
    std::fclose(maps);
    if (begin <= place && place < end && end - begin >= kSmallest) {
      madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    }
  }
#endif
  return ffi::Error::Success();
}

// Brings in every cache line, to measure the memory's bandwidth.
ffi::Error ReadAllHandler(ffi::Buffer<ffi::U32> data, ffi::Result<ffi::Buffer<ffi::U32>> out) {
  constexpr int64_t kTaskWords = 1 << 18, kStreams = 4, kStride = kTaskWords / kStreams;
  std::vector<uint32_t> sums(data.element_count() / kTaskWords);
  const auto task = [&](int64_t index) {
    const uint32_t* words = data.typed_data() + index * kTaskWords;
    uint32_t sum = 0;
    for (int64_t i = 0; i < kStride; i += 16) {
      for (int64_t at = i; at < kTaskWords; at += kStride) {
        __builtin_prefetch(words + at + 512, 0, 2);
        sum += words[at];
      }
    }
    sums[index] = sum;
  };
  ForEach(sums.size(), task);
  *out->typed_data() = std::accumulate(sums.begin(), sums.end(), 0u);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kReadAll, ReadAllHandler,
                       ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::U32>>().Ret<ffi::Buffer<ffi::U32>>());
XLA_FFI_DEFINE_HANDLER(kMatmul, MatmulHandler,
                       ffi::Ffi::Bind().Arg<Floats>().RemainingArgs().RemainingRets()
                           .Attr<std::string_view>("variant").Attr<std::string_view>("dtype")
                           .Attr<int32_t>("n_experts").Attr<std::string_view>("code")
                           .Attr<int32_t>("n_arrays").Attr<int32_t>("group_size")
                           .Attr<bool>("fine_inputs").Attr<bool>("reproducible"));
XLA_FFI_DEFINE_HANDLER(kInputGradient, InputGradientHandler,
                       ffi::Ffi::Bind().RemainingArgs().Ret<Floats>()
                           .Attr<std::string_view>("variant").Attr<std::string_view>("dtype")
                           .Attr<int32_t>("n_experts").Attr<std::string_view>("code")
                           .Attr<int32_t>("n_arrays").Attr<int32_t>("group_size"));
XLA_FFI_DEFINE_HANDLER(kWeightGradient, WeightGradientHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<std::string_view>("variant").Attr<std::string_view>("dtype")
                           .Attr<int32_t>("n_experts"));
XLA_FFI_DEFINE_HANDLER(kAttentionGradient, AttentionGradientHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                           .Arg<Ints>().Ret<Floats>().Ret<Floats>().Ret<Floats>()
                           .Attr<std::string_view>("variant").Attr<std::string_view>("dtype")
                           .Attr<bool>("chunked"));
XLA_FFI_DEFINE_HANDLER(kNormGradient, NormGradientHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                           .Ret<Floats>().Ret<Floats>()
                           .Attr<std::string_view>("variant").Attr<float>("eps"));
XLA_FFI_DEFINE_HANDLER(kGatingGradient, GatingGradientHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                           .Ret<Floats>().Ret<Floats>().Attr<std::string_view>("variant"));
XLA_FFI_DEFINE_HANDLER(kRoute, RouteHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Ints>().Ret<Floats>()
                           .Attr<std::string_view>("routing"));
XLA_FFI_DEFINE_HANDLER(kCombine, CombineHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER(kAttention, AttentionHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                           .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Bools>()
                           .Arg<Ints>().RemainingArgs().Ret<Floats>().RemainingRets()
                           .Attr<std::string_view>("variant").Attr<std::string_view>("dtype")
                           .Attr<bool>("chunked"));
XLA_FFI_DEFINE_HANDLER(kSample, SampleHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<ffi::Buffer<ffi::U32>>()
                           .Arg<Floats>().Arg<Ints>().Ret<Ints>().Ret<Floats>()
                           .Attr<std::string_view>("variant"));
XLA_FFI_DEFINE_HANDLER(kTopK, TopKHandler, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER(kRmsNorm, RmsNormHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("eps"));
XLA_FFI_DEFINE_HANDLER(kAddAndNorm, AddAndNormHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                           .Ret<Floats>().Ret<Floats>().Attr<float>("eps"));
XLA_FFI_DEFINE_HANDLER(kGating, GatingHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>()
                           .Attr<std::string_view>("variant"));
XLA_FFI_DEFINE_HANDLER(kLogSoftmax, LogSoftmaxHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>()
                           .Attr<std::string_view>("variant"));
XLA_FFI_DEFINE_HANDLER(kScale, ScaleHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<float>("factor"));
XLA_FFI_DEFINE_HANDLER(kCenter, CenterHandler, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER(kCosAndSin, CosAndSinHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Ret<Floats>()
                           .Attr<float>("gain"));
XLA_FFI_DEFINE_HANDLER(kRotate, RotateHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kLowRank, LowRankHandler,
                       ffi::Ffi::Bind().Arg<Floats>().RemainingArgs().RemainingRets()
                           .Attr<std::string_view>("variant").Attr<bool>("reproducible"));
XLA_FFI_DEFINE_HANDLER(kBatchedLora, BatchedLoraHandler,
                       ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().RemainingArgs()
                           .RemainingRets().Attr<std::string_view>("variant"));
XLA_FFI_DEFINE_HANDLER(kTakeRows, TakeRowsHandler,
                       ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kHugePages, HugePagesHandler,
                       ffi::Ffi::Bind().Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER(kAllocate, AllocateHandler, ffi::Ffi::Bind().RemainingRets());

}  // namespace

std::vector<std::pair<const char*, void*>> NamedHandlers() {
  const auto named = [](const char* name, XLA_FFI_Handler* handler) {
    return std::pair(name, reinterpret_cast<void*>(handler));
  };
  return {
      named("matmul", kMatmul),
      named("input_gradient", kInputGradient),
      named("weight_gradient", kWeightGradient),
      named("attention_gradient", kAttentionGradient),
      named("norm_gradient", kNormGradient),
      named("gating_gradient", kGatingGradient),
      named("route", kRoute),
      named("combine", kCombine),
      named("attention", kAttention),
      named("rms_norm", kRmsNorm),
      named("add_and_norm", kAddAndNorm),
      named("gating", kGating),
      named("log_softmax", kLogSoftmax),
      named("scale", kScale),
      named("center", kCenter),
      named("cos_and_sin", kCosAndSin),
      named("rotate", kRotate),
      named("add_low_rank", kLowRank),
      named("batched_lora", kBatchedLora),
      named("take_rows", kTakeRows),
      named("sample", kSample),
      named("top_k", kTopK),
      named("allocate", kAllocate),
      named("huge_pages", kHugePages),
      named("read_all", kReadAll),
  };
}

}  // namespace jaxllama
