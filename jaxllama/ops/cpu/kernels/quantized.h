// x @ weights.T for quantised weights. Included by variant.h; ops/quantized.py has the layout.
//
// Rows lie along the lanes, so weights are read in sequential streams, no sum crosses lanes, and
// a token rounds the same in decode, in a batch and in prefill.

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kGroupTokens = kLanes == 16 ? 6 : 4;  // at a time: what the registers allow

// Whether it pays to unpack a panel once for so many tiles of tokens. That spares least where each
// step takes a whole line of codes. With AVX-512, unpacking is a small part of a tile anyway.
template <class Math>
constexpr bool UnpacksFor(int64_t tiles) {
  return kLanes != 16 && tiles >= (Math::kSteps == BitsOf(Math::kCode) ? 16 : 5);
}

// The rows of some panels, and the tile of tokens that they meet.
template <class Math>
struct Tile {
  const Matrix& m;
  const int64_t* panels;
  int64_t groups;
  const typename Math::Input* x;
  const int64_t* pairs;  // the tokens' rows of the output
  Prefetch prefetch;     // from each panel's start, with a step for each line of codes
};

// Gives the codes and scales of a group, for a vector of rows that is counted through the panels.
template <class Math, int kPanels>
struct StoredPanels {
  const void* weights;
  Scales scales;
  int64_t firsts[kPanels];  // each panel's first group, counted through all panels
  int64_t scales_ahead = 16 * kPanelRows;

  INLINE int64_t Number(int64_t group, int v) const { return firsts[v / kPanelVectors] + group; }
  INLINE IntVec Codes(int64_t group, int v, int step) const {
    const int row = v % kPanelVectors * kLanes;
    return Math::Unpack(GroupAt<Math::kCode>(weights, Number(group, v), row), step);
  }
  INLINE GroupScale Scale(int64_t group, int v, int part) const {
    const int64_t at = ScaleIndex<Math::kCode>(scales, Number(group, v), part);
    return LoadScale<Math::kCode>(scales, at + v % kPanelVectors * kLanes, scales_ahead);
  }
};

// The same for one panel, from a copy that needs no arithmetic.
template <class Math>
struct UnpackedPanel {
  struct Group {
    IntVec codes[Math::kSteps][kPanelVectors];
    Vec scales[kPanelVectors][PartsOf(Math::kCode)], offsets[kPanelVectors][PartsOf(Math::kCode)];
  };
  const Group* groups;

  UnpackedPanel(const Matrix& m, int64_t panel, int64_t count) {
    static thread_local Scratch scratch;
    Group* to = scratch.Get<Group>(count);
    groups = to;
    const int64_t next_panel = ScaleIndex<Math::kCode>(m.scales, count, 0);
    const StoredPanels<Math, 1> from{m.weights, m.scales, {panel * count}, next_panel};
    for (int64_t group = 0; group < count; ++group, ++to) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        UNROLL for (int step = 0; step < Math::kSteps; ++step) {
          to->codes[step][v] = from.Codes(group, v, step);
        }
        for (int part = 0; from.scales.by_group && part < PartsOf(Math::kCode); ++part) {
          const auto [scale, offset] = from.Scale(group, v, part);
          to->scales[v][part] = scale;
          to->offsets[v][part] = offset;
        }
      }
    }
  }
  INLINE IntVec Codes(int64_t group, int v, int step) const { return groups[group].codes[step][v]; }
  INLINE GroupScale Scale(int64_t group, int v, int part) const {
    return {groups[group].scales[v][part], groups[group].offsets[v][part]};
  }
};

