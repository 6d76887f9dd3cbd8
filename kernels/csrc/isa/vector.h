// The few vector primitives that the kernels are written in, for the instruction set being compiled.
//
// Contraction is off in this build, so a multiply-add is fused where it says `fma` and nowhere else.
// Otherwise two tile shapes could round differently, and an answer would depend on its batch.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../layout.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define LORIKEET_AVX2_ONLY
#endif

namespace lorikeet::LORIKEET_ISA {

// A tile's sums fill the registers that its weights and one broadcast input leave. With fewer rows it grows
// wider, up to a panel, since a single row's few sums would each wait for their last addition.
#if defined(LORIKEET_AMX)
constexpr int kLanes = 16, kTileRows = 6, kTileStrips = 4, kPanelStrips = 4;
#elif defined(LORIKEET_BF16_DOT)
constexpr int kLanes = 16, kTileRows = 8, kTileStrips = 3, kPanelStrips = 3;
#elif defined(__AVX512F__) || defined(LORIKEET_EMULATED)
// Widening bfloat16 competes with the multiply-adds for ports; more rows mean less of it.
constexpr int kLanes = 16, kTileRows = 12, kTileStrips = 2, kPanelStrips = 2;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileStrips = 1, kPanelStrips = 4;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 5, kTileStrips = 1, kPanelStrips = 4;
#else
constexpr int kLanes = 4, kTileRows = 2, kTileStrips = 1, kPanelStrips = 2;
#endif

#ifdef LORIKEET_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class Vector = Floats>
LORIKEET_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
LORIKEET_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

LORIKEET_INLINE Floats splat(float value) { return value - Floats{}; }

LORIKEET_INLINE Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

LORIKEET_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// The vector at row[first], with zeros from `width` on. Rows are padded, so the read is in bounds.
LORIKEET_INLINE Floats load_masked(const float* row, int first, int width) {
  return lane_numbers() < width - first ? load(row + first) : Floats{};
}

LORIKEET_INLINE Floats fma(Floats a, Floats b, Floats sum) {
#if defined(LORIKEET_EMULATED)
  for (int lane = 0; lane < kLanes; lane++) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
#elif defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// sum = fma(a, b, sum), in the same register. Left to itself, GCC moves a tile's sums from register to
// register until one spills, which halved the speed with AVX2.
LORIKEET_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#ifdef __AVX2__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

LORIKEET_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <class Combine>
LORIKEET_INLINE float reduce(Floats vector, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  store(quads, vector);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) quads[i] = combine(quads[i], quads[i + half]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

LORIKEET_INLINE float sum_of(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

LORIKEET_INLINE float max_of(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x within 2 ulp, and exactly 1 at 0. Below e^-64 it is 0, which keeps slow denormals out of the sums.
LORIKEET_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  x = x > 88 ? splat(88) : x;
  Floats shifted = fma(x, splat(1.44269504f), splat(kRounder));
  Floats power = shifted - kRounder;
  // ln 2 in two parts, of which the first times `power` is exact.
  Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x < -64 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// `exp` stops growing at 88, and dividing by that would let a huge x through.
LORIKEET_INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (of < -88 ? splat(kInfinity) : 1 + exp(-of));
}

// limit * tanh(x / limit)
LORIKEET_INLINE Floats capped(Floats x, float limit) {
  return times_sigmoid(splat(2 * limit), x * (2 / limit)) - limit;
}

// The two bfloat16 values of each lane, widened.
LORIKEET_INLINE Floats low_halves(Words pairs) { return Floats(pairs << 16); }
LORIKEET_INLINE Floats high_halves(Words pairs) { return Floats(pairs & 0xffff0000); }

// For weights that are unpacked in two turns. Keeping them from one to the next would spill a tile's sums.
LORIKEET_INLINE Words load_anew(const char* aligned) {
#ifdef LORIKEET_AVX2_ONLY
  return *reinterpret_cast<const volatile Words*>(aligned);
#else
  return load<Words>(aligned);
#endif
}

// words & kBits. With AVX2 a tile has no register to spare for keeping the mask.
template <uint32_t kBits>
LORIKEET_INLINE Words masked(Words words) {
#ifdef LORIKEET_AVX2_ONLY
  static constexpr Words kMask = Words{} + kBits;
  asm volatile("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return words;
#else
  return words & kBits;
#endif
}

// The weights for one of the inputs that share each lane.
template <class Stored>
LORIKEET_INLINE Floats weights_in(Words words, int input) {
  if (sizeof(Stored) == 4) return Floats(words);
  if (sizeof(Stored) == 2) return input ? Floats(masked<0xffff0000>(words)) : low_halves(words);
  return as_floats(Ints(words << (24 - 8 * input)) >> 24);
}

// The same for a pair of inputs, in bfloat16.
template <class Stored>
LORIKEET_INLINE Words pairs_in(Words words, int pair) {
  if (sizeof(Stored) == 2) return words;
  return Words(weights_in<Stored>(words, 2 * pair)) >> 16 | Words(weights_in<Stored>(words, 2 * pair + 1));
}

// Each lane's neighbour at a distance that is a power of two.
LORIKEET_INLINE Floats swapped(Floats vector, int distance) {
#ifdef __clang__
  Floats result;
  for (int lane = 0; lane < kLanes; lane++) result[lane] = vector[lane ^ distance];
  return result;
#else
  return __builtin_shuffle(vector, lane_numbers() ^ distance);
#endif
}

LORIKEET_INLINE float widen(float value) { return value; }
LORIKEET_INLINE float widen(Bf16 value) { return __builtin_bit_cast(float, uint32_t{value.bits} << 16); }

// Stores kLanes values in the type of `to`. Rounding is to the nearest, ties to even; NaN stays NaN.
LORIKEET_INLINE void store_rounded(float* to, Floats values) { store(to, values); }
LORIKEET_INLINE void store_rounded(Bf16* to, Floats values) {
#ifdef __AVX512BF16__
  store(to, _mm512_cvtneps_pbh(values));  // flushes denormals, as the product that reads them would
#else
  Words bits = Words(values);
  Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  store(to, __builtin_convertvector(rounded >> 16, Halves));
#endif
}

// The same for two vectors in a row.
template <class Number>
LORIKEET_INLINE void store_rounded(Number* to, Floats first, Floats second) {
#ifdef __AVX512BF16__
  if constexpr (sizeof(Number) == 2) return store(to, _mm512_cvtne2ps_pbh(second, first));
#endif
  store_rounded(to, first), store_rounded(to + kLanes, second);
}

// Input<Weight> is the type in which activations meet weights. Without a bfloat16 dot product there is
// nothing to gain from rounding them.
#ifdef LORIKEET_BF16_DOT
template <class Weight>
using Input = Weight;

LORIKEET_INLINE Floats dot_pairs(Words a, Words b, Floats sum) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else
  // The checked build's stand-in, so that this variant is also tested where the instruction is missing.
  return fma(low_halves(a), low_halves(b), fma(high_halves(a), high_halves(b), sum));
#endif
}
#else
template <class Weight>
using Input = float;
#endif

}  // namespace lorikeet::LORIKEET_ISA
