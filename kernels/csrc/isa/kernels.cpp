// Compiled once for each instruction set, with LORIKEET_ISA as its name.
#include "attention.h"
#include "linear.h"
#include "sampler.h"

#define LORIKEET_QUOTE(name) #name
#define LORIKEET_NAME(name) LORIKEET_QUOTE(name)

namespace lorikeet::LORIKEET_ISA {
namespace {

// The table is packed like any matrix, so a tied head needs no second copy.
template <class Weight>
void embed_row(const Matrix& table, int token, float scale, float* out) {
  const Weight* strip = reinterpret_cast<const Weight*>(table.at(token / kStrip));
  for (int i = 0; i < table.inputs; i++)
    out[i] = widen(strip[strip_index<Weight>(i, token % kStrip)]) * scale;
}

void embed(Team& team, const Matrix& table, const int32_t* tokens, float scale, const Rows& out) {
  auto row_of = table.dtype == Dtype::float32 ? embed_row<float> : embed_row<Bf16>;
  team.for_each(out.count, [&](int row, int) { row_of(table, tokens[row], scale, out[row]); });
}

void linear(Team& team, const LinearArgs& args) {
  if (args.x.count == 0) return;
  if (args.parts[0].weight.dtype == Dtype::float32) return Linear<float>(args, team.size()).run(team);
  Linear<Bf16>(args, team.size()).run(team);
}

void attention(Team& team, const AttentionArgs& args) {
  if (args.cache.dtype == Dtype::float32) return Attention<float>(args).run(team);
  Attention<Bf16>(args).run(team);
}

void sample(Team& team, const SampleArgs& args) {
  int vocab = args.logits.width;
  team.for_each(args.logits.count, [&](int row, int thread) {
    Sampler(args.logits[row], vocab, args.scratch + thread * sample_scratch_bytes(vocab))
        .choose(args.choices[row], args.chosen[row]);
  });
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{LORIKEET_NAME(LORIKEET_ISA), embed, linear, attention, sample};

}  // namespace lorikeet::LORIKEET_ISA
