// LoRA's shrink: scale * A x for every segment. The expand is in linear.h and deferred.h.
#pragma once

#include "../ops.h"
#include "low_rank.h"

namespace lorikeet::LORIKEET_ISA {

template <class Weight>
class Shrink {
 public:
  Shrink(const LinearArgs& args, StagedRows<Weight> x, Staged<Weight> shrunk)
      : args_(args), x_(x), shrunk_(shrunk) {}

  // A task is one panel of one segment's A.
  int tasks() const { return args_.segments.size * rank_panels(); }

  void run(int task, int threads) const {
    if constexpr (!kOnAmx<Weight>) {
      int segment = task / rank_panels(), first = segment - segment % kInterleaved;
      if (args_.segments.size >= kInterleaved * threads && are_alike_rows(first)) {
        if (segment == first) shrink_interleaved(task);
        return;
      }
    }
    shrink(task);
  }

  void run_segment(int segment) const {
    for (int panel = 0; panel < rank_panels(); panel++) shrink(segment * rank_panels() + panel);
  }

  const Segment& segment_of(int task) const { return args_.segments[task / rank_panels()]; }

 private:
  static constexpr int kInterleaved = greater(2, 4 / kPerStrip);  // segments

  int rank_panels() const { return ceil_div(args_.rank_strips, kPanelStrips); }

  StripRange strips_of_a(int task) const {
    if (task >= tasks()) return {};
    const Matrix& a = segment_of(task).update->a;
    int strip = task % rank_panels() * kPanelStrips;
    return strip < a.strips() ? StripRange{&a, strip, lesser(kPanelStrips, a.strips() - strip)}
                              : StripRange{};
  }

  void look_up(StripRange range, int row, float* out) const {
    for (int i = 0; i < range.strips * kStrip; i++) {
      const char* strip = range.matrix->at(range.strip + i / kStrip);
      int token = args_.tokens[row], column = i % kStrip;
      float weight = range.matrix->dtype == Dtype::int8
                         ? int8_t(strip[strip_index<int8_t>(token, column)])
                         : widen(reinterpret_cast<const Weight*>(strip)[strip_index<Weight>(token, column)]);
      out[i] = weight * args_.token_scale;
    }
  }

  void shrink(int task) const {
    StripRange range = strips_of_a(task);
    if (!range.matrix) return;
    const Segment& segment = segment_of(task);
    alignas(kLine) float sums[kSegmentRows][kPanelColumns];
    Prefetcher prefetcher;
    if (args_.tokens) {
      for (int row = 0; row < segment.rows; row++) look_up(range, segment.first_row + row, sums[row]);
    } else {
      [[maybe_unused]] FlushedDenormals<Weight> flushed;
      constexpr size_t kLead = kPanelStrips * kPanelChunks * kChunkBytes<Weight>;
      prefetch_bytes(prefetcher, range, kLead);
      prefetch_bytes(prefetcher, strips_of_a(task + 1), 0, kLead);
      low_rank_product(x_.from(segment.first_row), segment.rows, range, {sums[0], kPanelColumns, false},
                       prefetcher);
    }
    for (int row = 0; row < segment.rows; row++)
      put_shrunk(segment, row, range.strip, range.strips, sums[row]);
  }

  void put_shrunk(const Segment& segment, int row, int strip, int strips, const float* sums) const {
    for (int i = 0; i < strips * kStrip; i += kLanes) {
      Floats scale = load(segment.update->scales + strip * kStrip + i);
      shrunk_.put(segment.first_row + row, strip * kStrip + i, load(sums + i) * scale);
    }
  }

  // Whether the kInterleaved segments from `first` on are single rows, with equally many strips of A.
  bool are_alike_rows(int first) const {
    if (args_.tokens || first + kInterleaved > args_.segments.size) return false;
    for (int i = first; i < first + kInterleaved; i++) {
      const Segment& segment = args_.segments[i];
      const Matrix &a = segment.update->a, &model = args_.segments[first].update->a;
      if (segment.rows > 1 || a.strips() != model.strips() || a.dtype != model.dtype) return false;
    }
    return true;
  }

  // Does the task for kInterleaved single-row segments at once, to hide the latency of their additions.
  void shrink_interleaved(int task) const {
    StripRange range = strips_of_a(task);
    const Segment* segments = &segment_of(task);
    for (int strip = range.strip; strip < range.strip + range.strips; strip++) {
      Staged<Weight> x[kInterleaved];
      const char* a[kInterleaved];
      for (int i = 0; i < kInterleaved; i++)
        x[i] = x_.from(segments[i].first_row), a[i] = segments[i].update->a.at(strip);
      alignas(kLine) float sums[kInterleaved][kStrip];
      range.matrix->dtype == Dtype::int8 ? multiply_interleaved<int8_t>(x, a, range.matrix->chunks(), sums)
                                         : multiply_interleaved<Weight>(x, a, range.matrix->chunks(), sums);
      for (int i = 0; i < kInterleaved; i++) put_shrunk(segments[i], 0, strip, 1, sums[i]);
    }
  }

  const LinearArgs& args_;
  StagedRows<Weight> x_;
  Staged<Weight> shrunk_;
};

}  // namespace lorikeet::LORIKEET_ISA
