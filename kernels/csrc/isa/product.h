// A product with some strips of a packed matrix, panel by panel, and the prefetching of its weights.
#pragma once

#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

// Consecutive strips of a matrix; `matrix` is null for an empty range.
struct StripRange {
  const Matrix* matrix = nullptr;
  int strip = 0, strips = 0;
};

template <class Weight>
void prefetch_panel(Prefetcher& prefetcher, StripRange range, int chunk) {
  if (!range.matrix) return;
  const Matrix& matrix = *range.matrix;
  if (matrix.quantization.bits || matrix.mxfp4 || matrix.chunks() <= kPanelChunks)
    return prefetcher.add(matrix.at(range.strip), range.strips * matrix.strip_bytes());
  size_t bytes = lesser(kPanelChunks, matrix.chunks() - chunk) * kChunkBytes<Weight>;
  for (int s = 0; s < range.strips; s++) prefetcher.add(matrix.at(range.strip + s, chunk), bytes);
}

// Queues a range's weights from byte `first` up to byte `end`.
inline void prefetch_bytes(Prefetcher& prefetcher, StripRange range, size_t first, size_t end = ~size_t{0}) {
  size_t size = range.matrix ? range.strips * range.matrix->strip_bytes() : 0;
  if (end > size) end = size;
  if (first < end) prefetcher.add(range.matrix->at(range.strip) + first, end - first);
}

// Multiplies through all of a matrix's inputs. Before each panel, `prepare(chunk)` may queue prefetches.
template <class Weight, int kJoined, class Prepare>
LORIKEET_INLINE void product(Staged<Weight, kJoined> x, int rows, StripRange range, Sums sums,
                             Prefetcher& prefetcher, const Prepare& prepare) {
  const Matrix& matrix = *range.matrix;
  for (int chunk = 0; chunk < matrix.chunks(); chunk += kPanelChunks) {
    prepare(chunk + kPanelChunks);
    Panel panel = contiguous_panel<Weight>(range.strips, chunk, matrix.chunks());
    for (int s = 0; s < panel.strips; s++) panel.strip[s] = matrix.at(range.strip + s, chunk);
    multiply(x.from(0, chunk), rows, panel, sums, prefetcher);
    sums.accumulate = true;
  }
}

}  // namespace lorikeet::LORIKEET_ISA
