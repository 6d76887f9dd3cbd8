// Packed weights, and who owns them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "ops.h"
#include "pages.h"

namespace lorikeet {

// A contiguous [out_features, in_features] matrix, as checkpoints store it.
struct Unpacked {
  const void* data;
  Dtype dtype;
  int out_features;
  int in_features;

  auto operator<=>(const Unpacked&) const = default;
};

// A quantised matrix before packing; see Quantized in quantized.py.
struct UnpackedCodes {
  Matrix shape;
  const uint8_t* codes;  // [out_features, padded_features]
  const float* scales;   // [out_features, groups]
  const uint8_t* zeros;  // [out_features, groups]
};

// See Mxfp4 in mxfp4.py.
struct UnpackedMxfp4 {
  Matrix shape;
  const uint8_t *codes, *scales;
};

struct PackedMatrix {
  PackedMatrix(Arena& arena, const Unpacked& source);
  PackedMatrix(Arena& arena, const UnpackedCodes& source);
  PackedMatrix(Arena& arena, const UnpackedMxfp4& source);

  // Whether both matrices can be multiplied with the same staged inputs.
  bool same_input_layout(const PackedMatrix& other) const;

  Matrix matrix;
  std::shared_ptr<char> memory;
  std::shared_ptr<std::vector<int32_t>> order;
  std::shared_ptr<std::vector<float>> input_scales;
};

// scale * B (A x), with one B for each part of the projection that the term adds to.
struct Term {
  Unpacked a;
  float scale;
  std::vector<std::pair<int, Unpacked>> b;
  std::vector<float> rank_scales = {};  // for int8 matrices; see LowRank in interface.py
};

// One part's gain and shift. Either may be empty.
struct Vectors {
  int part;
  std::vector<float> gain, shift;
};

// One adapter's weights, packed in the order in which a step reads them.
class Adapter {
 public:
  explicit Adapter(size_t bytes) : arena_(bytes) {}

  void set(int site, const std::vector<Term>& terms, const std::vector<Vectors>& vectors = {});
  // Takes each expert's terms. A matrix that several experts share is packed once.
  void set_experts(int site, const std::vector<std::vector<Term>>& experts);

  size_t bytes() const { return arena_.taken(); }

  // The adapter's update at a site, or null if it has none there.
  const Update* at(int site) const {
    return size_t(site) < sites_.size() && sites_[site].changed ? &sites_[site].update : nullptr;
  }

 private:
  struct Site {
    bool changed = false;
    Update update;
    std::vector<float> scales;
    std::vector<Expansion> expansions;
    std::vector<Affine> affines;
    std::vector<Site> experts;
    std::vector<Update> expert_updates;
  };

  using Packed = std::map<std::vector<Unpacked>, Matrix>;

  void store(int index, Site site);
  void pack_terms(const std::vector<Term>& terms, Site& site, Packed& known);
  Matrix pack_stack(const std::vector<Unpacked>& sources, Packed& known);
  const float* pack_vector(const std::vector<float>& values);

  Arena arena_;
  std::vector<Site> sites_;
  std::vector<std::shared_ptr<char>> memory_;
};

// Keys and values of all layers. A block is contiguous, so memory is touched only as blocks are used.
class KvCache {
 public:
  KvCache(Dtype dtype, int blocks, int layers, int heads, int head_size, bool quantized = false);

  int blocks() const { return blocks_; }
  size_t bytes() const { return pages_->size(); }
  KvLayer layer(int index) const;

  // Says which blocks a step writes. New blocks come in ascending order, so the next are touched ahead.
  void will_write(const std::vector<Sequence>& sequences);

 private:
  int blocks_, layers_;
  KvLayer first_;
  std::unique_ptr<Pages> pages_;
  std::unique_ptr<PageToucher> toucher_;
};

}  // namespace lorikeet
