// The products of an AttentionTile where the processor has AMX.
#pragma once

#include "amx_row.h"
#include "attention_tile.h"

namespace lorikeet::LORIKEET_ISA {

// A decode with few query heads to a KV head. Vector instructions give AMX's bits, and read the pages in
// place.
template <class Stored, class Weight>
template <int kRows>
void AttentionTile<Stored, Weight>::run_few() {
  if constexpr (kRows > 1) {
    if (task_.count < kRows) return run_few<kRows - 1>();
  }
  if (count_ == 0) return;
  constexpr int kStrips = 2, kStepBytes = kStrips * 2 * kChunkBytes<Stored>;
  Round round = rounds_[0];
  auto step = [&](const Bf16* x, const auto& weights, Floats(&sums)[kRows][kStrips]) LORIKEET_LAMBDA {
    // A quantised page has scales too, so it isn't a whole number of steps.
    const char* ahead =
        Pages::kQuantized ? nullptr : task_.prefetcher.take(kStepBytes, tile_.keys[round.first]);
    auto between = [&](int i) LORIKEET_LAMBDA {
      if (!Pages::kQuantized) return prefetch_lines<kStrips>(ahead + i * kLine);
      if (i % kStrip == 0) prefetch(kStepBytes / 2 + 2 * kLine);
    };
    add_step<2>(x, weights, between, sums);
  };
  if constexpr (Pages::kQuantized) {
    score(0, [&] { prefetch(task_.args.cache.keys_bytes()); });
  } else {
    [[maybe_unused]] FlushedDenormals<Bf16> flushed;
    for (int block = round.first; block < round.end; block += kStrips) {
      Floats sums[kRows][kStrips] = {};
      for (int chunk = 0; chunk < task_.pages.query_chunks(); chunk += 2) {
        const char* keys[] = {tile_.keys[block] + chunk * kChunkBytes<Bf16>,
                              tile_.keys[block + 1] + chunk * kChunkBytes<Bf16>};
        auto key = [&](int s, int i) LORIKEET_LAMBDA {
          return weights_in<Bf16>(load<Words>(keys[s] + i / 2 * kLine), i % 2);
        };
        step(task_.queries.at(0, chunk), key, sums);
      }
      for_each_sum(sums, [&](int r, int s) LORIKEET_LAMBDA {
        store(scores(0) + r * kKeyTile + (block - round.first + s) * kStrip, sums[r][s]);
      });
    }
  }
  weigher(0).finish(round.keys());
  [[maybe_unused]] FlushedDenormals<Bf16> flushed;
  Sums out = sums(0);
  for (int block = round.first; block < round.end; block += 2) {
    // A block that is outside the task weighs 0, so its neighbour's page will do.
    size_t keys_bytes = task_.args.cache.keys_bytes();
    const char* values[] = {page_of(greater(block, from_)) + keys_bytes,
                            page_of(lesser(block + 1, to_ - 1)) + keys_bytes};
    for (int strip = 0, last = width_ / kStrip - 1; strip <= last; strip += kStrips) {
      int strips[] = {strip, lesser(strip + 1, last)};  // an odd one out is done twice
      Floats sums[kRows][kStrips];
      for_each_sum(sums, [&](int r, int s) LORIKEET_LAMBDA { sums[r][s] = load(out.at(r, strips[s])); });
      auto value = [&](int s, int i) LORIKEET_LAMBDA {
        return weights_in<Bf16>(Pages::value_pairs(values[i / kStrip], strips[s], i % kStrip / 2), i % 2);
      };
      step(weights(0).at(0, block - round.first), value, sums);
      for_each_sum(sums, [&](int r, int s) LORIKEET_LAMBDA { store(out.at(r, strips[s]), sums[r][s]); });
    }
  }
}

// Registers 0 and 1 take turns for the scores, 4 and 5 hold queries, and 6 and 7 keys.
template <class Stored, class Weight>
template <class Between>
LORIKEET_INLINE void AttentionTile<Stored, Weight>::score_on_amx(Queries queries, int chunks, Round round,
                                                                 float* scores, const Between& between) {
  shape_tiles(round.rows, kLine);
  bool stays = chunks <= 4;  // whether two registers hold the whole queries
  for (int pair = round.first; pair < round.end; pair += 2) {
    for_each_register<2>([&](auto sums) LORIKEET_LAMBDA {
      int block = pair + sums.number;
      tile_zero<sums.number>();
      for (int first = 0; first < chunks; first += 4) {
        for_each_register<2>([&](auto half) LORIKEET_LAMBDA {
          int chunk = first + 2 * half.number;
          if (chunk >= chunks) return;
          if (!stays || block == round.first) tile_load<4 + half.number>(queries.at(0, chunk), kLine);
          tile_load<6 + half.number>(tile_.keys[block] + chunk * kChunkBytes<Bf16>, kLine);
          tile_multiply<Bf16, sums.number, 4 + half.number, 6 + half.number>();
        });
      }
      between();
      tile_store<sums.number>(scores + (block - round.first) * kStrip, kKeyTile * sizeof(float));
    });
  }
}

// Registers 0 to 3 hold sums, 4 weights, and 6 and 7 values. before(block) precedes each pair of blocks.
template <class Stored, class Weight>
template <class Before, class Between>
LORIKEET_INLINE void AttentionTile<Stored, Weight>::gather_on_amx(int i, const Before& before,
                                                                  const Between& between) {
  Round round = rounds_[i];
  Sums out = sums(i);
  size_t stride = out.stride * sizeof(float);
  shape_tiles(round.rows, kLine);
  for (int first = 0, strips = width_ / kStrip; first < strips; first += 4) {
    auto for_each_strip = [&](const auto& visit) LORIKEET_LAMBDA {
      for_each_register<4>([&](auto s) LORIKEET_LAMBDA {
        if (first + s.number < strips) visit(s, first + s.number);
      });
    };
    for_each_strip([&](auto s, int strip) LORIKEET_LAMBDA { tile_load<s.number>(out.at(0, strip), stride); });
    for (int block = round.first; block < round.end; block += 2) {
      before(block);
      tile_load<4>(weights(i).at(0, block - round.first), kLine);
      for_each_strip([&](auto s, int strip) LORIKEET_LAMBDA {
        tile_load<6 + s.number % 2>(tile_.values + strip * tile_.strip_stride + tile_.offsets[block], kLine);
        tile_multiply<Bf16, s.number, 4, 6 + s.number % 2>();
        if (s.number % 2) between();
      });
    }
    for_each_strip([&](auto s, int strip)
                       LORIKEET_LAMBDA { tile_store<s.number>(out.at(0, strip), stride); });
  }
}

}  // namespace lorikeet::LORIKEET_ISA
