// Finds and writes the slots of the paged cache. Included by variant.h.

template <class T>
constexpr bool kScaled = std::is_same_v<T, int8_t>;

// The index of a token's first head among all of the cache's heads.
INLINE int64_t FirstHead(const Attention& op, int64_t row, int64_t position) {
  const uint32_t page = uint32_t(position) / uint32_t(op.page_size);
  const int64_t slot = op.table[row * op.table_width + page] * op.page_size;
  return (slot + position - page * op.page_size) * op.kv_heads;
}

template <class T>
INLINE bool AllFinite(const T* x, int64_t count) {
  Vec zeros = {};
  for (int64_t i = 0; i < count; i += kLanes) zeros += LoadSome(x + i, count - i) * 0.f;
  return SumLanes(zeros) == 0;
}

// Gives the scale, which is NaN for a head that is not finite.
INLINE float RoundHead(int8_t* to, const float* x, int64_t dim) {
  const float scale = LargestSize(x, dim) / 127, divisor = scale > 0 ? scale : 1;
  for (int64_t i = 0; i < dim; i += kLanes) {
    StoreSome(to + i, LoadSome(x + i, dim - i) / divisor, dim - i);
  }
  return scale + scale * 0;
}

// A mask hides a key's NaN, but a value's would survive its weight of 0. So it moves to the key.
template <class T>
INLINE void StoreHead(const Attention& op, int64_t head, const float* k, const float* v) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  T* key = static_cast<T*>(op.keys) + head * op.dim;
  T* value = static_cast<T*>(op.values) + head * op.dim;
  if constexpr (kScaled<T>) {
    const float key_scale = RoundHead(key, k, op.dim), value_scale = RoundHead(value, v, op.dim);
    op.scales[2 * head] = std::isnan(value_scale) ? kNan : key_scale;
    op.scales[2 * head + 1] = std::isnan(value_scale) ? 0 : value_scale;
  } else {
    Convert(key, k, op.dim);
    Convert(value, v, op.dim);
    if (AllFinite(value, op.dim)) return;
    StoreSome(key, Splat(kNan), 1);
    std::fill_n(value, op.dim, T{});
  }
}

template <class T>
INLINE void FetchRange(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
}

template <class T>
INLINE void PrefetchHead(const Attention& op, int64_t head) {
  FetchRange(static_cast<const T*>(op.keys) + head * op.dim, op.dim);
  FetchRange(static_cast<const T*>(op.values) + head * op.dim, op.dim);
}

// Stores a token's key and value. Its query waits in `op.out`, scaled to give scores in base 2.
template <class T>
INLINE void TakeToken(const Attention& op, int64_t row, int64_t token) {
  static thread_local Scratch scratch;
  const int64_t dim = op.dim, half = dim / 2, size = op.heads * dim, kv_size = op.kv_heads * dim;
  const int64_t first = FirstHead(op, row, op.start[row] + token - op.offset[row]);
  const float *q = op.q + token * size, *k = op.k + token * kv_size, *v = op.v + token * kv_size;
  if (op.cos) {
    const float *cos = op.cos + token * half, *sin = op.sin + token * half;
    float* rotated = scratch.Get<float>(size + kv_size);
    Rotate(q, cos, sin, 1, 1, op.heads, half, rotated);
    Rotate(k, cos, sin, 1, 1, op.kv_heads, half, rotated + size);
    q = rotated, k = rotated + size;
  }
  for (int64_t head = 0; head < op.kv_heads; ++head) {
    StoreHead<T>(op, first + head, k + head * dim, v + head * dim);
  }
  Convert(op.out + token * size, q, size, 1.44269504f / std::sqrt(float(dim)));
}

// Padding gets its result, which is zero.
template <class T>
void TakeNewTokens(const Attention& op) {
  constexpr int64_t kTokens = 4;  // in a task
  std::vector<int64_t> rows(op.tokens, -1);
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.size[row]) std::fill_n(rows.begin() + op.offset[row], op.size[row], row);
  }
  const int64_t size = op.heads * op.dim;
  ParallelFor(CeilDiv(op.tokens, kTokens), [&](int64_t task) {
    for (int64_t t = task * kTokens; t < std::min((task + 1) * kTokens, op.tokens); ++t) {
      if (rows[t] < 0) std::fill_n(op.out + t * size, size, 0.f);
      else TakeToken<T>(op, rows[t], t);
    }
  });
}

// Widens one head's key and value.
template <class T>
INLINE void LoadHead(const Attention& op, int64_t head, float* key, float* value) {
  const T* keys = static_cast<const T*>(op.keys) + head * op.dim;
  const T* values = static_cast<const T*>(op.values) + head * op.dim;
  Convert(key, keys, op.dim, kScaled<T> ? op.scales[2 * head] : 1);
  Convert(value, values, op.dim, kScaled<T> ? op.scales[2 * head + 1] : 1);
}
