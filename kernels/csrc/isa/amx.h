// The matrix product on AMX. A strip's lines are the rows of a tile register as they lie in memory.
#pragma once

#include "amx_instructions.h"
#include "lookahead.h"
#include "panel.h"

namespace lorikeet::LORIKEET_ISA {

// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Up to 16 rows meet four strips at once,
// and up to 32 rows two. `depth` is the bytes of a row's inputs that one instruction takes.
constexpr TileShapes shapes_for(int rows, int depth) {
  TileShapes shapes;
  int upper = lesser(rows, kAmxRows), lower = rows > kAmxRows ? rows - kAmxRows : rows;
  int heights[] = {upper, upper, lower, lower, upper, lower, depth / 4, depth / 4};
  for (int tile = 0; tile < 8; tile++)
    shapes.rows[tile] = heights[tile], shapes.row_bytes[tile] = tile / 2 == 2 ? depth : kLine;
  return shapes;
}

struct ShapeTable {
  TileShapes of[2][2 * kAmxRows];

  constexpr ShapeTable() {
    for (int rows = 1; rows <= 2 * kAmxRows; rows++)
      of[0][rows - 1] = shapes_for(rows, kLine / 2), of[1][rows - 1] = shapes_for(rows, kLine);
  }
};

LORIKEET_INLINE void shape_tiles(int rows, int depth) {
  static constexpr ShapeTable kShapes;
  set_shapes(kShapes.of[depth == kLine][rows - 1]);
}

template <int kNumber>
struct Register {
  static constexpr int number = kNumber;
};

// Calls visit(Register<n>) for each n below kCount.
template <int kCount, class Visit>
LORIKEET_INLINE void for_each_register(const Visit& visit) {
  if constexpr (kCount > 1) for_each_register<kCount - 1>(visit);
  visit(Register<kCount - 1>{});
}

// A product in `count` steps of `depth` bytes of each row. From step to step the rows move on by
// `input_step` bytes, and the strips by `depth` bytes of each column.
struct Steps {
  int count, depth;
  const char* inputs;
  size_t row_stride, input_step, first_offset;
};

// kHalves tiles of rows, from `row` on, times kStrips strips.
//
// Tile registers aren't renamed, so a tile load that misses L1 stalls the products after it. The next step's
// tiles are therefore prefetched into L1. On a shared host, spreading those prefetches between the AMX
// instructions is a third faster than issuing the instructions back to back.
template <class Weight, int kHalves, int kStrips, bool kStreamed>
LORIKEET_INLINE void multiply_block(const Steps& steps, int row, const char* const* strips,
                                    size_t strip_bytes, Sums out, Prefetcher& prefetcher) {
  size_t out_stride = out.stride * sizeof(float);
  auto for_each_tile_of_sums = [&](const auto& visit) LORIKEET_LAMBDA {
    for_each_register<kHalves>([&](auto half) LORIKEET_LAMBDA {
      for_each_register<kStrips>([&](auto s) LORIKEET_LAMBDA {
        visit(Register<2 * half.number + s.number>{}, out.at(row + half.number * kAmxRows, s.number));
      });
    });
  };
  for_each_tile_of_sums([&](auto tile, float* sums) LORIKEET_LAMBDA {
    out.accumulate ? tile_load<tile.number>(sums, out_stride) : tile_zero<tile.number>();
  });
  const char* inputs = steps.inputs + row * steps.row_stride;
  size_t offset = steps.first_offset, step_bytes = steps.depth * kStrip;
  for (int left = steps.count - 1; left >= 0; left--, inputs += steps.input_step, offset += step_bytes) {
    // After a strip's end comes the strip that takes its place in the next block.
    size_t far = offset + (strip_bytes < kFarLead ? strip_bytes : kFarLead);
    if (far >= strip_bytes) far += (kStrips - 1) * strip_bytes;
    tile_load<4>(inputs, steps.row_stride);
    for_each_register<kStrips>([&](auto s) LORIKEET_LAMBDA {
      constexpr int kWeights = 6 + s.number % 2, kLines = kAmxRows / 2;
      const char* strip = strips[s.number];
      auto prefetch_next_weights = [&](int line) LORIKEET_LAMBDA {
        if (left) prefetch_lines<kLines, Cache::first>(strip + offset + step_bytes + line * kLine);
      };
      // A decode prefetches later weights from memory here, and a prefill its next input rows from L2.
      auto prefetch_other = [&](int line) LORIKEET_LAMBDA {
        if (kStreamed) return prefetch_lines<kLines>(strip + far + line * kLine);
        const char* rows = inputs + steps.input_step + (s.number * kAmxRows + line) * steps.row_stride;
        if (kHalves == 2 && left) prefetch_lines<kLines, Cache::first>(rows, steps.row_stride);
      };
      prefetch_other(0);
      tile_load<kWeights>(strip + offset, kLine);
      prefetch_next_weights(0);
      tile_multiply<Weight, s.number, 4, kWeights>();
      prefetch_next_weights(kLines);
      if (kHalves == 2 && s.number == 0) tile_load<5>(inputs + kAmxRows * steps.row_stride, steps.row_stride);
      prefetch_other(kLines);
      if constexpr (kHalves == 2) tile_multiply<Weight, 2 + s.number, 5, kWeights>();
    });
    prefetcher.advance(kStrips * step_bytes);
  }
  for_each_tile_of_sums([&](auto tile, float* sums)
                            LORIKEET_LAMBDA { tile_store<tile.number>(sums, out_stride); });
}

template <class Weight, bool kStreamed>
void multiply_blocks(Steps steps, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  for (int row = 0; row < rows; row += 2 * kAmxRows) {
    auto block = [&](auto halves, auto last, int first) LORIKEET_LAMBDA {
      multiply_block<Weight, halves.number, last.number + 1, kStreamed>(
          steps, row, panel.strip + first, panel.streamed_bytes,
          {out.at(0, first), out.stride, out.accumulate}, prefetcher);
    };
    shape_tiles(lesser(rows - row, 2 * kAmxRows), steps.depth);
    if (rows - row <= kAmxRows) {
      return for_each_register<kPanelStrips>([&](auto last) LORIKEET_LAMBDA {
        if (panel.strips == last.number + 1) block(Register<1>{}, last, 0);
      });
    }
    for (int s = 0; s < panel.strips; s += 2)
      s + 1 < panel.strips ? block(Register<2>{}, Register<1>{}, s) : block(Register<2>{}, Register<0>{}, s);
  }
}

template <class Weight>
LORIKEET_INLINE void multiply_on_amx(Steps steps, int rows, const Panel& panel, Sums out,
                                     Prefetcher& prefetcher) {
  if (panel.streamed_bytes) return multiply_blocks<Weight, true>(steps, rows, panel, out, prefetcher);
  multiply_blocks<Weight, false>(steps, rows, panel, out, prefetcher);
}

// The panel's strips are contiguous. The depth changes the rounding, so it must not depend on the rows.
template <int kJoined>
LORIKEET_INLINE void multiply(Staged<Bf16, kJoined> x, int rows, const Panel& panel, Sums out,
                              Prefetcher& prefetcher) {
  auto multiply_chunks = [&](int first, int count, int each) LORIKEET_LAMBDA {
    constexpr int kRowBytes = kStrip * sizeof(Bf16);
    Steps steps{count,
                each * kRowBytes,
                reinterpret_cast<const char*>(x.at(0, first)),
                kJoined * kRowBytes,
                kJoined * x.chunk_stride * sizeof(Bf16),
                first * kChunkBytes<Bf16>};
    multiply_on_amx<Bf16>(steps, rows, panel, {out.data, out.stride, out.accumulate || first > 0},
                          prefetcher);
  };
  if (panel.chunks >= kJoined) multiply_chunks(0, panel.chunks / kJoined, kJoined);
  if (panel.chunks % kJoined) multiply_chunks(panel.chunks - 1, 1, 1);
}

}  // namespace lorikeet::LORIKEET_ISA
