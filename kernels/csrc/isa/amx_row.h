// AMX's arithmetic for a few rows, in vector instructions.
//
// A decoding step has a tiny product for each adapter and KV page. Tile registers aren't renamed, so on AMX
// each would wait for the one before it, and take several times as long.
#pragma once

#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

// One tdpbf16ps over kChunks chunks. It sums the even and the odd inputs apart, adds the two, and adds that.
// The rows of `x` are kChunks apart. weights(s, i) is strip s at input i, and `between` precedes each pair.
template <int kChunks, int kRows, int kStrips, class Weights, class Between>
LORIKEET_INLINE void add_step(const Bf16* x, const Weights& weights, const Between& between,
                              Floats (&sums)[kRows][kStrips]) {
  // A broadcast from memory leaves the vector units to the products.
  alignas(kLine) float inputs[kRows][2][kLanes];
#pragma GCC unroll 4
  for (int r = 0; r < kRows; r++) {
    Words pairs{};
    __builtin_memcpy(&pairs, x + r * kChunks * kStrip, kChunks * kStrip * sizeof(Bf16));
    store(inputs[r][0], low_halves(pairs)), store(inputs[r][1], high_halves(pairs));
  }
  asm("" : "+m"(inputs));
  Floats halves[2][kRows][kStrips] = {};
#pragma GCC unroll 32
  for (int i = 0; i < kChunks * kStrip; i++) {
    if (i % 2 == 0) between(i);
    outer_product(
        halves[i % 2], [&](int r) LORIKEET_LAMBDA { return splat(inputs[r][i % 2][i / 2]); },
        [&](int s) LORIKEET_LAMBDA { return weights(s, i); },
        [](Floats& sum, Floats a, Floats b) LORIKEET_LAMBDA { accumulate(sum, a, b); });
  }
  for_each_sum(sums, [&](int r, int s) LORIKEET_LAMBDA { sums[r][s] += halves[0][r][s] + halves[1][r][s]; });
}

// The bits of `multiply` for one row and some consecutive strips, if denormals are flushed. It prefetches
// what follows them in memory, which is an adapter's next strips or its next matrix.
template <class Stored, int kStrips, int kJoined>
void multiply_row(Staged<Bf16, kJoined> x, const char* strips, int chunks, Sums out) {
  constexpr int kPerWord = 4 / sizeof(Stored);
  size_t strip_bytes = chunks * kChunkBytes<Stored>, lead = kFarLead;
  if (kStrips > 1 && lead < kStrips * strip_bytes) lead = kStrips * strip_bytes;
  Floats sums[1][kStrips];
  for (int s = 0; s < kStrips; s++) sums[0][s] = out.accumulate ? load(out.at(0, s)) : Floats{};
  auto step = [&](auto count, int chunk) LORIKEET_LAMBDA {
    const char *lines = strips + chunk * kChunkBytes<Stored>,
               *read = strips + chunk * kStrips * kChunkBytes<Stored>;
    auto weights = [&](int s, int i) LORIKEET_LAMBDA {
      return weights_in<Stored>(load<Words>(lines + s * strip_bytes + i / kPerWord * kLine), i % kPerWord);
    };
    auto prefetch = [&](int i) LORIKEET_LAMBDA {
      if (i % kPerWord) return;
      prefetch_lines<kStrips, Cache::second>(read + lead + i / kPerWord * kStrips * kLine);
      prefetch_lines<kStrips, Cache::first>(read + kNearLead + i / kPerWord * kStrips * kLine);
    };
    add_step<count.number>(x.at(0, chunk), weights, prefetch, sums);
  };
  int chunk = 0;
  for (; chunk + kJoined <= chunks; chunk += kJoined) step(Register<kJoined>{}, chunk);
  if (kJoined > 1 && chunk < chunks) step(Register<1>{}, chunk);
  for (int s = 0; s < kStrips; s++) store(out.at(0, s), sums[0][s]);
}

// multiply_row for any number of strips. B's strips are short, so they go a panel at a time: one at a time,
// each addition would wait for the last.
template <class Stored, int kJoined>
LORIKEET_INLINE void multiply_row(Staged<Bf16, kJoined> x, const char* weights, int strips, int chunks,
                                  Sums out) {
  auto strip = [&](int s) { return weights + size_t(s) * chunks * kChunkBytes<Stored>; };
  auto sums = [&](int s) { return Sums{out.at(0, s), out.stride, out.accumulate}; };
  int s = 0;
  if constexpr (kJoined == 1) {
    for (; s + kPanelStrips <= strips; s += kPanelStrips)
      multiply_row<Stored, kPanelStrips>(x, strip(s), chunks, sums(s));
  }
  for (; s < strips; s++) multiply_row<Stored, 1>(x, strip(s), chunks, sums(s));
}

}  // namespace lorikeet::LORIKEET_ISA
