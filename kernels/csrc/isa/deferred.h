// LoRA after the base matmul, for a decode batch in which many rows each have a different adapter.
//
// Expanded panel by panel, their B matrices would be read in small pieces from many places, which memory
// serves at half its speed. So the matmul leaves these rows' sums here. Afterwards one task for each row
// reads its adapter's A and B from front to back, and finishes the row. The additions keep their order and
// their bits.
#pragma once

#include "finish.h"
#include "shrink.h"

namespace lorikeet::LORIKEET_ISA {

template <class Weight>
class DeferredRows {
 public:
  // Without AMX, the matmul's arithmetic is slow enough to hide those reads, so no row is deferred.
  DeferredRows(const LinearArgs& args, int threads)
      : args_(args),
        sums_(reinterpret_cast<float*>(args.scratch +
                                       linear_scratch_bytes(args.x.count, args.x.width, args.rank_strips))),
        stride_(deferred_stride(args)) {
    if (!kOnAmx<Weight> || args.tokens) return;
    for (const Segment& segment : args.segments) count_ += segment.rows == 1;
    if (count_ < kFewestPerThread * threads) count_ = 0;
  }

  bool has_segment_of(int rows) const { return kOnAmx<Weight> && count_ && rows == 1; }
  bool has_every_segment() const { return kOnAmx<Weight> && count_ == args_.segments.size; }
  int tasks() const { return count_ ? args_.segments.size : 0; }

  // Keeps a tile's deferred rows, and finishes the others.
  void keep_or_finish(OutputTile tile, float* sums, float* ups) const {
    int done = 0;
    auto finish_until = [&](int row) {
      if (row == done) return;
      finish(args_, {tile.first_row + done, row - done, tile.part, tile.strip, tile.strips},
             sums + done * kPanelColumns, ups + done * kPanelColumns);
    };
    float *own = at(0, tile.part) + tile.strip * kStrip, *own_ups = at(0, 1) + tile.strip * kStrip;
    for (int index = 0; index < tasks(); index++) {
      int row = args_.segments[index].first_row - tile.first_row;
      if (!has_segment_of(args_.segments[index].rows) || row < 0 || row >= tile.rows) continue;
      finish_until(row);
      keep(sums + row * kPanelColumns, own + index * stride_, tile.strips * kStrip);
      if (args_.finish == Finish::gate)
        keep(ups + row * kPanelColumns, own_ups + index * stride_, tile.strips * kStrip);
      done = row + 1;
    }
    finish_until(tile.rows);
  }

  void run(int index, const Shrink<Weight>& shrink, Staged<Weight> shrunk) const {
    const Segment& segment = args_.segments[index];
    if (!has_segment_of(segment.rows)) return;
    shrink.run_segment(index);
    for (const Expansion& each : segment.update->expansions) {
      [[maybe_unused]] FlushedDenormals<Weight> flushed;
      Prefetcher none;
      low_rank_product(shrunk.from(segment.first_row, each.first_chunk), 1, {&each.b, 0, each.b.strips()},
                       {at(index, each.part), 0, true}, none);
    }
    for (int part = 0; part < (args_.finish == Finish::gate ? 1 : args_.parts.size); part++) {
      OutputTile row{segment.first_row, 1, part, 0, args_.parts[part].weight.strips()};
      finish(args_, row, at(index, part), at(index, 1));
    }
  }

 private:
  static constexpr int kFewestPerThread = 4;  // with fewer, threads would wait long for the last

  float* at(int segment, int part) const {
    float* sums = sums_ + segment * stride_;
    while (part > 0) sums += padded(args_.parts[--part].weight.out_features);
    return sums;
  }

  static void keep(const float* from, float* to, int columns) {
    for (int i = 0; i < columns; i += kLanes) {
      store(to + i, load(from + i));
      __builtin_prefetch(to + columns + i, 1);  // for the next panel
    }
  }

  const LinearArgs& args_;
  float* sums_;  // a row of all the parts for each segment
  size_t stride_;
  int count_ = 0;
};

}  // namespace lorikeet::LORIKEET_ISA
