// The one matrix product, in register tiles. Projections, shrink, expand and attention all use it.
#pragma once

#include "vector.h"

namespace lorikeet::LORIKEET_ISA {

constexpr int kLine = 64;  // bytes in a cache line
constexpr int kTileColumns = kTileStrips * kStrip;

template <class Weight>
constexpr size_t kChunkBytes = kStrip * kStrip * sizeof(Weight);

// Memory that will be needed next. A tile prefetches one line of it for each line that it multiplies,
// which hides the wait for memory behind arithmetic.
class Lookahead {
 public:
  void add(const char* start, size_t bytes) {
    if (count_ < kCapacity) ranges_[count_++] = {start, start + bytes};
  }

  void clear() { count_ = current_ = 0; }

  // The next `bytes` to prefetch, or `idle` if nothing is left.
  LORIKEET_INLINE const char* take(size_t bytes, const char* idle) {
    if (current_ == count_) return idle;
    Range& range = ranges_[current_];
    const char* start = range.start;
    range.start += bytes;
    current_ += range.start >= range.end;
    return start;
  }

 private:
  static constexpr int kCapacity = 256;
  struct Range {
    const char *start, *end;
  } ranges_[kCapacity];
  int count_ = 0, current_ = 0;
};

// Inputs staged as [chunk][row][16], so that any run of rows makes a tile.
template <class Weight>
struct Staged {
  Input<Weight>* data;
  size_t chunk_stride;

  LORIKEET_INLINE Input<Weight>* at(int row, int chunk = 0) const {
    return data + chunk * chunk_stride + row * kStrip;
  }
  LORIKEET_INLINE Staged from(int row, int chunk = 0) const { return {at(row, chunk), chunk_stride}; }
  LORIKEET_INLINE void put(int row, int input, Floats values) const {
    store_rounded(at(row, input / kStrip) + input % kStrip, values);
  }
};

// Up to kTileStrips strips of weights. Chunk c of strip s is at strip[s] + chunk_offsets[c], which
// describes a packed matrix and the scattered pages of a KV cache alike.
struct Panel {
  const char* strip[kTileStrips];
  int strips;
  const size_t* chunk_offsets;
  int chunks;
};

// Where the products go: rows of floats.
struct Sums {
  float* data;
  size_t stride;
  bool accumulate;
};

// Adds one line of each strip, times its inputs, to the sums.
template <class Weight, int kRows, int kVectors>
LORIKEET_INLINE void multiply_line(const Input<Weight>* x, const char* (&lines)[kVectors],
                                   Floats (&sums)[kRows][kVectors]) {
#ifdef LORIKEET_BF16_DOT
  if constexpr (sizeof(Weight) == 2) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; r++) {
      Words pair = load<uint32_t>(x + r * kStrip) + Words{};
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) sums[r][v] = dot_pairs(pair, load<Words>(lines[v]), sums[r][v]);
    }
    return;
  }
#endif
#pragma GCC unroll 2
  for (size_t half = 0; half < 4 / sizeof(Weight); half++) {
    Floats weights[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) {
      weights[v] = sizeof(Weight) == 4 ? load(lines[v])
                   : half              ? load_high_halves(lines[v])
                                       : low_halves(load<Words>(lines[v]));
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; r++) {
      Floats input = splat(widen(x[r * kStrip + half]));
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) accumulate(sums[r][v], input, weights[v]);
    }
  }
}

template <class Weight, int kRows, int kStrips>
void multiply_tile(Staged<Weight> x, const Panel& panel, Sums out, Lookahead& lookahead) {
  constexpr int kPerStrip = kStrip / kLanes, kVectors = kStrips * kPerStrip;
  constexpr int kLines = kChunkBytes<Weight> / kLine;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) {
      sums[r][v] = out.accumulate ? load(out.data + r * out.stride + v * kLanes) : Floats{};
    }
  }
  for (int chunk = 0; chunk < panel.chunks; chunk++) {
    const Input<Weight>* inputs = x.at(0, chunk);
    size_t offset = panel.chunk_offsets[chunk];
    const char* ahead = lookahead.take(kStrips * kChunkBytes<Weight>, panel.strip[0] + offset);
#pragma GCC unroll 1
    for (int line = 0; line < kLines; line++) {
      const char* lines[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) {
        lines[v] = panel.strip[v / kPerStrip] + offset + line * kLine + v % kPerStrip * sizeof(Words);
      }
#pragma GCC unroll 16
      for (int s = 0; s < kStrips; s++) __builtin_prefetch(ahead + (line * kStrips + s) * kLine, 0, 2);
      // The next chunk's inputs lie too far away for the processor to guess. Worth 10% at 512 rows.
      if (kRows > 2) __builtin_prefetch(inputs + x.chunk_stride + line * kStrip);
      multiply_line<Weight>(inputs + line * (kStrip / kLines), lines, sums);
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) store(out.data + r * out.stride + v * kLanes, sums[r][v]);
  }
}

// multiply_tile for every shape up to the largest.
template <class Weight>
struct TileTable {
  void (*shape[kTileRows][kTileStrips])(Staged<Weight>, const Panel&, Sums, Lookahead&);

  constexpr TileTable() { fill<0>(); }

  template <int kIndex>
  constexpr void fill() {
    constexpr int kRow = kIndex / kTileStrips, kColumn = kIndex % kTileStrips;
    shape[kRow][kColumn] = multiply_tile<Weight, kRow + 1, kColumn + 1>;
    if constexpr (kIndex + 1 < kTileRows * kTileStrips) fill<kIndex + 1>();
  }
};

// out = x times the panel, for any number of rows.
template <class Weight>
LORIKEET_INLINE void multiply(Staged<Weight> x, int rows, const Panel& panel, Sums out,
                              Lookahead& lookahead) {
  static constexpr TileTable<Weight> kTiles;
  // Tiles of even height, since a short last one would run at a fraction of the speed.
  for (int tiles = ceil_div(rows, kTileRows); tiles > 0; tiles--) {
    int height = tiles == 1 ? rows : ceil_div(rows, tiles);
    kTiles.shape[height - 1][panel.strips - 1](x, panel, out, lookahead);
    x = x.from(height);
    out.data += height * out.stride;
    rows -= height;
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
  return {{}, lesser(kTileStrips, strips), kOffsets.of_chunk, lesser(kPanelChunks, chunks - first_chunk)};
}

}  // namespace lorikeet::LORIKEET_ISA
