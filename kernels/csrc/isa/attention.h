// Paged flash attention. Prefill and decode are the same code, and both read the rounded cache.
//
// Key tiles start at absolute multiples of kKeyTile, and a key that a row may not see weighs exactly 0.
// So a row's result is the same bits whichever rows share its task.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "tile.h"

namespace lorikeet::LORIKEET_ISA {

template <class Weight>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args),
        cache_(args.cache),
        size_(cache_.head_size),
        width_(padded(size_)),
        group_(args.q.width / (cache_.heads * size_)) {}

  void run(ThreadPool& pool) const {
    int heads = cache_.heads;
    pool.for_each(args_.writes.size * heads, [&](int task, int thread) {
      write(args_.writes[task / heads], task % heads, scratch(thread));
    });
    pool.for_each(args_.queries.size * heads, [&](int task, int thread) { attend(task, scratch(thread)); });
  }

 private:
  static constexpr int kTileBlocks = kKeyTile / kBlockTokens;

  // The keys that a task reads.
  struct Reach {
    const int32_t* blocks;
    int head, first_block, end_block;
  };

  // The online softmax of one row.
  struct Softmax {
    Floats total;  // lane by lane
    float max;
    int first_key, last_key;
  };

  float* scratch(int thread) const {
    return reinterpret_cast<float*>(args_.scratch + thread * attention_scratch_bytes(size_));
  }

  int first_key(int position) const { return args_.window ? greater(0, position - args_.window + 1) : 0; }

  void copy_head(const float* __restrict head, float* __restrict out) const {
    int size = size_, i = 0;
    // A plain copy would become a call of memmove, which is slow for so little.
    for (; i + kLanes <= size; i += kLanes) store(out + i, load_masked(head, i, size));
    for (; i < width_; i++) out[i] = i < size ? head[i] : 0;
  }

  // A head's rows lie too far apart for the processor to guess, and another core may have written them.
  template <int kForWriting = 0>
  void prefetch_head(const float* head) const {
    for (int i = 0; i < size_; i += kStrip) __builtin_prefetch(head + i, kForWriting);
  }

  void rotate_head(const float* __restrict head, int row, float* __restrict out) const {
    copy_head(head, out);
    int pairs = args_.angles.width / 2;
    const float *cos = args_.angles[row], *sin = cos + pairs;
    for (int i = 0; i < pairs; i++) out[i] = head[i] * cos[i] - head[pairs + i] * sin[i];
    for (int i = 0; i < pairs; i++) out[pairs + i] = head[pairs + i] * cos[i] + head[i] * sin[i];
  }

  void write(const WorkItem& piece, int head, float* values) const {
    const Sequence& sequence = *piece.sequence;
    int position = sequence.position + piece.first;
    char* page = cache_.page(sequence.blocks[position / kBlockTokens], head);
    // Unwritten slots are multiplied by 0, which would not cancel a NaN left by the block's last user.
    if (position % kBlockTokens == 0) __builtin_memset(page, 0, cache_.page_bytes());
    Weight* keys = reinterpret_cast<Weight*>(page);
    Weight* page_values = reinterpret_cast<Weight*>(page + cache_.keys_bytes());
    Weight* rounded = reinterpret_cast<Weight*>(values + width_);
    auto round = [&] {
      for (int i = 0; i < width_; i += kLanes) store_rounded(rounded + i, load(values + i));
    };
    constexpr int kPerWord = 4 / sizeof(Weight);
    for (int token = 0; token < piece.count; token++) {
      prefetch_head(args_.k[sequence.first_row + piece.first + token] + head * size_);
      prefetch_head(args_.v[sequence.first_row + piece.first + token] + head * size_);
    }
    for (int token = 0; token < piece.count; token++) {
      int row = sequence.first_row + piece.first + token, slot = (position + token) % kBlockTokens;
      rotate_head(args_.k[row] + head * size_, row, values);
      round();
      for (int i = 0; i < width_; i += kPerWord)
        store(keys + strip_index<Weight>(i, slot), load<uint32_t>(rounded + i));
      copy_head(args_.v[row] + head * size_, values);
      round();
      for (int first = 0; first < width_; first += kStrip) {
        for (int i = 0; i < kStrip; i++)
          page_values[first * kStrip + strip_index<Weight>(slot, i)] = rounded[first + i];
      }
    }
  }

  Reach reach_of(int task) const {
    const WorkItem& piece = args_.queries[task / cache_.heads];
    int first = piece.sequence->position + piece.first / group_;
    int last = piece.sequence->position + (piece.first + piece.count - 1) / group_;
    return {piece.sequence->blocks, task % cache_.heads, first_key(first) / kBlockTokens,
            last / kBlockTokens + 1};
  }

  static int tile_end(const Reach& reach, int block) {
    return lesser(reach.end_block, (block / kTileBlocks + 1) * kTileBlocks);
  }

  void prefetch(Prefetcher& prefetcher, const Reach& reach, int first_block) const {
    for (int block = first_block; block < tile_end(reach, first_block); block++) {
      prefetcher.add(cache_.page(reach.blocks[block], reach.head), cache_.page_bytes());
    }
  }

  // scores = queries times the keys of `count` blocks.
  void score(Staged<Weight> queries, int rows, const size_t* pages, int count, float* scores,
             Prefetcher& prefetcher) const {
    int chunks = width_ / kStrip;
    for (int block = 0; block < count; block += kPanelStrips) {
      for (int chunk = 0; chunk < chunks; chunk += kPanelChunks) {
        Panel panel = contiguous_panel<Weight>(count - block, chunk, chunks);
        for (int s = 0; s < panel.strips; s++) {
          panel.strip[s] = cache_.data + pages[block + s] + chunk * kChunkBytes<Weight>;
        }
        multiply(queries.from(0, chunk), rows, panel, {scores + block * kStrip, kKeyTile, chunk > 0},
                 prefetcher);
      }
    }
  }

  // Turns one row's scores into weights, and rescales what the row has summed so far.
  void weigh(Softmax& softmax, const float* scores, int first_key, int keys, Staged<Weight> weights,
             float* sums) const {
    Floats visible[kKeyTile / kLanes], max = splat(softmax.max);
    for (int i = 0; i < keys; i += kLanes) {
      Ints key = lane_numbers() + (first_key + i);
      Floats score = args_.cap ? capped(load(scores + i), args_.cap) : load(scores + i);
      Floats seen = key <= softmax.last_key ? score : splat(-kInfinity);
      visible[i / kLanes] = key >= softmax.first_key ? seen : splat(-kInfinity);
      max = maximum(visible[i / kLanes], max);
    }
    float new_max = max_of(max);
    if (new_max != softmax.max) {
      Floats factor = exp(splat(softmax.max - new_max));
      softmax.total *= factor;
      for (int i = 0; i < width_; i += kLanes) store(sums + i, load(sums + i) * factor);
      softmax.max = new_max;
    }
    for (int i = 0; i < keys; i += kLanes) {
      Floats weight = exp(visible[i / kLanes] - new_max);
      softmax.total += weight;
      weights.put(0, i, weight);
    }
  }

  // sums += weights times the values of `count` blocks.
  void gather(Staged<Weight> weights, int rows, const size_t* pages, int count, float* sums,
              Prefetcher& prefetcher) const {
    int strips = width_ / kStrip;
    for (int strip = 0; strip < strips; strip += kPanelStrips) {
      Panel panel{{}, lesser(kPanelStrips, strips - strip), pages, count};
      for (int s = 0; s < panel.strips; s++) {
        panel.strip[s] = cache_.data + cache_.keys_bytes() + (strip + s) * kChunkBytes<Weight>;
      }
      multiply(weights, rows, panel, {sums + strip * kStrip, width_, true}, prefetcher);
    }
  }

  void attend(int task, float* memory) const {
    const WorkItem& piece = args_.queries[task / cache_.heads];
    const Sequence& sequence = *piece.sequence;
    Reach reach = reach_of(task);
    int rows = piece.count;
    auto token_of = [&](int row) { return (piece.first + row) / group_; };
    auto column_of = [&](int row) { return (reach.head * group_ + (piece.first + row) % group_) * size_; };

    float *head = memory, *sums = head + width_;
    Staged<Weight> queries{reinterpret_cast<Input<Weight>*>(sums + rows * width_), size_t(rows) * kStrip};
    Softmax softmax[kQueryRows];
    for (int row = 0; row < rows; row++)
      prefetch_head(args_.q[sequence.first_row + token_of(row)] + column_of(row));
    __builtin_memset(sums, 0, rows * width_ * sizeof(float));
    for (int row = 0; row < rows; row++) {
      int source = sequence.first_row + token_of(row), position = sequence.position + token_of(row);
      rotate_head(args_.q[source] + column_of(row), source, head);
      for (int i = 0; i < width_; i += kLanes) queries.put(row, i, load(head + i) * args_.scale);
      prefetch_head<1>(args_.out[source] + column_of(row));
      // The start is finite, so that a tile of hidden keys weighs exp(-inf) and not exp(-inf + inf).
      softmax[row] = {Floats{}, -__FLT_MAX__, first_key(position), position};
      if (!args_.sinks) continue;
      softmax[row].max = __builtin_fmaxf(args_.sinks[column_of(row) / size_], -__FLT_MAX__);
      softmax[row].total[0] = 1;
    }

    alignas(kLine) float scores[kQueryRows][kKeyTile];
    alignas(kLine) Input<Weight> weight_memory[kQueryRows * kKeyTile];
    Staged<Weight> weights{weight_memory, size_t(rows) * kStrip};
    Prefetcher prefetcher;
    for (int block = reach.first_block, end; block < reach.end_block; block = end) {
      end = tile_end(reach, block);
      size_t pages[kTileBlocks];
      for (int b = block; b < end; b++)
        pages[b - block] = cache_.page(reach.blocks[b], reach.head) - cache_.data;
      prefetcher.clear();
      if (end < reach.end_block) {
        prefetch(prefetcher, reach, end);
      } else if (task + 1 < args_.queries.size * cache_.heads) {
        Reach next = reach_of(task + 1);
        prefetch(prefetcher, next, next.first_block);
      }
      score(queries, rows, pages, end - block, scores[0], prefetcher);
      for (int row = 0; row < rows; row++) {
        weigh(softmax[row], scores[row], block * kBlockTokens, (end - block) * kBlockTokens,
              weights.from(row), sums + row * width_);
      }
      gather(weights, rows, pages, end - block, sums, prefetcher);
    }

    for (int row = 0; row < rows; row++) {
      float* __restrict out = args_.out[sequence.first_row + token_of(row)] + column_of(row);
      float scale = 1 / sum_of(softmax[row].total);
      const float* sum = sums + row * width_;
      for (int i = 0, size = size_; i < size; i++) out[i] = sum[i] * scale;
    }
  }

  const AttentionArgs& args_;
  const KvLayer& cache_;
  int size_, width_, group_;  // a head's size, the same padded, and the query heads to a KV head
};

}  // namespace lorikeet::LORIKEET_ISA
