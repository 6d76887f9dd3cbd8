// The online softmax of attention. Scores are in base 2.
#pragma once

#include "../ops.h"
#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

constexpr float kLog2E = 1.44269504f;

// 2^x, as exactly as a weight of this type needs it. Below 2^-90 it is 0, which keeps slow denormals out.
template <class Weight>
LORIKEET_INLINE Floats power_of_two(Floats x) {
#ifdef __AVX512BF16__
  if constexpr (sizeof(Weight) == 2) {
    // A cubic fitted on [0, 1]. It errs by 9e-5, a fortieth of the rounding that follows.
    Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC),
           series = splat(0.0770684f);
    for (float coefficient : {0.2276435f, 0.6951171f, 1.f})
      series = fma(series, fraction, splat(coefficient));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-90), _CMP_NLT_UQ), series, x);
  }
#endif
  constexpr float kRounder = 12582912 + 127;  // adding 1.5 * 2^23 leaves the exponent's field in the low bits
  constexpr float kTaylor[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1};
  Floats shifted = x + kRounder, rest = x - (shifted - kRounder), series = splat(1.54035304e-4f);
  for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x < -90 ? Floats{} : series * Floats(Words(shifted) << 23);
}

LORIKEET_INLINE bool any_above(Floats values, float limit) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(values, splat(limit), _CMP_GT_OQ);
#elif defined(LORIKEET_AVX2_ONLY)
  return _mm256_movemask_ps(__m256(values > limit));
#else
  return max_of(values) > limit;
#endif
}

// One query row's state, in softmax_floats of memory: its weighted sum of values, its total weight lane by
// lane, and the score whose weight is 1.
class Softmax {
 public:
  // The first anchor is finite, so that a hidden key weighs 2^-inf and not 2^(-inf + inf).
  static constexpr float kNoKeys = -__FLT_MAX__;

  LORIKEET_INLINE Softmax(float* memory, int width) : sums_(memory), width_(width) {}

  LORIKEET_INLINE Softmax next() const { return {sums_ + width_ + softmax_floats(0), width_}; }

  LORIKEET_INLINE void clear() const {
    for (int i = 0; i <= width_; i += kLanes) store(sums_ + i, Floats{});
    anchor() = kNoKeys;
  }

  // Turns scores into weights. The caller adds their products with the values to the sums.
  template <class Weight, int kJoined>
  LORIKEET_INLINE void weigh(const float* scores, int count, Staged<Weight, kJoined> weights) const {
    // Finding the highest lane is slow, so the anchor moves only when a weight would pass 2^8.
    constexpr float kHeadroom = 8;
    Floats highest = splat(kNoKeys);
#pragma GCC unroll 8
    for (int i = 0; i < count; i += kLanes) highest = maximum(load(scores + i), highest);
    if (__builtin_expect(any_above(highest, anchor() + kHeadroom), false)) move_anchor(max_of(highest));
    Floats offset = splat(anchor()), sum = load(total());
    auto weight = [&](int i) LORIKEET_LAMBDA {
      Floats weights = power_of_two<Input<Weight>>(load(scores + i) - offset);
      sum += weights;
      return weights;
    };
#pragma GCC unroll 8
    for (int i = 0; i < count; i += kJoined * kLanes) {
      Floats first = weight(i);
      kJoined == 2 ? store_rounded(weights.at(0, i / kStrip), first, weight(i + kLanes))
                   : weights.put(0, i, first);
    }
    store(total(), sum);
  }

  // Takes in the state of later keys. Joining a state that has no keys changes nothing.
  LORIKEET_INLINE void join(Softmax later) const {
    if (later.anchor() > anchor()) move_anchor(later.anchor());
    Floats factor = power_of_two<float>(splat(later.anchor() - anchor()));
    for (int i = 0; i <= width_; i += kLanes)
      store(sums_ + i, fma(load(later.sums_ + i), factor, load(sums_ + i)));
  }

  // A sink is a key that has no value.
  LORIKEET_INLINE void add_sink(float score) const {
    if (score > anchor()) move_anchor(score);
    total()[0] += power_of_two<float>(splat(score - anchor()))[0];
  }

  LORIKEET_INLINE void finish(float* __restrict out, int size) const {
    float scale = 1 / sum_of(load(total()));
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(out + i, load(sums_ + i) * scale);
    for (; i < size; i++) out[i] = sums_[i] * scale;
  }

 private:
  LORIKEET_INLINE float* total() const { return sums_ + width_; }
  LORIKEET_INLINE float& anchor() const { return sums_[width_ + kStrip]; }

  LORIKEET_INLINE void move_anchor(float score) const {
    if (anchor() != kNoKeys) {
      Floats factor = power_of_two<float>(splat(anchor() - score));
      for (int i = 0; i <= width_; i += kLanes) store(sums_ + i, load(sums_ + i) * factor);
    }
    anchor() = score;
  }

  float* sums_;
  int width_;
};

}  // namespace lorikeet::LORIKEET_ISA
