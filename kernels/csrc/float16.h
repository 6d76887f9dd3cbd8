// Converts float16 weights to bfloat16 with integer arithmetic, which every processor's vectors have.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lorikeet {

namespace float16 {

inline uint16_t to_bfloat16(uint16_t value) {
  uint32_t sign = value & 0x8000, magnitude = value & 0x7fff;
  if (magnitude >= 0x7c00) return sign | (magnitude == 0x7c00 ? 0x7f80 : 0x7fc0);    // infinity, or NaN
  uint32_t bits = magnitude < 0x400 ? std::bit_cast<uint32_t>(magnitude * 0x1p-24f)  // subnormal, or zero
                                    : (magnitude << 13) + ((127 - 15) << 23);
  return sign | (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Nearly all weights are normal numbers. Those only lose 3 bits, with ties to even, and change their bias.
[[gnu::always_inline]] inline void convert(uint16_t* values, size_t count) {
  constexpr size_t kLanes = 16;
  using Lanes = uint16_t __attribute__((vector_size(2 * kLanes)));
  using Quads = uint64_t __attribute__((vector_size(2 * kLanes)));
  for (; count >= kLanes; values += kLanes, count -= kLanes) {
    Lanes given;
    std::memcpy(&given, values, sizeof given);
    Lanes magnitude = given & 0x7fff;
    // The lowest and the highest exponent carry into the sign.
    Quads unusual = Quads(((magnitude + 0x400) | (magnitude - 0x400)) & 0x8000);
    if (unusual[0] | unusual[1] | unusual[2] | unusual[3]) [[unlikely]] {
      std::transform(values, values + kLanes, values, to_bfloat16);
      continue;
    }
    Lanes converted = (given ^ magnitude) | (((magnitude + 3 + (given >> 3 & 1)) >> 3) + ((127 - 15) << 7));
    std::memcpy(values, &converted, sizeof converted);
  }
  std::transform(values, values + count, values, to_bfloat16);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] inline void convert_with_avx2(uint16_t* values, size_t count) {
  convert(values, count);
}
#endif

}  // namespace float16

inline void float16_to_bfloat16(uint16_t* values, size_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return float16::convert_with_avx2(values, count);
#endif
  float16::convert(values, count);
}

}  // namespace lorikeet
