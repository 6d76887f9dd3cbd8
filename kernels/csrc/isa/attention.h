// Paged flash attention. Prefill and decode are the same code, and both read the rounded cache.
//
// Key tiles and splits start at absolute positions, and a key that a row may not see weighs exactly 0. Each
// split has a softmax of its own, and the splits are joined in order. So a row's result is the same bits
// whichever rows share its task, and whether one thread takes its splits or many do.
#pragma once

#include "../thread_pool.h"
#include "kv_pages.h"
#include "softmax.h"

namespace lorikeet::LORIKEET_ISA {

template <class Stored, class Weight>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args),
        cache_(args.cache),
        pages_(cache_),
        size_(cache_.head_size),
        width_(padded(size_)),
        group_(args.q.width / (cache_.heads * size_)) {}

  void run(ThreadPool& pool) const {
    size_t each = attention_scratch_bytes(size_, args_.most_rows);
    auto memory = [&](int thread) { return reinterpret_cast<float*>(args_.scratch + thread * each); };
    float* partials = memory(pool.size());
    pool.for_each(args_.writes.size, [&](int index, int thread) {
      const AttentionTask& task = args_.writes[index];
      write(task, task.first, task.count, memory(thread));
    });
    pool.for_each(args_.queries.size,
                  [&](int index, int thread) { attend(index, memory(thread), partials); });
    pool.for_each(args_.joins.size, [&](int index, int) { join(args_.joins[index], partials); });
  }

 private:
  using Pages = KvPages<Stored, Weight>;
  using Tile = typename Pages::Tile;
  static constexpr int kTileBlocks = Pages::kTileBlocks, kTileKeys = kTileBlocks * kBlockTokens;
  static constexpr int kRowsAtOnce = kOnAmx<Weight> ? 32 : 48;  // their scores stay in the first cache
  static constexpr float kLog2E = 1.44269504f;

  // One of a task's rows: a query head of a token.
  struct Query {
    int token, head;
  };

  Query query_of(const AttentionTask& task, int row) const {
    return {(task.first + row) / group_, task.head * group_ + (task.first + row) % group_};
  }

  // Calls visit(row, query) for `count` rows from `first` on, with no division for each.
  template <class Visit>
  LORIKEET_INLINE void for_each_query(const AttentionTask& task, int first, int count,
                                      const Visit& visit) const {
    Query query = query_of(task, first);
    for (int row = first, end = (task.head + 1) * group_; row < first + count; row++) {
      visit(row, query);
      if (++query.head == end) query = {query.token + 1, end - group_};
    }
  }

  float* head_in(const Rows& rows, const AttentionTask& task, int token, int head) const {
    return rows[task.sequence->first_row + token] + head * size_;
  }

  Softmax softmax_at(float* states, int row) const {
    return {states + size_t(row) * softmax_floats(size_), width_};
  }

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
    pages_.spread_outliers(out);
  }

  void write(const AttentionTask& task, int first, int count, float* memory) const {
    const Sequence& sequence = *task.sequence;
    float *key = memory, *value = key + width_;
    for (int token = first; token < first + count; token++) {
      prefetch_head(head_in(args_.k, task, token, task.head));
      prefetch_head(head_in(args_.v, task, token, task.head));
    }
    for (int token = first; token < first + count; token++) {
      int position = sequence.position + token;
      rotate_head(head_in(args_.k, task, token, task.head), sequence.first_row + token, key);
      copy_head(head_in(args_.v, task, token, task.head), value);
      pages_.write(page_of(task, position / kBlockTokens), position % kBlockTokens, key, value,
                   value + width_);
    }
  }

  static int first_block(const AttentionTask& task) { return task.first_key / kBlockTokens; }
  static int end_block(const AttentionTask& task) { return ceil_div(task.end_key, kBlockTokens); }
  char* page_of(const AttentionTask& task, int block) const {
    return cache_.page(task.sequence->blocks[block], task.head);
  }

  // Keeps the prefetches one tile ahead of the blocks from `first` to `end`, and on into the next task.
  void look_ahead(Prefetcher& prefetcher, int index, int first, int end) const {
    const AttentionTask& task = args_.queries[index];
    int last = end_block(task), from = lesser(first + kTileBlocks, last), to = end + kTileBlocks;
    prefetcher.clear();
    for (int block = from; block < lesser(to, last); block++)
      prefetcher.add(page_of(task, block), cache_.page_bytes());
    if (index + 1 == args_.queries.size) return;
    const AttentionTask& next = args_.queries[index + 1];
    int done = first == first_block(task) ? 0 : greater(0, first + kTileBlocks - last);
    for (int block = first_block(next) + done; block < lesser(first_block(next) + to - last, end_block(next));
         block++)
      prefetcher.add(page_of(next, block), cache_.page_bytes());
  }

  // scores = queries times the keys of the tile's blocks from `first` to `end`.
  void score(StagedRows<Weight> queries, int rows, const Tile& tile, int first, int end, float* scores,
             Prefetcher& prefetcher) const {
    int chunks = pages_.key_chunks();
    for (int block = first; block < end; block += kPanelStrips) {
      for (int chunk = 0; chunk < chunks; chunk += kPanelChunks) {
        Panel panel = contiguous_panel<Weight>(end - block, chunk, chunks);
        for (int s = 0; s < panel.strips; s++)
          panel.strip[s] = tile.keys[block + s] + chunk * kChunkBytes<Weight>;
        multiply(queries.from(0, chunk), rows, panel,
                 {scores + (block - first) * kStrip, kTileKeys, chunk > 0}, prefetcher);
      }
    }
  }

  // Caps one row's scores, and hides the keys that its token may not see.
  LORIKEET_INLINE void mask(float* scores, int first_key, int keys, int position) const {
    int first_seen = first_visible(position, args_.window);
    float cap = args_.cap * kLog2E;
    for (int i = 0; cap && i < keys; i += kLanes) store(scores + i, capped(load(scores + i), cap));
    for (int i = 0; i < keys && first_key + i < first_seen; i += kLanes)
      store(scores + i, lane_numbers() >= first_seen - first_key - i ? load(scores + i) : splat(-kInfinity));
    for (int i = keys - kLanes; i >= 0 && first_key + i + kLanes - 1 > position; i -= kLanes)
      store(scores + i, lane_numbers() <= position - first_key - i ? load(scores + i) : splat(-kInfinity));
  }

  // sums += weights times the values of the tile's blocks from `first` to `end`.
  void gather(StagedRows<Weight> weights, int rows, const Tile& tile, int first, int end, float* sums,
              Prefetcher& prefetcher) const {
    int strips = width_ / kStrip;
    for (int strip = 0; strip < strips; strip += kPanelStrips) {
      Panel panel{{}, lesser(kPanelStrips, strips - strip), tile.offsets + first, end - first};
      for (int s = 0; s < panel.strips; s++) panel.strip[s] = tile.values + (strip + s) * tile.strip_stride;
      multiply(weights, rows, panel, {sums + strip * kStrip, softmax_floats(size_), true}, prefetcher);
    }
  }

  static int rounded_down(int block) { return block / Pages::kBlocksAtOnce * Pages::kBlocksAtOnce; }
  static int rounded_up(int block) { return rounded_down(block + Pages::kBlocksAtOnce - 1); }

  // Adds the tile that starts at the block `base` to the states of the task's rows.
  void attend_to_tile(const AttentionTask& task, StagedRows<Weight> queries, const Tile& tile, int base,
                      float* states, Prefetcher& prefetcher) const {
    alignas(kLine) float scores[kRowsAtOnce][kTileKeys];
    alignas(kLine) Input<Weight> weight_memory[kRowsAtOnce * kTileKeys];
    int position = task.sequence->position;
    for (int top = 0; top < task.count; top += kRowsAtOnce) {
      int rows = lesser(kRowsAtOnce, task.count - top);
      int earliest = position + query_of(task, top).token,
          latest = position + query_of(task, top + rows - 1).token;
      int first = rounded_down(greater(0, first_visible(earliest, args_.window) / kBlockTokens - base));
      int end = rounded_up(lesser(kTileBlocks, greater(0, latest / kBlockTokens + 1 - base)));
      if (first >= end) continue;
      int first_key = (base + first) * kBlockTokens, keys = (end - first) * kBlockTokens;
      StagedRows<Weight> weights{weight_memory, size_t(rows) * kStrip};
      score(queries.from(top), rows, tile, first, end, scores[0], prefetcher);
      if (args_.cap || first_key < first_visible(latest, args_.window) || first_key + keys - 1 > earliest) {
        for_each_query(task, top, rows, [&](int row, Query query) LORIKEET_LAMBDA {
          mask(scores[row - top], first_key, keys, position + query.token);
        });
      }
      Softmax first_row = softmax_at(states, top);
      keys == kTileKeys ? weigh(first_row, rows, scores, kTileKeys, weights)
                        : weigh(first_row, rows, scores, keys, weights);
      gather(weights, rows, tile, first, end, states + top * softmax_floats(size_), prefetcher);
    }
  }

  static LORIKEET_INLINE void weigh(Softmax softmax, int rows, const float (*scores)[kTileKeys], int keys,
                                    StagedRows<Weight> weights) {
    for (int row = 0; row < rows; row++, softmax = softmax.next())
      softmax.weigh(scores[row], keys, weights.from(row));
  }

  void stage_queries(const AttentionTask& task, StagedRows<Weight> queries, float* head) const {
    for_each_query(task, 0, task.count,
                   [&](int, Query query) { prefetch_head(head_in(args_.q, task, query.token, query.head)); });
    for_each_query(task, 0, task.count, [&](int row, Query query) {
      rotate_head(head_in(args_.q, task, query.token, query.head), task.sequence->first_row + query.token,
                  head);
      for (int i = 0; i < pages_.key_chunks() * kStrip; i += kLanes)
        queries.put(row, i, i < width_ ? load(head + i) * (args_.scale * kLog2E) : Floats{});
      if (task.partial_row < 0) prefetch_head<1>(head_in(args_.out, task, query.token, query.head));
    });
  }

  // The thread's memory holds what attention_scratch_bytes lists, in that order.
  void attend(int index, float* memory, float* partials) const {
    const AttentionTask& task = args_.queries[index];
    int rows = task.count, stride = softmax_floats(size_);
    float *own = memory + 3 * stride, *later = own + rows * stride, *staged = later + rows * stride;
    float* states = task.partial_row < 0 ? own : partials + size_t(task.partial_row) * stride;
    char* copies = reinterpret_cast<char*>(staged + rows * stride);
    StagedRows<Weight> queries{reinterpret_cast<Input<Weight>*>(staged), size_t(rows) * kStrip};
    stage_queries(task, queries, memory);

    constexpr int kSplitBlocks = kSplitKeys / kBlockTokens;
    int first = first_block(task), end = end_block(task);
    bool must_write = task.writes;
    Prefetcher prefetcher;
    for (int split = first / kSplitBlocks * kSplitBlocks; split < end; split += kSplitBlocks) {
      float* current = split <= first ? states : later;
      for (int row = 0; row < rows; row++) softmax_at(current, row).clear();
      for (int base = greater(split, first / kTileBlocks * kTileBlocks);
           base < lesser(end, split + kSplitBlocks); base += kTileBlocks) {
        int from = greater(first, base), to = lesser(end, base + kTileBlocks);
        if (must_write && to * kBlockTokens > task.sequence->position) {
          write(task, 0, task.sequence->rows, memory);
          must_write = false;
        }
        look_ahead(prefetcher, index, from, to);
        if constexpr (Pages::kCopies) {
          size_t bytes = 2 * (to - from) * width_ * kBlockTokens * sizeof(Weight);
          prefetcher.spread_over(bytes * (1 + ceil_div(rows, kRowsAtOnce)));
        }
        Tile tile;
        for (int block = rounded_down(from); block < rounded_up(to); block++)
          pages_.place(tile, block - base, block >= from && block < to ? page_of(task, block) : nullptr,
                       copies, prefetcher);
        attend_to_tile(task, queries, tile, base, current, prefetcher);
      }
      for (int row = 0; current != states && row < rows; row++)
        softmax_at(states, row).join(softmax_at(later, row));
    }
    if (task.partial_row < 0) finish(task, states);
  }

  void join(const AttentionTask& task, float* partials) const {
    float* states = partials + size_t(task.partial_row) * softmax_floats(size_);
    for (int split = 1; split < ceil_div(task.end_key, kSplitKeys) - task.first_key / kSplitKeys; split++) {
      for (int row = 0; row < task.count; row++)
        softmax_at(states, row).join(softmax_at(states, split * task.count + row));
    }
    finish(task, states);
  }

  void finish(const AttentionTask& task, float* states) const {
    for_each_query(task, 0, task.count, [&](int row, Query query) {
      if (args_.sinks) softmax_at(states, row).add_sink(args_.sinks[query.head] * kLog2E);
      softmax_at(states, row).finish(head_in(args_.out, task, query.token, query.head), size_);
    });
  }

  const AttentionArgs& args_;
  const KvLayer& cache_;
  Pages pages_;
  int size_, width_, group_;  // a head's size, the same padded, and the query heads to a KV head
};

}  // namespace lorikeet::LORIKEET_ISA
