// The products with quantised weights on AMX. Their bits are those of integer.h's tiles, which are faster for
// a few rows.
#pragma once

#include "amx.h"
#include "integer.h"

namespace lorikeet::LORIKEET_ISA {

constexpr int kFewestByteRows = 3, kFewestNibbleRows = 5;

inline void multiply(ByteRows x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  if (rows < kFewestByteRows) return multiply<ByteRows>(x, rows, panel, out, prefetcher);
  int depth = x.inputs % kLine ? kCodeBlock : kLine;
  auto inputs = [x, depth](int step) { return x.data + kLine + step * depth; };
  auto offset = [depth](int step) { return kLine + size_t(step) * depth * kStrip; };
  multiply_on_amx<uint8_t>(
      Steps<decltype(inputs), decltype(offset)>{x.inputs / depth, depth, x.stride, inputs, offset}, rows,
      panel, {out.data, out.stride, false}, prefetcher);
  scale_byte_sums(x, rows, panel.strip, panel.strips, out);
}

// Some blocks of a strip of 4-bit codes, as signed bytes with the zero points taken off.
struct UnpackedNibbles {
  static constexpr int kBlocks = 32, kLines = kCodeBlock / 4;
  Words lines[kBlocks][kLines];
  Floats scales[kBlocks];

  LORIKEET_INLINE void fill(const char* strip, int group, int first_block, int blocks,
                            Prefetcher& prefetcher) {
    using Bytes = uint8_t __attribute__((vector_size(kLine)));
    constexpr int kBlockBytes = kLines / 2 * kLine;
    int per_group = group / kCodeBlock, within = first_block % per_group;
    const char* start = strip + size_t(first_block / per_group) * (kLine + per_group * kBlockBytes);
    for (int block = 0; block < blocks; block++) {
      Words words = load<Words>(start);
      Bytes zeros = Bytes(Words(zeros_of(words)) * 0x01010101);
      scales[block] = scales_of(words);
#pragma GCC unroll 8
      for (int line = 0; line < kLines; line++) {
        Words codes = load<Words>(start + kLine + within * kBlockBytes + line / 2 * kLine) >> line % 2 * 4;
        lines[block][line] = Words(Bytes(codes & 0x0f0f0f0f) - zeros);
      }
      prefetcher.advance(kBlockBytes + kLine / per_group);
      if (++within == per_group) within = 0, start += kLine + per_group * kBlockBytes;
    }
  }
};

// Each block has its own scale, so its sums must leave the registers. One block's are scaled while the next
// blocks are multiplied.
template <int kRows>
void add_nibble_blocks(const char* x, size_t stride, int rows, const UnpackedNibbles& weights, int blocks,
                       Sums out) {
  constexpr int kLag = 3;
  Ints products[4][kAmxRows];
  Floats sums[kRows];
  const char* inputs[kRows];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
    sums[r] = out.accumulate ? load(out.at(lesser(r, rows - 1), 0)) : Floats{};
    inputs[r] = x + lesser(r, rows - 1) * stride;
  }
  if (rows < kRows) __builtin_memset(products, 0, sizeof products);
  for (int first = 0; first < blocks + kLag; first += 4) {
    for_each_register<4>([&](auto tile) LORIKEET_LAMBDA {
      constexpr int kTile = tile.number, kBefore = (kTile + 3) % 4;
      int block = first + kTile, ready = block - kLag;
      if (block < blocks) {
        tile_zero<kTile>();
        tile_load<4 + kTile % 2>(x + block * sizeof(NibbleBlock), stride);
        tile_load<6 + kTile % 2>(weights.lines[block], kLine);
        tile_multiply<int8_t, kTile, 4 + kTile % 2, 6 + kTile % 2>();
      }
      if (block > 0 && block <= blocks) tile_store<kBefore>(products[kBefore], kLine);
      if (ready < 0 || ready >= blocks) return;
      Floats scales = weights.scales[ready];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; r++) {
        float scale = reinterpret_cast<const NibbleBlock*>(inputs[r])[ready].rounding.scale;
        sums[r] = fma(as_floats(products[(kTile + 4 - kLag) % 4][r]), scales * scale, sums[r]);
      }
    });
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
    if (r < rows) store(out.at(r, 0), sums[r]);
  }
}

inline void multiply(NibbleRows x, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  if (rows < kFewestNibbleRows) return multiply<NibbleRows>(x, rows, panel, out, prefetcher);
  UnpackedNibbles weights;
  for (int s = 0; s < panel.strips; s++) {
    for (int first = 0, end = x.inputs / kCodeBlock; first < end; first += weights.kBlocks) {
      int blocks = lesser(weights.kBlocks, end - first);
      weights.fill(panel.strip[s], x.group, first, blocks, prefetcher);
      for (int row = 0; row < rows; row += kAmxRows) {
        int height = lesser(kAmxRows, rows - row);
        shape_tiles(height, kCodeBlock);
        auto add = height > kAmxRows / 2 ? add_nibble_blocks<kAmxRows> : add_nibble_blocks<kAmxRows / 2>;
        add(x.from(row).data + first * sizeof(NibbleBlock), x.stride, height, weights, blocks,
            {out.at(row, s), out.stride, first > 0});
      }
    }
  }
}

}  // namespace lorikeet::LORIKEET_ISA
