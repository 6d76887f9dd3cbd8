// Intel's matrix instructions (AMX). They work on eight tile registers, each of up to 16 rows of 64 bytes.
//
// They are in assembly, because GCC's intrinsics don't tell the compiler that they read memory. The checked
// build has plain loops in their place, which AddressSanitizer can see into and any processor can run.
#pragma once

#include "panel.h"

namespace lorikeet::LORIKEET_ISA {

constexpr int kAmxRows = 16;

// The shape of each register, as ldtilecfg reads it.
struct alignas(kLine) TileShapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// While it lives, vector instructions treat denormal numbers as 0, as AMX always does.
template <>
class FlushedDenormals<Bf16> {
 public:
  LORIKEET_INLINE FlushedDenormals() {
    asm volatile("stmxcsr %0" : "=m"(saved_));
    set(saved_ | 0x8040);
  }
  LORIKEET_INLINE ~FlushedDenormals() { set(saved_); }

 private:
  LORIKEET_INLINE static void set(uint32_t state) { asm volatile("ldmxcsr %0" : : "m"(state) : "memory"); }

  uint32_t saved_;
};

#ifndef LORIKEET_EMULATED
// Loading the shapes takes 75 ns and reading them 8. They can't be remembered instead, since PyTorch may
// have used the registers on this thread.
LORIKEET_INLINE void set_shapes(const TileShapes& shapes) {
  TileShapes current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (_mm512_cmpneq_epi32_mask(load<__m512i>(&current), load<__m512i>(&shapes)))
    asm volatile("ldtilecfg %0" : : "m"(shapes));
}

template <int kTile>
LORIKEET_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
LORIKEET_INLINE void tile_load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
LORIKEET_INLINE void tile_store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums += inputs times weights. Weights of one byte are multiplied with signed bytes, into integers.
template <class Weight, int kSums, int kInputs, int kWeights>
LORIKEET_INLINE void tile_multiply() {
#define LORIKEET_TILE_PRODUCT(name) \
  asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights))
  if constexpr (sizeof(Weight) == 2) {
    LORIKEET_TILE_PRODUCT("tdpbf16ps");
  } else if constexpr (Weight(-1) < 0) {
    LORIKEET_TILE_PRODUCT("tdpbssd");
  } else {
    LORIKEET_TILE_PRODUCT("tdpbsud");
  }
#undef LORIKEET_TILE_PRODUCT
}
#else
inline thread_local TileShapes tile_shapes;
inline thread_local Words tile_registers[8][kAmxRows];

inline void set_shapes(const TileShapes& shapes) { tile_shapes = shapes; }

template <int kTile>
void tile_zero() {
  for (Words& row : tile_registers[kTile]) row = Words{};
}

template <int kTile>
void tile_load(const void* from, size_t stride) {
  for (int row = 0; row < tile_shapes.rows[kTile]; row++)
    __builtin_memcpy(&tile_registers[kTile][row], static_cast<const char*>(from) + row * stride,
                     tile_shapes.row_bytes[kTile]);
}

template <int kTile>
void tile_store(void* to, size_t stride) {
  for (int row = 0; row < tile_shapes.rows[kTile]; row++)
    store(static_cast<char*>(to) + row * stride, tile_registers[kTile][row]);
}

template <class Weight, int kSums, int kInputs, int kWeights>
void tile_multiply() {
  int rows = tile_shapes.rows[kSums], lines = tile_shapes.rows[kWeights];
  if (rows == 0 || rows != tile_shapes.rows[kInputs] || 4 * lines != tile_shapes.row_bytes[kInputs])
    __builtin_trap();
  FlushedDenormals<Bf16> flushed;
  for (int row = 0; row < rows; row++) {
    Words &sums = tile_registers[kSums][row], *weights = tile_registers[kWeights];
    Floats even{}, odd{};  // the instruction sums these apart, so it rounds unlike dot_pairs
    for (int line = 0; line < lines; line++) {
      Words inputs = tile_registers[kInputs][row][line] + Words{};
      if constexpr (sizeof(Weight) == 2) {
        even = fma(low_halves(inputs), low_halves(weights[line]), even);
        odd = fma(high_halves(inputs), high_halves(weights[line]), odd);
      } else {
        for (int shift = 0; shift < 32; shift += 8) {
          Words top = weights[line] << shift;
          sums += Words((Ints(inputs << shift) >> 24) * (Weight(-1) < 0 ? Ints(top) >> 24 : Ints(top >> 24)));
        }
      }
    }
    if (sizeof(Weight) == 2) sums = Words(Floats(sums) + (even + odd));
  }
}
#endif

}  // namespace lorikeet::LORIKEET_ISA
