// A queue of memory to prefetch. A tile prefetches up to one line of it for each line that it multiplies,
// which hides the wait for memory behind arithmetic.
#pragma once

#include "vector.h"

namespace lorikeet::LORIKEET_ISA {

// With AVX-512's bfloat16 product, a step with many adapters waits for memory throughout. It then pays to
// prefetch into the first cache, and while adapters are expanded too. Each gains 2 to 8% on Zen 5.
// On Intel's servers the second cache is the better target, by 5 to 15%.
#ifdef LORIKEET_BF16_DOT
constexpr bool kOutrunsMemory = true;
#else
constexpr bool kOutrunsMemory = false;
#endif

enum class Cache { first = 3, second = 2 };  // as __builtin_prefetch numbers them

// With AMX, weights that are read once are prefetched twice: into L2 kFarLead bytes before their use, and
// into L1 kNearLead bytes before it.
constexpr size_t kFarLead = 8 << 10, kNearLead = 2 << 10;

template <int kCount, Cache kInto = kOutrunsMemory && !kHasAmx ? Cache::first : Cache::second>
LORIKEET_INLINE void prefetch_lines(const char* first, size_t stride = kLine) {
#pragma GCC unroll 16
  for (int line = 0; line < kCount; line++) __builtin_prefetch(first + line * stride, 0, int(kInto));
}

class Prefetcher {
 public:
  void add(const char* start, size_t bytes) {
    if (count_ == kCapacity) return;
    ranges_[count_++] = {start, start + bytes, kBurst * kLine};
    queued_ += bytes;
  }

  // Queues the first kBurst cache lines of each row. Only `advance` follows the stride; `take` ignores it.
  void add_rows(const void* start, int rows, size_t stride) {
    const char* first = static_cast<const char*>(start);
    if (count_ == kCapacity) return;
    ranges_[count_++] = {first, first + rows * stride, stride};
    queued_ += rows * kBurst * kLine;
  }

  // One of `shares` parts of the ranges, in which every range counts alike.
  void add_share(Span<Span<char>> ranges, size_t share, size_t shares) {
    // Each range is cut into `shares` slices, so a share is as many slices as there are ranges.
    for (size_t slice = share * ranges.size, left = ranges.size; left > 0;) {
      Span<char> range = ranges[slice / shares];
      size_t first = slice % shares, count = left < shares - first ? left : shares - first;
      size_t from = range.size * first / shares;
      add(range.data + from, range.size * (first + count) / shares - from);
      slice += count, left -= count;
    }
  }

  void clear() { count_ = current_ = 0, queued_ = 0, pace_ = kFullPace; }

  // Spreads what has been added over the next `bytes` that are taken. In a burst, memory would fall behind
  // and stall the products, and then lie idle.
  void spread_over(size_t bytes) {
    pace_ = queued_ < 16 * bytes ? 1 + queued_ * kFullPace / bytes : 16 * kFullPace;
  }

  // The next `bytes` to prefetch, or `idle` if none are due.
  LORIKEET_INLINE const char* take(size_t bytes, const char* idle) {
    if (current_ == count_ || (credit_ += pace_) < kFullPace) return idle;
    credit_ -= kFullPace;
    Range& range = ranges_[current_];
    const char* start = range.start;
    range.start += bytes;
    current_ += range.start >= range.end;
    return start;
  }

  // Prefetches what is due while `bytes` are multiplied, for a product that takes many lines at once.
  LORIKEET_INLINE void advance(int bytes) {
    if (current_ == count_) return;
    credit_ += pace_ * bytes / kLine;
    int bursts = credit_ / (kBurst * kFullPace);
    credit_ %= kBurst * kFullPace;
    while (bursts > 0 && current_ < count_) {
      Range& range = ranges_[current_];
      const char *line = range.start, *end = range.end;
      for (; bursts > 0 && line < end; bursts--, line += range.step)
        prefetch_lines<kBurst, Cache::second>(line);
      range.start = line;
      current_ += line >= end;
    }
  }

 private:
  static constexpr int kCapacity = 256, kFullPace = 256, kBurst = 4;
  struct Range {
    const char *start, *end;
    size_t step;  // from one burst to the next
  } ranges_[kCapacity];
  int count_ = 0, current_ = 0;
  int pace_ = kFullPace, credit_ = kFullPace - 1;  // of kFullPace takes, `pace_` get memory
  size_t queued_ = 0;
};

}  // namespace lorikeet::LORIKEET_ISA
