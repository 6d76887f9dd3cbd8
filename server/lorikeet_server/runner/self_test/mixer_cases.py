"""The cases of the ops that mix tokens: attention, the convolution and the delta rule."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lorikeet_kernels.interface import Attention, Convolution, DeltaRule, StateShape
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.spec import AttentionSpec
from lorikeet_server.model.weights import Weights
from lorikeet_server.runner.self_test.case import Case, Operands
from lorikeet_server.runner.self_test.steps import LONGEST_WINDOW, attention_steps, recurrent_steps


def mixer_cases(partition: Partition, weights: Weights) -> Iterator[Case]:
    layers = partition.spec.layers
    # The last layer of each kind, since the end of the cache is where an offset overflows.
    tested = {layer.mixer: index for index, layer in enumerate(layers) if layer.kv_source is None}
    for mixer, index in tested.items():
        if isinstance(mixer, AttentionSpec):
            attend = partial(_attend, partition, weights, mixer, index)
            steps = partial(attention_steps, is_windowed=bool(mixer.window))
            yield Case("attention", attend, steps)
            if any(each.kv_source == index for each in layers):
                yield Case("attention to another layer's keys", partial(attend, is_shared=True), steps)
    for (index, name), shape in partition.state_shapes().items():
        if index in tested.values() and name == "delta":
            yield Case(
                "the delta rule", partial(_delta_rule, partition, weights, index, shape), recurrent_steps
            )
        elif index in tested.values():
            yield Case("the convolution", partial(_convolve, weights, index, name, shape), recurrent_steps)


def _attend(
    partition: Partition,
    weights: Weights,
    mixer: AttentionSpec,
    index: int,
    given: Operands,
    is_shared: bool = False,
) -> Any:
    def heads(count: int) -> Any:
        return given.rows(len(partition.heads(count)) * mixer.head_size)

    ops, angles, sinks = given.ops, None, weights.layers[index].tensors.get("sinks")
    q, k, v = map(heads, (mixer.heads, mixer.kv_heads, mixer.kv_heads))
    if mixer.rotary is not None:
        rotary = weights.rotaries[mixer.rotary]
        angles = ops.rotary_angles(replace(rotary, frequencies=given.vector(rotary.frequencies)))
    attention = Attention(
        *given.side.caches[index],
        # Random heads under Gemma 4's scale of 1 give huge scores, which would magnify their rounding.
        min(mixer.scale, mixer.head_size**-0.5),
        mixer.window and min(mixer.window, LONGEST_WINDOW),
        mixer.softcap,
        None if sinks is None else given.vector(sinks),
    )
    out = ops.attend(q, k, v, angles, attention)
    if not is_shared:
        return out
    q = heads(mixer.heads)
    if not ops.attends_outputs:
        return ops.keep_outputs(ops.attend(q, None, None, angles, attention))
    angles = None if angles is None else ops.keep_outputs(angles)
    return ops.attend(ops.keep_outputs(q), None, None, angles, attention)


def _convolve(weights: Weights, index: int, name: str, shape: StateShape, given: Operands) -> Any:
    own = {role: given.vector(each) for role, each in weights.layers[index].tensors.items()}
    state, weight = given.side.state((index, name), shape), own["conv"][: shape.width, 0]
    convolution = Convolution(state, weight, own.get("conv_bias"), silu=name != "conv")
    return given.ops.convolve(given.rows(shape.width), convolution)


def _delta_rule(
    partition: Partition, weights: Weights, index: int, shape: StateShape, given: Operands
) -> Any:
    own, linears = weights.layers[index].tensors, partition.spec.linears
    q, k, v, a, b = (given.rows(partition.shape(linears[index, f"delta_{name}"])[0]) for name in "qkvab")
    state = given.side.state((index, "delta"), shape)
    rule = DeltaRule(state, given.vector(own["log_rate"]), given.vector(own["decay_bias"]))
    return given.ops.delta_rule(q, k, v, a, b, rule)
