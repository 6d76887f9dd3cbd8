// The operands of the matrix product: staged inputs, a panel of weights, and the sums.
#pragma once

#include "vector.h"

namespace lorikeet::LORIKEET_ISA {

constexpr int kPerStrip = kStrip / kLanes;  // vectors
constexpr int kPanelColumns = kPanelStrips * kStrip;

template <class Weight>
constexpr size_t kChunkBytes = kStrip * kStrip * sizeof(Weight);

// Whether AMX multiplies this type. It rounds unlike the vector instructions, so it must then take any number
// of rows.
template <class Weight>
constexpr bool kOnAmx = kHasAmx && sizeof(Weight) == 2;

// Makes vector instructions treat denormal numbers as this type's product does. Only AMX's flushes them.
template <class Weight>
class FlushedDenormals {};

// Inputs staged as [chunk][row][16], so that any run of rows makes a tile. With kJoined = 2, a row's chunks
// lie together in pairs, and a product must start at an even chunk.
template <class Weight, int kJoined = 1>
struct Staged {
  Input<Weight>* data;
  size_t chunk_stride;

  LORIKEET_INLINE Input<Weight>* at(int row, unsigned chunk = 0) const {
    return data + (chunk - chunk % kJoined) * chunk_stride + (row * kJoined + chunk % kJoined) * kStrip;
  }
  LORIKEET_INLINE Staged from(int row, int chunk = 0) const { return {at(row, chunk), chunk_stride}; }
  LORIKEET_INLINE void put(int row, int input, Floats values) const {
    store_rounded(at(row, input / kStrip) + input % kStrip, values);
  }
};

// The fastest staging for a product with contiguous strips. AMX multiplies two chunks in the time of one.
template <class Weight>
using StagedRows = Staged<Weight, kOnAmx<Weight> ? 2 : 1>;

// Up to kPanelStrips strips of weights. Chunk c of strip s is at strip[s] + chunk_offsets[c], which
// describes a packed matrix and the scattered pages of a KV cache alike. AMX takes only contiguous strips.
struct Panel {
  const char* strip[kPanelStrips];
  int strips;
  const size_t* chunk_offsets;
  int chunks;
  size_t streamed_bytes = 0;  // of a strip, if AMX is to read whole strips from memory, and only once
};

// Where the products go: rows of floats. At 16 bytes it is passed in registers.
struct Sums {
  float* data;
  int stride;
  bool accumulate;

  LORIKEET_INLINE float* at(int row, int vector) const { return data + row * stride + vector * kLanes; }
};

}  // namespace lorikeet::LORIKEET_ISA
