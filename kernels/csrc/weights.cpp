#include "weights.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <stdexcept>

namespace lorikeet {
namespace {

// Either type packs as a transposition of 32-bit words. `target` is zeroed already.
void pack(const Unpacked& source, char* target) {
  Matrix shape{nullptr, source.dtype, source.out_features, source.in_features};
  size_t row_bytes = size_t(source.in_features) * (source.dtype == Dtype::float32 ? 4 : 2);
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
      for (int column = 0; column < columns; column++) {
        for (size_t word = first; word < end; word++) copy(word, column, 4);
      }
    }
    if (row_bytes % 4 == 0) continue;
    for (int column = 0; column < columns; column++) copy(words, column, 2);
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
  pack(source, memory.get());
  matrix.data = memory.get();
  if (const int32_t* given = matrix.quantization.order) {
    order = std::make_shared<std::vector<int32_t>>(given, given + matrix.quantization.padded_features);
    matrix.quantization.order = order->data();
  }
}

bool PackedMatrix::same_input_layout(const PackedMatrix& other) const {
  const Quantization &mine = matrix.quantization, &theirs = other.matrix.quantization;
  return matrix.dtype == other.matrix.dtype && mine.bits == theirs.bits &&
         mine.padded_features == theirs.padded_features && mine.group == theirs.group &&
         mine.rotated == theirs.rotated &&
         (order && other.order ? *order == *other.order : order == other.order);
}

PackedMatrix::PackedMatrix(Arena& arena, const Unpacked& source)
    : matrix{nullptr, source.dtype, source.out_features, source.in_features},
      memory(arena.take(matrix.bytes())) {
  pack(source, memory.get());
  matrix.data = memory.get();
}

void Adapter::set(int index, const std::vector<Term>& terms, const std::vector<Vectors>& vectors) {
  if (index < 0 || (terms.empty() && vectors.empty()))
    throw std::invalid_argument("an update needs a site and a term");
  Site site;
  site.changed = true;
  if (!terms.empty()) pack_terms(terms, site);
  for (const auto& [part, gain, shift] : vectors) {
    int columns = greater(gain.size(), shift.size());
    if (!gain.empty() && !shift.empty() && gain.size() != shift.size())
      throw std::invalid_argument("a gain and its shift differ in length");
    site.affines.push_back({part, columns, pack_vector(gain), pack_vector(shift)});
  }
  site.update.affines = {site.affines.data(), int(site.affines.size())};
  if (sites_.size() <= size_t(index)) sites_.resize(index + 1);
  sites_[index] = std::move(site);
}

const float* Adapter::pack_vector(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  char* memory = memory_.emplace_back(arena_.take(padded(values.size()) * sizeof(float))).get();
  return static_cast<const float*>(std::memcpy(memory, values.data(), values.size() * sizeof(float)));
}

void Adapter::pack_terms(const std::vector<Term>& terms, Site& site) {
  Matrix a{nullptr, terms[0].a.dtype, 0, terms[0].a.in_features};
  for (const Term& term : terms) a.out_features += padded(term.a.out_features);
  char* a_memory = memory_.emplace_back(arena_.take(a.bytes())).get();
  a.data = a_memory;

  for (const Term& term : terms) {
    if (term.a.dtype != a.dtype || term.a.in_features != a.in_features)
      throw std::invalid_argument("A matrices differ");
    int first_strip = site.scales.size();
    pack(term.a, a_memory + first_strip * a.strip_bytes());
    site.scales.resize(first_strip + ceil_div(term.a.out_features, kStrip), term.scale);
    for (const auto& [part, b] : term.b) {
      if (b.dtype != a.dtype || b.in_features != term.a.out_features)
        throw std::invalid_argument("B doesn't fit A");
      PackedMatrix packed(arena_, b);
      site.expansions.push_back({part, first_strip, packed.matrix});
      memory_.push_back(packed.memory);
    }
  }
  site.update = {a, site.scales.data(), {site.expansions.data(), int(site.expansions.size())}, {}};
}

KvCache::KvCache(Dtype dtype, int blocks, int layers, int heads, int head_size)
    : blocks_(blocks), layers_(layers), first_{nullptr, dtype, 0, heads, head_size} {
  if (blocks < 1 || layers < 1 || heads < 1 || head_size < 1) throw std::invalid_argument("an empty cache");
  // More than any machine has, and where the sizes below could wrap around.
  if (double(blocks) * layers * heads * head_size > 0x1p48) throw std::bad_alloc();
  first_.block_stride = first_.page_bytes() * heads * layers;
  pages_ = std::make_unique<Pages>(first_.block_stride * blocks);
  first_.data = pages_->data();
}

KvLayer KvCache::layer(int index) const {
  if (index < 0 || index >= layers_) throw std::out_of_range("no such layer in the cache");
  KvLayer layer = first_;
  layer.data += size_t(index) * layer.heads * layer.page_bytes();
  return layer;
}

}  // namespace lorikeet
