// Linear layers with their adapters: stage the input, shrink each segment, then multiply and expand.
#pragma once

#include <new>

#include "../ops.h"
#include "../thread_pool.h"
#include "deferred.h"
#include "mxfp4.h"
#include "norm.h"
#include "rounding.h"

namespace lorikeet::LORIKEET_ISA {

// A phase's tasks may run in any order, once the phase before is done.
enum class Phase { stage, shrink, project, deferred };

template <class Weight>
class Linear {
 public:
  Linear(const LinearArgs& args, int threads)
      : args_(args),
        quantization_(args.parts[0].weight.quantization),
        gated_(args.finish == Finish::gate),
        threads_(threads),
        deferred_(args, threads) {
    int rows = args.x.count, chunks = ceil_div(args.x.width, kStrip);
    x_ = {reinterpret_cast<Input<Weight>*>(args.scratch), staged_stride(rows)};
    shrunk_ = {reinterpret_cast<Input<Weight>*>(args.scratch + linear_scratch_bytes(rows, args.x.width, 0)),
               x_.chunk_stride};
    rounded_ = args.scratch + float_scratch_bytes(args);

    int row_bytes =
        quantization_.bits ? quantization_.padded_features : chunks * kStrip * sizeof(Input<Weight>);
    int bands = ceil_div(rows, lesser(kMaxBandRows, greater(kMinBandRows, kBandBytes / row_bytes)));
    plan_tasks(bands, threads);
  }

  int tasks(Phase phase) const {
    if (phase == Phase::stage) return args_.tokens ? 0 : ceil_div(args_.x.count, stage_rows());
    if (phase == Phase::shrink) return deferred_.has_every_segment() ? 0 : shrink().tasks();
    return phase == Phase::project ? tasks_ : deferred_.tasks();
  }

  // The last task prefetches the first weights of `next`, which may be null.
  void run(Phase phase, int task, int thread, const Linear* next) const {
    if (phase == Phase::project) return project(task, next);
    if (phase == Phase::deferred) return deferred_.run(task, shrink(), shrunk_);
    if (phase == Phase::shrink) {
      if (!deferred_.has_segment_of(shrink().segment_of(task).rows)) shrink().run(task, threads_);
      return;
    }
    for (int row = task * stage_rows(); row < lesser(args_.x.count, (task + 1) * stage_rows()); row++)
      stage(row, thread);
  }

 private:
  static constexpr int kStageRows = 8;
  static constexpr int kBlockRows = kOnAmx<Weight> ? 32 : kTileRows;  // share one reading of the weights
  // A band of staged rows stays in the L2 cache while the weights stream past it.
  static constexpr int kBandBytes = (kHasAmx ? 1024 : 512) << 10, kMinBandRows = 48,
                       kMaxBandRows = kHasAmx ? 320 : 192;  // 512 prompt tokens and some decodes make two

  // Up to kStreamedRows rows are memory-bound. Vector tiles read strip after strip, and prefetch kLead bytes
  // ahead instead of a panel. That gains up to 8% on x86-64, and is unmeasured elsewhere.
#if defined(__AVX512F__) || defined(LORIKEET_EMULATED)
  static constexpr int kStreamedRows = 2, kLead = 128 * kLine;
#elif defined(__AVX2__)
  static constexpr int kStreamedRows = 2, kLead = 32 * kLine;
#else
  static constexpr int kStreamedRows = 0, kLead = 0;
#endif
  static constexpr int kFetchRows = kOnAmx<Weight> ? 128 : 8;

  // Chooses the band and panel sizes with the lowest estimated time. Large tasks are more efficient, and
  // small ones leave no thread idle. No cut changes a bit of the result.
  void plan_tasks(int fewest_bands, int threads) {
    int rows = args_.x.count, least = __INT_MAX__;
    for (int bands = fewest_bands;; bands *= 2) {
      int band_rows = lesser(kMaxBandRows, ceil_div(ceil_div(rows, bands), kBlockRows) * kBlockRows);
      for (int strips = kPanelStrips; strips > 0; strips -= kOnAmx<Weight> ? 2 : 1) {  // AMX takes pairs
        int panels = 0;
        for (int part = 0; part < (gated_ ? 1 : args_.parts.size); part++) panels += panels_in(part, strips);
        int tasks = ceil_div(rows, band_rows) * panels;
        // Starting a panel costs about a quarter of a strip, and fetching its weights about kFetchRows rows.
        int cost = ceil_div(tasks, threads) * (4 * strips + 1) * (lesser(rows, band_rows) + kFetchRows);
        if (cost >= least) continue;
        least = cost, band_rows_ = band_rows, strips_ = strips, panels_ = panels, tasks_ = tasks;
      }
      if (band_rows <= kBlockRows || tasks_ >= 4 * threads) return;
    }
  }

