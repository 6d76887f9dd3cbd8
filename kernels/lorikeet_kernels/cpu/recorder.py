"""Records a forward pass as a C++ program. These ops compute nothing themselves."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from lorikeet_kernels import _native
from lorikeet_kernels.interface import (
    NO_SITE,
    Activation,
    AllReduce,
    Attention,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    DiskTable,
    Experts,
    Norm,
    Projection,
    Rotary,
)


@dataclass(frozen=True)
class Buffer:
    """A placeholder for activations while the pass is recorded."""

    number: int
    width: int
    outputs_only: bool


class Recorder:
    attends_outputs = True

    def __init__(self, program: _native.Program, all_reduce: AllReduce | None) -> None:
        self._program = program
        self._all_reduce = all_reduce
        self._unused: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self.tokens: list[int] | None = None  # if an op reads the step's tokens, it expects them here

    def embed(self, table: _native.Matrix, scale: float = 1.0, site: int = NO_SITE) -> Buffer:
        out = self._buffer(table.in_features, outputs_only=False)
        self._program.embed(table, scale, site, out.number)
        self._reduce(out)
        return out

    def look_up(self, table: DiskTable) -> Buffer:
        tokens = self.tokens = [] if self.tokens is None else self.tokens
        out = self.external_input(table.width, lambda: table.read(tokens))
        self._reduce(out)
        return out

    def external_input(self, width: int, read: Callable[[], torch.Tensor]) -> Buffer:
        out = self._buffer(width, outputs_only=False)
        self._program.hand_over(out.number, lambda rows: torch.from_numpy(rows).copy_(read()))
        return out

    def embed_positions(self, table: _native.Matrix) -> Buffer:
        out = self._buffer(table.in_features, outputs_only=False)
        self._program.embed_positions(table, out.number)
        return out

    def normalize(self, x: Buffer, norm: Norm) -> Buffer:
        self._program.normalize(x.number, _native_norm(norm))
        return x

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        self._program.add(y.number, x.number)
        return x

    def scale(self, x: Buffer, factor: float) -> Buffer:
        self._program.copy(x.number, 0, factor, x.number)
        return x

    def multiply(self, x: Buffer, gate: Buffer, activation: Activation) -> Buffer:
        self._program.multiply(x.number, gate.number, _native_activation(activation))
        return x

    def columns(self, x: Buffer, first: int = 0, count: int | None = None) -> Buffer:
        out = self._buffer(count or x.width - first, x.outputs_only)
        self._program.copy(x.number, first, 1, out.number)
        return out

    def rotary_angles(self, rotary: Rotary) -> Buffer:
        out = self._buffer(2 * rotary.frequencies.shape[1], outputs_only=False)
        self._program.rotary_angles(rotary.frequencies.numpy(), rotary.switch, rotary.magnitude, out.number)
        return out

    def linear(
        self, x: Buffer, norm: Norm | None, projection: Projection[_native.Matrix]
    ) -> Sequence[Buffer]:
        outs = [self._buffer(weight.out_features, x.outputs_only) for weight in projection.weights]
        self._linear(x, norm, projection, _native.Finish.store, outs)
        return outs

    def linear_activation(
        self, x: Buffer, norm: Norm | None, projection: Projection[_native.Matrix], activation: Activation
    ) -> Buffer:
        out = self._buffer(projection.weights[0].out_features, x.outputs_only)
        finish = _native.Finish.store if len(projection.weights) == 1 else _native.Finish.gate
        self._linear(x, norm, projection, finish, [out] * len(projection.weights), activation)
        return out

    def linear_residual(
        self,
        residual: Buffer | None,
        x: Buffer,
        projection: Projection[_native.Matrix],
        post_norm: Norm | None = None,
    ) -> Buffer:
        if residual and self._all_reduce is None and post_norm is None:
            self._linear(x, None, projection, _native.Finish.add, [residual])
            return residual
        part = self._buffer(projection.weights[0].out_features, x.outputs_only)
        self._linear(x, None, projection, _native.Finish.store, [part])
        self._reduce(part)
        if post_norm:
            self.normalize(part, post_norm)
        return self.add(residual, part) if residual else part

    def attend(
        self,
        q: Buffer,
        k: Buffer | None,
        v: Buffer | None,
        angles: Buffer | None,
        attention: Attention[_native.KvCache],
    ) -> Buffer:
        out = self._buffer(q.width, q.outputs_only)
        self._program.attention(
            q.number,
            (k.number, v.number) if k and v else None,
            angles.number if angles else None,
            attention.cache,
            attention.layer,
            attention.scale,
            attention.window or 0,
            attention.cap or 0,
            [] if attention.sinks is None else attention.sinks.tolist(),
            out.number,
        )
        return out

    def mix_experts(self, x: Buffer, norm: Norm, logits: Buffer, experts: Experts[_native.Matrix]) -> Buffer:
        out, routing = self._buffer(x.width, x.outputs_only), experts.routing
        scales = [1.0] * logits.width if routing.scales is None else routing.scales.tolist()
        native = _native.Experts(
            _native.Routing(routing.top_k, _native.Among[routing.among], routing.margin, scales),
            _native_projection(experts.up),
            _native_projection(experts.down),
            _native_activation(experts.activation),
        )
        self._program.mix_experts(x.number, _native_norm(norm), logits.number, native, out.number)
        self._reduce(out)
        return out

    def convolve(self, x: Buffer, convolution: Convolution) -> Buffer:
        out, bias = self._buffer(x.width, outputs_only=False), convolution.bias
        self._program.convolve(
            x.number,
            _native.State(convolution.state.numpy()),
            convolution.weight.T.tolist(),
            [0.0] * x.width if bias is None else bias.tolist(),
            convolution.silu,
            out.number,
        )
        return out

    def delta_rule(self, q: Buffer, k: Buffer, v: Buffer, a: Buffer, b: Buffer, rule: DeltaRule) -> Buffer:
        out, state = self._buffer(v.width, outputs_only=False), _native.State(rule.state.numpy())
        inputs = (each.number for each in (q, k, v, a, b))
        self._program.delta_rule(
            [*inputs], state, rule.log_rate.exp().tolist(), rule.bias.tolist(), out.number
        )
        return out

    def keep_outputs(self, x: Buffer) -> Buffer:
        out = self._buffer(x.width, outputs_only=True)
        self._program.keep_outputs(x.number, out.number)
        return out

    def _reduce(self, part: Buffer) -> None:
        if all_reduce := self._all_reduce:
            self._program.hand_over(part.number, lambda rows: all_reduce(torch.from_numpy(rows)))

    def _linear(
        self,
        x: Buffer,
        norm: Norm | None,
        projection: Projection[_native.Matrix],
        finish: _native.Finish,
        outs: Sequence[Buffer],
        activation: Activation | None = None,
    ) -> None:
        self._program.linear(
            x.number,
            _native_norm(norm) if norm else None,
            _native_projection(projection),
            _native_activation(activation or Activation("none")),
            finish,
            [out.number for out in outs],
        )

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        """A free buffer. Once the pass drops a Buffer no later op can read it, so its memory is reused."""
        unused = self._unused[width, outputs_only]
        number = unused.pop() if unused else self._program.add_buffer(width, outputs_only)
        buffer = Buffer(number, width, outputs_only)
        weakref.finalize(buffer, unused.append, number)
        return buffer


def _native_projection(projection: Projection[_native.Matrix]) -> _native.Projection:
    def values(bias: torch.Tensor) -> list[float]:
        if bias.dim() == 2:  # each expert's is padded like its weight
            bias = pad(bias, (0, -bias.shape[1] % _native.STRIP)).flatten()
        return bias.tolist()

    biases = [[] if bias is None else values(bias) for bias in projection.biases]
    return _native.Projection(projection.site, projection.weights, biases)


def _native_activation(activation: Activation | ClampedSwiglu) -> _native.Activation:
    if isinstance(activation, ClampedSwiglu):
        return _native.Activation(_native.ActivationKind.clamped, activation.limit, activation.alpha)
    return _native.Activation(_native.ActivationKind[activation.kind], activation.limit)


def _native_norm(norm: Norm) -> _native.Norm:
    bias = [] if norm.bias is None else norm.bias.tolist()
    return _native.Norm(norm.weight.tolist(), norm.epsilon, bias, norm.site)
