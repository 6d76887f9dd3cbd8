// What follows a linear layer's products: the adapters' gains and shifts, the bias, and the activation.
#pragma once

#include "../ops.h"
#include "panel.h"

namespace lorikeet::LORIKEET_ISA {

LORIKEET_INLINE Floats activate(Floats x, Activation activation) {
  if (activation.kind == ActivationKind::none) return x;
  if (activation.kind == ActivationKind::cap) return capped(x, activation.limit);
  if (activation.kind == ActivationKind::silu) return times_sigmoid(x, x);
  if (activation.kind == ActivationKind::sigmoid) return times_sigmoid(splat(1), x);
  return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));  // the factor is sqrt(8 / pi)
}

LORIKEET_INLINE Floats gated(Floats gate, Floats up, Activation activation) {
  if (activation.kind != ActivationKind::clamped) return activate(gate, activation) * up;
  Floats limit = splat(activation.limit);  // NaN passes these comparisons unchanged
  gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
  return times_sigmoid(gate, gate * activation.alpha) * (up + 1);
}

// Some rows times some strips of one part of the output.
struct OutputTile {
  int first_row, rows, part, strip, strips;
};

template <class Visit>
LORIKEET_INLINE void for_each_vector(const OutputTile& tile, const Visit& visit) {
  int columns = tile.strips * kStrip;
  for (int row = 0; row < tile.rows; row++) {
    for (int i = 0; i < columns; i += kLanes) visit(row, i);
  }
}

inline void apply_affines(const LinearArgs& args, OutputTile tile, float* sums) {
  auto apply = [&](int first, int end, const float* gain, const float* shift) {
    for_each_vector({first, end - first, tile.part, tile.strip, tile.strips}, [&](int row, int i) {
      float* sum = sums + (first - tile.first_row + row) * kPanelColumns + i;
      if (gain) store(sum, load(sum) * load(gain + tile.strip * kStrip + i));
      if (shift) store(sum, load(sum) + load(shift + tile.strip * kStrip + i));
    });
  };
  int end = tile.first_row + tile.rows;
  for (const Segment& segment : args.affine_segments) {
    int from = greater(segment.first_row, tile.first_row), to = lesser(segment.first_row + segment.rows, end);
    if (from >= to) continue;
    for (const Affine& affine : segment.update->affines) {
      if (affine.part == tile.part) apply(from, to, affine.gain, affine.shift);
    }
  }
  if (const float* bias = args.parts[tile.part].bias) apply(tile.first_row, end, nullptr, bias);
}

constexpr int kOutputLead = 16;  // rows of the output that are prefetched

// Writes a tile's output. Rows of `sums` are kPanelColumns apart, and so are a gate's `ups`.
inline void finish(const LinearArgs& args, OutputTile tile, float* sums, float* ups) {
  apply_affines(args, tile, sums);
  if (args.finish == Finish::gate)
    apply_affines(args, {tile.first_row, tile.rows, 1, tile.strip, tile.strips}, ups);
  Rows out = args.parts[tile.part].out;
  out.data = out[tile.first_row] + tile.strip * kStrip;
  for_each_vector(tile, [=, finish = args.finish, activation = args.activation](int row, int i) {
    float* target = out[row] + i;
    if (row + kOutputLead < tile.rows) __builtin_prefetch(target + kOutputLead * out.stride, 1);
    Floats y = load(sums + row * kPanelColumns + i);
    y = finish == Finish::gate ? gated(y, load(ups + row * kPanelColumns + i), activation)
                               : activate(y, activation);
    store(target, finish == Finish::add ? y + load(target) : y);
  });
}

}  // namespace lorikeet::LORIKEET_ISA
