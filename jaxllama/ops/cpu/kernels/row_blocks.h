// How a matmul's weights are fetched, and divided between threads. Included by variant.h.

// How far ahead each of so many streams of weights is fetched.
constexpr int64_t PrefetchBytes(int streams) { return kLanes == 8 ? 2048 / streams : 1536; }

// For weights that several tiles of tokens will read.
INLINE void FetchToKeep(const char* line) { __builtin_prefetch(line, 0, 2); }

// For one of several streams that are read once. With AVX2, a processor fetches those as fast by
// itself. But a Zen can be told not to keep them, which leaves the caches to the rest of the step.
INLINE void FetchToPass(const char* line) {
#if LANES == 8
  if (kIsAmd) __builtin_prefetch(line, 0, 0);
#else
  FetchToKeep(line);
#endif
}

// What is fetched early, in bytes from a stream's start: the first, and how far each step moves it.
struct Prefetch { int64_t first, step; };

// Many tokens meet the weights in shares, so that a thread's inputs and results stay in its cache.
INLINE int64_t TokenShares(int64_t tokens) { return CeilDiv(tokens, 128); }

// Runs body(matrix, first row, end row, share) in parallel over blocks of rows of all the matrices.
template <class Body>
void ForRowBlocks(const Matmul& op, int64_t block, int64_t shares, const Body& body) {
  int64_t blocks = 0;
  for (const Matrix& m : op.matrices) blocks += CeilDiv(m.rows, block);
  ParallelFor(shares * blocks, [&](int64_t task) {
    const Matrix* m = op.matrices.data();
    int64_t i = task % blocks;
    for (; i >= CeilDiv(m->rows, block); ++m) i -= CeilDiv(m->rows, block);
    body(*m, i * block, std::min((i + 1) * block, m->rows), task / blocks);
  });
}
