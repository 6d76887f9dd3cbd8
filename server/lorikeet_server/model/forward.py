"""The one forward pass, for every family and every back end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Activation, Attention, Convolution, DeltaRule, Experts, Norm, Ops, Rows
from lorikeet_server.model.rotary import RotarySpec
from lorikeet_server.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerInputSpec,
    LayerSpec,
    ModelSpec,
)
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
        x = ops.add(x, ops.embed_positions(weights.positions))
    angles = {key: ops.rotary_angles(rotary) for key, rotary in weights.rotaries.items()}
    query_scales = None if weights.query_scales is None else ops.embed_positions(weights.query_scales)
    inputs = None if weights.input_table is None else _layer_inputs(spec, weights, x, ops)
    # After the last mixer that reads other tokens' rows, only the rows that need logits matter.
    last = max(
        index for index, layer in enumerate(spec.layers) if layer.kv_source is None or not ops.attends_outputs
    )

    for index, (layer, own) in enumerate(zip(spec.layers, weights.layers, strict=True)):
        if isinstance(layer.mixer, AttentionSpec):
            cache = caches[index if layer.kv_source is None else layer.kv_source]
            mixed = _attention(layer.mixer, own, cache, x, angles, query_scales, ops)
        elif isinstance(layer.mixer, DeltaNetSpec):
            mixed = _delta_net(own, states[index], x, ops)
        else:
            mixed = _short_convolution(own, states[index], x, ops)
        if index == last:
            x, mixed = ops.keep_outputs(x), ops.keep_outputs(mixed)
            inputs = None if inputs is None else ops.keep_outputs(inputs)
            if last < len(spec.layers) - 1:
                angles = {key: ops.keep_outputs(rows) for key, rows in angles.items()}
        x = _feed_forward(layer, own, x, mixed, ops)
        if layer.own_input and inputs is not None:
            width = layer.own_input.width
            x = _add_layer_input(layer.own_input, own, x, ops.columns(inputs, index * width, width), ops)
        if own.output_scale != 1:
            x = ops.scale(x, own.output_scale)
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
    query_scales: Rows | None,
    ops: Ops[Rows, Any, Any],
) -> Rows:
    """Attention's output before its `o` projection."""
    outputs = ops.linear(x, weights.norms.get("attention"), weights.projections["qkv"])
    rows = dict(zip(spec.parts, outputs, strict=True))
    if spec.k_as_v and "k" in rows:
        rows["v"] = ops.columns(rows["k"])
    for name in sorted(rows.keys() & weights.norms.keys()):
        rows[name] = ops.normalize(rows[name], weights.norms[name])
    for name, own in weights.own_heads.items():
        rows[name] = ops.columns(rows[name], own.start, own.stop - own.start)
    q = rows["q"] if query_scales is None else ops.multiply(rows["q"], query_scales, Activation("none"))
    attention = Attention(*cache, spec.scale, spec.window, spec.softcap, weights.tensors.get("sinks"))
    mixed = ops.attend(
        q, rows.get("k"), rows.get("v"), angles[spec.rotary] if spec.rotary else None, attention
    )
    return ops.multiply(mixed, rows[spec.gate], Activation("sigmoid")) if spec.gate else mixed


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


def _feed_forward(
    layer: LayerSpec, weights: LayerWeights, x: Rows, mixed: Rows, ops: Ops[Rows, Any, Any]
) -> Rows:
    """The residual stream with the mixer's output added, and then the feed-forward part's."""
    norms, projections = weights.norms, weights.projections
    if not layer.parallel:
        x = ops.linear_residual(x, mixed, projections["o"], norms.get("after_attention"))
    if layer.feed_forward is None:
        assert layer.experts
        return ops.add(x, _experts(layer.experts, weights, x, norms["mlp"], ops))
    norm = norms.get("attention" if layer.parallel else "mlp")
    inner = ops.linear_activation(x, norm, projections["up"], Activation(layer.feed_forward.activation))
    if layer.parallel:
        x = ops.linear_residual(x, mixed, projections["o"])
    if layer.experts is None:
        return ops.linear_residual(x, inner, projections["down"], norms.get("after_mlp"))
    routed = ops.normalize(_experts(layer.experts, weights, x, norms["experts"], ops), norms["after_experts"])
    both = ops.add(routed, ops.linear_residual(None, inner, projections["down"], norms["after_dense"]))
    return ops.add(x, ops.normalize(both, norms["after_mlp"]))


def _layer_inputs(spec: ModelSpec, weights: Weights, embedded: Rows, ops: Ops[Rows, Any, Any]) -> Rows:
    """All layers' own inputs, side by side. See LayerInputSpec."""
    assert weights.input_table
    first, width = weights.layers[0], spec.input_table_width // len(spec.layers)
    (projected,) = ops.linear(embedded, None, first.projections["all_inputs"])
    projected = ops.normalize(ops.scale(projected, spec.hidden_size**-0.5), first.norms["all_inputs"])
    return ops.scale(ops.add(ops.scale(ops.look_up(weights.input_table), width**0.5), projected), 0.5**0.5)


def _add_layer_input(
    spec: LayerInputSpec, weights: LayerWeights, x: Rows, own: Rows, ops: Ops[Rows, Any, Any]
) -> Rows:
    (gate,) = ops.linear(x, None, weights.projections["input_gate"])
    (out,) = ops.linear(ops.multiply(own, gate, spec.activation), None, weights.projections["input_out"])
    return ops.add(x, ops.normalize(out, weights.norms["after_input"]))


def _experts(spec: ExpertsSpec, weights: LayerWeights, x: Rows, norm: Norm, ops: Ops[Rows, Any, Any]) -> Rows:
    """The sum of the experts that the router chooses, and of the shared one."""
    projections = weights.projections
    logits, *shared_logit = ops.linear(x, weights.norms.get("router", norm), projections["router"])
    routing = replace(spec.routing, scales=weights.tensors.get("expert_scales"))
    experts = Experts(routing, projections["expert_up"], projections["expert_down"], spec.activation)
    routed = ops.mix_experts(x, norm, logits, experts)
    if not spec.shared_size:
        return routed
    assert isinstance(spec.activation, Activation)
    inner = ops.linear_activation(x, norm, projections["shared_up"], spec.activation)
    shared = ops.linear_residual(None, inner, projections["shared_down"])
    return ops.add(routed, ops.multiply(shared, shared_logit[0], Activation("sigmoid")))
