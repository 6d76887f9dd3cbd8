// Checks the kernels against plain loops, for targets where there is no Python to run the other tests.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "program.h"

using namespace lorikeet;
using Vector = std::vector<double>;

constexpr int kTokens = 83, kWidth = 37, kHead = 22, kRank = 19, kWindow = 70;

// Random values that bfloat16 holds exactly, so that both types share the expected results.
struct Table {
  Table(int count, int width) : count(count), width(width) {
    static std::mt19937 generator;
    for (int i = 0; i < count * width; i++) {
      floats.push_back((int(generator() % 255) - 127) / 256.f);
      halves.push_back(std::bit_cast<uint32_t>(floats.back()) >> 16);
    }
  }
  Unpacked as(Dtype dtype) const {
    return {dtype == Dtype::float32 ? static_cast<const void*>(floats.data()) : halves.data(), dtype, count,
            width};
  }
  Vector row(int index) const {
    return {floats.begin() + index * width, floats.begin() + (index + 1) * width};
  }
  double dot(int index, const Vector& x) const {
    return std::inner_product(x.begin(), x.end(), floats.begin() + index * width, 0.0);
  }

  int count, width;
  std::vector<float> floats;
  std::vector<uint16_t> halves;
};

void expect(const char* what, double actual, double expected, double tolerance) {
  if (std::abs(actual - expected) <= tolerance) return;
  std::fprintf(stderr, "%s: got %.9g, expected %.9g\n", what, actual, expected);
  std::exit(1);
}

int embed(Program& program, const Table& table, Dtype dtype) {
  Arena arena(0);
  int buffer = program.add_buffer(table.width, false);
  program.embed({arena, table.as(dtype)}, 1, -1, buffer);
  return buffer;
}

// Runs all tokens at once and then one by one, which must give the same bits.
std::vector<Vector> run(Program& program, int buffer, const Adapter* adapter) {
  std::vector<int32_t> tokens(kTokens), blocks{4, 0, 5, 2, 1, 3};
  std::iota(tokens.begin(), tokens.end(), 0);
  program.run({{tokens, 0, blocks, adapter, 0}});
  Rows rows = program.result(buffer).first;
  std::vector<Vector> all;
  for (int token : tokens) all.emplace_back(rows[token], rows[token] + rows.width);
  for (int token : tokens) {
    program.run({{{token}, token, blocks, adapter, 0}});
    rows = program.result(buffer).first;
    for (int i = 0; i < rows.width; i++) expect("invariance", rows[0][i], all[token][i], 0);
  }
  return all;
}

void check_linear(std::shared_ptr<Machine> machine, Dtype dtype) {
  Table x(kTokens, kWidth), gate(50, kWidth), up(50, kWidth), a(kRank, kWidth), b(50, kRank);
  Arena arena(0);
  Adapter adapter(0);
  adapter.set(0, {{a.as(dtype), 0.5, {{1, b.as(dtype)}}}});
  Program program(machine);
  int out = program.add_buffer(gate.count, false);
  program.linear(embed(program, x, dtype), Norm{std::vector<float>(kWidth, 0.5), 0},
                 {0, {{arena, gate.as(dtype)}, {arena, up.as(dtype)}}, {{}, {}}}, {ActivationKind::silu},
                 Finish::gate, {out, out});
  std::vector<Vector> actual = run(program, out, &adapter);
  for (int token = 0; token < kTokens; token++) {
    Vector normed = x.row(token), shrunk;
    double scale = 0.5 / std::sqrt(x.dot(token, normed) / kWidth);
    for (double& value : normed) value *= scale;
    for (int i = 0; i < kRank; i++) shrunk.push_back(0.5 * a.dot(i, normed));
    for (int i = 0; i < gate.count; i++) {
      double y = gate.dot(i, normed), z = up.dot(i, normed) + b.dot(i, shrunk);
      expect("linear", actual[token][i], y / (1 + std::exp(-y)) * z, 1e-5);
    }
  }
}

