// Writes tokens to the pages of a KV cache, and hands a tile of pages to the products. See KvLayer in ops.h.
#pragma once

#include <type_traits>

#include "../ops.h"
#include "rounding.h"

namespace lorikeet::LORIKEET_ISA {

// The keys in one round of the online softmax. AMX needs more to pay for loading and storing its sums.
constexpr int kKeyTile = kHasAmx ? kWidestKeyTile : 64, kTileBlocks = kKeyTile / kBlockTokens;

// The keys and values of a tile's blocks, as the strips that the products read.
struct KeyTile {
  const char* keys[kTileBlocks];
  const char* values;  // block b of strip s is at values + s * strip_stride + offsets[b]
  size_t strip_stride, offsets[kTileBlocks];
};

// Pages hold `Stored`, and values are multiplied as `Weight`. Codes of values lie in the order of their
// weights.
template <class Stored, class Weight>
class KvPages {
 public:
  static constexpr bool kQuantized = sizeof(Stored) == 1;
  // A tile takes the values of two blocks at once on AMX, so they are copied to lie side by side.
  static constexpr int kBlocksAtOnce = kOnAmx<Weight> ? 2 : 1;
  static constexpr bool kCopiesValues = kQuantized || kOnAmx<Weight>;

  explicit KvPages(const KvLayer& cache) : cache_(cache), chunks_(ceil_div(cache.head_size, kStrip)) {}

  // The chunks of a query, which are 0 past the head. Integer products read on into the page's values there.
  int query_chunks() const {
    int at_once = !kQuantized ? kBlocksAtOnce : kHasAmx && chunks_ > 1 ? 4 : 2;
    return ceil_div(chunks_, at_once) * at_once;
  }

  // Keys and queries both pass through this; see key_rotation in kv_cache.py.
  LORIKEET_INLINE void spread_outliers(float* head) const {
    int size = cache_.head_size;
    if (!kQuantized || size % kStrip) return;
    auto mix = size % 64 == 0 ? rotate_all<64> : size % 32 == 0 ? rotate_all<32> : rotate_all<16>;
    mix(head, size);
  }

  // `key` and `value` are padded with zeros, and `spare` has room for one of them.
  void write(char* page, int slot, const float* key, const float* value, float* spare) const {
    // Unwritten slots are multiplied by 0, which would not cancel a NaN left by the block's last user.
    if (slot == 0) __builtin_memset(page, 0, cache_.page_bytes());
    int width = chunks_ * kStrip;
    Stored* rounded = reinterpret_cast<Stored*>(spare);
    // Returns where the numbers go in this half of the page.
    auto round = [&](const float* head, char* half, uint32_t zero_point) {
      if constexpr (kQuantized) {
        uint32_t scale = __builtin_bit_cast(uint32_t, round_to_levels(head, width, rounded).scale);
        store(half + slot * sizeof scale, (scale & 0xffffff00) | zero_point);
      } else {
        for (int i = 0; i < width; i += kLanes) store_rounded(rounded + i, load(head + i));
      }
      return reinterpret_cast<Stored*>(half + kQuantized * kLine);
    };
    constexpr uint32_t kKeyZero = kQuantized ? 128 : 0;  // the integer products take unsigned codes
    Stored* keys = round(key, page, kKeyZero);
#pragma GCC unroll 8
    for (int i = 0; i < width; i += 4 / sizeof(Stored))
      store(keys + strip_index<Stored>(i, slot), load<uint32_t>(rounded + i) ^ kKeyZero * 0x01010101);
    Stored* values = round(value, page + cache_.keys_bytes(), 0);
    for (int first = 0; first < width; first += kStrip)
      write_line(values + first * kStrip + slot / kPerWord * kPerLine, slot % kPerWord, rounded + first);
  }

  // Makes `page` the keys of a tile's block. They are copied to `memory` only if AMX needs them padded.
  LORIKEET_INLINE void place_keys(KeyTile& tile, int block, const char* page, char* memory) const {
    tile.keys[block] = page;
    if (kQuantized || query_chunks() == chunks_) return;
    char* keys = memory + (kTileBlocks * chunks_ + block * query_chunks()) * kChunk;
    __builtin_memcpy(keys, page, chunks_ * kChunk);
    __builtin_memset(keys + chunks_ * kChunk, 0, kChunk);
    tile.keys[block] = keys;
  }

