// Adds to each token the LoRA in its own slot. Included by variant.h.
//
// A task takes a few neighbouring tokens of one slot through both factors of one matrix, so a
// step forks once. A token's sums have one order, whatever tokens it shares a task with.

// out[t] += narrow[t] @ b, for four rows of b. The next four follow them in memory.
template <int kTokens, class W>
INLINE void AddFourRows(float* out, const Quad* narrow, const W* b, int64_t size) {
  const auto add = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    Vec rows[4];
    UNROLL for (int r = 0; r < 4; ++r) rows[r] = LoadSome(b + r * size + i, count);
    UNROLL for (int t = 0; t < kTokens; ++t) {
      Vec sum = LoadSome(out + t * size + i, count);
      UNROLL for (int r = 0; r < 4; ++r) sum = Fma(Splat(narrow[t][r]), rows[r], sum);
      StoreSome(out + t * size + i, sum, count);
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const char* upcoming = reinterpret_cast<const char*>(b + 4 * (size + i));
    for (size_t at = 0; at < 4 * kLanes * sizeof(W); at += 64) __builtin_prefetch(upcoming + at);
    add(i, kLanes);
  }
  if (i < size) add(i, size - i);
}

template <int kTokens, class W>
void AddOneLora(const BatchedLora& op, const LoraStack& stack, int64_t first) {
  static thread_local Scratch inputs, sums;
  const int64_t slot = op.first_slot + op.slots[first], depth = op.depth;
  const int64_t rank = std::min<int64_t>(stack.ranks[slot], stack.rank);
  if (rank <= 0) return;
  const W* a = static_cast<const W*>(stack.a) + slot * stack.rank * depth;
  const W* b = static_cast<const W*>(stack.b) + slot * stack.rank * stack.size;
  const int64_t stride = PaddedStride(depth), groups = CeilDiv(rank, 4);
  const float* x[kTokens];
  float* padded = inputs.Get<float>(kTokens * stride);
  for (int t = 0; t < kTokens; ++t) {
    x[t] = padded + t * stride;
    float* end = std::copy_n(op.x + (first + t) * depth, depth, padded + t * stride);
    std::fill_n(end, stride - depth, 0.f);
    OrderInput<FloatMath, W>(padded + t * stride, depth);
  }
  Quad* narrow = sums.Get<Quad>(groups * kTokens);
  for (int64_t g = 0; g < groups; ++g, a += 4 * depth) {
    const W* rows[4] = {a, a + depth, a + 2 * depth, a + 3 * depth};
    float dots[4 * kTokens] = {};
    AddDots<FloatMath, 4, kTokens>(dots, rows, x, 0, depth, JustAhead<FloatMath, W>(0));
    std::memcpy(narrow + g * kTokens, dots, sizeof dots);
  }
  for (int64_t g = 0; g < groups; ++g, b += 4 * stack.size) {
    AddFourRows<kTokens>(stack.out + first * stack.size, narrow + g * kTokens, b, stack.size);
  }
}

inline void RunBatchedLora(const BatchedLora& op) {
  struct Run { int64_t first, count; };
  std::vector<Run> runs;
  for (int64_t t = 0; t < op.tokens; ++t) {
    if (op.slots[t] < 0 || op.slots[t] >= op.n_slots) continue;
    const bool joins = t && op.slots[t] == op.slots[t - 1] && runs.back().count < kFewDotTokens;
    joins ? void(++runs.back().count) : runs.push_back({t, 1});
  }
  const int64_t each = op.stacks.size();
  ParallelFor(runs.size() * each, [&](int64_t task) {
    const Run run = runs[task / each];
    WithConstant<kFewDotTokens>(run.count, [&](auto count) {
      constexpr int kTokens = decltype(count)::value;
      const LoraStack& stack = op.stacks[task % each];
      if (op.type == Type::kBf16) AddOneLora<kTokens, Bf16>(op, stack, run.first);
      else AddOneLora<kTokens, float>(op, stack, run.first);
    });
  });
}
