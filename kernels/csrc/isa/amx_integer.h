// The products with quantised weights on AMX. Their bits are those of integer.h's tiles, which are faster for
// a few rows.
#pragma once

#include "amx.h"
#include "integer.h"

namespace lorikeet::LORIKEET_ISA {

constexpr int kFewestNibbleRows = 14;  // measured on Emerald Rapids

inline void multiply(ByteRows x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  if (rows < kFewestByteRows) return multiply<ByteRows>(x, rows, panel, out, prefetcher);
  int depth = x.inputs % kLine ? kCodeBlock : kLine;
  multiply_on_amx<uint8_t>({x.inputs / depth, depth, x.data + kLine, x.stride, size_t(depth), kLine}, rows,
                           panel, {out.data, out.stride, false}, prefetcher);
  scale_byte_sums(x, rows, panel.strip, panel.strips, out);
}

// Some blocks of a strip of 4-bit codes, as signed bytes with the zero points taken off.
template <int kBlock>
struct UnpackedNibbles {
  static constexpr int kBlocks = 1024 / kBlock, kLines = kBlock / 4;
  Words lines[kBlocks][kLines];
  Floats scales[kBlocks];

  LORIKEET_INLINE void fill(const char* strip, int group, int first_block, int blocks,
                            Prefetcher& prefetcher) {
    using Bytes = uint8_t __attribute__((vector_size(kLine)));
    constexpr int kBlockBytes = kLines / 2 * kLine;
    int per_group = group / kBlock, within = first_block % per_group;
    const char* start = strip + size_t(first_block / per_group) * (kLine + per_group * kBlockBytes);
    for (int block = 0; block < blocks; block++) {
      Words words = load<Words>(start);
      Bytes zeros = Bytes(Words(zeros_of(words)) * 0x01010101);
      scales[block] = scales_of(words);
      const char* codes = start + kLine + within * kBlockBytes;
#pragma GCC unroll 16
      for (int line = 0; line < kLines; line++)
        lines[block][line] =
            Words(Bytes(load<Words>(codes + line / 2 * kLine) >> line % 2 * 4 & 0x0f0f0f0f) - zeros);
      prefetcher.advance(kBlockBytes + kLine);
      if (++within == per_group) within = 0, start += kLine + per_group * kBlockBytes;
    }
  }
};

// Each block has its own scales, so its sums must leave the registers. One block's are scaled while the next
// blocks are multiplied.
template <int kBlock>
void add_nibble_blocks(NibbleRows x, int rows, const UnpackedNibbles<kBlock>& weights, int first_block,
                       int blocks, Sums out) {
  constexpr int kLag = 3;
  Ints products[4][kAmxRows];
  Floats sums[kAmxRows];
#pragma GCC unroll 16
  for (int r = 0; r < kAmxRows; r++) sums[r] = out.accumulate && r < rows ? load(out.at(r, 0)) : Floats{};
  for (int first = 0; first < blocks + kLag; first += 4) {
    for_each_register<4>([&](auto tile) LORIKEET_LAMBDA {
      constexpr int kTile = tile.number, kBefore = (kTile + 3) % 4;
      int block = first + kTile, ready = block - kLag;
      if (block < blocks) {
        tile_zero<kTile>();
        tile_load<4 + kTile % 2>(x.data + (first_block + block) * kBlock, x.stride);
        tile_load<6 + kTile % 2>(weights.lines[block], kLine);
        tile_multiply<int8_t, kTile, 4 + kTile % 2, 6 + kTile % 2>();
      }
      if (block > 0 && block <= blocks) tile_store<kBefore>(products[kBefore], kLine);
      if (ready < 0 || ready >= blocks) return;
      Floats scales = weights.scales[ready];
      const char* rounding = x.data + x.inputs + (first_block + ready) * sizeof(Rounding);
#pragma GCC unroll 16
      for (int r = 0; r < kAmxRows; r++, rounding += x.stride) {
        if (r == rows) break;
        accumulate(sums[r], as_floats(products[(kTile + 4 - kLag) % 4][r]), scales * load<float>(rounding));
      }
    });
  }
#pragma GCC unroll 16
  for (int r = 0; r < kAmxRows; r++) {
    if (r < rows) store(out.at(r, 0), sums[r]);
  }
}

template <int kBlock>
void multiply_nibbles(NibbleRows x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  UnpackedNibbles<kBlock> weights;
  for (int s = 0; s < panel.strips; s++) {
    for (int first = 0, end = x.inputs / kBlock; first < end; first += weights.kBlocks) {
      int blocks = lesser(weights.kBlocks, end - first);
      weights.fill(panel.strip[s], x.group, first, blocks, prefetcher);
      for (int row = 0; row < rows; row += kAmxRows) {
        int height = lesser(kAmxRows, rows - row);
        shape_tiles(height, kBlock);
        add_nibble_blocks(x.from(row), height, weights, first, blocks,
                          {out.at(row, s), out.stride, first > 0});
      }
    }
  }
}

inline void multiply(NibbleRows x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  if (rows < kFewestNibbleRows) return multiply<NibbleRows>(x, rows, panel, out, prefetcher);
  if (nibble_block(x.together) == kRotation)
    return multiply_nibbles<kRotation>(x, rows, panel, out, prefetcher);
  multiply_nibbles<kCodeBlock>(x, rows, panel, out, prefetcher);
}

}  // namespace lorikeet::LORIKEET_ISA
