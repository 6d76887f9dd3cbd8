// The ops' arguments, and the table through which one instruction set's build of them is called.
//
// Batch invariance: every output element sums over its inputs in one fixed order, which depends on
// neither the number of rows, nor the segments, nor the threads.
#pragma once

#include "layout.h"

namespace lorikeet {

class ThreadPool;

// One B matrix: it reads the shrunk rows from `first_chunk` on, and adds to one part of the output.
struct Expansion {
  int part;
  int first_chunk;
  Matrix b;
};

// One part's gain and shift, each padded to whole strips, or null. See Update in interface.py.
struct Affine {
  int part;
  int out_features;
  const float *gain, *shift;
};

// What one adapter changes at one site. The A matrices of all its terms are concatenated.
struct Update {
  Matrix a;
  const float* scales = nullptr;  // one for each column of `a`, in whole strips
  Span<Expansion> expansions;
  Span<Affine> affines;
  Span<Update> experts = {};  // at a site of experts, in place of all the rest; it may end early
};

// Consecutive rows with one adapter. Longer runs are cut, so that several threads can work on them.
constexpr int kSegmentRows = 48;
struct Segment {
  int first_row;
  int rows;
  const Update* update;
};

struct NormVectors {
  const float* weight = nullptr;  // padded to whole strips; null for no norm
  const float* bias = nullptr;    // padded in the same way; null for an RMS norm
  Span<Segment> replaced;         // the rows whose adapter has its own weight or bias

  LORIKEET_INLINE NormVectors of(int row) const {
    for (const Segment& segment : replaced) {
      if (row < segment.first_row || row >= segment.first_row + segment.rows) continue;
      const Affine& own = segment.update->affines[0];
      return {own.gain ? own.gain : weight, own.shift ? own.shift : bias, {}};
    }
    return *this;
  }
};

// One segment's Expansion, flattened for speed: every panel of a matmul walks a list of these.
struct Addition {
  int first_row, rows;
  int first_chunk, chunks;
  Dtype dtype;
  const char* b;
};

// One slice of a fused projection, such as q, k or v.
struct Part {
  Matrix weight;
  const float* bias = nullptr;  // padded to whole strips
  Rows out;
  Span<Addition> additions = {};
};

// See Activation and ClampedSwiglu in interface.py.
enum class ActivationKind { none, silu, gelu, cap, sigmoid, clamped };
struct Activation {
  ActivationKind kind = ActivationKind::none;
  float limit = 1, alpha = 1;
};

enum class Finish {
  store,  // out = activation(y)
  add,    // out += activation(y)
  gate,   // the first part's out = activation(first part's y) * second part's y
};

// y = gain * (W norm(x) + scale * B (A norm(x))) + shift + bias, with each segment's own update.
struct LinearArgs {
  Rows x;
  NormVectors norm;
  float norm_epsilon;
  Span<Part> parts;
  Span<Segment> segments;
  int rank_strips;  // of the widest `a` among the segments
  Activation activation;
  Finish finish;
  char* scratch;                  // see scratch_bytes
  Span<Segment> affine_segments;  // the segments with a gain or a shift
  Span<Span<char>> upcoming;      // what the next projection's shrink will read; only prefetched
  // For an embedding: x is one-hot, with this scale at each row's token, and `out` holds W x already.
  const int32_t* tokens = nullptr;
  float token_scale = 1;
  const int32_t* gather = nullptr;  // if set, the row of x and of its norm that each of x.count rows reads
};

constexpr int kMostLinears = 64;  // in one call

// Staged inputs lie chunk by chunk. An odd row count keeps the chunks from sharing cache sets.
LORIKEET_INLINE constexpr size_t staged_stride(int rows) { return size_t(rows | 1) * kStrip; }

LORIKEET_INLINE constexpr size_t linear_scratch_bytes(int rows, int width, int rank_strips) {
  return staged_stride(rows) * (ceil_div(width, kStrip) + rank_strips) * sizeof(float);
}

// After the staged inputs, the scratch has one output row for each segment; see DeferredRows.
LORIKEET_INLINE size_t deferred_stride(const LinearArgs& args) {
  int width = 0;
  for (const Part& part : args.parts) width += padded(part.weight.out_features);
  return row_stride(width);
}

LORIKEET_INLINE size_t float_scratch_bytes(const LinearArgs& args) {
  return linear_scratch_bytes(args.x.count, args.x.width, args.rank_strips) +
         args.segments.size * deferred_stride(args) * sizeof(float);
}

// Quantised weights need more after that: the rounded rows (see ByteRows), in an odd number of lines each,
// and a row of floats for each thread.
LORIKEET_INLINE constexpr size_t rounded_stride(const Quantization& quantization) {
  return size_t((ceil_div(3 * quantization.padded_features, kLine) + 2) | 1) * kLine;
}

LORIKEET_INLINE constexpr size_t rounding_scratch_bytes(int width, const Quantization& quantization) {
  return size_t(padded(width) + quantization.padded_features) * sizeof(float);
}

LORIKEET_INLINE size_t scratch_bytes(const LinearArgs& args, int threads) {
  size_t bytes = float_scratch_bytes(args);
  const Quantization& quantization = args.parts[0].weight.quantization;
  if (!quantization.bits) return bytes;
  return bytes + args.x.count * rounded_stride(quantization) +
         threads * rounding_scratch_bytes(args.x.width, quantization);
}

// One sequence's rows in a step.
struct Sequence {
  int first_row;
  int rows;
  int position;  // of the first row
  const int32_t* blocks;
};

constexpr int kMostQueryRows = 192;  // of a task
constexpr int kWidestKeyTile = 128;
constexpr int kSplitKeys =
    512;  // keys that have a softmax of their own, so that a thread can take them alone

LORIKEET_INLINE constexpr int first_visible(int position, int window) {
  return window ? greater(0, position - window + 1) : 0;
}

// One layer's view of the cache. A head's page holds its strip of keys, then its chunk of values. In a
// quantised cache each of the two is a line with the tokens' scales, then codes of 8 bits. The keys are then
// a strip of a quantised matrix; see Quantization.
struct KvLayer {
  char* data;
  Dtype dtype;  // the model's
  bool quantized;
  size_t block_stride;  // in bytes
  int heads;
  int head_size;