  int stage_rows() const { return lesser(kStageRows, ceil_div(args_.x.count, threads_)); }
  Shrink<Weight> shrink() const { return {args_, x_, shrunk_}; }
  int source_row(int row) const { return args_.gather ? args_.gather[row] : row; }
  int panels_in(int part, int strips) const { return ceil_div(args_.parts[part].weight.strips(), strips); }
  char* rounded_row(int row) const { return rounded_ + row * rounded_stride(quantization_); }

  // Adapters read the inputs as they are, also under quantised weights.
  void stage(int row, int thread) const {
    auto put = [x = x_, row](int i, Floats values) LORIKEET_LAMBDA {
      __builtin_prefetch(x.at(row + 2, i / kStrip), 1);  // a row's chunks lie too far apart to be guessed
      x.put(row, i, values);
    };
    if (!quantization_.bits) return normalize(row, put);
    char* memory = rounded_row(args_.x.count) + thread * rounding_scratch_bytes(args_.x.width, quantization_);
    float* floats = reinterpret_cast<float*>(memory);
    normalize(row, [&](int i, Floats values) {
      store(floats + i, values);
      if (args_.rank_strips) put(i, values);
    });
    round_row(floats, args_.x.width, quantization_, rounded_row(row));
  }

  template <class Put>
  LORIKEET_INLINE void normalize(int row, const Put& put) const {
    const float *x = args_.x[source_row(row)],
                *next = args_.x[source_row(lesser(row + 1, args_.x.count - 1))];
    int width = args_.x.width;
    for (int i = 0; i < width; i += kStrip) __builtin_prefetch(next + i);  // often another core's
    NormVectors norm = args_.norm.of(source_row(row));
    if (norm.weight) return normalize_row(x, width, norm, args_.norm_epsilon, put);
    for (int i = 0; i < padded(width); i += kLanes) put(i, load_masked(x, i, width));
  }

  // Whether AMX multiplies the tile in one block of rows, and so reads each weight once and prefetches by
  // itself.
  bool streams_on_amx(const OutputTile& tile) const {
    if (!kOnAmx<Weight> || tile.rows > kBlockRows || args_.tokens) return false;
    if (quantization_.bits) return quantization_.bits == 8 && tile.rows >= kFewestByteRows;
    return !args_.parts[tile.part].weight.mxfp4;
  }

  Panel whole_strips(const OutputTile& tile) const {
    const Matrix& matrix = args_.parts[tile.part].weight;
    Panel panel{{}, tile.strips, nullptr, matrix.chunks(), streams_on_amx(tile) ? matrix.strip_bytes() : 0};
    for (int s = 0; s < panel.strips; s++) panel.strip[s] = matrix.at(tile.strip + s);
    return panel;
  }

  void integer_product(const OutputTile& tile, Sums sums, Prefetcher& prefetcher) const {
    Panel panel = whole_strips(tile);
    const char* x = rounded_row(tile.first_row);
    size_t stride = rounded_stride(quantization_);
    if (quantization_.bits == 8)
      return multiply(ByteRows{x, stride, quantization_.padded_features}, tile.rows, panel, sums, prefetcher);
    multiply(NibbleRows{x, stride, quantization_.padded_features, quantization_.group,
                        rounded_together(quantization_)},
             tile.rows, panel, sums, prefetcher);
  }

  void streamed_product(const OutputTile& tile, float* sums, Prefetcher& prefetcher) const {
    for (int s = 0; s < tile.strips; s++) {
      OutputTile strip{tile.first_row, tile.rows, tile.part, tile.strip + s, 1};
      Sums out{sums + s * kStrip, kPanelColumns, false};
      if (quantization_.bits) {
        integer_product(strip, out, prefetcher);
      } else {
        product(x_.from(tile.first_row), tile.rows, strips_of(strip), out, prefetcher, [](int) {});
      }
    }
  }

