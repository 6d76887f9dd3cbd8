// One step of flash attention: a task's query rows meet one tile of keys.
#pragma once

#include "kv_pages.h"
#include "softmax.h"

namespace lorikeet::LORIKEET_ISA {

template <class Stored, class Weight>
class AttentionTile {
 public:
  using Pages = KvPages<Stored, Weight>;
  // Keys of 8 bits meet queries of 8 bits, in the products of quantised weights.
  using Queries = std::conditional_t<Pages::kQuantized, ByteRows, StagedRows<Weight>>;

  // What stays the same from tile to tile. `copies` has room for a tile's keys and values.
  struct Task : AttentionTask {
    const AttentionArgs& args;
    const Pages& pages;
    int group;
    Queries queries;
    char* copies;
    Prefetcher& prefetcher;
  };

  // The tile starts at the block `base`, and `states` has a Softmax for each row.
  AttentionTile(const Task& task, int base, float* states)
      : task_(task),
        base_(base),
        width_(padded(task.args.cache.head_size)),
        from_(greater(task.first_block() - base, 0)),
        to_(lesser(task.end_block() - base, kTileBlocks)),
        placed_(rounded_down(from_)),
        states_(states) {
    // A block that is outside the task is hidden from every row, so any page will do for its keys.
    for (int block = placed_; block < rounded_up(to_); block++)
      task.pages.place_keys(tile_, block, page_of(lesser(greater(block, from_), to_ - 1)), task.copies);
    for (int top = 0; top < task.count; top += kRoundRows) {
      int rows = lesser(kRoundRows, task.count - top);
      int first = first_visible(position_of(top), task.args.window) / kBlockTokens - base;
      int end = position_of(top + rows - 1) / kBlockTokens + 1 - base;
      if (first < kTileBlocks && end > 0)
        rounds_[count_++] = {top, rows, rounded_down(greater(first, 0)),
                             rounded_up(lesser(end, kTileBlocks))};
    }
  }

  void run() {
    if constexpr (kOnAmx<Weight>) {
      if (task_.count <= kFewRows) return run_few<kFewRows>();
    }
    if constexpr (Pages::kCopiesValues) {
      if (count_ == 1) return run_alone();
    }
    place_values(kTileBlocks, task_.args.cache.page_bytes());
    if constexpr (kOnAmx<Weight>) return run_overlapped();
    for (int i = 0; i < count_; i++) {
      score(i, [] {});
      weigher(i).finish(rounds_[i].keys());
      gather(i, rounds_[i].first, rounds_[i].end);
    }
  }

 private:
  static constexpr int kRoundRows = kOnAmx<Weight> ? 16 : 48;  // their scores stay in the first cache
  static constexpr int kFewRows = 4;                           // see run_few
  static constexpr int kBuffers = kOnAmx<Weight> ? 2 : 1;

  // Consecutive rows of the task, and the blocks of the tile that any of them sees.
  struct Round {
    int top, rows;
    int first, end;

    int keys() const { return (end - first) * kBlockTokens; }
  };

  // Turns a round's scores into weights, a row at a time.
  struct Weigher {
    Softmax softmax;
    const float* scores;
    StagedRows<Weight> weights;
    int left;

    LORIKEET_INLINE void step(int keys) {
      softmax.weigh(scores, keys, weights);
      *this = {softmax.next(), scores + kKeyTile, weights.from(1), left - 1};
    }

    // The usual count is a constant, so that its loops unroll.
    LORIKEET_INLINE void finish(int keys) {
      while (left) keys == kKeyTile ? step(kKeyTile) : step(keys);
    }
  };

  static int rounded_down(int block) { return block / Pages::kBlocksAtOnce * Pages::kBlocksAtOnce; }
  static int rounded_up(int block) { return rounded_down(block + Pages::kBlocksAtOnce - 1); }

  int position_of(int row) const { return task_.sequence->position + (task_.first + row) / task_.group; }
  char* page_of(int block) const { return task_.page(task_.args.cache, base_ + block); }
  float* scores(int i) { return scores_[i % kBuffers]; }
  StagedRows<Weight> weights(int i) { return {weights_[i % kBuffers], kRoundRows * kStrip}; }
  Sums sums(int i) const {
    return {states_ + rounds_[i].top * softmax_floats(width_), softmax_floats(width_), true};
  }

  void prefetch(int bytes) const { task_.prefetcher.advance(bytes); }

  // Places the values that are still missing, up to the block `end`. Each copy prefetches `bytes`.
  void place_values(int end, int bytes) {
    for (; placed_ < lesser(end, rounded_up(to_)); placed_++) {
      char* page = placed_ >= from_ && placed_ < to_ ? page_of(placed_) : nullptr;
      task_.pages.place_values(tile_, placed_, page, task_.copies, placed_);
      if (Pages::kCopiesValues) prefetch(bytes);
    }
  }

  // A decode's only round, which waits for memory. Copies, products and prefetches alternate closely, so
  // that memory is never idle. Nor is AMX, which takes 280 ns to wake after a pause of half a microsecond.
  void run_alone() {
    Round round = rounds_[0];
    int part = ceil_div(task_.args.cache.page_bytes(), 8);  // a block prefetches eight of these
    score(0, [&] { prefetch(3 * part); });
    weigher(0).finish(round.keys());
    if constexpr (kOnAmx<Weight>) {
      int each = ceil_div(16 * part, width_ / kStrip);
      gather_on_amx(0, [&](int block) { place_values(block + 2, part); }, [&] { prefetch(each); });
    } else {
      for (int block = round.first; block < round.end; block++) {
        prefetch(2 * part);
        task_.pages.place_values(tile_, block, page_of(block), task_.copies, 0);
        prefetch(3 * part);
        gather(0, block, block + 1);
      }
    }
  }

