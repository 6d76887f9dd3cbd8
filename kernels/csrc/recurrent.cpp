// Records the recurrent ops of a program, and checks the slots that its chunks name.
#include <algorithm>

#include "program.h"

namespace lorikeet {

void Program::convolve(int x, State state, std::vector<std::vector<float>> weight, std::vector<float> bias,
                       bool silu, int out) {
  int taps = weight.size(), width = state.width;
  require(taps == state.rows + 1 && taps <= kMostTaps && int(bias.size()) == width,
          "a convolution doesn't fit its state");
  for (int buffer : {x, out}) expect_width(buffer, width);
  use_state(state, {x, out});
  std::vector<float> packed(size_t(taps) * padded(width));
  for (int tap = 0; tap < taps; tap++) {
    require(int(weight[tap].size()) == width, "a convolution doesn't fit its state");
    std::copy_n(weight[tap].begin(), width, &packed[size_t(tap) * padded(width)]);
  }
  bias.resize(padded(width));
  ops_.push_back([=, this](const Batch& batch) mutable {
    char* scratch = machine_->scratch.reserve(sizeof(float) * machine_->pool.size() * taps * kStateColumns);
    machine_->kernels.convolve(machine_->pool, {buffers_[x].rows,
                                                buffers_[out].rows,
                                                state.slots,
                                                {packed.data(), taps, width, size_t(padded(width))},
                                                bias.data(),
                                                silu,
                                                span(batch.recurrent),
                                                reinterpret_cast<float*>(scratch)});
  });
}

void Program::delta_rule(std::vector<int> inputs, State state, std::vector<float> rate,
                         std::vector<float> bias, int out) {
  int heads = rate.size();
  require(inputs.size() == 5 && heads > 0 && bias.size() == rate.size() && state.rows > 0 &&
              state.rows % heads == 0,
          "the delta rule doesn't fit its state");
  int q = inputs[0], k = inputs[1], v = inputs[2], a = inputs[3], b = inputs[4];
  int key_size = state.rows / heads, key_width = buffers_.at(k).rows.width;
  require(key_width % key_size == 0 && state.rows % key_width == 0, "the keys don't fit the state");
  expect_width(q, key_width);
  for (int buffer : {v, out}) expect_width(buffer, heads * state.width);
  for (int buffer : {a, b}) expect_width(buffer, heads);
  use_state(state, {q, k, v, a, b, out});
  ops_.push_back([=, this](const Batch& batch) {
    size_t bytes = sizeof(float) * machine_->pool.size() * key_size * kStateColumns;
    char* scratch = machine_->scratch.reserve(bytes + sizeof(DeltaFactors) * batch.tokens.size() * heads);
    auto rows = [&](int buffer) { return buffers_[buffer].rows; };
    machine_->kernels.delta_rule(
        machine_->pool, {rows(q), rows(k), rows(v), rows(a), rows(b), rows(out), state.slots, key_size,
                         rate.data(), bias.data(), span(batch.recurrent), reinterpret_cast<float*>(scratch),
                         reinterpret_cast<DeltaFactors*>(scratch + bytes)});
  });
}

void Program::use_state(const State& state, const std::vector<int>& buffers) {
  for (int buffer : buffers) require(!buffers_.at(buffer).outputs_only, "a recurrent op needs all rows");
  state_slots_ = lesser(state_slots_.value_or(state.slots.count), state.slots.count);
}

void Program::check_slots(const Chunk& chunk) const {
  auto exists = [&](int slot) { return slot >= 0 && slot < *state_slots_; };
  require(chunk.position == 0 || exists(chunk.state_slot), "a slot is outside the state pool");
  int least = 1;
  for (const StateWrite& write : chunk.state_writes) {
    require(exists(write.slot), "a slot is outside the state pool");
    require(write.count >= least && size_t(write.count) <= chunk.tokens.size(),
            "a state write is out of order");
    least = write.count;
  }
}

}  // namespace lorikeet
