// The Python bindings; lorikeet_kernels/_native.pyi has their types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cfloat>

#include "experts.h"
#include "float16.h"
#include "program.h"

namespace nb = nanobind;

namespace lorikeet {
namespace {

// NumPy has no bfloat16, so those weights come as int16.
using WeightArray = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using LogitArray = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;

Unpacked unpacked(const WeightArray& array, bool is_adapter = true) {
  Dtype dtype = array.dtype() == nb::dtype<float>() ? Dtype::float32 : Dtype::bfloat16;
  if (is_adapter && array.dtype() == nb::dtype<int8_t>()) dtype = Dtype::int8;
  if (dtype == Dtype::bfloat16 && array.dtype() != nb::dtype<int16_t>())
    throw nb::type_error("weights are float32, or bfloat16 as int16");
  if (array.size() == 0) throw nb::value_error("a matrix is empty");
  return {array.data(), dtype, int(array.shape(0)), int(array.shape(1))};
}

template <class T>
using Table = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

PackedMatrix pack_codes(Arena& arena, Dtype dtype, int bits, int in_features, Table<uint8_t> codes,
                        Table<float> scales, Table<uint8_t> zeros, bool rotated,
                        const std::vector<int32_t>& order, const std::vector<float>& input_scales) {
  size_t out_features = codes.shape(0), padded_features = codes.shape(1), groups = scales.shape(1);
  if (codes.size() == 0 || groups == 0 || padded_features % groups || scales.shape(0) != out_features ||
      zeros.shape(0) != out_features || zeros.shape(1) != groups ||
      (!order.empty() && order.size() != padded_features) ||
      (!input_scales.empty() && input_scales.size() != size_t(in_features)))
    throw nb::value_error("the codes, their scales and their order don't fit each other");
  Quantization quantization{bits,
                            int(padded_features),
                            int(padded_features / groups),
                            rotated,
                            order.empty() ? nullptr : order.data(),
                            input_scales.empty() ? nullptr : input_scales.data()};
  nb::gil_scoped_release release;
  return {arena, UnpackedCodes{{nullptr, dtype, int(out_features), in_features, quantization},
                               codes.data(),
                               scales.data(),
                               zeros.data()}};
}

PackedMatrix pack_mxfp4(Arena& arena, Dtype dtype, Table<uint8_t> codes, Table<uint8_t> scales) {
  if (codes.size() == 0 || codes.shape(0) != scales.shape(0) ||
      2 * codes.shape(1) != kCodeBlock * scales.shape(1))
    throw nb::value_error("the codes and their scales don't fit each other");
  Matrix shape{nullptr, dtype, int(codes.shape(0)), int(2 * codes.shape(1))};
  shape.mxfp4 = true;
  nb::gil_scoped_release release;
  return {arena, UnpackedMxfp4{shape, codes.data(), scales.data()}};
}

using TermTuple =
    std::tuple<WeightArray, float, std::vector<std::pair<int, WeightArray>>, std::vector<float>>;

using VectorsTuple = std::tuple<int, std::vector<float>, std::vector<float>>;

void set_update(Adapter& adapter, int site, const std::vector<TermTuple>& tuples,
                const std::vector<VectorsTuple>& vector_tuples) {
  std::vector<Vectors> vectors;
  for (const auto& [part, gain, shift] : vector_tuples) vectors.push_back({part, gain, shift});
  std::vector<Term> terms;
  for (const auto& [a, scale, bs, rank_scales] : tuples) {
    terms.push_back({unpacked(a), scale, {}, rank_scales});
    for (const auto& [part, b] : bs) terms.back().b.emplace_back(part, unpacked(b));
  }
  nb::gil_scoped_release release;
  adapter.set(site, terms, vectors);
}

// Each array stacks the matrices of the listed experts along its rows, and has a count of them: 1 if shared.
using Stack = std::pair<WeightArray, int>;
using ExpertTermTuple = std::tuple<Stack, float, std::vector<std::pair<int, Stack>>, std::vector<uint16_t>,
                                   std::vector<std::vector<float>>>;

void set_experts(Adapter& adapter, int site, const std::vector<ExpertTermTuple>& tuples) {
  std::vector<std::vector<Term>> terms;
  for (const auto& [a, scale, bs, experts, rank_scales] : tuples) {
    for (size_t index = 0, count = experts.size(); index < count; index++) {
      auto entry = [&](const Stack& stack) {
        auto& [array, entries] = stack;
        require(entries == 1 || size_t(entries) == count, "a stack doesn't fit its experts");
        Unpacked matrix = unpacked(array);
        matrix.out_features /= entries;
        matrix.data = static_cast<const char*>(matrix.data) + index % entries * (array.nbytes() / entries);
        return matrix;
      };
      terms.resize(greater(terms.size(), experts[index] + 1));
      Term& term = terms[experts[index]].emplace_back(Term{entry(a), scale, {}});
      if (!rank_scales.empty()) term.rank_scales = rank_scales[index % rank_scales.size()];
      for (const auto& [part, b] : bs) term.b.emplace_back(part, entry(b));
    }
  }
  nb::gil_scoped_release release;
  adapter.set_experts(site, terms);
}

// The array keeps the pages alive.
auto array_on(const Rows& rows, const std::shared_ptr<Pages>& pages) {
  nb::capsule owner(new std::shared_ptr<Pages>(pages),
                    [](void* held) noexcept { delete static_cast<std::shared_ptr<Pages>*>(held); });
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(rows.data, {size_t(rows.count), size_t(rows.width)},
                                                    owner, {int64_t(rows.stride), 1});
}

auto array_of(const Program& program, int buffer) {
  auto [rows, pages] = program.result(buffer);
  return array_on(rows, pages);
}

auto zeros(int count, int width) {
  if (count < 0 || width < 0) throw nb::value_error("a size is negative");
  auto pages = std::make_shared<Pages>(sizeof(float) * count * width);
  return array_on({reinterpret_cast<float*>(pages->data()), count, width, size_t(width)}, pages);
}

using StateArray = nb::ndarray<float, nb::ndim<3>, nb::device::cpu>;

void make_state(State* state, const StateArray& array) {
  int slots = array.shape(0), rows = array.shape(1), width = array.shape(2);
  if ((width > 1 && array.stride(2) != 1) || (rows > 1 && array.stride(1) != width))
    throw nb::value_error("a slot's state must be contiguous");
  Rows view{array.data(), slots, rows * width, size_t(array.stride(0))};
  new (state) State{view, rows, width, std::make_shared<StateArray>(array)};
}

void hand_over(Program& program, int buffer, nb::callable change) {
  program.call([&program, buffer, change] {
    nb::gil_scoped_acquire acquire;
    change(array_of(program, buffer));
  });
}

// The rotary frequencies come as an array and not as a list, since dynamic scaling has millions.
using FrequencyArray = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

void rotary_angles(Program& program, FrequencyArray array, int switch_length, float magnitude, int out) {
  program.rotary_angles({array.data(), array.data() + array.size()}, switch_length, magnitude, out);
}

using ChunkTuple = std::tuple<std::vector<int32_t>, int, std::vector<int32_t>, nb::object, int, int, int,
                              std::vector<std::pair<int, int>>, std::vector<int32_t>>;

auto run(Program& program, std::vector<ChunkTuple> tuples, int result) {
  std::vector<Chunk> chunks;
  for (auto& [tokens, position, blocks, adapter, outputs, rotary_length, state_slot, state_writes,
              window_blocks] : tuples) {
    if (!adapter.is_none() && !nb::isinstance<Adapter>(adapter))
      throw nb::type_error("an adapter isn't packed");
    const Adapter* weights = adapter.is_none() ? nullptr : nb::cast<const Adapter*>(adapter);
    chunks.push_back({std::move(tokens),
                      position,
                      std::move(blocks),
                      weights,
                      outputs,
                      rotary_length,
                      state_slot,
                      {},
                      std::move(window_blocks)});
    for (auto [count, slot] : state_writes) chunks.back().state_writes.push_back({count, slot});
  }
  {
    nb::gil_scoped_release release;
    program.run(chunks);
  }
  return array_of(program, result);
}

// Python's SamplingMetadata, field by field.
using TokenSet = std::optional<nb::bytes>;
using SamplingTuple =
    std::tuple<double, int64_t, double, double, double, double, double, std::vector<int32_t>, int, int,
               double, TokenSet, double, double, std::vector<int32_t>, std::vector<float>, TokenSet, bool>;
using OutputTuple = std::tuple<int, float, std::vector<int32_t>, std::vector<float>>;

// A plain cast could turn a setting into 0 or infinity, and a score into NaN.
float saturated(double value, double lowest = -FLT_MAX) { return std::clamp<double>(value, lowest, FLT_MAX); }

Span<uint8_t> span_of(const TokenSet& set) {
  return set ? Span<uint8_t>{static_cast<const uint8_t*>(set->data()), int(set->size())} : Span<uint8_t>{};
}

std::vector<OutputTuple> sample(Machine& machine, LogitArray logits,
                                const std::vector<SamplingTuple>& tuples) {
  int rows = logits.shape(0), vocab = logits.shape(1);
  if (size_t(rows) != tuples.size()) throw nb::value_error("each row needs its sampling metadata");
  if (rows == 0) return {};
  if (vocab > 1 && logits.stride(1) != 1) throw nb::value_error("a row of logits must be contiguous");

  std::vector<SamplingMetadata> params;
  std::vector<SamplerOutput> output;
  std::vector<OutputTuple> results(rows);
  for (int row = 0; row < rows; row++) {
    const auto& [temperature, top_k, top_p, draw, repetition, frequency, presence, history, counted_from,
                 top_n, typical_p, green_list, green_bias, min_p, biased_ids, biases, mask,
                 processed_logprobs] = tuples[row];
    auto outside = [&](int32_t token) { return token < 0 || token >= vocab; };
    if (counted_from < 0 || std::any_of(history.begin(), history.end(), outside)) {
      throw std::invalid_argument("a history is out of range");
    }
    if (biased_ids.size() != biases.size() || std::any_of(biased_ids.begin(), biased_ids.end(), outside)) {
      throw std::invalid_argument("a bias is out of range");
    }
    auto& [token, logprob, top_ids, top_logprobs] = results[row];
    top_ids.resize(std::clamp(top_n, 0, vocab));
    top_logprobs.resize(top_ids.size());
    params.push_back({temperature > 0 ? saturated(temperature, FLT_MIN) : 0,
                      top_k > 0 && top_k < vocab ? int(top_k) : 0, saturated(top_p), draw,
                      saturated(repetition, FLT_MIN), saturated(frequency), saturated(presence),
                      span(history), counted_from, int(top_ids.size()), saturated(typical_p),
                      span_of(green_list), saturated(green_bias), float(std::clamp(min_p, 0.0, 1.0)),
                      span(biased_ids), span(biases), span_of(mask), processed_logprobs});
    output.push_back({kNotFinite, 0, top_ids.data(), top_logprobs.data()});
  }

  nb::gil_scoped_release release;
  std::lock_guard lock(machine.busy);
  char* scratch = machine.scratch.reserve(machine.pool.size() * sample_scratch_bytes(vocab));
  Rows view{const_cast<float*>(logits.data()), rows, vocab, size_t(logits.stride(0))};
  machine.kernels.sample(machine.pool, {view, params.data(), output.data(), scratch});
  for (int row = 0; row < rows; row++) {
    std::get<0>(results[row]) = output[row].token;
    std::get<1>(results[row]) = output[row].logprob;
  }
  return results;
}

}  // namespace
}  // namespace lorikeet

