// Turns a row of inputs into what the integer tiles read: ordered, rotated, and rounded to 8 bits.
#pragma once

#include "integer.h"

namespace lorikeet::LORIKEET_ISA {

// Multiplies by Sylvester's Hadamard matrix, made orthonormal. It spreads an outlier over its neighbours,
// which would otherwise be left with few levels.
LORIKEET_INLINE void rotate(float* values) {
  constexpr int kVectors = kRotation / kLanes;
  Floats vectors[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; v++) {
    vectors[v] = load(values + v * kLanes) * 0.125f;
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
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(levels, Bytes));
#endif
}

#ifdef LORIKEET_AVX2_ONLY
LORIKEET_INLINE void store_levels(int16_t* to, Ints levels) {
  __m256i paired = _mm256_shuffle_epi32(__m256i(levels), 0b11'01'10'00);
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(paired), _mm256_extracti128_si256(paired, 1)));
}
#endif

// The largest value gets the level 127. One that isn't finite makes the scale NaN, which fails the request.
template <class To>
LORIKEET_INLINE Rounding round_to_levels(const float* values, int count, To* levels) {
  constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  Floats largest = splat(1e-30f), spoiled{}, total{};
  for (int i = 0; i < count; i += kLanes) {
    largest = maximum(Floats(load<Words>(values + i) & 0x7fffffff), largest);
    spoiled += load(values + i) * 0;
  }
  float most = max_of(largest), inverse = 127 / most;
  for (int i = 0; i < count; i += kLanes) {
    Floats shifted = load(values + i) * inverse + kRounder;
    store_levels(levels + i, Ints(Words(shifted) - Words(splat(kRounder))));
    total += shifted - kRounder;
  }
  float scale = most / 127 + sum_of(spoiled);
  return {scale, scale == scale ? sum_of(total) : 0};
}

// `values` has the row, and room for the coding's inputs after it.
LORIKEET_INLINE void round_row(float* values, int width, const Coding& coding, char* out) {
  if (coding.order) {
    float* ordered = values + padded(width);
    for (int i = 0; i < coding.inputs; i++) ordered[i] = coding.order[i] < 0 ? 0 : values[coding.order[i]];
    values = ordered;
  } else {
    for (int i = width; i < coding.inputs; i++) values[i] = 0;
  }
  for (int i = 0; coding.rotated && i < coding.inputs; i += kRotation) rotate(values + i);
  if (coding.bits == 8)
    return store(out, round_to_levels(values, coding.inputs, reinterpret_cast<Level*>(out + kLine)));
  auto block = reinterpret_cast<NibbleBlock*>(out);
  for (int i = 0; i < coding.inputs; i += kCodeBlock, block++)
    block->rounding = round_to_levels(values + i, kCodeBlock, block->levels);
}

}  // namespace lorikeet::LORIKEET_ISA