template <int kPanels, int kTokens, class Math, class Source>
__attribute__((noinline)) void MultiplyPanels(const Source& given, const Tile<Math>& tile) {
  constexpr Code kCode = Math::kCode;
  constexpr int kVectors = kPanels * kPanelVectors, kBits = BitsOf(kCode), kParts = PartsOf(kCode);
  const Matrix& m = tile.m;
  const bool by_row = kBits == 8 && m.scales.by_row, has_offsets = HasOffsets<kCode>(m.scales);
  const typename Math::Input* x = tile.x;
  const Source source = given;  // a copy, which the compiler knows that nothing changes
  const int64_t groups = tile.groups, step_ahead = tile.prefetch.step;
  const char* ahead[kPanels];
  UNROLL for (int p = 0; p < kPanels; ++p) {
    ahead[p] = GroupAt<kCode>(m.weights, tile.panels[p] * groups, 0) + tile.prefetch.first;
  }
  Vec totals[kTokens][kVectors] = {};
  for (int64_t group = 0; group < groups; ++group, x += kTokens) {
    typename Math::Sum sums[kTokens][kVectors];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] = Math::Start(x[t]);
    }
    UNROLL for (int step = 0; step < Math::kSteps; ++step) {
      if (step * kBits % Math::kSteps < kBits) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          ahead[p] += step_ahead;
          kPanels == 1 ? FetchToKeep(ahead[p]) : FetchToPass(ahead[p]);
        }
      }
      IntVec codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = source.Codes(group, v, step);
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[t][v] = Math::Add(sums[t][v], codes[v], step, x[t]);
        }
      }
    }
    if (by_row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int t = 0; t < kTokens; ++t) {
          totals[t][v] = Fma(Math::Finish(sums[t][v], 0, x[t]), Splat(x[t].scale), totals[t][v]);
        }
      }
      continue;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        const auto [scale, offset] = source.Scale(group, v, part);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          const Vec factor = Math::kTokenScale ? scale : scale * x[t].scale;
          totals[t][v] = Fma(Math::Finish(sums[t][v], part, x[t]), factor, totals[t][v]);
        }
        if (!has_offsets) continue;
        UNROLL for (int t = 0; t < kTokens; ++t) {
          totals[t][v] = Fma(offset, Splat(x[t].sums[part]), totals[t][v]);
        }
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t row = tile.panels[v / kPanelVectors] * kPanelRows + v % kPanelVectors * kLanes;
    const Vec scale = by_row ? Load(m.scales.by_row + row) * FactorOf(kCode) : Splat(1);
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Vec factor = Math::kTokenScale ? Splat(tile.x[t].scale) : scale;
      Store(m.out + tile.pairs[t] * m.rows + row, totals[t][v] * factor);
    }
  }
}

// Each tile fetches its share of the panel that lies `panels_ahead`, so that the memory is as busy
// as the arithmetic.
INLINE Prefetch PrefetchOfTile(Code code, int64_t groups, int64_t panels_ahead, int64_t tile,
                               int64_t tiles) {
  const int64_t bytes = groups * BitsOf(code) * kLineBytes;
  return {panels_ahead * bytes + tile * bytes / tiles, CeilDiv(kLineBytes, tiles)};
}

// A core reads a few long streams faster than one.
constexpr int Streams(int64_t tokens) { return kLanes == 8 && tokens == 1 ? 4 : 2; }
constexpr int PanelsAtOnce(int64_t tokens) {
  return kLanes == 16 || tokens <= 2 ? Streams(tokens) : 1;
}

// The panel `index` of each of those parts of the matrix. A last panel that is padded is in none.
template <int kTokens, class Math>
INLINE void MultiplyStreams(Tile<Math> tile, int64_t index) {
  constexpr int kStreams = Streams(kTokens), kPanels = PanelsAtOnce(kTokens);
  const Matrix& m = tile.m;
  const int64_t count = m.rows / kPanelRows;
  int64_t panels[kStreams];
  for (int i = 0; i < kStreams; ++i) {
    panels[i] = std::min(index + i * CeilDiv(count, kStreams), count - 1);
  }
  for (tile.panels = panels; tile.panels < panels + kStreams; tile.panels += kPanels) {
    StoredPanels<Math, kPanels> source{m.weights, m.scales};
    for (int p = 0; p < kPanels; ++p) source.firsts[p] = tile.panels[p] * tile.groups;
    MultiplyPanels<kPanels, kTokens>(source, tile);
  }
}