  // AMX runs beside the vector units. While a round is weighed, the next is scored and the last is gathered.
  void run_overlapped() {
    score(0, [] {});
    for (int i = 0; i < count_; i++) {
      Weigher rows = weigher(i);
      if (rounds_[i].keys() < kKeyTile) rows.finish(rounds_[i].keys());
      auto weigh_a_row = [&]() LORIKEET_LAMBDA {
        if (rows.left) rows.step(kKeyTile);
      };
      if (i + 1 < count_) score(i + 1, weigh_a_row);
      if (i > 0) gather_on_amx(i - 1, [](int) {}, weigh_a_row);
      rows.finish(kKeyTile);
    }
    gather_on_amx(count_ - 1, [](int) {}, [] {});
  }

  // scores = queries times keys. `between` is called once for each block.
  template <class Between>
  LORIKEET_INLINE void score(int i, const Between& between) {
    Round round = rounds_[i];
    Queries queries = task_.queries.from(round.top);
    int chunks = task_.pages.query_chunks();
    if constexpr (kOnAmx<Stored>) {
      score_on_amx(queries, chunks, round, scores(i), between);
    } else {
      for (int block = round.first; block < round.end; block += kPanelStrips) {
        Sums out{scores(i) + (block - round.first) * kStrip, kKeyTile, false};
        Panel panel{{}, lesser(kPanelStrips, round.end - block), nullptr, 0};
        if constexpr (Pages::kQuantized) {
          for (int s = 0; s < panel.strips; s++) panel.strip[s] = tile_.keys[block + s];
          multiply(queries, round.rows, panel, out, product_prefetcher());
        } else {
          for (int chunk = 0; chunk < chunks; chunk += kPanelChunks, out.accumulate = true) {
            panel = contiguous_panel<Weight>(panel.strips, chunk, chunks);
            for (int s = 0; s < panel.strips; s++)
              panel.strip[s] = tile_.keys[block + s] + chunk * kChunkBytes<Weight>;
            multiply(queries.from(0, chunk), round.rows, panel, out, product_prefetcher());
          }
        }
        for (int s = 0; s < panel.strips; s++) between();
      }
    }
  }

  // Caps a round's scores, and hides the keys that a row's token may not see.
  Weigher weigher(int i) {
    Round round = rounds_[i];
    int first_key = (base_ + round.first) * kBlockTokens, keys = round.keys(), window = task_.args.window;
    float cap = task_.args.cap * kLog2E;
    bool sees_all = first_key + keys - 1 <= position_of(round.top) &&
                    first_key >= first_visible(position_of(round.top + round.rows - 1), window);
    for (int row = 0; (cap || !sees_all) && row < round.rows; row++) {
      float* own = scores(i) + row * kKeyTile;
      int position = position_of(round.top + row);
      int first = first_visible(position, window) - first_key, last = position - first_key;
      for (int at = 0; cap && at < keys; at += kLanes) store(own + at, capped(load(own + at), cap));
      for (int at = 0; at < lesser(first, keys); at += kLanes)
        store(own + at, lane_numbers() >= first - at ? load(own + at) : splat(-kInfinity));
      for (int at = keys - kLanes; at >= 0 && at + kLanes - 1 > last; at -= kLanes)
        store(own + at, lane_numbers() <= last - at ? load(own + at) : splat(-kInfinity));
    }
    return {{sums(i).data, width_}, scores(i), weights(i), round.rows};
  }

  // sums += weights times the values of the blocks from `first` to `end`.
  void gather(int i, int first, int end) {
    Sums out = sums(i);
    for (int strip = 0, strips = width_ / kStrip; strip < strips; strip += kPanelStrips) {
      Panel panel{{}, lesser(kPanelStrips, strips - strip), tile_.offsets + first, end - first};
      for (int s = 0; s < panel.strips; s++) panel.strip[s] = tile_.values + (strip + s) * tile_.strip_stride;
      multiply(weights(i).from(0, first - rounds_[i].first), rounds_[i].rows, panel,
               {out.data + strip * kStrip, out.stride, true}, product_prefetcher());
    }
  }

  // The products prefetch at the pace at which they read, which suits only pages that they read in place.
  Prefetcher& product_prefetcher() { return Pages::kCopiesValues ? idle_ : task_.prefetcher; }

  template <int kRows>
  void run_few();

  // These two are like `score` and `gather`, but call `between` after every few instructions.
  template <class Between>
  LORIKEET_INLINE void score_on_amx(Queries queries, int chunks, Round round, float* scores,
                                    const Between& between);
  template <class Before, class Between>
  LORIKEET_INLINE void gather_on_amx(int i, const Before& before, const Between& between);

  const Task& task_;
  int base_, width_;
  int from_, to_;  // the tile's blocks that belong to the task
  int placed_, count_ = 0;
  float* states_;
  KeyTile tile_;
  Round rounds_[ceil_div(kMostQueryRows, kRoundRows)];
  Prefetcher idle_;
  alignas(kLine) float scores_[kBuffers][kRoundRows * kKeyTile];
  alignas(kLine) Input<Weight> weights_[kBuffers][kRoundRows * kKeyTile];
};

}  // namespace lorikeet::LORIKEET_ISA
