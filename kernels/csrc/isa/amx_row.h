// AMX's arithmetic for a single row, in vector instructions.
//
// A decoding step has a tiny product for each adapter and panel. Tile registers aren't renamed, so on AMX
// each would wait for the one before it, and take several times as long.
#pragma once

#include "amx.h"

namespace lorikeet::LORIKEET_ISA {

// While it lives, vector instructions treat denormal numbers as 0, as AMX always does.
template <>
class FlushedDenormals<Bf16> {
 public:
  LORIKEET_INLINE FlushedDenormals() {
    asm volatile("stmxcsr %0" : "=m"(saved_));
    set(saved_ | 0x8040);
  }
  LORIKEET_INLINE ~FlushedDenormals() { set(saved_); }

 private:
  LORIKEET_INLINE static void set(uint32_t state) { asm volatile("ldmxcsr %0" : : "m"(state) : "memory"); }

  uint32_t saved_;
};

// One tdpbf16ps over kChunks chunks. It sums the even and the odd inputs apart, adds the two, and adds that.
template <class Stored, int kChunks, int kStrips>
LORIKEET_INLINE void add_step(const Bf16* x, const char* weights, size_t strip_bytes,
                              Floats (&sums)[kStrips]) {
  constexpr int kPerWord = 4 / sizeof(Stored);
  Floats even[kStrips] = {}, odd[kStrips] = {};
#pragma GCC unroll 16
  for (int i = 0; i < kChunks * kStrip; i += 2) {
    Words pair = load<uint32_t>(x + i) + Words{};
#pragma GCC unroll 4
    for (int s = 0; s < kStrips; s++) {
      Words words = load<Words>(weights + s * strip_bytes + i / kPerWord * kLine);
      accumulate(even[s], low_halves(pair), weights_in<Stored>(words, i % kPerWord));
      accumulate(odd[s], high_halves(pair), weights_in<Stored>(words, i % kPerWord + 1));
    }
  }
#pragma GCC unroll 4
  for (int s = 0; s < kStrips; s++) sums[s] += even[s] + odd[s];
}

// The bits of `multiply` for one row and some consecutive strips, if denormals are flushed.
template <class Stored, int kJoined>
LORIKEET_INLINE void multiply_row(Staged<Bf16, kJoined> x, const char* weights, int strips, int chunks,
                                  Sums out, Prefetcher& prefetcher) {
  constexpr size_t kBytes = kChunkBytes<Stored>;
  for_each_register<kPanelStrips>([&](auto last) LORIKEET_LAMBDA {
    constexpr int kStrips = last.number + 1;
    if (strips != kStrips) return;
    Floats sums[kStrips];
    for (int s = 0; s < kStrips; s++) sums[s] = out.accumulate ? load(out.at(0, s)) : Floats{};
    int chunk = 0;
    for (; chunk + kJoined <= chunks; chunk += kJoined) {
      prefetcher.advance<Cache::first>(kJoined * kStrips * kBytes);
      add_step<Stored, kJoined>(x.at(0, chunk), weights + chunk * kBytes, chunks * kBytes, sums);
    }
    if (kJoined > 1 && chunk < chunks)
      add_step<Stored, 1>(x.at(0, chunk), weights + chunk * kBytes, chunks * kBytes, sums);
    for (int s = 0; s < kStrips; s++) store(out.at(0, s), sums[s]);
  });
}

}  // namespace lorikeet::LORIKEET_ISA
