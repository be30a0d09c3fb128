// What the kernels take, and the variants that implement them.
//
// Every standard header is included here, ahead of any variant's target pragma, so that no inline
// function shared between files is compiled for instructions that the processor may lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>
#include <type_traits>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "threads.h"

namespace jaxllama {

struct Bf16 { uint16_t bits; };
struct F16 { uint16_t bits; };
struct Fp8 { uint8_t bits; };  // e4m3
enum class Type { kF32, kBf16, kF16 };

inline Type ParseType(std::string_view name) {
  return name == "bfloat16" ? Type::kBf16 : name == "float16" ? Type::kF16 : Type::kF32;
}

// How each weight of a quantised matrix is stored. ops/quantized.py has the layouts.
enum class Code { kNone, kInt4, kInt6, kInt8, kFp8 };
constexpr int BitsOf(Code code) { return code == Code::kInt4 ? 4 : code == Code::kInt6 ? 6 : 8; }

// What the codes are multiplied by. The arrays of groups are (panels, groups, 16 rows).
struct Scales {
  const float* by_row = nullptr;   // or else
  const void* by_group = nullptr;  // with either of these two, or none
  const uint8_t* zeros = nullptr;
  const void* offsets = nullptr;
  int group_bits = 5;  // a group has 2 to this many columns
  bool wide = false;   // `by_group` and `offsets` are float32, and not float16
};

// Or a stack of them, with an axis of experts in front of all but `out`.
struct Matrix {
  const void* weights;  // (rows, depth)
  float* out;           // (tokens * choices, rows)
  int64_t rows;
  Scales scales = {};
};

// The experts that each token goes to. A single matrix is the one expert that all tokens choose.
struct Choices {
  const int32_t* experts = nullptr;  // (tokens, each); those out of range give zeros
  int64_t n_experts = 1, each = 1;
};

// The pairs of a token and a choice that need a result, sorted by expert. A pair's number is its
// row of the output.
struct LivePairs {
  struct Run { int64_t expert, first, count; };
  std::vector<int64_t> pairs;
  std::vector<Run> runs;  // one for each expert that has any
  int64_t longest = 0;
};

// Multiplies one input by several matrices, so that they share its packing and one fork and join.
struct Matmul {
  const float* x;  // (tokens, depth)
  int64_t tokens, depth;
  Type type;
  std::vector<Matrix> matrices;
  Code code = Code::kNone;
  bool fine_inputs = false;  // beside int8 weights, x is rounded to int16 in place of int8
  bool reproducible = false;  // a token's sums have one order, however many tokens there are
  Choices choices = {};
};

// Leaves out the tokens that are all zero, as padding is, and writes their results.
LivePairs FindLive(const Matmul& op);

struct Window {
  int64_t size;          // 0 is none
  bool chunked = false;  // it does not slide, but cuts a row into chunks

  int64_t FirstVisible(int64_t position) const {
    if (!size) return 0;
    return chunked ? position - position % size : std::max<int64_t>(0, position + 1 - size);
  }
};

// Stores the new keys and values in their pages, then attends causally. ops/ragged.py describes
// the rows.
struct Attention {
  const float *q, *k, *v;  // (tokens, heads or kv_heads, dim)
  void *keys, *values;     // (pages, page_size, kv_heads, dim)
  float* scales;           // (pages, page_size, kv_heads, 2) if those are int8, or else null
  const int32_t* table;    // (rows, table_width)
  const int32_t *offset, *size, *start;
  const bool* decoding;
  float* out;  // like q; zero for padding
  int64_t tokens, rows, heads, kv_heads, dim, page_size, table_width;
  Window window;
  Type type;
  const float *cos = nullptr, *sin = nullptr;  // (tokens, dim / 2), if q and k are to be rotated
};

// For whole rows from position 0. `change` is the gradient of attention's output.
struct AttentionGradient {
  const float *q, *k, *v, *change;  // (rows, width, heads or kv_heads, dim)
  float *d_q, *d_k, *d_v;
  int64_t rows, width, heads, kv_heads, dim;
  Window window;
  Type type;
};

// Finds int4 codes for a matrix, whose depth is in whole groups.
struct Int4Search {
  const void* values;  // (rows, depth)
  Type type;
  int64_t rows, depth;
  const float* weights;  // of each column's error; a group's add up to 1
  const float *under, *over;  // how far each candidate range passes the end codes
  int64_t candidates;
  int8_t* codes;  // like the values
  F16* scales;    // these two are (rows, groups)
  int8_t* zeros;
};

// One matrix's LoRAs, in every layer and slot. Both factors have zeros past a LoRA's own rank.
struct LoraStack {
  const void *a, *b;     // (layers, slots, rank, depth) and (layers, slots, rank, size)
  const int32_t* ranks;  // (layers, slots)
  float* out;            // (tokens, size), which is added to
  int64_t rank, size;    // the rank is a multiple of 4
};

struct BatchedLora {
  const float* x;        // (tokens, depth)
  const int32_t* slots;  // each token's; those out of range add nothing
  int64_t tokens, depth, n_slots;
  int64_t first_slot;  // of this layer, counted through all layers
  Type type;           // bfloat16 or float32
  std::vector<LoraStack> stacks;
};

struct Variant {
  void (*matmul)(const Matmul&);
  void (*attention)(const Attention&);
  void (*int4_search)(const Int4Search&);
  void (*gating)(const float* gate, const float* up, int64_t size, float* out);  // silu(gate) * up
  void (*log_softmax)(const float* x, int64_t size, float* out);
  void (*exponentials)(const float* x, int64_t size, float peak, float temperature, float* out);
  void (*batched_lora)(const BatchedLora&);

