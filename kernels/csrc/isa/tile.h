// The one matrix product, in register tiles. Projections, shrink, expand and attention all use it.
#pragma once

#include "lookahead.h"
#include "panel.h"

#ifdef LORIKEET_AMX
#include "amx.h"
#endif

namespace lorikeet::LORIKEET_ISA {

// Vector v of the lines at `offset` in neighbouring strips.
LORIKEET_INLINE const char* vector_in(const char* const* strips, size_t offset, int v) {
  return strips[v / kPerStrip] + offset + v % kPerStrip * sizeof(Words);
}

template <class Sum, int kRows, int kVectors, class Visit>
LORIKEET_INLINE void for_each_sum(Sum (&)[kRows][kVectors], const Visit& visit) {
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) visit(r, v);
  }
}

// add(sums[r][v], input(r), weights(v)) for the whole tile. Its shorter side is kept in registers.
template <class Sum, int kRows, int kVectors, class Row, class Column, class Add>
LORIKEET_INLINE void outer_product(Sum (&sums)[kRows][kVectors], const Row& input, const Column& weights,
                                   const Add& add) {
  constexpr bool kWide = kRows < kVectors;
  constexpr int kShort = kWide ? kRows : kVectors, kLong = kWide ? kVectors : kRows;
  decltype(input(0)) kept[kShort];
#pragma GCC unroll 16
  for (int i = 0; i < kShort; i++) kept[i] = kWide ? input(i) : weights(i);
#pragma GCC unroll 16
  for (int j = 0; j < kLong; j++) {
    auto passing = kWide ? weights(j) : input(j);
#pragma GCC unroll 16
    for (int i = 0; i < kShort; i++)
      kWide ? add(sums[i][j], kept[i], passing) : add(sums[j][i], passing, kept[i]);
  }
}

// Adds one line of each strip, times its inputs, to the sums.
template <class Weight, class Stored = Weight, int kRows, int kVectors>
LORIKEET_INLINE void multiply_line(const Input<Weight>* x, const char* (&lines)[kVectors],
                                   Floats (&sums)[kRows][kVectors]) {
  constexpr int kPerWord = 4 / sizeof(Stored);
#ifdef LORIKEET_BF16_DOT
  if constexpr (sizeof(Weight) == 2) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kPerWord / 2; pair++) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; r++) {
        Words inputs = load<uint32_t>(x + r * kStrip + 2 * pair) + Words{};
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; v++)
          sums[r][v] = dot_pairs(inputs, pairs_in<Stored>(load<Words>(lines[v]), pair), sums[r][v]);
      }
    }
    return;
  }
#endif
#pragma GCC unroll 4
  for (int i = 0; i < kPerWord; i++) {
    auto input = [&](int r) LORIKEET_LAMBDA { return splat(widen(x[r * kStrip + i])); };
    auto weights = [&](int v) LORIKEET_LAMBDA { return weights_in<Stored>(load_anew(lines[v]), i); };
    outer_product(sums, input, weights,
                  [](Floats& sum, Floats a, Floats b) LORIKEET_LAMBDA { accumulate(sum, a, b); });
  }
}

template <int kRows, int kStrips, class Weight>
void multiply_tile(Staged<Weight> x, const Panel& panel, int strip, Sums out, Prefetcher& prefetcher) {
  constexpr int kVectors = kStrips * kPerStrip, kLines = kChunkBytes<Weight> / kLine;
  Floats sums[kRows][kVectors];
  for_each_sum(sums, [&](int r, int v)
                         LORIKEET_LAMBDA { sums[r][v] = out.accumulate ? load(out.at(r, v)) : Floats{}; });
  for (int chunk = 0; chunk < panel.chunks; chunk++) {
    const Input<Weight>* inputs = x.at(0, chunk);
    size_t offset = panel.chunk_offsets[chunk];
    const char* ahead = prefetcher.take(kStrips * kChunkBytes<Weight>, panel.strip[strip] + offset);
#pragma GCC unroll 1
    for (int line = 0; line < kLines; line++) {
      const char* lines[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) lines[v] = vector_in(panel.strip + strip, offset + line * kLine, v);
      prefetch_lines<kStrips>(ahead + line * kStrips * kLine);
      // The next chunk's inputs lie too far away for the processor to guess. Worth 10% at 512 rows.
      if (kRows > 2) __builtin_prefetch(inputs + x.chunk_stride + line * kStrip);
      multiply_line<Weight>(inputs + line * (kStrip / kLines), lines, sums);
    }
  }
  for_each_sum(sums, [&](int r, int v) LORIKEET_LAMBDA { store(out.at(r, v), sums[r][v]); });
}

