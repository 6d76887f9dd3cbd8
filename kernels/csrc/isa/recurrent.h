// The recurrent ops: the causal convolution and the gated delta rule.
//
// Both take one token at a time, with the same arithmetic in a prompt and in a decode, and their state is
// float32. So the bits don't depend on where a sequence is cut into chunks.
//
// A task has some columns of one sequence's state, which are contiguous in a slot: [rows][its columns].
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "lookahead.h"

namespace lorikeet::LORIKEET_ISA {

LORIKEET_INLINE void copy_rows(const float* from, size_t from_stride, float* to, size_t to_stride, int rows,
                               int width) {
  for (int row = 0; row < rows; row++)
    __builtin_memcpy(to + row * to_stride, from + row * from_stride, width * sizeof(float));
}

// The arguments come by value, or every store would make the compiler read them again.
inline void convolve_columns(ConvolutionArgs args, RecurrentSequence sequence, int first, float* history) {
  int past = args.weight.count - 1, width = lesser(kStateColumns, args.x.width - first);
  auto state = [&](int slot) { return args.state[slot] + first * past; };
  // A copy, since the slot may be overwritten before another write has taken its part of it.
  if (sequence.slot < 0) {
    __builtin_memset(history, 0, past * kStateColumns * sizeof(float));
  } else {
    copy_rows(state(sequence.slot), width, history, kStateColumns, past, width);
  }
  auto input = [&](int index) -> const float* {
    return index < past ? history + index * kStateColumns : args.x[sequence.first_row + index - past] + first;
  };
  for (int token = 0; token < sequence.rows; token++) {
    const float* inputs[kMostTaps];
    for (int tap = 0; tap <= past; tap++) inputs[tap] = input(token + tap);
    float* out = args.out[sequence.first_row + token] + first;
    for (int i = 0; i < width; i += kLanes) {
      __builtin_prefetch(inputs[past] + 2 * args.x.stride + i);
      __builtin_prefetch(out + 2 * args.out.stride + i, 1);
      Floats sum = load(args.bias + first + i);
      for (int tap = 0; tap <= past; tap++)
        sum = fma(load(args.weight[tap] + first + i), load(inputs[tap] + i), sum);
      store(out + i, args.silu ? times_sigmoid(sum, sum) : sum);
    }
  }
  for (const StateWrite& write : sequence.writes) {
    for (int row = 0; row < past; row++)
      __builtin_memcpy(state(write.slot) + row * width, input(write.count + row), width * sizeof(float));
  }
}

inline void convolve(ThreadPool& pool, const ConvolutionArgs& args) {
  int blocks = ceil_div(args.x.width, kStateColumns);
  pool.for_each(args.sequences.size * blocks, [&](int task, int thread) {
    float* history = args.scratch + thread * (args.weight.count - 1) * kStateColumns;
    convolve_columns(args, args.sequences[task / blocks], task % blocks * kStateColumns, history);
  });
}

// The columns of a head's state are independent, so a task takes as many as the first cache holds: 32 KB
// with AVX-512 and keys of 128. They go through all of a chunk's tokens before the next columns do.
class DeltaRule {
 public:
  explicit DeltaRule(const DeltaRuleArgs& args)
      : args_(args),
        heads_(args.a.width),
        key_size_(args.key_size),
        value_size_(args.v.width / heads_),
        group_(heads_ * key_size_ / args.k.width) {}

  void run(ThreadPool& pool) const {
    pool.for_each(args_.v.count, [&](int row, int) { prepare(row); });
    int blocks = ceil_div(value_size_, kColumns);
    pool.for_each(args_.sequences.size * heads_ * blocks, [&](int task, int thread) {
      run(args_.sequences[task / blocks / heads_], task / blocks % heads_, task % blocks * kColumns,
          args_.scratch + size_t(thread) * key_size_ * kStateColumns);
    });
  }

 private:
  // Three sums for each vector, and four broadcast numbers, fill the registers.
  static constexpr int kVectors = kLanes == 16 ? 4 : 2, kColumns = kVectors * kLanes;
  static_assert(kColumns <= kStateColumns);

  struct Columns {
    Floats vectors[kVectors];
  };

  float inverse_length(const float* head) const {
    Floats squares{};
    int i = 0;
    for (; i + kLanes <= key_size_; i += kLanes) squares = fma(load(head + i), load(head + i), squares);
    float sum = sum_of(squares);
    for (; i < key_size_; i++) sum += head[i] * head[i];
    return 1 / __builtin_sqrtf(sum + 1e-6f);
  }

