// RMS and layer norms.
#pragma once

#include "../ops.h"
#include "vector.h"

namespace lorikeet::LORIKEET_ISA {

// Calls put(i, the normalised vector at i) up to the end of the last strip. Nothing past `width` is read,
// since a head may end where its buffer does.
template <class Put>
LORIKEET_INLINE void normalize_row(const float* x, int width, const NormVectors& norm, float epsilon,
                                   const Put& put) {
  auto centred_at = [&](int i, float centre) LORIKEET_LAMBDA {
    if (i + kLanes <= width) return load(x + i) - centre;
    Floats rest{};
    for (int lane = 0; i + lane < width; lane++) rest[lane] = x[i + lane] - centre;
    return rest;
  };
  Floats sums{}, squares{};
  for (int i = 0; norm.bias && i < width; i += kLanes) sums += centred_at(i, 0);
  float centre = sum_of(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    Floats centred = centred_at(i, centre);
    squares = fma(centred, centred, squares);
  }
  float mean = sum_of(squares) / width;
  // An overflow must end as NaN, which fails the request, and not as a row of zeros.
  float scale = mean < kInfinity ? 1 / __builtin_sqrtf(mean + epsilon) : __builtin_nanf("");
  for (int i = 0; i < padded(width); i += kLanes) {
    Floats normed = centred_at(i, centre) * scale * load(norm.weight + i);
    put(i, norm.bias ? normed + load(norm.bias + i) : normed);
  }
}

}  // namespace lorikeet::LORIKEET_ISA
