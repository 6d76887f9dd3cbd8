// A product with some strips of a packed matrix, panel by panel, and the prefetching of its weights.
#pragma once

#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

// Where a product's weights start; `matrix` is null for none.
struct Place {
  const Matrix* matrix = nullptr;
  int strip = 0, strips = 0;
};

template <class Weight>
void prefetch_panel(Lookahead& lookahead, Place place, int chunk) {
  if (!place.matrix) return;
  const Matrix& matrix = *place.matrix;
  if (matrix.coding.bits || matrix.chunks() <= kPanelChunks)
    return lookahead.add(matrix.at(place.strip), place.strips * matrix.strip_bytes());
  size_t bytes = lesser(kPanelChunks, matrix.chunks() - chunk) * kChunkBytes<Weight>;
  for (int s = 0; s < place.strips; s++) lookahead.add(matrix.at(place.strip + s, chunk), bytes);
}

// Queues a place's weights from byte `first` up to byte `end`.
inline void prefetch_bytes(Lookahead& lookahead, Place place, size_t first, size_t end = ~size_t{0}) {
  size_t size = place.matrix ? place.strips * place.matrix->strip_bytes() : 0;
  if (end > size) end = size;
  if (first < end) lookahead.add(place.matrix->at(place.strip) + first, end - first);
}

// Multiplies through all of a matrix's inputs. Before each panel, `prepare(chunk)` may queue prefetches.
template <class Weight, class Prepare>
LORIKEET_INLINE void product(Staged<Weight> x, int rows, Place place, Sums sums, Lookahead& lookahead,
                             const Prepare& prepare) {
  const Matrix& matrix = *place.matrix;
  for (int chunk = 0; chunk < matrix.chunks(); chunk += kPanelChunks) {
    prepare(chunk + kPanelChunks);
    Panel panel = contiguous_panel<Weight>(place.strips, chunk, matrix.chunks());
    for (int s = 0; s < panel.strips; s++) panel.strip[s] = matrix.at(place.strip + s, chunk);
    multiply(x.from(0, chunk), rows, panel, sums, lookahead);
    sums.accumulate = true;
  }
}

}  // namespace lorikeet::LORIKEET_ISA
