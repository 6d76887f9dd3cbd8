"""The one forward pass, for every family and every back end."""

from typing import Any

from lorikeet_kernels.interface import Attention, Ops, Rows
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weights import Weights


def forward(spec: ModelSpec, weights: Weights, cache: object, ops: Ops[Rows, Any, Any]) -> Rows:
    """The logits of the tokens that the step's chunks ask for."""
    x = ops.embed(weights.embedding)
    angles = ops.rotary_angles(weights.rotary_frequencies)
    for layer, block in enumerate(weights.blocks):
        q, k, v = ops.project(x, block.attention_norm, block.qkv)
        attended = ops.attend(q, k, v, angles, Attention(cache, layer, spec.head_size**-0.5, spec.window))
        if layer == spec.layers - 1:  # the other tokens have left all that they leave in the cache
            x, attended = ops.keep_outputs(x), ops.keep_outputs(attended)
        x = ops.project_onto(x, attended, block.out)
        x = ops.project_onto(x, ops.project_gated(x, block.mlp_norm, block.gate_up), block.down)
    (logits,) = ops.project(x, weights.final_norm, weights.head)
    return logits
