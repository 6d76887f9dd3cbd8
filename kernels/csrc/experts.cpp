#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lorikeet {
namespace {

constexpr int kRouteRows = 16;  // in a task
// Experts run in waves of about this many rows a thread, which bounds the scratch memory. From 32 to 1024,
// the speed was the same within 5% on Emerald Rapids.
constexpr int kWaveRows = 128;

struct Choice {
  int expert;
  float weight;
};

void route(const float* logits, const Routing& routing, std::vector<int>& order, Choice* choices) {
  // NaN counts as the highest logit. The row's weights are then NaN, which fails its request.
  auto key = [&](int expert) { return std::isnan(logits[expert]) ? INFINITY : logits[expert]; };
  auto chosen_end = order.begin() + routing.top_k;
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), chosen_end, order.end(),
                    [&](int a, int b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
  bool near = routing.among == Among::near;
  float best = 0, total = 0;
  for (int turn = 0; turn < routing.top_k; turn++) {
    if (turn == 0 || near) {
      best = logits[order[turn]], total = 0;
      std::for_each(order.begin() + turn, routing.among == Among::chosen ? chosen_end : order.end(),
                    [&](int rival) {
                      float gap = best - logits[rival];
                      if (near && gap / std::max(std::abs(logits[rival]), best) > routing.margin) return;
                      total += std::exp(-gap);
                    });
    }
    int expert = order[turn];
    choices[turn] = {expert, std::exp(logits[expert] - best) / total * routing.scales[expert]};
  }
}

// One expert's rows, which are the entries from `first` on in the lists of a Mixture.
struct Group {
  int expert, first, rows;
};

// What one group's LinearArgs point to.
struct Lists {
  std::vector<Part> parts;
  std::vector<Segment> segments;
  std::vector<Addition> additions;
};

class Mixture {
 public:
  Mixture(Machine& machine, const Experts& experts, const MixtureArgs& args)
      : machine_(machine),
        experts_(experts),
        args_(args),
        up_updates_(updates_by_row(args.up_segments)),
        down_updates_(updates_by_row(args.down_segments)) {}

  void run() {
    std::vector<Group> groups = group(choose());
    for (size_t first = 0, end = 0; first < groups.size(); first = end) {
      int rows = 0;
      while (end < groups.size() && end - first < kMostLinears && rows < kWaveRows * machine_.pool.size())
        rows += groups[end++].rows;
      run_wave({&groups[first], int(end - first)}, rows);
    }
  }

 private:
  std::vector<const Update*> updates_by_row(Span<Segment> segments) const {
    std::vector<const Update*> updates(args_.x.count);
    for (const Segment& segment : segments)
      std::fill_n(&updates[segment.first_row], segment.rows, segment.update);
    return updates;
  }

  // Routes every row, and clears its sum.
  std::vector<Choice> choose() const {
    int rows = args_.x.count, top_k = experts_.routing.top_k;
    std::vector<Choice> choices(size_t(rows) * top_k);
    machine_.pool.for_each(ceil_div(rows, kRouteRows), [&](int task, int) {
      std::vector<int> order(args_.logits.width);
      for (int row = task * kRouteRows; row < lesser(rows, (task + 1) * kRouteRows); row++) {
        route(args_.logits[row], experts_.routing, order, &choices[size_t(row) * top_k]);
        std::fill_n(args_.out[row], args_.out.width, 0.f);
      }
    });
    return choices;
  }

  // Sorts the choices by expert. Rows stay in order, so those of one adapter stay together.
  std::vector<Group> group(const std::vector<Choice>& choices) {
    std::vector<int> places(args_.logits.width);
    for (const Choice& choice : choices) places[choice.expert]++;
    std::vector<Group> groups;
    for (int expert = 0, first = 0; expert < args_.logits.width; expert++) {
      int rows = places[expert];
      if (rows) groups.push_back({expert, first, rows});
      places[expert] = first, first += rows;
    }
    rows_.resize(choices.size()), weights_.resize(choices.size());
    for (size_t i = 0; i < choices.size(); i++) {
      int place = places[choices[i].expert]++;
      rows_[place] = i / experts_.routing.top_k, weights_[place] = choices[i].weight;
    }
    return groups;
  }

  void run_wave(Span<Group> groups, int rows) {
    int inner_width = experts_.down.weights[0].matrix.in_features;
    Rows inner{nullptr, rows, inner_width, row_stride(inner_width)}, outs = args_.out;
    size_t floats = rows * (inner.stride + outs.stride);
    inner.data = reinterpret_cast<float*>(machine_.expert_rows.reserve(floats * sizeof(float)));
    outs.data = inner[rows];
    project(groups, experts_.up, up_updates_, nullptr, inner);
    project(groups, experts_.down, down_updates_, &inner, outs);

    // A row adds its experts in the order of their numbers, however the waves are cut.
    int each = lesser(kRouteRows, ceil_div(args_.x.count, machine_.pool.size()));
    machine_.pool.for_each(ceil_div(args_.x.count, each), [&](int task, int) {
      for (const Group& group : groups) {
        const int32_t *first = &rows_[group.first], *end = first + group.rows;
        auto row = std::lower_bound(first, end, task * each);
        for (; row < end && *row < (task + 1) * each; row++) {
          int place = row - rows_.data();
          float *from = outs[place - groups[0].first], *to = args_.out[*row], weight = weights_[place];
          for (int i = 0; i < outs.width; i++) to[i] += weight * from[i];
        }
      }
    });
  }