// One expert of a stack, from `row` on, which begins a panel.
INLINE Matrix PartOf(Matrix stack, Code code, int64_t expert, int64_t row, int64_t groups) {
  const int64_t skipped = (expert * RoundUp(stack.rows, kPanelRows) + row) * groups * kGroup;
  const auto skip = [](const void*& array, int64_t bytes) {
    if (array) array = static_cast<const char*>(array) + bytes;
  };
  Scales& scales = stack.scales;
  const int64_t count = skipped >> scales.group_bits, bytes = count * (scales.wide ? 4 : 2);
  skip(stack.weights, skipped * BitsOf(code) / 8);
  skip(scales.by_group, bytes);
  skip(scales.offsets, bytes);
  if (scales.zeros) scales.zeros += count;
  if (scales.by_row) scales.by_row += expert * stack.rows + row;
  return stack;
}

// The padded panel goes through a buffer. A branch for it would slow every other panel's loop.
template <int kTokens, class Math>
INLINE void MultiplyLastRows(const Tile<Math>& tile) {
  const Matrix& m = tile.m;
  const int64_t count = m.rows % kPanelRows, first = m.rows - count;
  float out[kTokens * kPanelRows], scales[kPanelRows] = {};
  int64_t in_order[kTokens];
  for (int t = 0; t < kTokens; ++t) in_order[t] = t;
  const Matrix last = PartOf(m, Math::kCode, 0, first, tile.groups);
  Matrix panel{last.weights, out, kPanelRows, last.scales};
  if (last.scales.by_row) {
    std::copy_n(last.scales.by_row, count, scales);
    panel.scales.by_row = scales;
  }
  MultiplyStreams<kTokens>(Tile<Math>{panel, nullptr, tile.groups, tile.x, in_order, {}}, 0);
  for (int t = 0; t < kTokens; ++t) {
    std::copy_n(out + t * kPanelRows, count, m.out + tile.pairs[t] * m.rows + first);
  }
}

// Calls body with the size of the next tile of tokens. Few sizes keep the library small.
template <class Body>
INLINE void WithTileSize(int64_t left, const Body& body) {
  if (left >= kGroupTokens) return body(std::integral_constant<int, kGroupTokens>{});
  if (left >= 4) return body(std::integral_constant<int, 4>{});
  WithConstant<2>(left, body);
}

// Rounds each token once, and copies it to the tiles of all its experts. `tiles` has where each
// begins among the live pairs, and where the last one ends. A tile is stored as [group][token].
template <class Math>
void FillTiles(const Matmul& op, const LivePairs& live, const std::vector<int64_t>& tiles,
               typename Math::Input* inputs) {
  struct Place { int64_t first, step; };  // the step is 0 for a pair that is not live
  const int64_t groups = op.depth / kGroup, each = op.choices.each;
  std::vector<Place> places(op.tokens * each);
  for (size_t tile = 0; tile + 1 < tiles.size(); ++tile) {
    const int64_t first = tiles[tile], size = tiles[tile + 1] - first;
    for (int64_t t = 0; t < size; ++t) places[live.pairs[first + t]] = {first * groups + t, size};
  }
  // Whole tiles of a single matrix, so that no two threads write to one line of the cache.
  const int64_t batch = RoundUp(CeilDiv(2048, op.depth), kGroupTokens);
  ParallelFor(CeilDiv(op.tokens, batch), [&](int64_t task) {
    for (int64_t token = task * batch; token < std::min((task + 1) * batch, op.tokens); ++token) {
      const float* x = op.x + token * op.depth;
      const float largest = Math::kTokenScale ? LargestSize(x, op.depth) : 0;
      Place done = {};
      for (int64_t pair = token * each; pair < (token + 1) * each; ++pair) {
        const Place to = places[pair];
        for (int64_t g = 0; to.step && g < groups; ++g) {
          if (done.step) inputs[to.first + g * to.step] = inputs[done.first + g * done.step];
          else Math::Prepare(inputs[to.first + g * to.step], x + g * kGroup, largest);
        }
        if (!done.step) done = to;
      }
    }
  });
}

