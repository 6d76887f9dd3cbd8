#include "weights.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <stdexcept>

namespace lorikeet {
namespace {

// Four words of four rows become four words of four lines of a strip.
void transpose_four(const char* from, size_t row_bytes, char* to) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Four rows[4];
  for (int i = 0; i < 4; i++) std::memcpy(rows + i, from + i * row_bytes, sizeof(Four));
  for (int i = 0; i < 4; i++) {
    Four line = {rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
    std::memcpy(to + i * kLine, &line, sizeof(line));
  }
}

// Every type packs as a transposition of 32-bit words. `target` is zeroed already.
void pack(const Unpacked& source, char* target) {
  Matrix shape{nullptr, source.dtype, source.out_features, source.in_features};
  size_t row_bytes = size_t(source.in_features) * element_bytes(source.dtype);
  size_t words = row_bytes / 4;
  for (int strip = 0; strip < shape.strips(); strip++) {
    const char* from = static_cast<const char*>(source.data) + strip * kStrip * row_bytes;
    char* to = target + strip * shape.strip_bytes();
    int columns = lesser(kStrip, source.out_features - strip * kStrip);
    auto copy = [&](size_t word, int column, size_t bytes) {
      std::memcpy(to + (word * kStrip + column) * 4, from + column * row_bytes + word * 4, bytes);
    };
    // One cache line of each row at a time: rows whose length is a power of two share cache sets.
    for (size_t first = 0; first < words; first += 16) {
      size_t end = first + 16 < words ? first + 16 : words;
      int column = 0;
      for (; end == first + 16 && column + 4 <= columns; column += 4) {
        for (size_t word = first; word < end; word += 4)
          transpose_four(from + column * row_bytes + word * 4, row_bytes, to + (word * kStrip + column) * 4);
      }
      for (; column < columns; column++) {
        for (size_t word = first; word < end; word++) copy(word, column, 4);
      }
    }
    if (row_bytes % 4 == 0) continue;
    for (int column = 0; column < columns; column++) copy(words, column, row_bytes % 4);
  }
}

void pack(const UnpackedCodes& source, char* target) {
  const Matrix& shape = source.shape;
  const Quantization& quantization = shape.quantization;
  int groups = quantization.padded_features / quantization.group, per_word = 32 / quantization.bits;
  for (int column = 0; column < shape.out_features; column++) {
    auto word = reinterpret_cast<uint32_t*>(target + column / kStrip * shape.strip_bytes()) + column % kStrip;
    const uint8_t* codes = source.codes + size_t(column) * quantization.padded_features;
    for (size_t group = size_t(column) * groups, end = group + groups; group < end; group++) {
      *word = (std::bit_cast<uint32_t>(source.scales[group]) & 0xffffff00) | source.zeros[group];
      word += kStrip;
      for (int i = 0; i < quantization.group; i += per_word, codes += per_word, word += kStrip) {
        uint32_t quads[2];
        std::memcpy(quads, codes, 4);
        std::memcpy(quads + 1, codes + per_word - 4, 4);
        *word = quantization.bits == 8 ? quads[0] : quads[0] | quads[1] << 4;
      }
    }
  }
}

void pack(const UnpackedMxfp4& source, char* target) {
  const Matrix& shape = source.shape;
  const uint8_t *codes = source.codes, *scale = source.scales;
  for (int column = 0; column < shape.out_features; column++) {
    char* block = target + column / kStrip * shape.strip_bytes();
    char* scales = block + shape.blocks() * kMxfp4BlockBytes + column % kStrip;
    for (int i = 0; i < shape.blocks(); i++, block += kMxfp4BlockBytes, codes += kCodeBlock / 2, scale++) {
      if (*scale > 252) throw std::invalid_argument("an MXFP4 scale is NaN or too large");
      if (*scale < 2) continue;  // weights under 2^-123 become 0, since they could be denormal
      scales[i * kStrip] = *scale;
      for (int line = 0; line < 4; line++) {
        uint32_t word;  // its nibbles are unshuffled, the even ones to the low half
        std::memcpy(&word, codes + 4 * line, 4);
        word = (word & 0xf00ff00f) | (word >> 4 & 0x00f000f0) | (word << 4 & 0x0f000f00);
        word = (word & 0xff0000ff) | (word >> 8 & 0x0000ff00) | (word << 8 & 0x00ff0000);
        std::memcpy(block + line * kLine + column % kStrip * 4, &word, 4);
      }
    }
  }
}

const Matrix& checked(const Matrix& shape) {
  constexpr int kMostInputs = 1 << 16;  // an 8-bit row's sum must fit in 32 bits
  const Quantization& quantization = shape.quantization;
  bool whole = quantization.group > 0 && quantization.group % kCodeBlock == 0 &&
               quantization.padded_features % quantization.group == 0 &&
               (!quantization.rotated || quantization.padded_features % kRotation == 0);
  bool known = quantization.bits == 4 ||
               (quantization.bits == 8 && quantization.group == quantization.padded_features &&
                quantization.padded_features <= kMostInputs);
  auto outside = [&](int32_t input) { return input >= shape.in_features; };
  bool fits = quantization.order ? std::none_of(quantization.order,
                                                quantization.order + quantization.padded_features, outside)
                                 : shape.in_features <= quantization.padded_features;
  if (!whole || !known || !fits || shape.in_features < 1)
    throw std::invalid_argument("the codes don't fit their matrix");
  return shape;
}

}  // namespace

PackedMatrix::PackedMatrix(Arena& arena, const UnpackedCodes& source)
    : matrix(checked(source.shape)), memory(arena.take(matrix.bytes())) {
  size_t groups =
      size_t(matrix.out_features) * matrix.quantization.padded_features / matrix.quantization.group;
  // AMX takes the zero points off the codes in signed bytes.
  if (matrix.quantization.bits == 4 && *std::max_element(source.zeros, source.zeros + groups) > 128)
    throw std::invalid_argument("the zero points don't fit 4-bit codes");
  pack(source, memory.get());
  matrix.data = memory.get();
  if (const int32_t* given = matrix.quantization.order) {
    order = std::make_shared<std::vector<int32_t>>(given, given + matrix.quantization.padded_features);
    matrix.quantization.order = order->data();
  }
  if (const float* given = matrix.quantization.input_scales) {
    input_scales = std::make_shared<std::vector<float>>(given, given + matrix.in_features);
    input_scales->resize(padded(matrix.in_features));
    matrix.quantization.input_scales = input_scales->data();
  }
}

PackedMatrix::PackedMatrix(Arena& arena, const UnpackedMxfp4& source)
    : matrix(source.shape), memory(arena.take(matrix.bytes())) {
  pack(source, memory.get());
  matrix.data = memory.get();
}

bool PackedMatrix::same_input_layout(const PackedMatrix& other) const {
  const Quantization &mine = matrix.quantization, &theirs = other.matrix.quantization;
  auto same = [](const auto& a, const auto& b) { return a && b ? *a == *b : a == b; };
  return matrix.dtype == other.matrix.dtype && mine.bits == theirs.bits &&
         mine.padded_features == theirs.padded_features && mine.group == theirs.group &&
         mine.rotated == theirs.rotated && same(order, other.order) && same(input_scales, other.input_scales);
}

PackedMatrix::PackedMatrix(Arena& arena, const Unpacked& source)
    : matrix{nullptr, source.dtype, source.out_features, source.in_features},
      memory(arena.take(matrix.bytes())) {
  pack(source, memory.get());
  matrix.data = memory.get();
}

void Adapter::set(int index, const std::vector<Term>& terms, const std::vector<Vectors>& vectors) {
  if (terms.empty() && vectors.empty()) throw std::invalid_argument("an update needs a site and a term");
  Site site;
  Packed known;
  if (!terms.empty()) pack_terms(terms, site, known);
  for (const auto& [part, gain, shift] : vectors) {
    int columns = greater(gain.size(), shift.size());
    if (!gain.empty() && !shift.empty() && gain.size() != shift.size())
      throw std::invalid_argument("a gain and its shift differ in length");
    site.affines.push_back({part, columns, pack_vector(gain), pack_vector(shift)});
  }
  site.update.affines = {site.affines.data(), int(site.affines.size())};
  store(index, std::move(site));
}

void Adapter::set_experts(int index, const std::vector<std::vector<Term>>& experts) {
  Site site;
  Packed known;
  site.experts.resize(experts.size());
  for (size_t expert = 0; expert < experts.size(); expert++) {
    if (!experts[expert].empty()) pack_terms(experts[expert], site.experts[expert], known);
    site.expert_updates.push_back(site.experts[expert].update);
  }
  site.update.experts = {site.expert_updates.data(), int(experts.size())};
  store(index, std::move(site));
}

void Adapter::store(int index, Site site) {
  if (index < 0) throw std::invalid_argument("an update needs a site and a term");
  site.changed = true;
  if (sites_.size() <= size_t(index)) sites_.resize(index + 1);
  sites_[index] = std::move(site);
}

const float* Adapter::pack_vector(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  char* memory = memory_.emplace_back(arena_.take(padded(values.size()) * sizeof(float))).get();
  return static_cast<const float*>(std::memcpy(memory, values.data(), values.size() * sizeof(float)));
}

// The sources follow each other, and each starts a strip.
Matrix Adapter::pack_stack(const std::vector<Unpacked>& sources, Packed& known) {
  Matrix& stack = known[sources];
  if (stack.data) return stack;
  stack = {nullptr, sources[0].dtype, 0, sources[0].in_features};
  for (const Unpacked& source : sources)
    stack.out_features = padded(stack.out_features) + source.out_features;
  char* memory = memory_.emplace_back(arena_.take(stack.bytes())).get();
  stack.data = memory;
  for (const Unpacked& source : sources) {
    if (source.dtype != stack.dtype || source.in_features != stack.in_features)
      throw std::invalid_argument("A matrices differ");
    pack(source, memory);
    memory += ceil_div(source.out_features, kStrip) * stack.strip_bytes();
  }
  return stack;
}

void Adapter::pack_terms(const std::vector<Term>& terms, Site& site, Packed& known) {
  std::vector<Unpacked> sources;
  for (const Term& term : terms) sources.push_back(term.a);
  Matrix a = pack_stack(sources, known);
  for (const Term& term : terms) {
    int first = site.scales.size(), rank = term.a.out_features;
    if (int(term.rank_scales.size()) != (a.dtype == Dtype::int8 ? rank : 0))
      throw std::invalid_argument("the scales don't fit A");
    site.scales.resize(first + padded(rank), term.scale);
    for (size_t i = 0; i < term.rank_scales.size(); i++) site.scales[first + i] *= term.rank_scales[i];
    for (const auto& [part, b] : term.b) {
      if (b.dtype != a.dtype || b.in_features != rank) throw std::invalid_argument("B doesn't fit A");
      site.expansions.push_back({part, first / kStrip, pack_stack({b}, known)});
    }
  }
  site.update = {a, site.scales.data(), {site.expansions.data(), int(site.expansions.size())}, {}};
}

KvCache::KvCache(Dtype dtype, int blocks, int layers, int heads, int head_size, bool quantized)
    : blocks_(blocks), layers_(layers), first_{nullptr, dtype, quantized, 0, heads, head_size} {
  if (blocks < 1 || layers < 1 || heads < 1 || head_size < 1) throw std::invalid_argument("an empty cache");
  // More than any machine has, and where the sizes below could wrap around.
  if (double(blocks) * layers * heads * head_size > 0x1p48) throw std::bad_alloc();
  first_.block_stride = first_.page_bytes() * heads * layers;
  pages_ = std::make_unique<Pages>(first_.block_stride * blocks);
  first_.data = pages_->data();
  toucher_ = std::make_unique<PageToucher>(*pages_);
}

void KvCache::will_write(const std::vector<Sequence>& sequences) {
  int highest = 0;
  for (const Sequence& each : sequences)
    highest = greater(highest, each.blocks[(each.position + each.rows - 1) / kBlockTokens]);
  toucher_->follow((highest + size_t{1}) * first_.block_stride);
}

KvLayer KvCache::layer(int index) const {
  if (index < 0 || index >= layers_) throw std::out_of_range("no such layer in the cache");
  KvLayer layer = first_;
  layer.data += size_t(index) * layer.heads * layer.page_bytes();
  return layer;
}

}  // namespace lorikeet
