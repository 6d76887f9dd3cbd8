// The tiles for quantised weights: integer dot products, scaled in float32. See Quantization in layout.h.
#pragma once

#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#define LORIKEET_SATURATING_PAIRS
#endif

#ifdef LORIKEET_SATURATING_PAIRS
// The product of bytes adds neighbours in 16 bits, which saturate if their inputs add up to more than this.
constexpr int kLargestPair = 128;

// sum += each lane's four products of a signed input and an unsigned code. In assembly for the same reason as
// `accumulate`.
LORIKEET_INLINE void dot_bytes(Ints& sum, Words inputs, Words codes) {
  static constexpr Words kOnes = Words{} + 0x00010001;
  Words product;
  asm volatile("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(inputs), "v"(codes), "m"(kOnes));
}

// Sums in halves, which hold the 16 products that a block of 4-bit codes gives each.
LORIKEET_INLINE void dot_nibbles(Ints& sum, Words inputs, Words codes) {
  Words product;
  asm volatile("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(inputs), "v"(codes));
}

LORIKEET_INLINE Ints nibble_total(Ints sum) {
#ifdef __AVX512F__
  return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
#else
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
#endif
}
#else
// sum += each lane's four products of a signed input and an unsigned code.
LORIKEET_INLINE void dot_bytes(Ints& sum, Words inputs, Words codes) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(codes));
#elif defined(__ARM_FEATURE_DOTPROD)
  sum = Ints(vdotq_s32(int32x4_t(sum), int8x16_t(inputs), int8x16_t(codes)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += (Ints(inputs << (24 - shift)) >> 24) * Ints(codes >> shift & 255);
#endif
}

LORIKEET_INLINE void dot_nibbles(Ints& sum, Words inputs, Words codes) { dot_bytes(sum, inputs, codes); }
LORIKEET_INLINE Ints nibble_total(Ints sum) { return sum; }
#endif

constexpr int kFewestByteRows = 6;  // from here on AMX beats the vector tiles, on Emerald Rapids

// Arm's product takes signed bytes on both sides, so there 8-bit codes have this taken off.
#ifdef __ARM_FEATURE_DOTPROD
constexpr int kCodeOffset = 128;
#else
constexpr int kCodeOffset = 0;
#endif

// Inputs rounded to integers: they are `scale` times their levels.
struct Rounding {
  float scale;
  float total;  // of the levels
};

// Levels that were taken out of a row so that none of its pairs saturates, and are multiplied afterwards.
struct Leftover {
  uint32_t line;  // of the strip, whose codes start at 1; 0 ends the list
  int8_t levels[4];
};

// A row is a line with its Rounding, then its levels, then its Leftovers if pairs can saturate.
struct ByteRows {
  const char* data;
  size_t stride;
  int inputs;

  LORIKEET_INLINE ByteRows from(int row) const { return {data + row * stride, stride, inputs}; }
  LORIKEET_INLINE const Leftover* leftovers() const {
    return reinterpret_cast<const Leftover*>(data + kLine + inputs);
  }
};

// At 4 bits, this many inputs share a scale. Those of one rotation are of similar size.
LORIKEET_INLINE int rounded_together(const Quantization& quantization) {
  return quantization.rotated && quantization.group % kRotation == 0 ? kRotation : kCodeBlock;
}

// Of `together` such inputs, the block whose products are summed as integers before they are scaled.
LORIKEET_INLINE int nibble_block([[maybe_unused]] int together) {
#ifdef LORIKEET_SATURATING_PAIRS
  return kCodeBlock;  // dot_nibbles holds no more
#else
  return together;
#endif
}

// A row is its levels, then a Rounding for each block.
struct NibbleRows {
  const char* data;
  size_t stride;
  int inputs, group, together;

  LORIKEET_INLINE NibbleRows from(int row) const {
    return {data + row * stride, stride, inputs, group, together};
  }
};

LORIKEET_INLINE Words load_repeated(const void* word) { return load<uint32_t>(word) + Words{}; }
LORIKEET_INLINE Floats scales_of(Words words) { return Floats(words & 0xffffff00); }
LORIKEET_INLINE Ints zeros_of(Words words) { return Ints(words & 255); }

// Turns the integers in `out` into floats.
LORIKEET_INLINE void scale_byte_sums(ByteRows x, int rows, const char* const* strips, int count, Sums out) {
  // A row at a time, since a prefill's sums don't fit in L1.
  for (int r = 0; r < rows; r++) {
    Rounding rounding = load<Rounding>(x.from(r).data);
    for (int v = 0; v < count * kPerStrip; v++) {
      Words words = load<Words>(vector_in(strips, 0, v));
      Ints sum = load<Ints>(out.at(r, v)) - (zeros_of(words) - kCodeOffset) * int(rounding.total);
      store(out.at(r, v), as_floats(sum) * (scales_of(words) * rounding.scale));
    }
  }
}

// The sum over all inputs is an exact integer, whatever its order.
template <int kRows, int kStrips>
void multiply_tile(ByteRows x, const Panel& panel, int strip, Sums out, Prefetcher& prefetcher) {
  constexpr int kLines = kCodeBlock / 4;
  const char* const* strips = panel.strip + strip;
  Ints sums[kRows][kStrips * kPerStrip] = {};
  auto codes_at = [&](size_t offset, int v) LORIKEET_LAMBDA {
    return load<Words>(vector_in(strips, offset, v)) ^ kCodeOffset * 0x01010101u;
  };
  const char* levels = x.data + kLine;
  for (size_t offset = kLine, end = kLine + size_t(x.inputs) * kStrip; offset < end;) {
    const char* ahead = prefetcher.take(kStrips * kLines * kLine, strips[0] + offset);
#pragma GCC unroll 1
    for (int line = 0; line < kLines; line++, offset += kLine, levels += 4) {
      prefetch_lines<kStrips>(ahead + line * kStrips * kLine);
      auto input = [&](int r) LORIKEET_LAMBDA { return load_repeated(levels + r * x.stride); };
      auto codes = [&](int v) LORIKEET_LAMBDA { return codes_at(offset, v); };
      outer_product(sums, input, codes,
                    [](Ints& sum, Words a, Words b) LORIKEET_LAMBDA { dot_bytes(sum, a, b); });
    }
  }
#ifdef LORIKEET_SATURATING_PAIRS
#pragma GCC unroll 16
  for (int r = 0; r < kRows; r++) {
    for (const Leftover* left = x.from(r).leftovers(); left->line; left++) {
      Words inputs = load_repeated(left->levels);
#pragma GCC unroll 16
      for (int v = 0; v < kStrips * kPerStrip; v++)
        dot_bytes(sums[r][v], inputs, codes_at(left->line * kLine, v));
    }
  }
#endif
  for_each_sum(sums, [&](int r, int v) LORIKEET_LAMBDA { store(out.at(r, v), sums[r][v]); });
  scale_byte_sums(x, kRows, strips, kStrips, out);
}

// Blocks are summed in their order. The registers hold one block's integers, so the floats stay in `out`.
template <int kRows, int kStrips>
void multiply_tile(NibbleRows x, const Panel& panel, int strip, Sums out, Prefetcher& prefetcher) {
  constexpr int kVectors = kStrips * kPerStrip;
  // A decode's tile has too few sums to hide the dot product's latency or the loop's overhead. So it keeps
  // separate sums for low and high nibbles, and unrolls.
  constexpr bool kIsSmall = kRows <= 2 && kStrips == 1;
  constexpr int kLines = kIsSmall ? kCodeBlock / 8 : 1;
  int block = nibble_block(x.together);
  const char* const* strips = panel.strip + strip;
  for (int r = 0; r < kRows; r++) __builtin_memset(out.at(r, 0), 0, kVectors * sizeof(Floats));
  const char *levels = x.data, *roundings = x.data + x.inputs;
  size_t offset = 0;
  for (int first = 0; first < x.inputs; first += x.group) {
    size_t words_at = offset;
    const char* ahead = prefetcher.take(kStrips * (kLine + x.group * kStrip / 2), strips[0] + offset);
    prefetch_lines<kStrips>(ahead);
    offset += kLine;
    for (int i = 0; i < x.group; i += block, roundings += sizeof(Rounding)) {
      Ints sums[1 + kIsSmall][kRows][kVectors] = {};
#pragma GCC unroll 1
      for (int done = 0; done < block / 8; done += kLines) {
#pragma GCC unroll 4
        for (int line = 0; line < kLines; line++, offset += kLine, levels += 8) {
          prefetch_lines<kStrips>(ahead += kStrips * kLine);
          if (kIsSmall && kHasAmx) prefetch_lines<1, Cache::first>(strips[0] + offset + kNearLead);
#pragma GCC unroll 2
          for (int half = 0; half < 2; half++) {
            auto input = [&](int r)
                             LORIKEET_LAMBDA { return load_repeated(levels + r * x.stride + 4 * half); };
            auto codes = [&](int v) LORIKEET_LAMBDA {
              return masked<0x0f0f0f0f>(load_anew(vector_in(strips, offset, v)) >> 4 * half);
            };
            outer_product(sums[half * kIsSmall], input, codes,
                          [](Ints& sum, Words a, Words b) LORIKEET_LAMBDA { dot_nibbles(sum, a, b); });
          }
        }
      }
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; v++) {
        Words words = load<Words>(vector_in(strips, words_at, v));
        Floats scales = scales_of(words), minus_zeros = as_floats(-zeros_of(words));
#pragma GCC unroll 16
        for (int r = 0; r < kRows; r++) {
          const Rounding& rounding = *reinterpret_cast<const Rounding*>(roundings + r * x.stride);
          Ints total = nibble_total(sums[0][r][v]);
          if constexpr (kIsSmall) total += nibble_total(sums[1][r][v]);
          Floats sum = fma(minus_zeros, splat(rounding.total), as_floats(total));  // exact
          store(out.at(r, v), fma(sum, scales * rounding.scale, load(out.at(r, v))));
        }
      }
    }
  }
}

}  // namespace lorikeet::LORIKEET_ISA
