// A mixture of experts. Each chosen expert is a pair of ordinary linear layers on the rows that chose it.
#pragma once

#include "program.h"

namespace lorikeet {

// See Routing in interface.py.
enum class Among { all, chosen, near };
struct Routing {
  int top_k;
  Among among;
  float margin;
  std::vector<float> scales;  // one for each expert
};

// The projections stack all experts' weights and biases, each padded to whole strips.
struct Experts {
  Routing routing;
  Projection up, down;
  Activation activation;
};

struct MixtureArgs {
  Rows x, logits, out;
  NormVectors norm;
  float norm_epsilon;
  Span<Segment> up_segments, down_segments;  // the rows whose adapters change each projection
};

void require_fit(const Experts& experts, int width);
void run_experts(Machine& machine, const Experts& experts, const MixtureArgs& args);

}  // namespace lorikeet