template <class Math>
void MultiplyCodes(const Matmul& op, const LivePairs& live) {
  using Input = typename Math::Input;
  struct Share { int64_t expert, first_tile, end_tile; };
  static thread_local Scratch scratch;
  std::vector<int64_t> tiles = {0};
  std::vector<Share> shares;
  for (const LivePairs::Run& run : live.runs) {
    const int64_t first = tiles.size() - 1, end = run.first + run.count;
    while (tiles.back() < end) {
      WithTileSize(end - tiles.back(), [&](int size) { tiles.push_back(tiles.back() + size); });
    }
    const int64_t count = tiles.size() - 1 - first, parts = TokenShares(run.count);
    for (int64_t i = 0; i < parts; ++i) {
      shares.push_back({run.expert, first + count * i / parts, first + count * (i + 1) / parts});
    }
  }
  const int64_t groups = op.depth / kGroup;
  Input* inputs = scratch.Get<Input>(live.pairs.size() * groups);
  FillTiles<Math>(op, live, tiles, inputs);
  const bool takes_more = live.longest > kGroupTokens || op.depth * BitsOf(op.code) <= 8192;
  const int64_t block = takes_more ? 64 : Streams(1) * kPanelRows;
  const auto multiply = [&](const Matrix& stack, int64_t begin, int64_t end, int64_t share) {
    const Matrix m = PartOf(stack, op.code, shares[share].expert, 0, groups);
    const int64_t first = shares[share].first_tile, count = shares[share].end_tile - first;
    const auto tile_of = [&](int64_t i, const int64_t* panel, int64_t panels_ahead) {
      return Tile<Math>{m, panel, groups, inputs + tiles[first + i] * groups,
                        &live.pairs[tiles[first + i]],
                        PrefetchOfTile(op.code, groups, panels_ahead, i, count)};
    };
    const bool unpacks = UnpacksFor<Math>(count);
    for (int64_t panel = begin / kPanelRows; unpacks && panel < end / kPanelRows; ++panel) {
      const UnpackedPanel<Math> source(m, panel, groups);
      for (int64_t i = 0; i < count; ++i) {
        WithTileSize(tiles[first + i + 1] - tiles[first + i], [&](auto size) {
          MultiplyPanels<1, decltype(size)::value>(source, tile_of(i, &panel, 1));
        });
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      WithTileSize(tiles[first + i + 1] - tiles[first + i], [&](auto size) {
        constexpr int kTokens = decltype(size)::value, kStep = Streams(kTokens) * kPanelRows;
        Tile<Math> tile = tile_of(i, nullptr, block / kStep);
        if (count == 1) tile.prefetch.first = PrefetchBytes(PanelsAtOnce(kTokens));
        for (int64_t row = begin; !unpacks && row + kPanelRows <= end; row += kStep) {
          MultiplyStreams<kTokens>(tile, row / kStep);
        }
        if (end % kPanelRows) MultiplyLastRows<kTokens>(tile);
      });
    }
  };
  ForRowBlocks(op, block, shares.size(), multiply);
}

// In float32 the inputs are not rounded at all, nor are they beside fp8.
inline void MultiplyQuantized(const Matmul& op, const LivePairs& live) {
#if LANES > 4
  if (op.type != Type::kF32 && op.code != Code::kFp8) {
    if (op.code == Code::kInt4) return MultiplyCodes<Int4Codes>(op, live);
    if (op.code == Code::kInt6) return MultiplyCodes<Int6Codes>(op, live);
    if (op.fine_inputs) return MultiplyCodes<FineInt8Codes>(op, live);
    return MultiplyCodes<Int8Codes>(op, live);
  }
#endif
  WithCode(op.code, [&](auto code) { MultiplyCodes<FloatCodes<decltype(code)::value>>(op, live); });
}
