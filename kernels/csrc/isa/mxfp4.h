// The product with MXFP4 weights. They are decoded a piece at a time into the first cache, and multiplied
// there like any floats. Every MXFP4 value is a bfloat16, so nothing is rounded. See layout.h for the format.
#pragma once

#include "product.h"

namespace lorikeet::LORIKEET_ISA {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// The bfloat16 for the code in the lowest 4 bits of each lane. `half` is the bfloat16 for half the scale.
LORIKEET_INLINE Shorts decode_mxfp4(Shorts codes, Shorts half) {
#ifdef __AVX512BW__
  static constexpr uint16_t kSteps[] = {0, 0, 0x80, 0xc0, 0x100, 0x140, 0x180, 0x1c0};
  __m512i steps = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(kSteps));
  __m512i signed_steps = _mm512_mask_or_epi32(steps, 0xf0f0, steps, _mm512_set1_epi16(-0x8000));
  return Shorts(_mm512_maskz_add_epi16(_mm512_test_epi16_mask(__m512i(codes), _mm512_set1_epi16(7)),
                                       _mm512_permutexvar_epi16(__m512i(codes), signed_steps),
                                       __m512i(half)));
#else
  Shorts magnitudes = codes & 7, steps = (magnitudes & ~Shorts(magnitudes == 1)) << 6;
  return ((half + steps) & ~Shorts(magnitudes == 0)) | (codes & 8) << 12;
#endif
}

// Decodes one block of a strip into two chunks.
template <class Weight>
LORIKEET_INLINE void decode_block(const char* block, const char* scale_bytes, char* out) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  for (int v = 0; v < kPerStrip; v++) {
#ifdef __AVX512F__
    Words scales = Words(
        _mm512_maskz_cvtepu8_epi32(0xffff, __m128i(load<Bytes>(scale_bytes))));  // GCC would widen in pieces
#else
    Words scales = __builtin_convertvector(load<Bytes>(scale_bytes + v * kLanes), Words);
#endif
    Shorts half = (Shorts(scales | scales << 16) - 1) << 7;
#pragma GCC unroll 16
    for (int pair = 0; pair < kCodeBlock / 2; pair++) {
      Shorts codes = load<Shorts>(block + pair / 4 * kLine + v * sizeof(Shorts)) >> pair % 4 * 4;
      Words weights = Words(decode_mxfp4(codes, half));
      char* line = out + pair * sizeof(Weight) / 2 * kLine + v * sizeof(Words);
      if (sizeof(Weight) == 2) {
        store(line, weights);
      } else {
        store(line, low_halves(weights)), store(line + kLine, high_halves(weights));
      }
    }
  }
}

// The prefetcher takes each block's decoding for one more reading of its weights.
template <class Weight>
void mxfp4_product(StagedRows<Weight> x, int rows, StripRange range, Sums sums, Prefetcher& prefetcher) {
  constexpr int kBlocks = 8 / sizeof(Weight);  // 4 KB of each strip
  constexpr int kDecodedBytes = 2 * kChunkBytes<Weight>;
  alignas(kLine) char decoded[kPanelStrips * kBlocks * kDecodedBytes];
  for (int first = 0, all = range.matrix->blocks(); first < all; first += kBlocks) {
    int blocks = lesser(kBlocks, all - first);
    char* out = decoded;
    for (int s = 0; s < range.strips; s++) {
      const char *codes = range.matrix->at(range.strip + s), *scales = codes + all * kMxfp4BlockBytes;
      for (int i = first; i < first + blocks; i++, out += kDecodedBytes) {
        prefetcher.advance(kDecodedBytes);
        decode_block<Weight>(codes + i * kMxfp4BlockBytes, scales + i * kStrip, out);
      }
    }
    Matrix piece{decoded, range.matrix->dtype, range.strips * kStrip, blocks * kCodeBlock};
    product(x.from(0, 2 * first), rows, {&piece, 0, range.strips}, sums, prefetcher, [](int) {});
    sums.accumulate = true;
  }
}

}  // namespace lorikeet::LORIKEET_ISA
