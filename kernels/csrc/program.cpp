#include "program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "attention_plan.h"
#include "experts.h"

namespace lorikeet {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void require_fit(const Update& update, const std::vector<Part>& parts) {
  const Matrix& first = parts[0].weight;
  auto fits = [&](size_t part, int columns) {
    return part < parts.size() && columns == parts[part].weight.out_features;
  };
  require(!update.experts.size, "an adapter has experts where the model has none");
  bool is_usable = update.a.dtype == first.dtype || update.a.dtype == Dtype::int8;
  require(!update.scales || (update.a.in_features == first.in_features && is_usable),
          "an adapter's A doesn't fit");
  for (const Expansion& expansion : update.expansions)
    require(fits(expansion.part, expansion.b.out_features), "an adapter's B doesn't fit");
  for (const Affine& affine : update.affines)
    require(fits(affine.part, affine.out_features), "an adapter's gain or shift doesn't fit");
}

std::vector<Addition> list_additions(const std::vector<Segment>& segments, std::vector<Part>& parts) {
  size_t count = 0;
  for (const Segment& segment : segments) count += segment.update->expansions.size;
  std::vector<Addition> list;
  list.reserve(count);
  for (int part = 0; part < int(parts.size()); part++) {
    size_t first = list.size();
    for (const Segment& segment : segments) {
      for (const Expansion& each : segment.update->expansions) {
        if (each.part != part) continue;
        list.push_back(
            {segment.first_row, segment.rows, each.first_chunk, each.b.chunks(), each.b.dtype, each.b.data});
      }
    }
    parts[part].additions = {list.data() + first, int(list.size() - first)};
  }
  return list;
}

namespace {

bool all_below(const std::vector<int32_t>& values, int limit) {
  return std::all_of(values.begin(), values.end(),
                     [&](int32_t value) { return value >= 0 && value < limit; });
}

void require_fit(const Update& update, int norm_width) {
  require(!update.scales && update.affines.size == 1 && update.affines[0].out_features == norm_width,
          "an adapter's norm doesn't fit");
}

NormVectors vectors_of(const Norm& norm, const std::vector<Segment>& replaced) {
  return {norm.weight.data(), norm.bias.empty() ? nullptr : norm.bias.data(), span(replaced)};
}

void require_fit(const Norm& norm, int width) {
  size_t size = norm.weight.size();
  require(size > 0 && width % size == 0 && (norm.bias.empty() || norm.bias.size() == size),
          "a norm doesn't fit its rows");
}

void pad_for_staging(Norm& norm, int width) {
  require(int(norm.weight.size()) == width, "a buffer's width doesn't fit its op");
  require_fit(norm, width);
  norm.weight.resize(padded(width));
  norm.bias.resize(padded(norm.bias.size()));
}

}  // namespace

Program::Batch::Batch(const std::vector<Chunk>& chunks) {
  auto extend = [](std::vector<Run>& list, int first_row, int rows, const Adapter* adapter) {
    if (!adapter || rows == 0) return;
    if (!list.empty() && list.back().adapter == adapter &&
        list.back().first_row + list.back().rows == first_row) {
      list.back().rows += rows;
    } else {
      list.push_back({first_row, rows, adapter});
    }
  };
  for (const Chunk& chunk : chunks) {
    int first_row = tokens.size(), rows = chunk.tokens.size();
    recurrent.push_back({first_row, rows, chunk.position ? chunk.state_slot : -1, span(chunk.state_writes)});
    extend(runs, first_row, rows, chunk.adapter);
    extend(output_runs, output_rows.size(), chunk.outputs, chunk.adapter);
    tokens.insert(tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
    for (int i = 0; i < rows; i++) positions.push_back(chunk.position + i);
    rotary_lengths.resize(tokens.size(), chunk.rotary_length);
    for (bool windowed : {false, true}) {
      const int32_t* blocks = chunk.table(windowed).data();
      sequences[windowed].push_back({first_row, rows, chunk.position, blocks});
      if (chunk.outputs == 0) continue;
      output_sequences[windowed].push_back(
          {int(output_rows.size()), chunk.outputs, chunk.position + rows - chunk.outputs, blocks});
    }
    for (int i = rows - chunk.outputs; i < rows; i++) output_rows.push_back(first_row + i);
  }
}

int Program::add_buffer(int width, bool outputs_only) {
  require(width > 0, "a buffer needs a width");
  buffers_.push_back({{nullptr, 0, width, row_stride(width)}, outputs_only, {}});
  return buffers_.size() - 1;
}

void Program::expect_width(int buffer, int width) const {
  require(buffers_.at(buffer).rows.width == width, "a buffer's width doesn't fit its op");
}

template <class Check>
Program::Changes Program::changes_at(const Batch& batch, int buffer, int site, const Check& check) const {
  Changes changes;
  for (const Run& run : buffers_[buffer].outputs_only ? batch.output_runs : batch.runs) {
    const Update* update = run.adapter->at(site);
    if (!update) continue;
    check(*update);
    changes.rank_strips = greater(changes.rank_strips, update->a.strips());
    for (int row = 0; row < run.rows; row += kSegmentRows) {
      changes.segments.push_back({run.first_row + row, lesser(kSegmentRows, run.rows - row), update});
    }
    if (update->affines.size) changes.affine_segments.push_back({run.first_row, run.rows, update});
  }
  return changes;
}

std::vector<Span<char>> Program::a_matrices(const Batch& batch, int site) {
  size_t room = 4 << 20;
  std::vector<Span<char>> matrices;
  for (const Run& run : batch.runs) {
    const Update* update = run.adapter->at(site);
    if (!update || !update->scales || update->a.bytes() > room) continue;
    matrices.push_back({update->a.data, int(update->a.bytes())});
    room -= update->a.bytes();
  }
  return matrices;
}

void Program::embed(PackedMatrix table, float scale, int site, int out) {
  expect_width(out, table.matrix.in_features);
  require(!table.matrix.quantization.bits, "a table can't be quantised");
  vocab_ = lesser(vocab_.value_or(table.matrix.out_features), table.matrix.out_features);
  ops_.push_back([=, this](const Batch& batch) {
    machine_->kernels.embed(machine_->pool, table.matrix, batch.tokens.data(), scale, buffers_[out].rows);
    Rows rows = buffers_[out].rows;
    std::vector<Part> parts{
        {{nullptr, table.matrix.dtype, rows.width, table.matrix.out_features}, nullptr, rows}};
    Changes changes = changes_at(batch, out, site, [&](const Update& update) { require_fit(update, parts); });
    if (changes.segments.empty()) return;
    std::vector<Addition> additions = list_additions(changes.segments, parts);
    Rows input{nullptr, rows.count, 1, 0};  // nothing is staged
    char* scratch = machine_->scratch.reserve(linear_scratch_bytes(rows.count, 1, changes.rank_strips));
    LinearArgs args{input,
                    {},
                    0,
                    span(parts),
                    span(changes.segments),
                    changes.rank_strips,
                    {},
                    Finish::store,
                    scratch,
                    span(changes.affine_segments),
                    {},
                    batch.tokens.data(),
                    scale};
    machine_->kernels.linear(machine_->pool, {&args, 1});
  });
}

void Program::embed_positions(PackedMatrix table, int out) {
  expect_width(out, table.matrix.in_features);
  require(!table.matrix.quantization.bits, "a table can't be quantised");
  positions_ = lesser(positions_.value_or(table.matrix.out_features), table.matrix.out_features);
  ops_.push_back([=, this](const Batch& batch) {
    machine_->kernels.embed(machine_->pool, table.matrix, batch.positions.data(), 1, buffers_[out].rows);
  });
}

void Program::normalize(int x, Norm norm) {
  require_fit(norm, buffers_.at(x).rows.width);
  int width = norm.weight.size();
  pad_for_staging(norm, width);
  ops_.push_back([=, this](const Batch& batch) {
    Rows rows = buffers_[x].rows;
    Changes changes =
        changes_at(batch, x, norm.site, [&](const Update& update) { require_fit(update, width); });
    machine_->kernels.normalize(machine_->pool, rows, width, vectors_of(norm, changes.segments),
                                norm.epsilon);
  });
}

void Program::rotary_angles(std::vector<float> frequencies, int switch_length, float magnitude, int out) {
  int pairs = greater(1, buffers_.at(out).rows.width / 2), tables = frequencies.size() / pairs;
  expect_width(out, 2 * pairs);
  require(tables > 0 && frequencies.size() % pairs == 0 && switch_length >= 0, "the frequencies don't fit");
  ops_.push_back([=, this](const Batch& batch) {
    Rows angles = buffers_[out].rows;
    machine_->pool.for_each(angles.count, [&](int row, int) {
      int position = batch.positions[row], length = greater(position + 1, batch.rotary_lengths[row]);
      const float* table = &frequencies[size_t(std::clamp(length - switch_length, 0, tables - 1)) * pairs];
      for (int i = 0; i < pairs; i++) {
        float angle = float(position) * table[i];  // rounded to float32, as in training
        angles[row][i] = std::cos(angle) * magnitude;
        angles[row][pairs + i] = std::sin(angle) * magnitude;
      }
    });
  });
}

void Program::linear(int x, std::optional<Norm> norm, Projection projection, Activation activation,
                     Finish finish, std::vector<int> outs) {
  size_t part_count = projection.weights.size();
  require(part_count > 0 && outs.size() == part_count && projection.biases.size() == part_count,
          "each part needs an output and a bias");
  require(finish != Finish::gate || (part_count == 2 && outs[0] == outs[1]), "a gate joins two parts");
  for (size_t part = 0; part < part_count; part++) {
    const Matrix& weight = projection.weights[part].matrix;
    expect_width(x, weight.in_features);
    expect_width(outs[part], weight.out_features);
    require(buffers_[outs[part]].outputs_only == buffers_[x].outputs_only, "the row counts differ");
    require(projection.weights[part].same_input_layout(projection.weights[0]), "the parts' types differ");
    std::vector<float>& bias = projection.biases[part];
    if (bias.empty()) continue;
    require(int(bias.size()) == weight.out_features, "a bias doesn't fit its part");
    bias.resize(padded(weight.out_features));
  }
  if (norm) pad_for_staging(*norm, buffers_[x].rows.width);

  sites_.push_back(projection.site);
  ops_.push_back([=, this, next = sites_.size()](const Batch& batch) {
    std::vector<Part> parts;
    for (size_t part = 0; part < part_count; part++) {
      const std::vector<float>& bias = projection.biases[part];
      parts.push_back(
          {projection.weights[part].matrix, bias.empty() ? nullptr : bias.data(), buffers_[outs[part]].rows});
    }
    Rows input = buffers_[x].rows;
    Changes changes =
        changes_at(batch, x, projection.site, [&](const Update& update) { require_fit(update, parts); });
    std::vector<Addition> additions = list_additions(changes.segments, parts);
    Changes norms = changes_at(batch, x, norm ? norm->site : -1,
                               [&](const Update& update) { require_fit(update, input.width); });
    std::vector<Span<char>> upcoming = a_matrices(batch, next < sites_.size() ? sites_[next] : -1);
    LinearArgs args{input,
                    norm ? vectors_of(*norm, norms.segments) : NormVectors{},
                    norm ? norm->epsilon : 0,
                    span(parts),
                    span(changes.segments),
                    changes.rank_strips,
                    activation,
                    finish,
                    nullptr,
                    span(changes.affine_segments),
                    span(upcoming)};
    args.scratch = machine_->scratch.reserve(scratch_bytes(args, machine_->pool.size()));
    machine_->kernels.linear(machine_->pool, {&args, 1});
  });
}

void Program::mix_experts(int x, Norm norm, int logits, Experts experts, int out) {
  int width = buffers_.at(x).rows.width, count = experts.routing.scales.size();
  expect_width(out, width);
  expect_width(logits, count);
  for (int buffer : {logits, out})
    require(buffers_[buffer].outputs_only == buffers_[x].outputs_only, "the row counts differ");
  require_fit(experts, width);
  pad_for_staging(norm, width);
  ops_.push_back([=, this](const Batch& batch) {
    auto check = [&](const Update& update) {
      require(update.experts.size > 0 && update.experts.size <= count, "an adapter's experts don't fit");
    };
    Changes up = changes_at(batch, x, experts.up.site, check),
            down = changes_at(batch, x, experts.down.site, check);
    Changes norms =
        changes_at(batch, x, norm.site, [&](const Update& update) { require_fit(update, width); });
    run_experts(*machine_, experts,
                {buffers_[x].rows, buffers_[logits].rows, buffers_[out].rows,
                 vectors_of(norm, norms.segments), norm.epsilon, span(up.segments), span(down.segments)});
  });
}

void Program::attention(int q, std::optional<std::pair<int, int>> kv, std::optional<int> angles,
                        std::shared_ptr<KvCache> cache, int layer, float scale, int window, float cap,
                        std::vector<float> sinks, int out) {
  KvLayer pages = cache->layer(layer);
  int kv_width = pages.heads * pages.head_size, group = greater(1, buffers_.at(q).rows.width / kv_width);
  int k = kv ? kv->first : q, v = kv ? kv->second : q;
  for (int buffer : {k, v}) expect_width(buffer, kv ? kv_width : group * kv_width);
  require(sinks.empty() || int(sinks.size()) == group * pages.heads, "each query head needs one sink");
  for (int buffer : {q, out}) expect_width(buffer, group * kv_width);
  bool outputs_only = buffers_[q].outputs_only;
  require(!(kv && outputs_only), "attention needs all rows to write the cache");
  for (int buffer : {k, v, angles.value_or(q), out})
    require(buffers_.at(buffer).outputs_only == outputs_only, "the row counts differ");
  require((!angles || buffers_[*angles].rows.width <= pages.head_size) && window >= 0,
          "the angles or the window don't fit");
  bool windowed = window > 0;
  cache_blocks_[windowed] = lesser(cache_blocks_[windowed].value_or(cache->blocks()), cache->blocks());

  ops_.push_back([=, this](const Batch& batch) {
    KvLayer pages = cache->layer(layer);
    if (kv && layer == 0) cache->will_write(batch.sequences[windowed]);
    AttentionPlan plan((outputs_only ? batch.output_sequences : batch.sequences)[windowed], pages, group,
                       window, kv.has_value(), machine_->pool.size());
    machine_->kernels.attention(
        machine_->pool, {buffers_[q].rows, buffers_[k].rows, buffers_[v].rows,
                         angles ? buffers_[*angles].rows : Rows{}, buffers_[out].rows, pages, scale, window,
                         cap, sinks.empty() ? nullptr : sinks.data(), span(plan.writes), span(plan.queries),
                         span(plan.joins), plan.most_rows, machine_->scratch.reserve(plan.scratch_bytes)});
  });
}

void Program::keep_outputs(int x, int out) {
  expect_width(out, buffers_.at(x).rows.width);
  require(!buffers_[x].outputs_only && buffers_[out].outputs_only, "outputs are kept from all rows");
  ops_.push_back([=, this](const Batch& batch) {
    Rows from = buffers_[x].rows, to = buffers_[out].rows;
    for (int row = 0; row < to.count; row++) std::copy_n(from[batch.output_rows[row]], to.width, to[row]);
  });
}

void Program::add(int x, int out) {
  expect_width(out, buffers_.at(x).rows.width);
  require(buffers_[x].outputs_only == buffers_[out].outputs_only, "the row counts differ");
  ops_.push_back([=, this](const Batch&) {
    Rows from = buffers_[x].rows, to = buffers_[out].rows;
    for (int row = 0; row < to.count; row++) {
      for (int i = 0; i < to.width; i++) to[row][i] += from[row][i];
    }
  });
}

void Program::copy(int x, int first, float factor, int out) {
  require(first >= 0 && first + buffers_.at(out).rows.width <= buffers_.at(x).rows.width,
          "the columns are outside their buffer");
  require(buffers_[x].outputs_only == buffers_[out].outputs_only, "the row counts differ");
  ops_.push_back([=, this](const Batch&) {
    Rows from = buffers_[x].rows, to = buffers_[out].rows;
    machine_->pool.for_each(to.count, [&](int row, int) {
      const float* source = from[row] + first;
      std::transform(source, source + to.width, to[row], [=](float value) { return factor * value; });
    });
  });
}

void Program::multiply(int x, int gate, Activation activation) {
  require(buffers_.at(x).rows.width % buffers_.at(gate).rows.width == 0, "a gate's width doesn't fit its op");
  require(buffers_.at(x).outputs_only == buffers_[gate].outputs_only, "the row counts differ");
  ops_.push_back([=, this](const Batch&) {
    machine_->kernels.multiply(machine_->pool, buffers_[x].rows, buffers_[gate].rows, activation);
  });
}

void Program::call(std::function<void()> function) {
  ops_.push_back([=](const Batch&) { function(); });
}

// The kernels trust their indices, so every one that comes from outside is checked here.
void Program::check(const std::vector<Chunk>& chunks) const {
  for (const Chunk& chunk : chunks) {
    size_t rows = chunk.tokens.size();
    require(rows > 0 && chunk.position >= 0 && size_t(chunk.outputs) <= rows,
            "a chunk's counts are out of range");
    require(!vocab_ || all_below(chunk.tokens, *vocab_), "a token is outside the vocabulary");
    require(!positions_ || chunk.position + rows <= size_t(*positions_), "a position is outside its table");
    if (state_slots_) check_slots(chunk);
    for (bool windowed : {false, true}) {
      if (!cache_blocks_[windowed]) continue;
      const auto& blocks = chunk.table(windowed);
      require(chunk.position + rows <= blocks.size() * kBlockTokens, "a chunk has too few blocks");
      require(all_below(blocks, *cache_blocks_[windowed]), "a block is outside the cache");
    }
  }
}

void Program::run(const std::vector<Chunk>& chunks) {
  check(chunks);
  Batch batch(chunks);
  std::lock_guard lock(machine_->busy);
  for (Buffer& buffer : buffers_) {
    Rows& rows = buffer.rows;
    rows.count = buffer.outputs_only ? batch.output_rows.size() : batch.tokens.size();
    rows.data = reinterpret_cast<float*>(buffer.memory.reserve(rows.count * rows.stride * sizeof(float)));
  }
  for (const auto& op : ops_) op(batch);
}

std::pair<Rows, std::shared_ptr<Pages>> Program::result(int buffer) const {
  return {buffers_.at(buffer).rows, buffers_[buffer].memory.pages()};
}

}  // namespace lorikeet
