// Paged flash attention. Prefill and decode are the same code, and both read the rounded cache.
//
// Key tiles and splits start at absolute positions, and a key that a row may not see weighs exactly 0. Each
// split has a softmax of its own, and the splits are joined in order. So a row's result is the same bits
// whichever rows share its task, and whether one thread takes its splits or many do.
#pragma once

#include "../thread_pool.h"
#include "attention_tile.h"

#ifdef LORIKEET_AMX
#include "amx_attention.h"
#endif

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
  using Tile = AttentionTile<Stored, Weight>;

  // One of a task's rows: a query head of a token.
  struct Query {
    int token, head;
  };

  // Calls visit(row, query) for each row, with no division for each.
  template <class Visit>
  LORIKEET_INLINE void for_each_query(const AttentionTask& task, const Visit& visit) const {
    Query query{task.first / group_, task.head * group_ + task.first % group_};
    for (int row = 0, end = (task.head + 1) * group_; row < task.count; row++) {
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

  // Copies a head's dimensions from `first` on, and pads them with zeros.
  LORIKEET_INLINE void copy_head(const float* __restrict head, float* __restrict out, int first = 0) const {
    int size = size_, i = first;
    // A plain copy would become a call of memmove, which is slow for so little.
    for (; i + kLanes <= size; i += kLanes) store(out + i, load_masked(head, i, size));
    for (; i < width_; i++) out[i] = i < size ? head[i] : 0;
  }

  // A head's rows lie too far apart for the processor to guess, and another core may have written them.
  template <int kForWriting = 0>
  void prefetch_head(const float* head) const {
    for (int i = 0; i < size_; i += kStrip) __builtin_prefetch(head + i, kForWriting);
  }

  LORIKEET_INLINE void rotate_head(const float* __restrict head, int row, float* __restrict out) const {
    int pairs = args_.angles.width / 2, i = 0;
    const float *cos = args_.angles[row], *sin = cos + pairs;
    auto turn = [&]<class Lanes>(Lanes) LORIKEET_LAMBDA {
      Lanes first = load<Lanes>(head + i), second = load<Lanes>(head + pairs + i);
      store(out + i, first * load<Lanes>(cos + i) - second * load<Lanes>(sin + i));
      store(out + pairs + i, second * load<Lanes>(cos + i) + first * load<Lanes>(sin + i));
    };
    for (; i + kLanes <= pairs; i += kLanes) turn(Floats{});
    for (; i < pairs; i++) turn(0.f);
    copy_head(head, out, 2 * pairs);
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
      pages_.write(task.page(cache_, position / kBlockTokens), position % kBlockTokens, key, value,
                   value + width_);
    }
  }

  // Keeps the prefetches one tile ahead of the blocks from `first` to `end`, and on into the next task.
  void look_ahead(Prefetcher& prefetcher, int index, int first, int end) const {
    const AttentionTask& task = args_.queries[index];
    int last = task.end_block(), from = lesser(first + kTileBlocks, last), to = end + kTileBlocks;
    auto add = [&](const char* page) {
      // A page's first lines start the hardware prefetcher on it, which takes a tenth off a decode's
      // attention.
      if (kHasAmx) prefetch_lines<8>(page);
      prefetcher.add(page, cache_.page_bytes());
    };
    prefetcher.clear();
    for (int block = from; block < lesser(to, last); block++) add(task.page(cache_, block));
    if (index + 1 == args_.queries.size) return;
    const AttentionTask& next = args_.queries[index + 1];
    int done = first == task.first_block() ? 0 : greater(0, first + kTileBlocks - last);
    for (int block = next.first_block() + done;
         block < lesser(next.first_block() + to - last, next.end_block()); block++)
      add(next.page(cache_, block));
  }

  // The queries are scaled so that their scores are in base 2.
  typename Tile::Queries stage_queries(const AttentionTask& task, float* memory, float* head) const {
    int depth = pages_.query_chunks() * kStrip;
    Quantization bytes{8, depth, depth};
    ByteRows rounded{reinterpret_cast<char*>(memory), rounded_stride(bytes), depth};
    StagedRows<Weight> staged{reinterpret_cast<Input<Weight>*>(memory), size_t(task.count) * kStrip};
    for_each_query(task,
                   [&](int, Query query) { prefetch_head(head_in(args_.q, task, query.token, query.head)); });
    for_each_query(task, [&](int row, Query query) {
      rotate_head(head_in(args_.q, task, query.token, query.head), task.sequence->first_row + query.token,
                  head);
      for (int i = 0; i < depth; i += kLanes) {
        Floats scaled = i < width_ ? load(head + i) * (args_.scale * kLog2E) : Floats{};
        Pages::kQuantized ? store(head + i, scaled) : staged.put(row, i, scaled);
      }
      if (Pages::kQuantized) round_row(head, depth, bytes, const_cast<char*>(rounded.from(row).data));
      if (task.partial_row < 0) prefetch_head<1>(head_in(args_.out, task, query.token, query.head));
    });
    if constexpr (Pages::kQuantized)
      return rounded;
    else
      return staged;
  }

  // The thread's memory holds what attention_scratch_bytes lists, in that order.
  void attend(int index, float* memory, float* partials) const {
    const AttentionTask& task = args_.queries[index];
    int rows = task.count, stride = softmax_floats(size_);
    float *own = memory + 3 * stride, *later = own + rows * stride, *staged = later + rows * stride;
    float* states = task.partial_row < 0 ? own : partials + size_t(task.partial_row) * stride;
    Prefetcher prefetcher;
    typename Tile::Task whole{task,
                              args_,
                              pages_,
                              group_,
                              stage_queries(task, staged, memory),
                              reinterpret_cast<char*>(staged + 2 * rows * stride),
                              prefetcher};

    constexpr int kSplitBlocks = kSplitKeys / kBlockTokens;
    int first = task.first_block(), end = task.end_block();
    bool must_write = task.writes;
    for (int split = first / kSplitBlocks * kSplitBlocks; split < end; split += kSplitBlocks) {
      float* current = split <= first ? states : later;
      for (int row = 0; row < rows; row++) softmax_at(current, row).clear();
      int base = greater(split, first / kTileBlocks * kTileBlocks);
      for (; base < lesser(end, split + kSplitBlocks); base += kTileBlocks) {
        int to = lesser(end, base + kTileBlocks);
        if (must_write && to * kBlockTokens > task.sequence->position) {
          write(task, 0, task.sequence->rows, memory);
          must_write = false;
        }
        look_ahead(prefetcher, index, greater(first, base), to);
        Tile(whole, base, current).run();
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
    for_each_query(task, [&](int row, Query query) {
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
