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

// A product in `count` steps of `depth` bytes of each row. Step i takes the rows at inputs(i), and each
// strip's lines at offset(i).
template <class Inputs, class Offset>
struct Steps {
  int count, depth;
  size_t row_stride;
  Inputs inputs;
  Offset offset;
};

// kHalves tiles of rows, from `row` on, times kStrips strips.
template <class Weight, int kHalves, int kStrips, class Steps>
LORIKEET_INLINE void multiply_block(const Steps& steps, int row, const char* const* strips, Sums out,
                                    Prefetcher& prefetcher) {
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
  for (int step = 0; step < steps.count; step++) {
    const char* inputs = steps.inputs(step) + row * steps.row_stride;
    size_t offset = steps.offset(step);
    tile_load<4>(inputs, steps.row_stride);
    if (kHalves == 2) tile_load<5>(inputs + kAmxRows * steps.row_stride, steps.row_stride);
    for_each_register<kStrips>([&](auto s) LORIKEET_LAMBDA {
      constexpr int kWeights = 6 + s.number % 2;
      tile_stream<kWeights>(strips[s.number] + offset, kLine);  // the next strips need the inputs again
      tile_multiply<Weight, s.number, 4, kWeights>();
      if constexpr (kHalves == 2) tile_multiply<Weight, 2 + s.number, 5, kWeights>();
      prefetcher.advance(steps.depth * kStrip);
    });
  }
  for_each_tile_of_sums([&](auto tile, float* sums)
                            LORIKEET_LAMBDA { tile_store<tile.number>(sums, out_stride); });
}

template <class Weight, class Steps>
void multiply_on_amx(Steps steps, int rows, const Panel& panel, Sums out, Prefetcher& prefetcher) {
  for (int row = 0; row < rows; row += 2 * kAmxRows) {
    shape_tiles(lesser(rows - row, 2 * kAmxRows), steps.depth);
    if (rows - row <= kAmxRows) {
      return for_each_register<kPanelStrips>([&](auto s) LORIKEET_LAMBDA {
        if (panel.strips == s.number + 1)
          multiply_block<Weight, 1, s.number + 1>(steps, row, panel.strip, out, prefetcher);
      });
    }
    for (int s = 0; s < panel.strips; s += 2) {
      Sums part{out.at(0, s), out.stride, out.accumulate};
      s + 1 < panel.strips ? multiply_block<Weight, 2, 2>(steps, row, panel.strip + s, part, prefetcher)
                           : multiply_block<Weight, 2, 1>(steps, row, panel.strip + s, part, prefetcher);
    }
  }
}

// The depth changes the rounding, so it must not depend on the rows.
template <int kJoined>
LORIKEET_INLINE void multiply(Staged<Bf16, kJoined> x, int rows, const Panel& panel, Sums out,
                              Prefetcher& prefetcher) {
  auto multiply_chunks = [&](int first, int count, int each) LORIKEET_LAMBDA {
    constexpr int kRowBytes = kStrip * sizeof(Bf16);
    auto inputs = [x = x.from(0, first)](int step) {
      return reinterpret_cast<const char*>(x.at(0, step * kJoined));
    };
    auto offset = [offsets = panel.chunk_offsets + first](int step) { return offsets[step * kJoined]; };
    Steps<decltype(inputs), decltype(offset)> steps{count, each * kRowBytes, kJoined * kRowBytes, inputs,
                                                    offset};
    multiply_on_amx<Bf16>(steps, rows, panel, {out.data, out.stride, out.accumulate || first > 0},
                          prefetcher);
  };
  if (panel.chunks >= kJoined) multiply_chunks(0, panel.chunks / kJoined, kJoined);
  if (panel.chunks % kJoined) multiply_chunks(panel.chunks - 1, 1, 1);
}

}  // namespace lorikeet::LORIKEET_ISA
