"""The one forward pass, for every family and every back end."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Activation, Attention, Convolution, DeltaRule, Experts, Norm, Ops, Rows
from lorikeet_server.model.rotary import RotarySpec
from lorikeet_server.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, ModelSpec
from lorikeet_server.model.weights import LayerWeights, Weights

LayerCache = tuple[object, int]  # a back end's KV cache, and a layer's index in it
LayerState = Mapping[str, Tensor]  # a recurrent layer's parts of the state pool, by its spec's names


def body(
    spec: ModelSpec,
    weights: Weights,
    caches: Mapping[int, LayerCache],
    states: Mapping[int, LayerState],
    ops: Ops[Rows, Any, Any],
) -> Rows:
    """The residual stream before the final norm, for the tokens whose outputs the step's chunks ask for."""
    x = ops.embed(weights.embedding, spec.embedding_scale, spec.embedding.site)
    if weights.positions is not None:
        x = ops.add_positions(x, weights.positions)
    angles = {key: ops.rotary_angles(rotary) for key, rotary in weights.rotaries.items()}

    for index, (layer, own) in enumerate(zip(spec.layers, weights.layers, strict=True)):
        norms, projections = own.norms, own.projections
        if isinstance(layer.mixer, AttentionSpec):
            mixed = _attention(layer.mixer, own, caches[index], x, angles, ops)
        elif isinstance(layer.mixer, DeltaNetSpec):
            mixed = _delta_net(own, states[index], x, ops)
        else:
            mixed = _short_convolution(own, states[index], x, ops)
        if index == len(spec.layers) - 1:  # Last layer: keep only the rows that need logits.
            x, mixed = ops.keep_outputs(x), ops.keep_outputs(mixed)
        if layer.experts:
            x = ops.linear_residual(x, mixed, projections["o"])
            x = ops.add(x, _experts(layer.experts, own, x, norms["mlp"], ops))
            continue
        assert layer.feed_forward
        activation = Activation(layer.feed_forward.activation)
        if layer.parallel:
            inner = ops.linear_activation(x, norms["attention"], projections["up"], activation)
            x = ops.linear_residual(x, mixed, projections["o"])
        else:
            x = ops.linear_residual(x, mixed, projections["o"], norms.get("after_attention"))
            inner = ops.linear_activation(x, norms["mlp"], projections["up"], activation)
        x = ops.linear_residual(x, inner, projections["down"], norms.get("after_mlp"))
    return x


def head(spec: ModelSpec, weights: Weights, x: Rows, ops: Ops[Rows, Any, Any]) -> Rows:
    """The logits for rows from `body`. They include the columns that pad the vocabulary."""
    if spec.logit_softcap:
        return ops.linear_activation(
            x, weights.final_norm, weights.head, Activation("cap", spec.logit_softcap)
        )
    (logits,) = ops.linear(x, weights.final_norm, weights.head)
    return logits if spec.logit_scale == 1 else ops.scale(logits, spec.logit_scale)


def _attention(
    spec: AttentionSpec,
    weights: LayerWeights,
    cache: LayerCache,
    x: Rows,
    angles: Mapping[RotarySpec, Rows],
    ops: Ops[Rows, Any, Any],
) -> Rows:
    """Attention's output before its `o` projection."""
    q, k, v, *gate = ops.linear(x, weights.norms["attention"], weights.projections["qkv"])
    if spec.qk_norm:
        q, k = ops.normalize(q, weights.norms["q"]), ops.normalize(k, weights.norms["k"])
    attention = Attention(*cache, spec.scale, spec.window, spec.softcap, weights.tensors.get("sinks"))
    mixed = ops.attend(q, k, v, angles[spec.rotary] if spec.rotary else None, attention)
    return ops.multiply(mixed, gate[0], Activation("sigmoid")) if gate else mixed


def _short_convolution(weights: LayerWeights, state: LayerState, x: Rows, ops: Ops[Rows, Any, Any]) -> Rows:
    b, c, x = ops.linear(x, weights.norms["attention"], weights.projections["in"])
    convolution = Convolution(state["conv"], weights.tensors["conv"][:, 0], weights.tensors.get("conv_bias"))
    mixed = ops.convolve(ops.multiply(x, b, Activation("none")), convolution)
    return ops.multiply(mixed, c, Activation("none"))


def _delta_net(weights: LayerWeights, state: LayerState, x: Rows, ops: Ops[Rows, Any, Any]) -> Rows:
    *inputs, z = ops.linear(x, weights.norms["attention"], weights.projections["in"])
    a, b = ops.linear(x, weights.norms["attention"], weights.projections["gates"])
    filters = torch.split(weights.tensors["conv"][:, 0], [state[name].shape[2] for name in "qkv"])
    q, k, v = (
        ops.convolve(rows, Convolution(state[name], weight, silu=True))
        for name, rows, weight in zip("qkv", inputs, filters, strict=True)
    )
    rule = DeltaRule(state["delta"], weights.tensors["log_rate"], weights.tensors["decay_bias"])
    mixed = ops.normalize(ops.delta_rule(q, k, v, a, b, rule), weights.norms["delta"])
    return ops.multiply(mixed, z, Activation("silu"))


def _experts(spec: ExpertsSpec, weights: LayerWeights, x: Rows, norm: Norm, ops: Ops[Rows, Any, Any]) -> Rows:
    """The sum of the experts that the router chooses, and of the shared one."""
    projections = weights.projections
    logits, *shared_logit = ops.linear(x, norm, projections["router"])
    experts = Experts(spec.routing, projections["expert_up"], projections["expert_down"], spec.activation)
    routed = ops.mix_experts(x, norm, logits, experts)
    if not spec.shared_size:
        return routed
    assert isinstance(spec.activation, Activation)
    inner = ops.linear_activation(x, norm, projections["shared_up"], spec.activation)
    shared = ops.linear_residual(None, inner, projections["shared_down"])
    return ops.add(routed, ops.multiply(shared, shared_logit[0], Activation("sigmoid")))