  // One projection of all the groups. Without `inner` it is the gate and up, which read the op's own input.
  void project(Span<Group> groups, const Projection& projection, const std::vector<const Update*>& updates,
               const Rows* inner, Rows out) {
    std::vector<Lists> lists(groups.size);
    std::vector<LinearArgs> linears(groups.size);
    std::vector<size_t> offsets{0};
    for (int i = 0; i < groups.size; i++) {
      const Group& group = groups[i];
      auto own = [&](Rows all) {
        return Rows{all[group.first - groups[0].first], group.rows, all.width, all.stride};
      };
      LinearArgs& linear = linears[i];
      linear = describe(group, projection, updates, own(out), lists[i]);
      if (inner) {
        linear.x = own(*inner);
      } else {
        linear.x = args_.x, linear.x.count = group.rows, linear.gather = &rows_[group.first];
        linear.norm = args_.norm, linear.norm_epsilon = args_.norm_epsilon;
        linear.activation = experts_.activation, linear.finish = Finish::gate;
      }
      offsets.push_back(offsets.back() + scratch_bytes(linear, machine_.pool.size()));
    }
    char* scratch = machine_.scratch.reserve(offsets.back());
    for (int i = 0; i < groups.size; i++) linears[i].scratch = scratch + offsets[i];
    machine_.kernels.linear(machine_.pool, span(linears));
  }

  // A group's weights and segments.
  LinearArgs describe(const Group& group, const Projection& projection,
                      const std::vector<const Update*>& updates, Rows out, Lists& lists) const {
    auto& [parts, segments, additions] = lists;
    size_t column = size_t(group.expert) * padded(out.width);
    for (size_t part = 0; part < projection.weights.size(); part++) {
      Matrix weight = projection.weights[part].matrix;
      weight.data = weight.at(column / kStrip), weight.out_features = out.width;
      const std::vector<float>& bias = projection.biases[part];
      parts.push_back({weight, bias.empty() ? nullptr : &bias[column], out});
    }
    LinearArgs linear{};
    for (int row = 0; row < group.rows; row++) {
      const Update* all = updates[rows_[group.first + row]];
      if (!all || group.expert >= all->experts.size || !all->experts[group.expert].scales) continue;
      const Update* update = &all->experts[group.expert];
      if (Segment* last = segments.empty() ? nullptr : &segments.back();
          last && last->update == update && last->first_row + last->rows == row &&
          last->rows < kSegmentRows) {
        last->rows++;
        continue;
      }
      require_fit(*update, parts);
      segments.push_back({row, 1, update});
      linear.rank_strips = greater(linear.rank_strips, update->a.strips());
    }
    additions = list_additions(segments, parts);
    linear.parts = span(parts), linear.segments = span(segments);
    return linear;
  }

  Machine& machine_;
  const Experts& experts_;
  const MixtureArgs& args_;
  std::vector<const Update*> up_updates_, down_updates_;  // for each row, or null
  // For each choice, in the order of the experts.
  std::vector<int32_t> rows_;
  std::vector<float> weights_;
};

void require_fit(const Projection& projection, size_t parts, int experts, int out_features, int in_features) {
  require(projection.weights.size() == parts && projection.biases.size() == parts,
          "experts have a gate, an up and a down");
  size_t columns = size_t(experts) * padded(out_features);
  for (size_t part = 0; part < parts; part++) {
    const Matrix& weight = projection.weights[part].matrix;
    require(size_t(weight.out_features) == columns && weight.in_features == in_features &&
                projection.weights[part].same_input_layout(projection.weights[0]),
            "the experts' weights don't fit");
    require(projection.biases[part].empty() || projection.biases[part].size() == columns,
            "the experts' biases don't fit");
  }
}

}  // namespace

void require_fit(const Experts& experts, int width) {
  int count = experts.routing.scales.size();
  require(experts.routing.top_k > 0 && experts.routing.top_k <= count, "top_k doesn't fit the experts");
  int inner_width = experts.down.weights.at(0).matrix.in_features;
  require_fit(experts.up, 2, count, inner_width, width);
  require_fit(experts.down, 1, count, width, inner_width);
}

void run_experts(Machine& machine, const Experts& experts, const MixtureArgs& args) {
  Mixture(machine, experts, args).run();
}

}  // namespace lorikeet
