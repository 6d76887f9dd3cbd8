// The product with an adapter's A or B, which holds the model's type or int8.
//
// int8 values are exact in bfloat16. So they are widened and multiplied like any weights, and their scales
// join the adapter's own, after the shrink.
#pragma once

#include "product.h"

#ifdef LORIKEET_AMX
#include "amx_row.h"
#endif

namespace lorikeet::LORIKEET_ISA {

// Widens a piece at a time into the first cache, where several rows share it.
template <class Weight, int kJoined>
void int8_product(Staged<Weight, kJoined> x, int rows, StripRange range, Sums sums, Prefetcher& prefetcher) {
  constexpr int kChunks = 16 / sizeof(Weight);  // 4 KB of each strip
  alignas(kLine) char widened[kPanelStrips * kChunks * kChunkBytes<Weight>];
  for (int first = 0, all = range.matrix->chunks(); first < all; first += kChunks) {
    int chunks = lesser(kChunks, all - first);
    char* out = widened;
    for (int s = 0; s < range.strips; s++) {
      const char* line = range.matrix->at(range.strip + s, first);
      prefetcher.advance(chunks * kChunkBytes<int8_t>);
      for (const char* end = line + chunks * kChunkBytes<int8_t>; line < end; line += kLine) {
#pragma GCC unroll 4
        for (size_t part = 0; part < sizeof(Weight); part++, out += kLine) {
          for (size_t at = 0; at < kLine; at += sizeof(Words)) {
            Words codes = load<Words>(line + at);
            store(out + at, sizeof(Weight) == 2 ? pairs_in<int8_t>(codes, part)
                                                : Words(weights_in<int8_t>(codes, part)));
          }
        }
      }
    }
    Panel panel = contiguous_panel<Weight>(range.strips, 0, chunks);
    for (int s = 0; s < panel.strips; s++) panel.strip[s] = widened + s * chunks * kChunkBytes<Weight>;
    Prefetcher none;
    multiply(x.from(0, first), rows, panel, sums, none);
    sums.accumulate = true;
  }
}

// The caller holds a FlushedDenormals.
template <class Weight, int kJoined>
LORIKEET_INLINE void low_rank_product(Staged<Weight, kJoined> x, int rows, StripRange range, Sums sums,
                                      Prefetcher& prefetcher) {
  bool is_int8 = range.matrix->dtype == Dtype::int8;
  if (rows == 1) {
    const char* weights = range.matrix->at(range.strip);
    int chunks = range.matrix->chunks();
    if constexpr (kOnAmx<Weight>) {
      if (is_int8) return multiply_row<int8_t>(x, weights, range.strips, chunks, sums);
      return multiply_row<Weight>(x, weights, range.strips, chunks, sums);
    } else if (sums.accumulate && range.strips == kPanelStrips) {
      if (is_int8) return add_row_product<int8_t>(x, weights, chunks, sums.data);
      return add_row_product<Weight>(x, weights, chunks, sums.data);
    }
  }
  if (is_int8) return int8_product(x, rows, range, sums, prefetcher);
  product(x, rows, range, sums, prefetcher, [](int) {});
}

}  // namespace lorikeet::LORIKEET_ISA
