// Writes tokens to the pages of a KV cache, and hands a tile of pages to the products. See KvLayer in ops.h.
#pragma once

#include "../ops.h"
#include "rounding.h"

namespace lorikeet::LORIKEET_ISA {

// The keys and values of up to kBlocks blocks, as the strips that the products read.
template <int kBlocks>
struct KeyTile {
  const char* keys[kBlocks];
  const char* values;  // block b of strip s is at values + s * strip_stride + offsets[b]
  size_t strip_stride, offsets[kBlocks];
};

// Pages hold `Stored`, and the products read `Weight`. Codes of 8 bits lie in the order of their weights.
template <class Stored, class Weight>
class KvPages {
 public:
  static constexpr bool kQuantized = sizeof(Stored) == 1;
  // AMX takes the values of two blocks at once, so they must be neighbours.
  static constexpr int kBlocksAtOnce = kOnAmx<Weight> ? 2 : 1;
  static constexpr bool kCopies = kQuantized || kOnAmx<Weight>;
  static constexpr int kTileBlocks = (kOnAmx<Weight> ? kKeyTile : kKeyTile / 2) / kBlockTokens;
  using Tile = KeyTile<kTileBlocks>;

  explicit KvPages(const KvLayer& cache) : cache_(cache), chunks_(ceil_div(cache.head_size, kStrip)) {}

  // The chunks of a strip of keys in a tile. Those past the head are 0.
  int key_chunks() const { return ceil_div(chunks_, kBlocksAtOnce) * kBlocksAtOnce; }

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
    Stored *keys = reinterpret_cast<Stored*>(page), *values = keys + width * kBlockTokens;
    Stored* rounded = reinterpret_cast<Stored*>(spare);
    auto round = [&](const float* head, int scale) {
      if constexpr (kQuantized) {
        store(scales(page) + scale, round_to_levels(head, width, rounded).scale);
      } else {
        for (int i = 0; i < width; i += kLanes) store_rounded(rounded + i, load(head + i));
      }
    };
    round(key, slot);
    for (int i = 0; i < width; i += kPerWord)
      __builtin_memcpy(keys + strip_index<Weight>(i, slot), rounded + i, kPerWord * sizeof(Stored));
    round(value, kBlockTokens + slot);
    for (int first = 0; first < width; first += kStrip) {
      for (int i = 0; i < kStrip; i++)
        values[first * kStrip + strip_index<Weight>(slot, i)] = rounded[first + i];
    }
  }

  // Makes `page` a block of the tile. Copies go to `memory`, and a null page is a block of zeros.
  LORIKEET_INLINE void place(Tile& tile, int block, char* page, char* memory, Prefetcher& prefetcher) const {
    constexpr size_t kChunk = kChunkBytes<Weight>;
    if constexpr (!kCopies) {
      tile.keys[block] = page, tile.offsets[block] = page - cache_.data;
      tile.values = cache_.data + cache_.keys_bytes(), tile.strip_stride = kChunk;
    } else {
      char* keys = memory + block * key_chunks() * kChunk;
      char* values = memory + kTileBlocks * key_chunks() * kChunk;
      tile.keys[block] = keys, tile.offsets[block] = block * kChunk;
      tile.values = values, tile.strip_stride = kTileBlocks * kChunk;
      values += block * kChunk;
      for (int chunk = page ? chunks_ : 0; chunk < key_chunks(); chunk++) clear(keys + chunk * kChunk);
      for (int chunk = 0; !page && chunk < chunks_; chunk++) clear(values + chunk * kTileBlocks * kChunk);
      if (page) copy(page, reinterpret_cast<Weight*>(keys), reinterpret_cast<Weight*>(values), prefetcher);
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Weight), kPerLine = kPerWord * kStrip,
                       kPerChunk = kStrip * kStrip;

  template <int kSize>
  static void rotate_all(float* head, int size) {
    for (int i = 0; i < size; i += kSize) rotate<kSize>(head + i);
  }

  float* scales(char* page) const { return reinterpret_cast<float*>(page + 2 * cache_.keys_bytes()); }

  static LORIKEET_INLINE void clear(char* chunk) {
    for (size_t i = 0; i < kChunkBytes<Weight>; i += sizeof(Floats)) store(chunk + i, Floats{});
  }

  // Copies one line of weights. Codes are multiplied by scale(v) in the line's vector v.
  template <class Scale>
  static LORIKEET_INLINE void copy_line(const Stored* from, Weight* to, const Scale& scale) {
    if constexpr (kQuantized) {
#pragma GCC unroll 8
      for (int v = 0; v < kPerLine / kLanes; v++)
        store_rounded(to + v * kLanes, as_floats(load_levels(from + v * kLanes)) * scale(v));
    } else {
      __builtin_memcpy(to, from, kLine);
    }
  }

  LORIKEET_INLINE void copy(char* page, Weight* keys, Weight* values, Prefetcher& prefetcher) const {
    int chunks = chunks_;
    const Stored* from = reinterpret_cast<const Stored*>(page);
    const float *key_scales = scales(page), *value_scales = key_scales + kBlockTokens;
    // A line of keys has every token, and a line of values has kPerWord of them.
    Floats of_keys[kPerLine / kLanes] = {};
    for (int i = 0; kQuantized && i < kPerLine; i++)
      of_keys[i / kLanes][i % kLanes] = key_scales[i / kPerWord];
    for (int chunk = 0; chunk < chunks; chunk++) {
      const Stored *own_keys = from + chunk * kPerChunk, *own_values = own_keys + chunks * kPerChunk;
#pragma GCC unroll 8
      for (int i = 0; i < kPerChunk; i += kPerLine) {
        copy_line(own_keys + i, keys + chunk * kPerChunk + i,
                  [&](int v) LORIKEET_LAMBDA { return of_keys[v]; });
        copy_line(own_values + i, values + chunk * kTileBlocks * kPerChunk + i,
                  [&](int) LORIKEET_LAMBDA { return repeated(value_scales + i / kStrip); });
      }
      prefetcher.advance(2 * kChunkBytes<Weight>);
    }
  }

  // kPerWord floats, over and over.
  static LORIKEET_INLINE Floats repeated(const float* floats) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    return kPerWord == 1 ? splat(*floats) : Floats(load<uint64_t>(floats) + Pairs{});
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
