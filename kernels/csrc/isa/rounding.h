// Turns a row of inputs into what the integer tiles read: scaled, ordered, rotated, and rounded to 8 bits.
#pragma once

#include "integer.h"

#ifdef LORIKEET_AMX
#include "amx_integer.h"
#endif

namespace lorikeet::LORIKEET_ISA {

// Multiplies by Sylvester's Hadamard matrix, made orthonormal. It spreads an outlier over its neighbours,
// which would otherwise be left with few levels.
template <int kSize = kRotation>
LORIKEET_INLINE void rotate(float* values) {
  constexpr int kVectors = kSize / kLanes;
  Floats vectors[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; v++) {
    vectors[v] = load(values + v * kLanes) * (1 / __builtin_sqrtf(kSize));
#pragma GCC unroll 4
    for (int distance = 1; distance < kLanes; distance *= 2) {
      Floats signs = (lane_numbers() & distance) != 0 ? splat(-1) : splat(1);
      vectors[v] = fma(vectors[v], signs, swapped(vectors[v], distance));
    }
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) {
      if (v & distance) continue;
      Floats low = vectors[v], high = vectors[v + distance];
      vectors[v] = low + high, vectors[v + distance] = low - high;
    }
  }
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; v++) store(values + v * kLanes, vectors[v]);
}

LORIKEET_INLINE void store_levels(int8_t* to, Ints levels) {
#ifdef LORIKEET_AVX2_ONLY
  __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(levels)), _mm256_extracti128_si256(__m256i(levels), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#elif defined(__AVX512F__)
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, __m512i(levels));  // GCC would narrow lane by lane
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(levels, Bytes));
#endif
}

#ifdef LORIKEET_SATURATING_PAIRS
// Moves the second level of each pair that could saturate to the list after the levels. About 2 in 100 do.
LORIKEET_INLINE void set_aside_large_pairs(int8_t* levels, int count) {
  using Shorts = int16_t __attribute__((vector_size(kCodeBlock)));
  using Quads = uint32_t __attribute__((vector_size(kCodeBlock)));
  auto left = reinterpret_cast<Leftover*>(levels + count);
  for (int first = 0; first < count; first += kCodeBlock) {
    Quads words = load<Quads>(levels + first);
    Shorts sums = Shorts(_mm256_maddubs_epi16(_mm256_set1_epi8(1), __m256i(words)));
    Quads moved = words & Quads((sums > kLargestPair) | (sums < -kLargestPair)) & 0xff00ff00;
    store(levels + first, words ^ moved);
    for (unsigned lanes = _mm256_movemask_ps(__m256(moved != 0)); lanes; lanes &= lanes - 1, left++) {
      int lane = __builtin_ctz(lanes);
      left->line = 1 + first / 4 + lane;
      store(left->levels, moved[lane]);
    }
  }
  left->line = 0;
}
#endif

// The largest value gets the level 127. One that isn't finite makes the scale NaN, which fails the request.
LORIKEET_INLINE Rounding round_to_levels(const float* values, int count, int8_t* levels) {
  constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  // Magnitudes are compared by their bits, in which NaN is above infinity.
  Ints largest = Ints(splat(1e-30f)), total{};
  for (int i = 0; i < count; i += kLanes) {
    Ints magnitudes = load<Ints>(values + i) & 0x7fffffff;
    largest = magnitudes > largest ? magnitudes : largest;
  }
  float most = max_of(Floats(largest < Ints(splat(kInfinity)) ? largest : Ints(splat(kInfinity))));
  float inverse = 127 / most;
  for (int i = 0; i < count; i += kLanes) {
    Words rounded = Words(load(values + i) * inverse + kRounder) - Words(splat(kRounder));
    store_levels(levels + i, Ints(rounded));
    total = Ints(Words(total) + rounded);
  }
  if (most == kInfinity) return {__builtin_nanf(""), 0};
  return {most / 127, sum_of(as_floats(total))};
}

// `values` has the row, and room for the quantization's inputs after it.
LORIKEET_INLINE void round_row(float* values, int width, const Quantization& quantization, char* out) {
  for (int i = 0; quantization.input_scales && i < width; i += kLanes)
    store(values + i, load(values + i) * load(quantization.input_scales + i));
  if (quantization.order) {
    float* ordered = values + padded(width);
    for (int i = 0; i < quantization.padded_features; i++)
      ordered[i] = quantization.order[i] < 0 ? 0 : values[quantization.order[i]];
    values = ordered;
  } else {
    for (int i = width; i < quantization.padded_features; i++) values[i] = 0;
  }
  for (int i = 0; quantization.rotated && i < quantization.padded_features; i += kRotation)
    rotate(values + i);
  if (quantization.bits == 8) {
    auto levels = reinterpret_cast<int8_t*>(out + kLine);
    store(out, round_to_levels(values, quantization.padded_features, levels));
#ifdef LORIKEET_SATURATING_PAIRS
    set_aside_large_pairs(levels, quantization.padded_features);
#endif
    return;
  }
  auto levels = reinterpret_cast<int8_t*>(out);
  auto roundings = reinterpret_cast<Rounding*>(out + quantization.padded_features);
  int count = rounded_together(quantization), block = nibble_block(count);
  for (int i = 0; i < quantization.padded_features; i += count) {
    Rounding rounding = count == kRotation ? round_to_levels(values + i, kRotation, levels + i)
                                           : round_to_levels(values + i, kCodeBlock, levels + i);
    if (block < count) {  // two blocks share the scale
      int total = 0;
      for (int j = 0; j < kCodeBlock; j++) total += levels[i + j];
      *roundings++ = {rounding.scale, float(total)};
      rounding.total -= total;
    }
    *roundings++ = rounding;
  }
}

}  // namespace lorikeet::LORIKEET_ISA