  OutputTile tile_of(int task) const {
    int first_row = task / panels_ * band_rows_, panel = task % panels_, part = 0;
    while (panel >= panels_in(part, strips_)) panel -= panels_in(part++, strips_);
    int strip = panel * strips_, strips = lesser(strips_, args_.parts[part].weight.strips() - strip);
    return {first_row, lesser(band_rows_, args_.x.count - first_row), part, strip, strips};
  }

  StripRange strips_of(const OutputTile& tile) const {
    return {&args_.parts[tile.part].weight, tile.strip, tile.strips};
  }

  // Calls visit(addition, the tile's strips of its B, first row, rows) for each that reaches the tile.
  template <class Visit>
  LORIKEET_INLINE void for_each_addition(const OutputTile& tile, const Visit& visit) const {
    if (deferred_.has_every_segment()) return;
    for (const Addition& addition : args_.parts[tile.part].additions) {
      int first = greater(addition.first_row, tile.first_row);
      int end = lesser(addition.first_row + addition.rows, tile.first_row + tile.rows);
      const char* b = addition.b + size_t(tile.strip) * addition.chunks * chunk_bytes(addition.dtype);
      if (first < end && !deferred_.has_segment_of(addition.rows)) visit(addition, b, first, end - first);
    }
  }

  void prefetch_additions(const OutputTile& tile, Prefetcher& prefetcher) const {
    for_each_addition(tile, [&](const Addition& addition, const char* b, int, int) LORIKEET_LAMBDA {
      prefetcher.add(b, tile.strips * addition.chunks * chunk_bytes(addition.dtype));
    });
  }

  void expand(OutputTile tile, float* sums, Prefetcher& prefetcher) const {
    if (args_.parts[tile.part].additions.size == 0) return;
    [[maybe_unused]] FlushedDenormals<Weight> flushed;
    for_each_addition(tile,
                      [&](const Addition& addition, const char* b, int first, int rows) LORIKEET_LAMBDA {
                        Staged<Weight> x = shrunk_.from(first, addition.first_chunk);
                        Sums out{sums + (first - tile.first_row) * kPanelColumns, kPanelColumns, true};
                        Matrix strips{b, addition.dtype, tile.strips * kStrip, addition.chunks * kStrip};
                        low_rank_product(x, rows, {&strips, 0, tile.strips}, out, prefetcher);
                      });
  }

  // The adapters' B panels, the following panel and a share of the next op's A matrices arrive from memory
  // while the base weights are multiplied.
  void compute(const OutputTile& tile, StripRange following, int share, float* sums) const {
    StripRange range = strips_of(tile);
    Prefetcher prefetcher;
    bool is_streamed = tile.rows <= kStreamedRows && !args_.tokens && !range.matrix->mxfp4;
    size_t strip_reads =
        (kHasAmx && quantization_.bits == 4 ? 1 : ceil_div(tile.rows, kBlockRows)) * tile.strips;
    auto prefetch_the_rest = [&] {
      prefetch_additions(tile, prefetcher);
      if (kOnAmx<Weight> && tile.rows > kBlockRows && !gated_) {  // a gate's arithmetic hides its writes
        const Rows& out = args_.parts[tile.part].out;
        prefetcher.add_rows(out[tile.first_row] + tile.strip * kStrip, tile.rows, out.stride * sizeof(float));
      }
      if (is_streamed) return prefetch_bytes(prefetcher, following, 0, kLead);
      prefetch_panel<Weight>(prefetcher, following, 0);
    };
    auto prefetch_upcoming = [&](int piece, int pieces) {
      if (kOnAmx<Weight>) return;  // memory has no time to spare
      prefetcher.add_share(args_.upcoming, share * pieces + piece, (tasks_ << gated_) * pieces);
    };
    if (streams_on_amx(tile)) {
      prefetch_additions(tile, prefetcher);
      prefetcher.spread_over(tile.strips * range.matrix->strip_bytes());
      if (quantization_.bits) {
        integer_product(tile, {sums, kPanelColumns, false}, prefetcher);
      } else {
        multiply(x_.from(tile.first_row), tile.rows, whole_strips(tile), {sums, kPanelColumns, false},
                 prefetcher);
      }
    } else if (is_streamed) {
      prefetch_bytes(prefetcher, range, kLead);
      prefetch_the_rest();
      streamed_product(tile, sums, prefetcher);
    } else if (quantization_.bits) {
      prefetch_the_rest();
      if (!kOutrunsMemory) prefetch_upcoming(0, 1);  // or these products have no time to spare for it
      prefetcher.spread_over(strip_reads * range.matrix->strip_bytes());
      integer_product(tile, {sums, kPanelColumns, false}, prefetcher);
    } else if (range.matrix->mxfp4) {
      prefetch_the_rest();
      prefetcher.spread_over((strip_reads + tile.strips) * range.matrix->chunks() * kChunkBytes<Weight>);
      mxfp4_product(x_.from(tile.first_row), tile.rows, range, {sums, kPanelColumns, false}, prefetcher);
    } else if (args_.tokens) {
      for_each_vector(tile, [&](int row, int i) {
        store(sums + row * kPanelColumns + i,
              load(args_.parts[0].out[tile.first_row + row] + tile.strip * kStrip + i));
      });
    } else {
      product(
          x_.from(tile.first_row), tile.rows, range, {sums, kPanelColumns, false}, prefetcher,
          [&](int next_chunk) {
            prefetcher.clear();
            int beyond = range.matrix->chunks() - next_chunk;
            beyond > 0 ? prefetch_panel<Weight>(prefetcher, range, next_chunk) : prefetch_the_rest();
            prefetch_upcoming(next_chunk / kPanelChunks - 1, ceil_div(range.matrix->chunks(), kPanelChunks));
            prefetcher.spread_over(strip_reads * (kPanelChunks + lesser(0, beyond)) * kChunkBytes<Weight>);
          });
    }
    expand(tile, sums, prefetcher);
  }