// The inputs are levels already, with a 127 in each block, so nothing is rounded and the sums are exact.
void check_integers(std::shared_ptr<Machine> machine, int bits) {
  constexpr int kColumns = 70, kInputs = 128;
  Table x(kTokens, kInputs), noise(kColumns, kInputs);
  for (int i = 0; i < kTokens * kInputs; i += kCodeBlock) x.floats[i] = 127 / 256.f;
  int group = bits == 8 ? kInputs : 64;
  std::vector<uint8_t> codes, zeros;
  std::vector<float> scales;
  for (int i = 0; i < kColumns * kInputs; i++) {
    codes.push_back(int(noise.floats[i] * 256 + 128) >> (8 - bits));
    if (i % group == 0) zeros.push_back(codes.back()), scales.push_back(1 + i / group % 3);
  }
  Matrix shape{nullptr, Dtype::float32, kColumns, kInputs, {bits, kInputs, group}};
  Arena arena(0);
  Program program(machine);
  int out = program.add_buffer(kColumns, false);
  PackedMatrix packed(arena, UnpackedCodes{shape, codes.data(), scales.data(), zeros.data()});
  program.linear(embed(program, x, Dtype::float32), {}, {0, {packed}, {{}}}, {}, Finish::store, {out});
  std::vector<Vector> actual = run(program, out, nullptr);
  for (int i = 0; i < kColumns * kInputs; i++)
    noise.floats[i] = scales[i / group] * (codes[i] - zeros[i / group]);
  for (int token = 0; token < kTokens; token++) {
    for (int i = 0; i < kColumns; i++) expect("integers", actual[token][i], noise.dot(i, x.row(token)), 0);
  }
}

// Queries and keys all turn by a quarter, which rounds nothing and leaves their products as they were.
void check_attention(std::shared_ptr<Machine> machine, Dtype dtype) {
  Table q(kTokens, 2 * kHead), k(kTokens, kHead), v(kTokens, kHead), angles(kTokens, 2);
  for (int i = 0; i < 2 * kTokens; i++) angles.floats[i] = i % 2;
  Program program(machine);
  int out = program.add_buffer(q.width, false);
  program.attention(embed(program, q, dtype), std::pair{embed(program, k, dtype), embed(program, v, dtype)},
                    embed(program, angles, Dtype::float32), std::make_shared<KvCache>(dtype, 6, 1, 1, kHead),
                    0, 2, kWindow, 0, {}, out);
  std::vector<Vector> actual = run(program, out, nullptr);
  for (int token = 0; token < kTokens; token++) {
    for (int first : {0, kHead}) {
      Vector both = q.row(token), query(both.begin() + first, both.begin() + first + kHead), sums(kHead);
      double total = 0;
      for (int key = std::max(0, token - kWindow + 1); key <= token; key++) {
        double weight = std::exp(2 * k.dot(key, query));
        total += weight;
        for (int i = 0; i < kHead; i++) sums[i] += weight * v.floats[key * kHead + i];
      }
      for (int i = 0; i < kHead; i++) expect("attention", actual[token][first + i], sums[i] / total, 1e-6);
    }
  }
}

void check_sampler(Machine& machine) {
  Table logits(1, 301);
  Vector sorted = logits.row(0);
  std::sort(sorted.rbegin(), sorted.rend());
  auto mass = [&](float logit) { return logit >= sorted[39] ? std::exp(logit / 0.25) : 0; };
  double kept = 0, total = 0, before = 0;
  for (float logit : logits.floats) kept += mass(logit), total += std::exp(logit);
  for (int token = 0; token < logits.width; token++) {
    float logit = logits.floats[token];
    if (mass(logit) == 0) continue;
    SamplingMetadata params{0.25, 40, 1, (before + mass(logit) / 2) / kept, 1, 0, 0, {}, 0, 0};
    SamplerOutput output{};
    char* scratch = machine.scratch.reserve(machine.pool.size() * sample_scratch_bytes(logits.width));
    machine.kernels.sample(machine.pool,
                           {{logits.floats.data(), 1, logits.width, 0}, &params, &output, scratch});
    expect("token", output.token, token, 0);
    expect("logprob", output.logprob, logit - std::log(total), 1e-5);
    before += mass(logit);
  }
}

int main() {
  for (const Kernels* kernels : runnable_kernels()) {
    auto machine = std::make_shared<Machine>(kernels->name, 3);
    for (Dtype dtype : {Dtype::float32, Dtype::bfloat16}) {
      check_linear(machine, dtype);
      check_attention(machine, dtype);
    }
    for (int bits : {8, 4}) check_integers(machine, bits);
    check_sampler(*machine);
    std::printf("%s: the products, attention and the sampler match plain loops\n", kernels->name);
  }
}
