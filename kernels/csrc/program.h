// A forward pass, recorded once as a list of ops and replayed for every step.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "machine.h"
#include "weights.h"

namespace lorikeet {

// One sequence's tokens in a step; see Chunk in interface.py.
struct Chunk {
  std::vector<int32_t> tokens;
  int position;
  std::vector<int32_t> blocks;
  const Adapter* adapter;
  int outputs;
  int rotary_length = 0;
  int state_slot = 0;
  std::vector<StateWrite> state_writes = {};
  std::vector<int32_t> window_blocks = {};

  const std::vector<int32_t>& table(bool windowed) const {
    return windowed && !window_blocks.empty() ? window_blocks : blocks;
  }
};

struct Projection {
  int site;  // where adapters keep their update to it
  std::vector<PackedMatrix> weights;
  std::vector<std::vector<float>> biases;  // one for each part; empty for none
};

struct Norm {
  std::vector<float> weight;
  float epsilon;
  std::vector<float> bias = {};  // empty for an RMS norm
  int site = -1;
};

struct Experts;

template <class T>
Span<T> span(const std::vector<T>& values) {
  return {values.data(), int(values.size())};
}

void require(bool condition, const char* message);
void require_fit(const Update& update, const std::vector<Part>& parts);
// Gives each part its additions, which lie in the returned list.
std::vector<Addition> list_additions(const std::vector<Segment>& segments, std::vector<Part>& parts);

// One recurrent op's part of the state pool; see StateShape in interface.py.
struct State {
  Rows slots;  // one row for each, `rows` times `width` wide
  int rows, width;
  std::shared_ptr<void> owner;
};

// Ops name their activations by buffer number. A buffer has a row for each token of the step, or, after
// keep_outputs, for each token whose logits are wanted.
class Program {
 public:
  explicit Program(std::shared_ptr<Machine> machine) : machine_(std::move(machine)) {}

  int add_buffer(int width, bool outputs_only);

  void embed(PackedMatrix table, float scale, int site, int out);
  void embed_positions(PackedMatrix table, int out);
  void normalize(int x, Norm norm);
  // See Rotary in interface.py. The frequencies come row after row.
  void rotary_angles(std::vector<float> frequencies, int switch_length, float magnitude, int out);
  void linear(int x, std::optional<Norm> norm, Projection projection, Activation activation, Finish finish,
              std::vector<int> outs);
  // Without `kv`, the buffers of the keys and the values, the cache is only read. `sinks` may be empty.
  void mix_experts(int x, Norm norm, int logits, Experts experts, int out);
  void attention(int q, std::optional<std::pair<int, int>> kv, std::optional<int> angles,
                 std::shared_ptr<KvCache> cache, int layer, float scale, int window, float cap,
                 std::vector<float> sinks, int out);
  // The weight has a row for each tap.
  void convolve(int x, State state, std::vector<std::vector<float>> weight, std::vector<float> bias,
                bool silu, int out);
  // The inputs are q, k, v, a and b.
  void delta_rule(std::vector<int> inputs, State state, std::vector<float> rate, std::vector<float> bias,
                  int out);
  void keep_outputs(int x, int out);
  void add(int x, int out);
  // out = factor * x, from the column `first` on. The two may be one buffer.
  void copy(int x, int first, float factor, int out);
  // x *= activation(gate). The gate has the width of x, or one column.
  void multiply(int x, int gate, Activation activation);
  // Lets the caller change a buffer between two ops, as an all-reduce does.
  void call(std::function<void()> function);

  void run(const std::vector<Chunk>& chunks);

  // A buffer's rows in or after a run, and the memory that holds them.
  std::pair<Rows, std::shared_ptr<Pages>> result(int buffer) const;

 private:
  // Consecutive rows with one adapter.
  struct Run {
    int first_row, rows;
    const Adapter* adapter;
  };

  struct Batch {
    explicit Batch(const std::vector<Chunk>& chunks);

    std::vector<int32_t> tokens, positions, rotary_lengths, output_rows;
    // For attention without a window, and with one.
    std::vector<Sequence> sequences[2], output_sequences[2];
    std::vector<RecurrentSequence> recurrent;
    std::vector<Run> runs, output_runs;
  };

  struct Buffer {
    Rows rows;
    bool outputs_only;
    Scratch memory;
  };

  // The rows of a buffer whose adapters change a site.
  struct Changes {
    std::vector<Segment> segments, affine_segments;
    int rank_strips = 0;
  };

  template <class Check>
  Changes changes_at(const Batch& batch, int buffer, int site, const Check& check) const;
  // The batch's A matrices at a site, to be prefetched: only as many as the processor's cache can keep.
  static std::vector<Span<char>> a_matrices(const Batch& batch, int site);
  void check(const std::vector<Chunk>& chunks) const;
  void check_slots(const Chunk& chunk) const;
  void use_state(const State& state, const std::vector<int>& buffers);
  void expect_width(int buffer, int width) const;

  std::shared_ptr<Machine> machine_;
  std::vector<Buffer> buffers_;
  std::vector<std::function<void(const Batch&)>> ops_;
  std::vector<int> sites_;  // of the projections, in order
  std::optional<int> vocab_, positions_, cache_blocks_[2], state_slots_;
};

}  // namespace lorikeet