  void prepare(int row) const {
    float q_scale = 0, k_scale = 0;
    for (int head = 0; head < heads_; head++) {
      if (head % group_ == 0) {
        q_scale = inverse_length(args_.q[row] + head / group_ * key_size_) / __builtin_sqrtf(key_size_);
        k_scale = inverse_length(args_.k[row] + head / group_ * key_size_);
      }
      float a = args_.a[row][head] + args_.bias[head];
      float exponent = -args_.rate[head] * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a)));
      // A smaller decay leaves nothing that survives rounding, and would make slow denormals.
      float decay = exponent < -40 ? 0 : __builtin_expf(exponent);
      factors(row, head) = {q_scale, k_scale, decay, 1 / (1 + __builtin_expf(-args_.b[row][head]))};
    }
  }

  DeltaFactors& factors(int row, int head) const { return args_.factors[size_t(row) * heads_ + head]; }

  void run(const RecurrentSequence& sequence, int head, int first, float* scratch) const {
    int width = lesser(kColumns, value_size_ - first), key = head / group_ * key_size_;
    int column = head * value_size_ + first;
    auto state = [&](int slot) { return args_.state[slot] + size_t(column) * key_size_; };
    // Whole vectors are read from a slot and written to one directly. Others go through the scratch.
    bool whole = width == kColumns;
    const float* from = scratch;
    if (whole && sequence.slot >= 0) {
      from = state(sequence.slot);
    } else {
      __builtin_memset(scratch, 0, key_size_ * kColumns * sizeof(float));
      if (sequence.slot >= 0) copy_rows(state(sequence.slot), width, scratch, kColumns, key_size_, width);
    }

    Columns recalled = product(args_.k[sequence.first_row] + key, from);
    const StateWrite* write = sequence.writes.begin();
    for (int count = 1; count <= sequence.rows; count++) {
      int row = sequence.first_row + count - 1;
      auto is_due = [&] { return write != sequence.writes.end() && write->count == count; };
      float* to = whole && is_due() ? state(write++->slot) : scratch;
      const DeltaFactors& own = factors(row, head);
      Columns delta{};
      copy_columns(args_.v[row] + column, &delta, width);
      for (int j = 0; j < kVectors; j++) {
        Floats error = fma(splat(-own.decay * own.k_scale), recalled.vectors[j], delta.vectors[j]);
        delta.vectors[j] = error * (own.beta * own.k_scale);
      }
      const float *q = args_.q[row] + key, *k = args_.k[row] + key;
      // Rows lie too far apart for the processor to foresee them.
      for (int i = 0; i < key_size_; i += kStrip) {
        __builtin_prefetch(q + args_.q.stride + i);
        __builtin_prefetch(k + 2 * args_.k.stride + i);
      }
      for (int i = 0; i < width; i += kStrip) __builtin_prefetch(args_.v[row + 1] + column + i);
      Columns out = count < sequence.rows
                        ? advance<false>(from, to, own.decay, delta, q, k, k + args_.k.stride, recalled)
                        : advance<true>(from, to, own.decay, delta, q, k, nullptr, recalled);
      for (Floats& vector : out.vectors) vector *= own.q_scale;
      copy_columns(&out, args_.out[row] + column, width);
      for (; is_due(); write++) {
        if (state(write->slot) != to) copy_rows(to, kColumns, state(write->slot), width, key_size_, width);
      }
      from = to;
    }
  }

  static LORIKEET_INLINE void copy_columns(const void* from, void* to, int width) {
    if (width == kColumns) {
      __builtin_memcpy(to, from, sizeof(Columns));
    } else {
      __builtin_memcpy(to, from, width * sizeof(float));
    }
  }

  // The next task's state most often follows this one's. It is prefetched half a row at a time, so that
  // memory is busy during both of a decode's passes.
  static LORIKEET_INLINE void prefetch_next_state(const float* state, int rows, int half_row) {
    prefetch_lines<ceil_div(sizeof(Columns) / 2, kLine), Cache::second>(
        reinterpret_cast<const char*>(state + rows * kColumns + half_row * (kColumns / 2)));
  }

  // k S, summed in the order in which `advance` sums it.
  LORIKEET_INLINE Columns product(const float* k, const float* state) const {
    Columns sums{};
    for (int i = 0; i < key_size_; i++) {
      prefetch_next_state(state, key_size_, i);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; j++)
        sums.vectors[j] = fma(splat(k[i]), load(state + i * kColumns + j * kLanes), sums.vectors[j]);
    }
    return sums;
  }

  // S = decay * S + k delta, and returns q S. The same pass sums the next token's k S.
  template <bool kLast>
  LORIKEET_INLINE Columns advance(const float* from, float* to, float decay, Columns delta, const float* q,
                                  const float* k, const float* next_k, Columns& recalled) const {
    Columns out{}, next{};
    for (int i = 0, size = key_size_; i < size; i++) {
      Floats own_q = splat(q[i]), own_k = splat(k[i]), later_k = splat(kLast ? 0 : next_k[i]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; j++) {
        int at = i * kColumns + j * kLanes;
        Floats value = fma(own_k, delta.vectors[j], load(from + at) * decay);
        store(to + at, value);
        out.vectors[j] = fma(own_q, value, out.vectors[j]);
        if (!kLast) next.vectors[j] = fma(later_k, value, next.vectors[j]);
      }
      if (kLast) prefetch_next_state(from, size, size + i);
    }
    recalled = next;
    return out;
  }

  const DeltaRuleArgs& args_;
  int heads_, key_size_, value_size_, group_;
};

}  // namespace lorikeet::LORIKEET_ISA
