// Runs every kernel on odd shapes, with each array in a heap block of exactly its size, for
// AddressSanitizer to watch. test_kernels.py checks their results.

#include <cstdio>
#include <numeric>

#include "kernels.h"

using namespace jaxllama;

namespace {

int64_t Bytes(Type type) { return type == Type::kF32 ? 4 : 2; }

void RunQuantized(const Variant& variant, Type type, int64_t tokens, int64_t rows, int64_t width,
                  Choices choices) {
  struct Form { Code code; int group_bits; bool wide, zeros, offsets; };  // 0 bits is by row
  for (const Form form : {Form{Code::kInt4, 5, false, true, false}, {Code::kInt4, 7, true, false, true},
                          {Code::kInt6, 4, false, false, true}, {Code::kInt8, 0}, {Code::kFp8, 0}}) {
    const int64_t depth = RoundUp(width, std::max(32, 1 << form.group_bits));
    const int64_t size = choices.n_experts * RoundUp(rows, 16) * depth;
    std::vector<float> x(tokens * depth, 1), out(tokens * choices.each * rows);
    std::vector<float> by_row(choices.n_experts * rows), d_x(choices.each * x.size());
    std::vector<uint8_t> codes(size * BitsOf(form.code) / 8), zeros(size >> form.group_bits);
    std::vector<uint8_t> by_group(zeros.size() * (form.wide ? 4 : 2));
    const Scales of_groups{nullptr, by_group.data(), form.zeros ? zeros.data() : nullptr,
                           form.offsets ? by_group.data() : nullptr, form.group_bits, form.wide};
    const Scales scales = form.group_bits ? of_groups : Scales{by_row.data()};
    Matmul op{x.data(), tokens, depth, type, {{codes.data(), out.data(), rows, scales}}, form.code};
    op.fine_inputs = type == Type::kF16;
    op.choices = choices;
    variant.matmul(op);
    std::fill(out.begin(), out.end(), 1);
    variant.input_gradient(op, d_x.data());
  }
}

void RunMatmuls(const Variant& variant, Type type, int64_t tokens, int64_t rows, int64_t depth) {
  std::vector<float> x(tokens * depth, 1), out(tokens * rows);
  if (tokens > 2) std::fill_n(x.data() + depth, depth, 0.f);
  std::vector<uint8_t> weights(rows * depth * Bytes(type));
  variant.matmul({x.data(), tokens, depth, type, {{weights.data(), out.data(), rows}}});
  variant.matmul({x.data(), tokens, depth, type, {{weights.data(), out.data(), rows}},
                  Code::kNone, false, true});

  std::vector<float> a(3 * depth, 1), b(rows * 3, 1), gain(depth), normed(x.size());
  AddLowRank(variant, x.data(), tokens, depth, {a.data(), b.data(), 2, 3, rows}, out.data());
  if (type != Type::kF16) {
    const std::vector<uint8_t> as(4 * 8 * depth * Bytes(type)), bs(4 * 8 * rows * Bytes(type));
    std::vector<int32_t> slots(tokens, 1), ranks = {0, 0, 5, 8};
    if (tokens > 3) slots[0] = -1, slots[1] = 0, slots[2] = 2;
    const LoraStack stack{as.data(), bs.data(), ranks.data(), out.data(), 8, rows};
    variant.batched_lora({x.data(), slots.data(), tokens, depth, 2, 2, type, {stack}});
  }
  std::vector<float> changes(out.size(), 1), d_gain(depth);
  const Matmul back{x.data(), tokens, depth, type, {{weights.data(), changes.data(), rows}}};
  variant.input_gradient(back, normed.data());
  variant.weight_gradient(back, weights.data());
  variant.norm_gradient(x.data(), gain.data(), x.data(), tokens, depth, 1, normed.data(),
                        d_gain.data());
  RmsNorm(x.data(), gain.data(), tokens, depth, 1, normed.data());

  std::vector<float> total(x.size());
  AddAndNorm(x.data(), x.data(), gain.data(), tokens, depth, 1, total.data(), normed.data());
  variant.gating(x.data(), x.data(), x.size(), normed.data());
  variant.gating_gradient(x.data(), x.data(), x.data(), x.size(), normed.data(), total.data());
  variant.log_softmax(x.data(), x.size(), normed.data());
  Center(x.data(), tokens, depth, normed.data());
  CosAndSin(x.data(), tokens, depth, 1, total.data(), normed.data());
  RunQuantized(variant, type, tokens, rows, depth, {});
}

void RunExperts(const Variant& variant, Type type, int64_t tokens, int64_t rows, int64_t depth) {
  constexpr int64_t kExperts = 3, kEach = 2;
  std::vector<float> x(tokens * depth, 1), logits(tokens * kExperts), weights(tokens * kEach);
  std::vector<int32_t> experts(tokens * kEach);
  logits.back() = 1;
  Route(x.data(), logits.data(), tokens, depth, kExperts, kEach, Routing::kSoftmax, experts.data(),
        weights.data());
  if (tokens > 2) experts[0] = -1, experts[3] = kExperts;

  std::vector<float> out(tokens * kEach * rows), combined(tokens * rows);
  std::vector<uint8_t> stack(kExperts * rows * depth * Bytes(type));
  Matmul op{x.data(), tokens, depth, type, {{stack.data(), out.data(), rows}}};
  op.choices = {experts.data(), kExperts, kEach};
  variant.matmul(op);
  Combine(out.data(), weights.data(), tokens, kEach, rows, combined.data());
  std::vector<float> d_x(tokens * kEach * depth);
  std::fill(out.begin(), out.end(), 1);
  variant.input_gradient(op, d_x.data());
  variant.weight_gradient(op, stack.data());
  RunQuantized(variant, type, tokens, rows, depth, op.choices);
}

void RunSearch(const Variant& variant, Type type, int64_t rows, int64_t depth) {
  std::vector<uint8_t> values(rows * depth * Bytes(type));
  std::vector<float> weights(depth, 1.f / 32), ranges(3);
  std::vector<int8_t> codes(rows * depth), zeros(codes.size() / 32);
  std::vector<F16> scales(zeros.size());
  variant.int4_search({values.data(), type, rows, depth, weights.data(), ranges.data(),
                       ranges.data(), 3, codes.data(), scales.data(), zeros.data()});
}

void RunAttention(const Variant& variant, Type type, int32_t width, int64_t heads, int64_t kv_heads,
                  int64_t dim, int32_t held, int64_t window, bool int8, bool chunked = false) {
  const int64_t batch = 2, pages = CeilDiv(held + width, 16);
  std::vector<float> q(batch * width * heads * dim, 1), out(q.size());
  std::vector<float> fresh(batch * width * kv_heads * dim, 1);
  std::vector<float> scales(2 * batch * pages * 16 * kv_heads);
  std::vector<uint8_t> keys(scales.size() / 2 * dim * (int8 ? 1 : Bytes(type)));
  std::vector<uint8_t> values(keys.size());
  std::vector<int32_t> table(batch * pages), offset = {0, width}, size = {width / 2, width};
  const std::vector<int32_t> start = {0, held};
  const bool decoding[] = {false, width <= 3};
  std::iota(table.begin(), table.end(), 0);
  std::vector<float> angles(batch * width * dim / 2);
  Rotate(q.data(), angles.data(), angles.data(), batch * width, width, heads, dim / 2, out.data());
  variant.attention({q.data(), fresh.data(), fresh.data(), keys.data(), values.data(),
                     int8 ? scales.data() : nullptr, table.data(),
                     offset.data(), size.data(), start.data(), decoding, out.data(), batch * width,
                     batch, heads, kv_heads, dim, 16, pages, {window, chunked}, type,
                     window ? angles.data() : nullptr, angles.data()});
  if (held != 78) return;  // a gradient has no cache, so one length of it is enough
  std::vector<float> d_k(fresh.size()), d_v(fresh.size());
  variant.attention_gradient({q.data(), fresh.data(), fresh.data(), q.data(), out.data(),
                              d_k.data(), d_v.data(), batch, width, heads, kv_heads, dim,
                              {window, chunked}, type});
}

}  // namespace