  // The same for values. A copy goes to the slot `slot` of `memory`, and a null page is a block of zeros.
  LORIKEET_INLINE void place_values(KeyTile& tile, int block, const char* page, char* memory,
                                    int slot) const {
    if constexpr (kCopiesValues) {
      tile.values = memory, tile.strip_stride = kTileBlocks * kChunk, tile.offsets[block] = slot * kChunk;
      copy_values(page, reinterpret_cast<Weight*>(memory + slot * kChunk));
    } else {
      tile.values = cache_.data + cache_.keys_bytes(), tile.strip_stride = kChunk;
      tile.offsets[block] = page - cache_.data;
    }
  }

  // One line of what `place_values` would copy from the half of a page at `values`.
  static LORIKEET_INLINE Words value_pairs(const char* values, int strip, int line) {
    if (!kQuantized) return load<Words>(values + strip * kChunk + line * kLine);
    alignas(kLine) Weight pairs[kPerLine];
    auto from = reinterpret_cast<const Stored*>(values + kQuantized * kLine) + strip * kPerChunk;
    copy_line(from + line * kPerLine, reinterpret_cast<const float*>(values) + line * kPerWord, pairs);
    return load<Words>(pairs);
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Weight), kPerLine = kPerWord * kStrip,
                       kPerChunk = kStrip * kStrip;
  static constexpr size_t kChunk = kChunkBytes<Weight>;

  template <int kSize>
  static void rotate_all(float* head, int size) {
    for (int i = 0; i < size; i += kSize) rotate<kSize>(head + i);
  }

  // Puts a strip of one token's values in a line. Where two tokens share the line, `half` says which it is.
  static LORIKEET_INLINE void write_line(Stored* line, int half, const Stored* values) {
    if constexpr (kPerWord == 1) {
      __builtin_memcpy(line, values, kStrip * sizeof(Stored));
    } else {
      using Narrow = std::conditional_t<kQuantized, uint8_t, uint16_t>;
      using Wide = std::conditional_t<kQuantized, uint16_t, uint32_t>;
      typedef Narrow Singles __attribute__((vector_size(kStrip * sizeof(Narrow))));
      typedef Wide Pairs __attribute__((vector_size(kStrip * sizeof(Wide))));
      Singles singles;
      Pairs pairs;
      __builtin_memcpy(&singles, values, sizeof singles), __builtin_memcpy(&pairs, line, sizeof pairs);
      int shift = half * 8 * sizeof(Narrow);
      pairs = (pairs & Wide(~(Wide(Narrow(-1)) << shift))) | __builtin_convertvector(singles, Pairs) << shift;
      __builtin_memcpy(line, &pairs, sizeof pairs);
    }
  }

  __attribute__((noinline)) void copy_values(const char* page, Weight* to) const {
    for (int chunk = 0, chunks = chunks_; chunk < chunks; chunk++, to += kTileBlocks * kPerChunk) {
      if (!page) {
        __builtin_memset(to, 0, kChunk);
        continue;
      }
      const char* half = page + cache_.keys_bytes();
      const Stored* from = reinterpret_cast<const Stored*>(half + kQuantized * kLine) + chunk * kPerChunk;
#pragma GCC unroll 16
      for (int i = 0; i < kPerChunk; i += kPerLine)
        copy_line(from + i, reinterpret_cast<const float*>(half) + i / kStrip, to + i);
    }
  }

  // `scales` are those of the line's kPerWord tokens.
  static LORIKEET_INLINE void copy_line(const Stored* from, const float* scales, Weight* to) {
    if constexpr (kQuantized) {
      using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
      Floats scale = kPerWord == 1 ? splat(*scales) : Floats(load<uint64_t>(scales) + Pairs{});
      auto weights = [&](int i) LORIKEET_LAMBDA { return as_floats(load_levels(from + i)) * scale; };
      if constexpr (kPerLine == kLanes) return store_rounded(to, weights(0));
#pragma GCC unroll 4
      for (int i = 0; i + kLanes < kPerLine; i += 2 * kLanes)
        store_rounded(to + i, weights(i), weights(i + kLanes));
    } else {
      __builtin_memcpy(to, from, kLine);
    }
  }

  static LORIKEET_INLINE Ints load_levels(const int8_t* from) {
#ifdef __AVX512F__
    return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));  // GCC would widen in halves
#elif defined(LORIKEET_AVX2_ONLY)
    return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
  }

  const KvLayer& cache_;
  int chunks_;
};

}  // namespace lorikeet::LORIKEET_ISA
