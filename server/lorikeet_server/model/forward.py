"""The one forward pass, for every family and every back end."""

from typing import Any

from lorikeet_kernels.interface import Activation, Attention, Ops, Rows
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weights import Weights


def forward(spec: ModelSpec, weights: Weights, cache: object, ops: Ops[Rows, Any, Any]) -> Rows:
    """The logits of the tokens that the step's chunks ask for, with any spare columns of the head."""
    return head(spec, weights, body(spec, weights, cache, ops), ops)


def body(spec: ModelSpec, weights: Weights, cache: object, ops: Ops[Rows, Any, Any]) -> Rows:
    """Those tokens' residual stream, before the final norm."""
    scale = spec.hidden_size**0.5 if spec.family.scales_embedding else 1.0
    x = ops.embed(weights.embedding, scale, spec.site_of(None, "embedding")[0])
    if weights.positions is not None:
        x = ops.add_positions(x, weights.positions)
    angles = {key: ops.rotary_angles(rotary) for key, rotary in weights.rotaries.items()}
    activation = Activation(spec.activation)

    for layer, (block, kind) in enumerate(zip(weights.blocks, spec.attentions, strict=True)):
        norms, attention = block.norms, Attention(cache, layer, kind.scale, kind.window, spec.score_cap)
        q, k, v = ops.linear(x, norms["attention"], block.qkv)
        if "q" in norms:
            q, k = ops.normalize(q, norms["q"]), ops.normalize(k, norms["k"])
        attended = ops.attend(q, k, v, angles[kind.rotary] if kind.rotary else None, attention)
        if layer == spec.layers - 1:  # the other tokens have left all that they leave in the cache
            x, attended = ops.keep_outputs(x), ops.keep_outputs(attended)
        if "mlp" in norms:
            x = ops.linear_residual(x, attended, block.out, norms.get("after_attention"))
            inner = ops.linear_activation(x, norms["mlp"], block.up, activation)
        else:  # attention and the MLP stand side by side, and read the same input
            inner = ops.linear_activation(x, norms["attention"], block.up, activation)
            x = ops.linear_residual(x, attended, block.out)
        x = ops.linear_residual(x, inner, block.down, norms.get("after_mlp"))
    return x


def head(spec: ModelSpec, weights: Weights, x: Rows, ops: Ops[Rows, Any, Any]) -> Rows:
    if spec.logit_cap:
        return ops.linear_activation(x, weights.final_norm, weights.head, Activation("cap", spec.logit_cap))
    (logits,) = ops.linear(x, weights.final_norm, weights.head)
    return logits