// With an argument, it makes a kernel overrun a block, to show that this would be noticed.
int main(int argc, char**) {
  SetThreadCount(2);
  if (argc > 1) {
    std::vector<float> x(40, 1), weights(3 * 40 - 1), out(3);
    portable::kVariant.matmul({x.data(), 1, 40, Type::kF32, {{weights.data(), out.data(), 3}}});
  }
  for (const NamedVariant& entry : SupportedVariants()) {
    for (Type type : {Type::kF32, Type::kBf16, Type::kF16}) {
      for (int64_t tokens : {1, 3, 8, 9, 21, 50}) {
        for (int64_t rows : {1, 17, 67}) {
          for (int64_t depth : {1, 7, 34, 257}) RunMatmuls(*entry.variant, type, tokens, rows, depth);
        }
      }
      RunMatmuls(*entry.variant, type, 9, 2051, 7);
      RunMatmuls(*entry.variant, type, 259, 17, 5);  // in three shares, which unpack their panel
      for (int64_t tokens : {2, 7}) RunMatmuls(*entry.variant, type, tokens, 3, 2082);  // in chunks
      for (int64_t tokens : {1, 21}) {
        for (int64_t depth : {4, 70}) RunExperts(*entry.variant, type, tokens, 67, depth);
        RunAttention(*entry.variant, type, tokens, 10, 2, 22, 78, 5, type == Type::kF32, true);
      }
      for (int64_t rows : {1, 19}) RunSearch(*entry.variant, type, rows, 96);
      RunAttention(*entry.variant, type, 3, 2, 1, 6, 20000, 0, false);  // in two waves
      for (int32_t width : {1, 3, 9, 50}) {
        for (int32_t held : {0, 15, 78}) {
          for (int64_t dim : {2, 22, 70}) {
            for (int64_t window : {0, 5}) {
              RunAttention(*entry.variant, type, width, 10, 2, dim, held, window, false);
              if (type == Type::kF32) {
                RunAttention(*entry.variant, type, width, 10, 2, dim, held, window, true);
              }
            }
          }
        }
      }
    }
    std::puts(entry.name);
  }
  for (int64_t size : {1, 7, 203}) {
    std::vector<float> logits(size), values(size);
    std::vector<int32_t> ids(size);
    const uint32_t key[] = {1, 2};
    for (int32_t top_k : {0, 1, 5, 999}) {
      TopK(logits.data(), size, std::clamp<int64_t>(top_k, 1, size), values.data(), ids.data());
      for (float top_p : {0.f, 0.7f, 1.f}) {
        for (const NamedVariant& entry : SupportedVariants()) {
          Sample(*entry.variant, logits.data(), logits.data(), size,
                 {key, 3, top_k, 1, top_p, 0.1f}, ids.data());
        }
      }
    }
  }
}