// multiply_tile's sums for one row and a whole panel that is contiguous and prefetched. A decoding step has
// one such product for each adapter and panel, too small to be worth a tile's set-up.
template <class Stored, class Weight>
LORIKEET_INLINE void add_row_product(Staged<Weight> x, const char* panel, int chunks, float* out) {
  static_assert(!kOnAmx<Weight>, "AMX rounds differently");
  constexpr int kVectors = kPanelStrips * kPerStrip, kLines = kChunkBytes<Stored> / kLine;
  const char* strips[kPanelStrips];
  for (int s = 0; s < kPanelStrips; s++) strips[s] = panel + s * chunks * kChunkBytes<Stored>;
  const char* next_panel = panel + kPanelStrips * chunks * kChunkBytes<Stored>;
  Floats sums[1][kVectors];
  for_each_sum(sums, [&](int, int v) LORIKEET_LAMBDA { sums[0][v] = load(out + v * kLanes); });
  for (int chunk = 0; chunk < chunks; chunk++) {
#pragma GCC unroll 8
    for (int line = 0; line < kLines; line++) {
      const char* lines[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) lines[v] = vector_in(strips, (chunk * kLines + line) * kLine, v);
      if (kOutrunsMemory)
        prefetch_lines<kPanelStrips>(next_panel + (chunk * kLines + line) * kPanelStrips * kLine);
      multiply_line<Weight, Stored>(x.at(0, chunk) + line * (kStrip / kLines), lines, sums);
    }
  }
  for_each_sum(sums, [&](int, int v) LORIKEET_LAMBDA { store(out + v * kLanes, sums[0][v]); });
}

// multiply_tile's sums for several single rows, each with a contiguous strip of its own. Taken one by one,
// each addition would wait for the one before it.
template <class Stored, class Weight, int kRows>
void multiply_interleaved(const Staged<Weight> (&x)[kRows], const char* const (&strips)[kRows], int chunks,
                          float (&out)[kRows][kStrip]) {
  static_assert(!kOnAmx<Weight>, "AMX rounds differently");
  constexpr int kLines = kChunkBytes<Stored> / kLine;
  Floats sums[kRows][1][kPerStrip] = {};
  for (int chunk = 0; chunk < chunks; chunk++) {
#pragma GCC unroll 2
    for (int line = 0; line < kLines; line++) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; r++) {
        const char* lines[kPerStrip];
        for (int v = 0; v < kPerStrip; v++)
          lines[v] = vector_in(strips + r, (chunk * kLines + line) * kLine, v);
        multiply_line<Weight, Stored>(x[r].at(0, chunk) + line * (kStrip / kLines), lines, sums[r]);
      }
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
    for (int v = 0; v < kPerStrip; v++) store(out[r] + v * kLanes, sums[r][0][v]);
  }
}

// multiply_tile for every shape that fits the registers. The type of the inputs says which product it is.
template <class Inputs>
struct TileTable {
  void (*shape[kTileRows][kPanelStrips])(Inputs, const Panel&, int, Sums, Prefetcher&) = {};

  constexpr TileTable() { fill<0>(); }

  template <int kIndex>
  constexpr void fill() {
    constexpr int kRows = kIndex / kPanelStrips + 1, kStrips = kIndex % kPanelStrips + 1;
    if constexpr (kRows * kStrips <= kTileRows * kTileStrips) {
      shape[kRows - 1][kStrips - 1] = [](Inputs x, const Panel& panel, int strip, Sums out,
                                         Prefetcher& ahead) {
        multiply_tile<kRows, kStrips>(x, panel, strip, out, ahead);
      };
    }
    if constexpr (kIndex + 1 < kTileRows * kPanelStrips) fill<kIndex + 1>();
  }
};

// out = x times the panel, for any number of rows. amx.h and amx_integer.h have overloads of it.
template <class Inputs>
LORIKEET_INLINE void multiply(Inputs x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  static constexpr TileTable<Inputs> kTiles;
  if (rows <= kTileRows && rows * panel.strips <= kTileRows * kTileStrips)
    return kTiles.shape[rows - 1][panel.strips - 1](x, panel, 0, out, prefetcher);
  int widest = greater(kTileStrips, kTileRows * kTileStrips / rows);
  for (int strip = 0; strip < panel.strips; strip += widest) {
    // Tiles of even height, since a short last one would run at a fraction of the speed.
    for (int tiles = ceil_div(rows, kTileRows), row = 0; tiles > 0; tiles--) {
      int height = ceil_div(rows - row, tiles);
      kTiles.shape[height - 1][lesser(widest, panel.strips - strip) - 1](
          x.from(row), panel, strip, {out.at(row, strip * kPerStrip), out.stride, out.accumulate},
          prefetcher);
      row += height;
    }
  }
}

// Chunks multiplied before the sums leave the registers. The sums are float32 in memory too, so this
// doesn't change a bit of the result.
constexpr int kPanelChunks = 64;

template <class Weight>
struct PackedOffsets {
  size_t of_chunk[kPanelChunks];

  constexpr PackedOffsets() {
    for (int chunk = 0; chunk < kPanelChunks; chunk++) of_chunk[chunk] = chunk * kChunkBytes<Weight>;
  }
};

// The panel of contiguous strips that starts at `first_chunk` of `chunks`. The caller fills in the strips.
template <class Weight>
LORIKEET_INLINE Panel contiguous_panel(int strips, int first_chunk, int chunks) {
  static constexpr PackedOffsets<Weight> kOffsets;
  return {{}, lesser(kPanelStrips, strips), kOffsets.of_chunk, lesser(kPanelChunks, chunks - first_chunk)};
}

}  // namespace lorikeet::LORIKEET_ISA