  // For these two, each matrix's `out` is read, and holds the gradient of its output. The input's
  // gradient has a row for each pair, summed over the matrices.
  void (*input_gradient)(const Matmul&, float* out);
  void (*weight_gradient)(const Matmul&, void* out);  // of one matrix or stack, in its type
  void (*attention_gradient)(const AttentionGradient&);
  void (*gating_gradient)(const float* gate, const float* up, const float* change, int64_t size,
                          float* d_gate, float* d_up);
  void (*norm_gradient)(const float* x, const float* gain, const float* change, int64_t rows,
                        int64_t size, float eps, float* d_x, float* d_gain);
};

namespace portable { extern const Variant kVariant; }
namespace avx2 { extern const Variant kVariant; }
namespace avx512 { extern const Variant kVariant; }
namespace avx512_vnni { extern const Variant kVariant; }
namespace avx512_bf16 { extern const Variant kVariant; }

struct NamedVariant {
  const char* name;
  const Variant* variant;
};

extern const bool kIsAmd;

// Best first.
const std::vector<NamedVariant>& SupportedVariants();
const Variant& Find(std::string_view name);

// The k largest, best first, for k from 1 to `size`. Ties go to the lower id.
void TopK(const float* x, int64_t size, int64_t k, float* values, int32_t* ids);

// One row of the `Sampling` in ops/sampling.py.
struct Sampling {
  const uint32_t* key;
  int32_t position, top_k;
  float temperature, top_p, min_p;
};

// Draws as ops/sampling.py does, with the same noise. Returns the token's log-probability by `raw`,
// or NaN if the logits are unusable.
float Sample(const Variant& variant, const float* logits, const float* raw, int64_t size,
             const Sampling& row, int32_t* token);

// How the logits of a token's experts become weights. config.py describes them, as `MoE.routing`.
enum class Routing { kSoftmax, kRenormalized, kSigmoid };

// Each token's best `top_k` experts and their weights. A token that is all zero gets the expert -1.
void Route(const float* x, const float* logits, int64_t tokens, int64_t depth, int64_t n_experts,
           int64_t top_k, Routing routing, int32_t* experts, float* weights);

// Adds up each token's outputs, which are (tokens, top_k, size), by their weights.
void Combine(const float* outputs, const float* weights, int64_t tokens, int64_t top_k,
             int64_t size, float* out);

void RmsNorm(const float* x, const float* gain, int64_t rows, int64_t size, float eps, float* out);

// Takes each row's mean from it.
void Center(const float* x, int64_t rows, int64_t size, float* out);

// The cosine and sine of each angle, times `gain`.
void CosAndSin(const float* angles, int64_t rows, int64_t size, float gain, float* cos, float* sin);

// total = x + branch, and out is its norm.
void AddAndNorm(const float* x, const float* branch, const float* gain, int64_t rows, int64_t size,
                float eps, float* total, float* out);

// x is (tokens, heads, 2 * half), and the others (angles, half), repeated to cover the tokens.
void Rotate(const float* x, const float* cos, const float* sin, int64_t tokens, int64_t angles,
            int64_t heads, int64_t half, float* out);

struct LowRank {
  const float *a, *b;  // (rank, depth) and (rows, rank)
  float scale;
  int64_t rank, rows;
  bool reproducible = false;  // as in Matmul
};

// out += scale * x @ a.T @ b.T
void AddLowRank(const Variant& variant, const float* x, int64_t tokens, int64_t depth,
                const LowRank& lora, float* out);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// sum += factor * x. Inside a task's lambda such a loop stays scalar, since a store might change
// what the lambda captured.
inline void AddScaled(float* sum, const float* x, int64_t size, float factor = 1) {
  for (int64_t i = 0; i < size; ++i) sum[i] += factor * x[i];
}

// Cache-aligned memory that only grows, so that a warm kernel allocates nothing.
class Scratch {
 public:
  template <class T>
  T* Get(int64_t count) {
    const size_t lines = CeilDiv(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> lines_;
};

}  // namespace jaxllama
