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
void StoreNewTokens(const Attention& op) {
  constexpr int64_t kTokens = 16;  // in a task
  for (int64_t row = 0; row < op.rows; ++row) {
    ParallelFor(CeilDiv(op.size[row], kTokens), [&](int64_t task) {
      const int64_t end = std::min<int64_t>((task + 1) * kTokens, op.size[row]);
      for (int64_t i = task * kTokens; i < end; ++i) {
        const int64_t first = FirstHead(op, row, op.start[row] + i);
        for (int64_t head = 0; head < op.kv_heads; ++head) {
          const int64_t from = ((op.offset[row] + i) * op.kv_heads + head) * op.dim;
          StoreHead<T>(op, first + head, op.k + from, op.v + from);
        }
      }
    });
  }
}

template <class T>
INLINE void PrefetchHead(const Attention& op, int64_t head) {
  for (int64_t d = 0; d < op.dim; d += 64 / sizeof(T)) {
    __builtin_prefetch(static_cast<const T*>(op.keys) + head * op.dim + d, 0, 2);
    __builtin_prefetch(static_cast<const T*>(op.values) + head * op.dim + d, 0, 2);
  }
}

// Widens one head's key and value.
template <class T>
INLINE void LoadHead(const Attention& op, int64_t head, float* key, float* value) {
  const T* keys = static_cast<const T*>(op.keys) + head * op.dim;
  const T* values = static_cast<const T*>(op.values) + head * op.dim;
  Convert(key, keys, op.dim, kScaled<T> ? op.scales[2 * head] : 1);
  Convert(value, values, op.dim, kScaled<T> ? op.scales[2 * head + 1] : 1);
}
