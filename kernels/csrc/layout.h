// How weights and activations lie in memory. The layout is the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

// For code that is compiled once per instruction set. A shared out-of-line copy could be the AVX-512
// one, which the linker would then also hand to a processor without it.
#define LORIKEET_INLINE inline __attribute__((always_inline))
#define LORIKEET_LAMBDA __attribute__((always_inline))

namespace lorikeet {

// A matrix is cut into strips of 16 columns (output features), and a strip into chunks of 16 input features.
// A strip is contiguous, so a matmul reads it once, front to back. Both sizes are padded with zeros.
constexpr int kStrip = 16;

constexpr int kLine = 64;  // bytes in a cache line

// A KV block holds one strip of keys (a token is a column) and one chunk of values (a token is an input).
constexpr int kBlockTokens = kStrip;

enum class Dtype { float32, bfloat16, int8 };

struct Bf16 {
  uint16_t bits;
};

LORIKEET_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
LORIKEET_INLINE constexpr int padded(int count) { return ceil_div(count, kStrip) * kStrip; }
LORIKEET_INLINE constexpr int lesser(int a, int b) { return a < b ? a : b; }
LORIKEET_INLINE constexpr int greater(int a, int b) { return a > b ? a : b; }

LORIKEET_INLINE constexpr size_t element_bytes(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::bfloat16 ? 2 : 1;
}

LORIKEET_INLINE constexpr size_t chunk_bytes(Dtype dtype) { return kStrip * kStrip * element_bytes(dtype); }

// The index of a weight in its strip. Neighbouring inputs fill a 32-bit lane, as vdpbf16ps wants them.
template <class Weight>
LORIKEET_INLINE constexpr size_t strip_index(size_t input, size_t column) {
  constexpr size_t kPerWord = 4 / sizeof(Weight);
  return (input / kPerWord * kStrip + column) * kPerWord + input % kPerWord;
}

// How a quantised matrix holds its weights; see Quantized in quantized.py.
//
// A strip is a run of groups. A group is one line of words, then its codes. A column's word is its float32
// scale with the zero point for the lowest byte. In a line of codes each column has 4 bytes: 4 inputs at
// 8 bits, and at 4 bits 4 in the low halves and the next 4 in the high ones.
struct Quantization {
  int bits = 0;             // 0 for a matrix of floats
  int padded_features = 0;  // the input features after ordering and padding
  int group = 0;            // inputs that share a scale; at 8 bits, all
  bool rotated = false;
  const int32_t* order = nullptr;  // the input feature at each index, or -1 for padding; null if unpermuted
  const float* input_scales =
      nullptr;  // multiplies each input feature first; padded to whole strips, or null

  LORIKEET_INLINE size_t group_bytes() const { return kLine + size_t(group) * kStrip * bits / 8; }
};

constexpr int kRotation = 64;   // inputs that one Hadamard matrix mixes
constexpr int kCodeBlock = 32;  // groups are made of these

// A strip of MXFP4 weights has 4 lines of codes for each block of kCodeBlock inputs. A column's word in a
// line has 4 even inputs in its low half, and 4 odd ones above. After the codes come the blocks' scales, a
// byte for each column.
constexpr size_t kMxfp4BlockBytes = kStrip * kCodeBlock / 2;

struct Matrix {
  const char* data = nullptr;
  Dtype dtype = Dtype::float32;  // for a quantised matrix, the type of the adapters on it
  int out_features = 0;
  int in_features = 0;
  Quantization quantization = {};
  bool mxfp4 = false;

  LORIKEET_INLINE int strips() const { return ceil_div(out_features, kStrip); }
  LORIKEET_INLINE int chunks() const { return ceil_div(in_features, kStrip); }
  LORIKEET_INLINE int blocks() const { return in_features / kCodeBlock; }
  LORIKEET_INLINE size_t strip_bytes() const {
    if (mxfp4) return blocks() * kMxfp4BlockBytes + ceil_div(blocks() * kStrip, kLine) * kLine;
    return quantization.bits ? quantization.padded_features / quantization.group * quantization.group_bytes()
                             : chunks() * chunk_bytes(dtype);
  }
  LORIKEET_INLINE size_t bytes() const { return strips() * strip_bytes(); }
  LORIKEET_INLINE const char* at(int strip, int chunk = 0) const {
    return data + strip * strip_bytes() + chunk * chunk_bytes(dtype);
  }
};

// Activations, in float32. Whole strips may be written; what lies past `width` means nothing.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  size_t stride = 0;  // in floats

  LORIKEET_INLINE float* operator[](int row) const { return data + row * stride; }
};

// An odd number of cache lines to a row keeps a column of rows out of one cache set.
LORIKEET_INLINE constexpr size_t row_stride(int width) {
  return size_t(ceil_div(width, kStrip) | 1) * kStrip;
}

template <class T>
struct Span {
  const T* data = nullptr;
  int size = 0;

  LORIKEET_INLINE const T* begin() const { return data; }
  LORIKEET_INLINE const T* end() const { return data + size; }
  LORIKEET_INLINE const T& operator[](int index) const { return data[index]; }
};

}  // namespace lorikeet
