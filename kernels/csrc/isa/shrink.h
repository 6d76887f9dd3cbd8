// The first half of the adapters' updates: scale * A x for every segment.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "product.h"

namespace lorikeet::LORIKEET_ISA {

template <class Weight>
class Shrink {
 public:
  Shrink(const LinearArgs& args, Staged<Weight> x, Staged<Weight> shrunk)
      : args_(args), x_(x), shrunk_(shrunk) {}

  // A task is one panel of one segment's A.
  void run(Team& team) const {
    team.for_each(args_.segments.size * rank_panels(), [&](int task, int) {
      int segment = task / rank_panels(), first = segment - segment % kSideBySide;
      if (args_.segments.size < kSideBySide * team.size() || !are_alike_rows(first)) return shrink(task);
      if (segment == first) shrink_side_by_side(task);
    });
  }

 private:
  static constexpr int kSideBySide = greater(2, 4 / kPerStrip);  // segments

  int rank_panels() const { return ceil_div(args_.rank_strips, kPanelStrips); }

  Place shrink_place(int task) const {
    if (task >= args_.segments.size * rank_panels()) return {};
    const Matrix& a = args_.segments[task / rank_panels()].update->a;
    int strip = task % rank_panels() * kPanelStrips;
    return strip < a.strips() ? Place{&a, strip, lesser(kPanelStrips, a.strips() - strip)} : Place{};
  }

  void look_up(Place place, int row, float* out) const {
    for (int i = 0; i < place.strips * kStrip; i++) {
      auto strip = reinterpret_cast<const Weight*>(place.matrix->at(place.strip + i / kStrip));
      out[i] = widen(strip[strip_index<Weight>(args_.tokens[row], i % kStrip)]) * args_.token_scale;
    }
  }

  void shrink(int task) const {
    Place place = shrink_place(task);
    if (!place.matrix) return;
    const Segment& segment = args_.segments[task / rank_panels()];
    alignas(kLine) float sums[kSegmentRows][kPanelColumns];
    Lookahead lookahead;
    if (args_.tokens) {
      for (int row = 0; row < segment.rows; row++) look_up(place, segment.first_row + row, sums[row]);
    } else {
      product(x_.from(segment.first_row), segment.rows, place, {sums[0], kPanelColumns, false}, lookahead,
              [&](int next_chunk) {
                lookahead.clear();
                if (next_chunk < place.matrix->chunks())
                  return prefetch_panel<Weight>(lookahead, place, next_chunk);
                prefetch_panel<Weight>(lookahead, shrink_place(task + 1), 0);
              });
    }
    for (int row = 0; row < segment.rows; row++)
      put_shrunk(segment, row, place.strip, place.strips, sums[row]);
  }

  void put_shrunk(const Segment& segment, int row, int strip, int strips, const float* sums) const {
    for (int i = 0; i < strips * kStrip; i += kLanes) {
      float scale = segment.update->scales[strip + i / kStrip];
      shrunk_.put(segment.first_row + row, strip * kStrip + i, load(sums + i) * scale);
    }
  }

  // Whether the kSideBySide segments from `first` on are single rows, with equally many strips of A.
  bool are_alike_rows(int first) const {
    if (args_.tokens || first + kSideBySide > args_.segments.size) return false;
    for (int i = first; i < first + kSideBySide; i++) {
      const Segment& segment = args_.segments[i];
      if (segment.rows > 1 || segment.update->a.strips() != args_.segments[first].update->a.strips())
        return false;
    }
    return true;
  }

  // Does the task for its own segment and for those alike that follow.
  void shrink_side_by_side(int task) const {
    Place place = shrink_place(task);
    const Segment* segments = &args_.segments[task / rank_panels()];
    for (int strip = place.strip; strip < place.strip + place.strips; strip++) {
      Staged<Weight> x[kSideBySide];
      const char* a[kSideBySide];
      for (int i = 0; i < kSideBySide; i++)
        x[i] = x_.from(segments[i].first_row), a[i] = segments[i].update->a.at(strip);
      alignas(kLine) float sums[kSideBySide][kStrip];
      multiply_side_by_side(x, a, place.matrix->chunks(), sums);
      for (int i = 0; i < kSideBySide; i++) put_shrunk(segments[i], 0, strip, 1, sums[i]);
    }
  }

  const LinearArgs& args_;
  Staged<Weight> x_, shrunk_;
};

}  // namespace lorikeet::LORIKEET_ISA