NB_MODULE(_native, module) {
  using namespace lorikeet;
  module.attr("STRIP") = kStrip;
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.def("variants", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
    return names;
  });

  module.def("zeros", zeros);
  module.def(
      "float16_to_bfloat16",
      [](nb::ndarray<int16_t, nb::c_contig, nb::device::cpu> bits) {
        nb::gil_scoped_release release;
        float16_to_bfloat16(reinterpret_cast<uint16_t*>(bits.data()), bits.size());
      },
      nb::arg().noconvert());

  nb::enum_<Dtype>(module, "Dtype").value("float32", Dtype::float32).value("bfloat16", Dtype::bfloat16);
  nb::enum_<Finish>(module, "Finish")
      .value("store", Finish::store)
      .value("add", Finish::add)
      .value("gate", Finish::gate);

  nb::enum_<ActivationKind>(module, "ActivationKind")
      .value("none", ActivationKind::none)
      .value("silu", ActivationKind::silu)
      .value("gelu", ActivationKind::gelu)
      .value("cap", ActivationKind::cap)
      .value("sigmoid", ActivationKind::sigmoid)
      .value("clamped", ActivationKind::clamped);
  nb::enum_<Among>(module, "Among")
      .value("all", Among::all)
      .value("chosen", Among::chosen)
      .value("near", Among::near);

  nb::class_<Activation>(module, "Activation")
      .def(nb::init<ActivationKind, float>())
      .def(nb::init<ActivationKind, float, float>());
  nb::class_<Machine>(module, "Machine").def(nb::init<const std::string&, int>()).def("sample", sample);
  nb::class_<PackedMatrix>(module, "Matrix")
      .def_prop_ro("out_features", [](const PackedMatrix& packed) { return packed.matrix.out_features; })
      .def_prop_ro("in_features", [](const PackedMatrix& packed) { return packed.matrix.in_features; });
  nb::class_<Arena>(module, "Arena")
      .def(nb::init<size_t>())
      .def("pack_codes", pack_codes)
      .def("pack_mxfp4", pack_mxfp4)
      .def("pack", [](Arena& arena, const WeightArray& array) {
        Unpacked source = unpacked(array, false);
        nb::gil_scoped_release release;
        return PackedMatrix(arena, source);
      });
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<size_t>())
      .def("set", set_update)
      .def("set_experts", set_experts)
      .def_prop_ro("bytes", &Adapter::bytes);
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<Dtype, int, int, int, int, bool>())
      .def_prop_ro("bytes", &KvCache::bytes);
  nb::class_<State>(module, "State").def("__init__", make_state, nb::arg().noconvert());
  nb::class_<Norm>(module, "Norm").def(nb::init<std::vector<float>, float, std::vector<float>, int>());
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<int, std::vector<PackedMatrix>, std::vector<std::vector<float>>>());
  nb::class_<Routing>(module, "Routing").def(nb::init<int, Among, float, std::vector<float>>());
  nb::class_<Experts>(module, "Experts").def(nb::init<Routing, Projection, Projection, Activation>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Machine>>())
      .def("add_buffer", &Program::add_buffer)
      .def("embed", &Program::embed)
      .def("embed_positions", &Program::embed_positions)
      .def("normalize", &Program::normalize)
      .def("rotary_angles", rotary_angles)
      .def("linear", &Program::linear, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg())
      .def("attention", &Program::attention, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("mix_experts", &Program::mix_experts)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule)
      .def("keep_outputs", &Program::keep_outputs)
      .def("add", &Program::add)
      .def("copy", &Program::copy)
      .def("multiply", &Program::multiply)
      .def("hand_over", hand_over)
      .def("run", run);
}
