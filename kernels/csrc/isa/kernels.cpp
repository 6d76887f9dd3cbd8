// Compiled once for each instruction set, with LORIKEET_ISA as its name.
#include "attention.h"
#include "linear.h"
#include "recurrent.h"
#include "sampler.h"

#define LORIKEET_QUOTE(name) #name
#define LORIKEET_NAME(name) LORIKEET_QUOTE(name)

namespace lorikeet::LORIKEET_ISA {
namespace {

// The table is packed like any matrix, so a tied head needs no second copy.
template <class Weight>
void embed_row(const Matrix& table, int token, float scale, float* out) {
  const Weight* strip = reinterpret_cast<const Weight*>(table.at(token / kStrip));
  for (int i = 0; i < table.in_features; i++)
    out[i] = widen(strip[strip_index<Weight>(i, token % kStrip)]) * scale;
}

void embed(ThreadPool& pool, const Matrix& table, const int32_t* tokens, float scale, const Rows& out) {
  auto row_of = table.dtype == Dtype::float32 ? embed_row<float> : embed_row<Bf16>;
  pool.for_each(out.count, [&](int row, int) { row_of(table, tokens[row], scale, out[row]); });
}

void linear(ThreadPool& pool, Span<LinearArgs> layers) {
  if (layers[0].x.count == 0) return;
  if (layers[0].parts[0].weight.dtype == Dtype::float32) return run_linears<float>(pool, layers);
  run_linears<Bf16>(pool, layers);
}

void normalize(ThreadPool& pool, const Rows& x, int width, const NormVectors& norms, float epsilon) {
  pool.for_each(x.count, [&](int row, int) {
    NormVectors norm = norms.of(row);
    for (float *run = x[row], *end = run + x.width; run < end; run += width) {
      normalize_row(run, width, norm, epsilon, [&](int i, Floats values) {
        if (i + kLanes <= width) return store(run + i, values);
        for (int lane = 0; i + lane < width; lane++) run[i + lane] = values[lane];
      });
    }
  });
}

// The vector at `first` in a row that has each of the values `group` times.
Floats spread(const float* values, int first, int group, int width) {
  Floats result = splat(values[first / group]);
  for (int next = first / group + 1; next * group < lesser(first + kLanes, width); next++)
    result = lane_numbers() < next * group - first ? result : splat(values[next]);
  return result;
}

void multiply(ThreadPool& pool, const Rows& x, const Rows& gate, Activation activation) {
  int group = x.width / gate.width;
  pool.for_each(x.count, [&](int row, int) {
    for (int i = 0; i < x.width; i += kLanes) {
      Floats gates = group == 1 ? load_masked(gate[row], i, x.width) : spread(gate[row], i, group, x.width);
      store(x[row] + i, load_masked(x[row], i, x.width) * activate(gates, activation));
    }
  });
}

void attention(ThreadPool& pool, const AttentionArgs& args) {
  bool wide = args.cache.dtype == Dtype::float32;
  if (!args.cache.quantized)
    return wide ? Attention<float, float>(args).run(pool) : Attention<Bf16, Bf16>(args).run(pool);
  wide ? Attention<int8_t, float>(args).run(pool) : Attention<int8_t, Input<Bf16>>(args).run(pool);
}

void delta_rule(ThreadPool& pool, const DeltaRuleArgs& args) { DeltaRule(args).run(pool); }

void sample(ThreadPool& pool, const SampleArgs& args) {
  int vocab = args.logits.width;
  pool.for_each(args.logits.count, [&](int row, int thread) {
    Sampler(args.logits[row], vocab, args.scratch + thread * sample_scratch_bytes(vocab))
        .sample(args.params[row], args.output[row]);
  });
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{
    LORIKEET_NAME(LORIKEET_ISA), embed, linear, normalize, multiply, attention, convolve, delta_rule, sample};

}  // namespace lorikeet::LORIKEET_ISA
