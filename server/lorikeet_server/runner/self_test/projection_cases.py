"""The cases of the ops that read the model's matrices. Each runs under adapters of several ranks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import NO_SITE, Activation, Experts, Projection
from lorikeet_server.model.spec import LinearSpec, ModelSpec, ProjectionSpec
from lorikeet_server.runner.self_test.case import Case, Operands
from lorikeet_server.runner.self_test.sides import noise
from lorikeet_server.runner.self_test.weight_sample import WeightSample

_UNCHOSEN = -6.0  # the router's logit for an expert that the reference lacks
_NARROW_INPUTS = 32  # of a matrix that is small enough for the reference to compute all its outputs


def projection_cases(sample: WeightSample) -> Iterator[Case]:
    spec = sample.partition.spec
    for parts in sample.kept:
        first, name = parts[0], "/".join(part.name for part in parts) + " with LoRA"
        if first.experts:
            if len(parts) > 1:  # the gate and up; the same op takes the down
                yield Case("the experts with LoRA", partial(_mix_experts, sample, parts))
        elif first.name == "embedding":
            yield Case(name, partial(_embed, parts))
        elif first.heads or first.split == "none":
            for at, part in enumerate(parts):
                yield Case(f"{part.name} with LoRA", partial(_one_part, sample, parts, at), is_sampled=True)
        else:
            forward = _head if first.layer is None else _residual if first.split == "row" else _activation
            yield Case(name, partial(forward, sample, parts), is_sampled=True)
    if any(norm.name == "after_attention" for norm in spec.norms.values()):
        yield Case("the norm after a projection", partial(_narrow_residual, spec, has_norm=True))


def _projection(sample: WeightSample, parts: ProjectionSpec, given: Operands) -> Projection[Any]:
    def bias(part: LinearSpec) -> Tensor:
        values = noise(("bias", part.name), part.experts or 1, sample.partition.shape(part)[0]) / 8
        return given.vector(values if part.experts else given.side.outputs(values[0]))

    biases = tuple(bias(part) if part.bias and part.layer is not None else None for part in parts)
    return Projection(parts[0].site, given.side.matrices[parts], biases)


def _embed(parts: ProjectionSpec, given: Operands) -> Any:
    return given.ops.embed(given.side.matrices[parts][0], 1.0, parts[0].site)


def _head(sample: WeightSample, parts: ProjectionSpec, given: Operands) -> Any:
    spec, ops = sample.partition.spec, given.ops
    x, head = ops.keep_outputs(given.rows(spec.hidden_size, residual=True)), _projection(sample, parts, given)
    if spec.logit_softcap:
        return ops.linear_activation(x, given.norm(spec), head, Activation("cap", spec.logit_softcap))
    return ops.linear(x, given.norm(spec), head)[0]


def _one_part(sample: WeightSample, parts: ProjectionSpec, part: int, given: Operands) -> Any:
    spec, width = sample.partition.spec, parts[0].in_features
    x, norm = given.rows(width, residual=True), given.norm(spec) if width == spec.hidden_size else None
    return given.ops.linear(x, norm, _projection(sample, parts, given))[part]


def _residual(sample: WeightSample, parts: ProjectionSpec, given: Operands) -> Any:
    outputs, inputs = sample.partition.shape(parts[0])
    residual = given.rows(outputs, residual=True, change=given.side.outputs)
    return given.ops.linear_residual(residual, given.rows(inputs), _projection(sample, parts, given))


def _narrow_residual(spec: ModelSpec, given: Operands, has_norm: bool = False) -> Any:
    """For ops that need all of a projection's outputs."""
    weight = noise("narrow", spec.hidden_size, _NARROW_INPUTS) / _NARROW_INPUTS**0.5
    projection = Projection(NO_SITE, given.side.backend.pack_parts([weight]), (None,))
    residual, x = given.rows(spec.hidden_size, residual=True), given.rows(_NARROW_INPUTS)
    return given.ops.linear_residual(residual, x, projection, given.norm(spec) if has_norm else None)


def _activation(sample: WeightSample, parts: ProjectionSpec, given: Operands) -> Any:
    spec = sample.partition.spec
    assert parts[0].layer is not None
    mlp = spec.layers[parts[0].layer].feed_forward
    # As in a real pass, a residual addition comes first. A GPU fuses that into the norm.
    x, activation = _narrow_residual(spec, given), Activation(mlp.activation if mlp else "silu")
    return given.ops.linear_activation(x, given.norm(spec), _projection(sample, parts, given), activation)


def _mix_experts(sample: WeightSample, up: ProjectionSpec, given: Operands) -> Any:
    spec, mixture, kept = sample.partition.spec, sample.mixture(up), sample.experts(up)
    down, routing = next(each for each in sample.kept if each[0].name == "expert_down"), mixture.routing
    if any(each.name == "expert_scales" for layer in spec.layers for each in layer.tensors):
        routing = replace(routing, scales=given.vector(1 + noise("scales", mixture.count) / 4))
    others = torch.tensor([each not in kept for each in range(mixture.count)])
    logits = given.rows(mixture.count, change=lambda rows: rows.masked_fill(others, _UNCHOSEN))
    experts = Experts(
        routing, _projection(sample, up, given), _projection(sample, down, given), mixture.activation
    )
    x = given.rows(spec.hidden_size, residual=True)
    return given.ops.mix_experts(x, given.norm(spec), logits, experts)