  LORIKEET_INLINE size_t keys_bytes() const {
    return quantized * kLine + ceil_div(head_size, kStrip) * chunk_bytes(quantized ? Dtype::int8 : dtype);
  }
  LORIKEET_INLINE size_t page_bytes() const { return 2 * keys_bytes(); }
  LORIKEET_INLINE char* page(int block, int head) const {
    return data + block * block_stride + head * page_bytes();
  }
};

// One task of attention, for one KV head of a sequence.
struct AttentionTask {
  const Sequence* sequence;
  int head;
  int first,
      count;  // tokens to write, or query rows, which are counted in token * group + head within the group
  int first_key = 0, end_key = 0;
  bool writes = false;   // whether it first writes all the sequence's tokens
  int partial_row = -1;  // where a task that has only one split leaves its rows' states

  LORIKEET_INLINE int first_block() const { return first_key / kBlockTokens; }
  LORIKEET_INLINE int end_block() const { return ceil_div(end_key, kBlockTokens); }
  LORIKEET_INLINE char* page(const KvLayer& cache, int block) const {
    return cache.page(sequence->blocks[block], head);
  }
};

// Rotates q and k, writes k and v to the cache, and attends causally over the cache.
struct AttentionArgs {
  Rows q, k, v;
  Rows angles;  // the cosines, then the sines, of each rotated pair; may have no width
  Rows out;
  KvLayer cache;
  float scale;
  int window;          // keys that a token sees, its own included; 0 for all
  float cap;           // for the scaled scores; 0 for none
  const float* sinks;  // one for each query head, or null
  // Three phases: tokens to write, query rows that attend, and query rows whose splits are joined.
  Span<AttentionTask> writes, queries, joins;
  int most_rows;  // of a task
  char* scratch;  // attention_scratch_bytes for each thread, then the states that splits leave
};

// The size of one query row's state; see Softmax.
LORIKEET_INLINE constexpr int softmax_floats(int head_size) { return padded(head_size) + 2 * kStrip; }

// Three heads to work on, two states and a query of twice that size for each row, and copies of a tile.
LORIKEET_INLINE constexpr size_t attention_scratch_bytes(int head_size, int rows) {
  return size_t(3 + 4 * rows + kWidestKeyTile) * softmax_floats(head_size) * sizeof(float);
}

// See Chunk in interface.py.
struct StateWrite {
  int count, slot;
};

// One sequence's rows in a step, as the recurrent ops see them.
struct RecurrentSequence {
  int first_row, rows;
  int slot;  // to start from; -1 for a state of zeros
  Span<StateWrite> writes;
};

constexpr int kStateColumns = 256;  // the most columns of a state that one task takes
constexpr int kMostTaps = 16;

// See Convolution in interface.py.
struct ConvolutionArgs {
  Rows x, out;
  Rows state;         // a row for each slot
  Rows weight;        // a row for each tap, padded to whole strips
  const float* bias;  // padded in the same way
  bool silu;
  Span<RecurrentSequence> sequences;
  float* scratch;  // kStateColumns floats for each tap but one, for each thread
};

// The numbers that all columns of a head share for one token.
struct DeltaFactors {
  float q_scale, k_scale, decay, beta;
};

// See DeltaRule in interface.py.
struct DeltaRuleArgs {
  Rows q, k, v, a, b, out;
  Rows state;  // a row for each slot
  int key_size;
  const float *rate, *bias;
  Span<RecurrentSequence> sequences;
  float* scratch;         // key_size * kStateColumns floats for each thread
  DeltaFactors* factors;  // room for each row's heads
};

// How one row's token is sampled; see SamplingMetadata in interface.py.
struct SamplingMetadata {
  float temperature;
  int top_k;
  float top_p;
  double draw;
  float repetition_penalty, frequency_penalty, presence_penalty;
  Span<int32_t> history;
  int counted_from;
  int top_n;
  float typical_p = 1;
  Span<uint8_t> green_list = {};  // off if `data` is null, like `mask`
  float green_bias = 0;
  float min_p = 0;
  Span<int32_t> biased_ids = {};
  Span<float> biases = {};
  Span<uint8_t> mask = {};
  bool processed_logprobs = false;
};

constexpr int32_t kNotFinite = -1, kNoneAllowed = -2;

struct SamplerOutput {
  int32_t token;  // or one of the two failures above
  float logprob;
  int32_t* top_ids;  // room for top_n
  float* top_logprobs;
};

struct SampleArgs {
  Rows logits;
  const SamplingMetadata* params;  // one for each row
  SamplerOutput* output;           // one for each row
  char* scratch;                   // sample_scratch_bytes for each thread
};

constexpr int kSampleRun = 256;  // scores summed in float32 before the sum goes on in float64

// A score and a mass for each token, then three totals for each run.
LORIKEET_INLINE constexpr size_t sample_scratch_bytes(int vocab) {
  return sizeof(float) * (2 * padded(vocab) + padded(3 * ceil_div(vocab, kSampleRun)));
}

struct Kernels {
  const char* name;
  void (*embed)(ThreadPool&, const Matrix& table, const int32_t* tokens, float scale, const Rows& out);
  void (*linear)(ThreadPool&, Span<LinearArgs>);  // layers of one type, which share each parallel region
  // Each run of `width` columns is normalised by itself.
  void (*normalize)(ThreadPool&, const Rows& x, int width, const NormVectors&, float epsilon);
  void (*multiply)(ThreadPool&, const Rows& x, const Rows& gate, Activation);
  void (*attention)(ThreadPool&, const AttentionArgs&);
  void (*convolve)(ThreadPool&, const ConvolutionArgs&);
  void (*delta_rule)(ThreadPool&, const DeltaRuleArgs&);
  void (*sample)(ThreadPool&, const SampleArgs&);
};

}  // namespace lorikeet