  void project(int task, const Linear* next) const {
    OutputTile tile = tile_of(task);
    StripRange following = task + 1 < tasks_ ? strips_of(tile_of(task + 1))
                           : next            ? next->strips_of(next->tile_of(0))
                                             : StripRange{};
    alignas(kLine) float sums[kMaxBandRows][kPanelColumns], ups[kMaxBandRows][kPanelColumns];
    const Rows& out = args_.parts[tile.part].out;
    for (int row = 0; !deferred_.tasks() && row < lesser(kOutputLead, tile.rows); row++) {
      for (int s = 0; s < tile.strips; s++)
        __builtin_prefetch(out[tile.first_row + row] + (tile.strip + s) * kStrip, 1);
    }
    if (gated_) {
      OutputTile up{tile.first_row, tile.rows, 1, tile.strip, tile.strips};
      compute(tile, strips_of(up), 2 * task, sums[0]);
      compute(up, following, 2 * task + 1, ups[0]);
    } else {
      compute(tile, following, task, sums[0]);
    }
    deferred_.keep_or_finish(tile, sums[0], ups[0]);
  }

  const LinearArgs& args_;
  const Quantization& quantization_;  // the same in every part
  bool gated_;
  int threads_;
  StagedRows<Weight> x_;
  Staged<Weight> shrunk_;
  DeferredRows<Weight> deferred_;
  char* rounded_;
  int band_rows_ = 0, strips_ = 0, panels_ = 0, tasks_ = 0;
};

// Runs several layers, such as a step's experts, in one parallel region for each phase.
template <class Weight>
void run_linears(ThreadPool& pool, Span<LinearArgs> args) {
  alignas(Linear<Weight>) char memory[kMostLinears * sizeof(Linear<Weight>)];
  auto layers = reinterpret_cast<Linear<Weight>*>(memory);
  for (int i = 0; i < args.size; i++)
    new (layers + i) Linear<Weight>(args[i], ceil_div(pool.size(), args.size));
  constexpr Phase kPhases[] = {Phase::stage, Phase::shrink, Phase::project, Phase::deferred};
  for (Phase phase : kPhases) {
    int firsts[kMostLinears + 1] = {};
    for (int i = 0; i < args.size; i++) firsts[i + 1] = firsts[i] + layers[i].tasks(phase);
    pool.for_each(firsts[args.size], [&](int task, int thread) {
      int i = 0;
      while (task >= firsts[i + 1]) i++;
      layers[i].run(phase, task - firsts[i], thread, i + 1 < args.size ? layers + i + 1 : nullptr);
    });
  }
}

}  // namespace lorikeet::LORIKEET_ISA
