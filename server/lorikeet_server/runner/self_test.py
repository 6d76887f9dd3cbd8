"""Compares the fast back end with the reference ops at start-up, on the real device and the model's shapes.

Each op gets the same random rows on both back ends, so that a mismatch names one op. The matrices are the
model's own, and attention writes to the real KV cache. The reference runs on the host.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import (
    Activation,
    Attention,
    Backend,
    Chunk,
    Convolution,
    DeltaRule,
    Experts,
    LowRank,
    Norm,
    Ops,
    Projection,
    SamplingMetadata,
    StateShape,
    Update,
)
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LinearSpec,
    ProjectionSpec,
)
from lorikeet_server.model.weights import Weight, Weights
from lorikeet_server.runner.compiled_model import CompiledModel

# An error is a row's largest difference over its largest value. Rounding to 16 bits or to int8 gives up to
# about 0.02, and a wrong kernel about 1. A whole pass adds up the rounding of all layers.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE, _WHOLE_PASS_FACTOR = 2e-3, 0.06, 3
_NARROW = 8  # a row of fewer values may be near 0 by chance, so a step's rows are then judged as one
_RANKS = (16, 3, 40)
# Each sequence's prompt length, adapter and blocks, in which -1 is the pool's last.
_SEQUENCES = ((35, 0, (-1, 0, 1)), (1, 1, (2,)), (3, 2, (3,)), (2, None, (4,)))
# These fill the smallest mixed graph. cuBLAS then gets an eager step's shapes and rounds alike, which matters
# because a deep model can amplify any difference.
_GRAPH_SEQUENCES = ((26, 0, (-1, 0)), *_SEQUENCES[1:])
_BLOCKS = 6
_REPEATS = 16  # of a block in a long context; 256 keys are the fewest that a GPU gives to one program
_VOCAB_SAMPLE = 256  # rows of the embedding and the head that the reference keeps
_UNCHOSEN = -6.0  # the router's logit for an expert that the reference lacks
_SAMPLERS = (
    SamplingMetadata(top_n=3),
    SamplingMetadata(temperature=0.8, top_k=20, draw=0.6),
    SamplingMetadata(temperature=1.2, top_p=0.7, draw=0.3, repetition_penalty=1.3, history=(0, 2, 2)),
)


Steps = dict[str, list[Chunk]]  # by name, in order


class ReferenceWeights:
    """Keeps plain copies of the first projection of each shape while the model loads.

    Of the vocabulary and of the experts it keeps only a sample.
    """

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._kinds: set[object] = set()
        self.kept: dict[ProjectionSpec, tuple[Weight, ...]] = {}
        count = len(partition.tokens)
        self.vocab_rows = torch.linspace(0, count - 1, min(count, _VOCAB_SAMPLE)).long()

    def keep(self, parts: ProjectionSpec, weights: Sequence[Weight]) -> None:
        kind = parts[0].name, *map(self._partition.shape, parts), getattr(weights[0], "bits", None)
        if kind not in self._kinds:
            self._kinds.add(kind)
            rows = self.vocab_rows if parts[0].layer is None else slice(None)
            if experts := self.experts(parts):
                size = self._partition.shape(parts[0])[0]
                rows = (torch.tensor(experts)[:, None] * size + torch.arange(size)).flatten()
            self.kept[parts] = tuple(_on_host(weight, rows) for weight in weights)

    def experts(self, parts: ProjectionSpec) -> tuple[int, ...]:
        """The sample of a projection's experts: one more than a row chooses, from the first to the last."""
        if not (count := parts[0].experts):
            return ()
        top_k = _mixture(self._partition, parts).routing.top_k
        return tuple(torch.linspace(0, count - 1, min(count, top_k + 1)).round().int().tolist())


def _mixture(partition: Partition, parts: ProjectionSpec) -> ExpertsSpec:
    assert parts[0].layer is not None
    mixture = partition.spec.layers[parts[0].layer].experts
    assert mixture is not None
    return mixture


def _on_host(weight: Weight, rows: Tensor | slice) -> Weight:
    if isinstance(weight, Mxfp4):
        return Mxfp4(weight.codes[rows], weight.scales[rows])
    if isinstance(weight, Quantized):
        own = {name: getattr(weight, name).cpu()[rows] for name in ("codes", "scales", "zeros")}
        shared = {
            name: each.cpu()
            for name in ("order", "input_scales")
            if (each := getattr(weight, name)) is not None
        }
        return replace(weight, **own, **shared)
    return weight[rows].clone()


@dataclass
class _Side:
    """One back end's operands. The reference has only a sample of the vocabulary, and a small cache."""

    backend: Backend[Any, Any]
    dtype: torch.dtype  # of rows outside the residual stream
    matrices: Mapping[ProjectionSpec, tuple[Any, ...]]
    caches: Mapping[int, tuple[object, int]]  # by layer
    block_count: int
    tokens: Sequence[int]
    adapters: Sequence[Any]
    window_block_count: int = _BLOCKS
    _states: dict[object, Tensor] = field(default_factory=dict)

    def state(self, key: object, shape: StateShape) -> Tensor:
        """A small pool of state, which is the same in each step."""
        if key not in self._states:
            (self._states[key],) = self.backend.make_states([shape], 2 * len(_SEQUENCES))
        return self._states[key]

    def steps(self, sequences: Sequence[tuple[int, int | None, Sequence[int]]] = _SEQUENCES) -> Steps:
        """A step that prefills each sequence, and one that decodes them."""
        prefill, decode = [], []
        for at, (length, number, blocks) in enumerate(sequences):
            adapter = None if number is None else self.adapters[number]
            table = [block % self.block_count for block in blocks]
            window = [block % self.window_block_count for block in blocks]
            *prompt, last = (
                self.tokens[-1 - 7 * (at + each) % len(self.tokens)] for each in range(length + 1)
            )
            prefill.append(
                Chunk(prompt, 0, table, adapter, 1, state_writes=[(length, at)], window_blocks=window)
            )
            decode.append(Chunk([last], length, table, adapter, 1, state_slot=at, window_blocks=window))
        return {"prefill": prefill, "decode": decode}

    def attention_steps(self) -> Steps:
        """Also a prompt that continues, which flash-attn never takes, and a context that programs split."""
        steps = self.steps()
        prompt, decode = steps["prefill"][0], steps["decode"][0]
        table, window = (
            [*(block for block in each[:-1] for _ in range(_REPEATS)), each[-1]]
            for each in (decode.blocks, decode.window_blocks)
        )
        position = decode.position + (len(table) - len(decode.blocks)) * self.backend.block_size
        return steps | {
            "chunked prefill": [prompt._replace(tokens=prompt.tokens[1:], position=1)],
            "long decode": [decode._replace(position=position, blocks=table, window_blocks=window)],
        }

    def recurrent_steps(self) -> Steps:
        """Also decodes that write their own slot and a snapshot, and steps that go on from each."""
        steps, count = self.steps(), len(_SEQUENCES)
        decodes = steps["decode"]
        return steps | {
            "decode": [
                each._replace(state_writes=[(1, at + count), (1, at)]) for at, each in enumerate(decodes)
            ],
            "second decode": decodes,
            "chunked prefill": [steps["prefill"][0]._replace(position=1, state_slot=count)],
        }


_STEPS: dict[str, Callable[[_Side], Steps]] = {
    "attention": _Side.attention_steps,
    "the convolution": _Side.recurrent_steps,
    "the delta rule": _Side.recurrent_steps,
}


class _Operands:
    """Random inputs for one run of an op. Both back ends draw the same, in the same order."""

    def __init__(self, side: _Side, ops: Ops[Any, Any, Any], read: Callable[[int, int], Tensor]) -> None:
        self.side, self.ops, self._read = side, ops, read
        self._inputs: list[object] = []  # the cpu back end reuses the memory of rows that are dropped

    def rows(
        self, width: int, residual: bool = False, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> Any:
        dtype, number = torch.float32 if residual else self.side.dtype, len(self._inputs)
        read = self._read  # a callback that held `self` would keep the cpu back end's program for good
        self._inputs.append(self.ops.external_input(width, lambda: change(read(number, width)).to(dtype)))
        return self._inputs[-1]


Case = Callable[[_Operands], Any]


class SelfTest:
    def __init__(
        self,
        partition: Partition,
        backend: Backend[Any, Any],
        dtype: torch.dtype,
        weights: Weights,
        plain: ReferenceWeights,
        model: CompiledModel,
    ) -> None:
        self._partition, self._backend, self._dtype = partition, backend, dtype
        self._weights, self._plain, self._model = weights, plain, model
        self._generator = torch.Generator().manual_seed(0)
        is_quantized = any(isinstance(kept[0], Quantized) for kept in plain.kept.values())
        is_exact = dtype == torch.float32 and not (
            is_quantized or partition.int8_cache or backend.int8_adapters
        )
        self._tolerance = _FLOAT32_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
        # The last layer of each kind, since the end of the cache is where an offset overflows.
        self._layers = {
            layer: index for index, layer in enumerate(partition.spec.layers) if layer.kv_source is None
        }
        self._errors: list[float] = []

    def run(self, group: TpGroup | None, largest_graph: int) -> list[float]:
        """Return the error of each check. Raises RefusalError at the first that is too large.

        `largest_graph` is the most sequences that a CUDA graph holds, or 0 if there are no graphs.
        """
        fast, reference = self._sides()
        for name, case, columns in self._cases():
            steps = _STEPS.get(name, _Side.steps)
            found, expected = (self._results(side, case, steps(side)) for side in (fast, reference))
            for step, rows in found.items():
                self._compare(f"{name} in a {step} step", rows[:, columns], expected[step], self._tolerance)
        self._check_sampler(reference.backend)
        if group is not None:
            self._check_collectives(group)
        if largest_graph and self._model.window_block_count >= _BLOCKS:
            self._check_graphs(fast, largest_graph)
        return self._errors

    def _sides(self) -> tuple[_Side, _Side]:
        backend, reference, plain = self._backend, ReferenceBackend(self._dtype), self._plain
        matrices = {parts: self._packed(parts) for parts in plain.kept}
        rounded: dict[ProjectionSpec, tuple[Any, ...]] = {
            parts: tuple(each.to(self._dtype).float() if isinstance(each, Tensor) else each for each in kept)
            for parts, kept in plain.kept.items()
        }
        scales = {parts: _magnitude(kept[0]) for parts, kept in rounded.items()}
        for parts in plain.kept:
            if sample := plain.experts(parts):  # None stands for an expert that no row may choose
                stacks: Any = reference.pack_experts(rounded[parts], len(sample))
                kept = [dict(zip(sample, each, strict=True)) for each in stacks]
                rounded[parts] = tuple([*map(each.get, range(parts[0].experts))] for each in kept)
        # Only the smallest adapter changes the embedding and the head, whose size makes a term costly.
        adapters = [
            {
                parts: self._lora(parts, rank, scales[parts])
                for parts in plain.kept
                if parts[0].layer is not None or rank == min(_RANKS)
            }
            for rank in _RANKS
        ]

        def caches_of(owner: Backend[Any, Any]) -> dict[int, tuple[object, int]]:
            groups = self._partition.cache_groups()
            return {
                index: (owner.make_cache(replace(shape, layers=1), _BLOCKS), 0)
                for shape, layers in groups
                for index in set(layers) & set(self._layers.values())
            }

        def loaded(owner: Backend[Any, Any], cut: bool) -> list[Any]:
            updates = (
                {
                    parts[0].site: Update((self._cut(parts, term) if cut else term,))
                    for parts, term in each.items()
                }
                for each in adapters
            )
            return [owner.upload_adapter(owner.pack_adapter(each)) for each in updates]

        blocks, tokens = self._model.block_count, plain.vocab_rows.tolist()
        window_blocks, caches = self._model.window_block_count, self._model.caches
        if window_blocks < _BLOCKS:  # it is never the longer pool
            blocks, window_blocks, caches = _BLOCKS, _BLOCKS, caches_of(backend)
        return (
            _Side(
                backend, self._dtype, matrices, caches, blocks, tokens, loaded(backend, False), window_blocks
            ),
            _Side(
                reference,
                torch.float32,
                rounded,
                caches_of(reference),
                _BLOCKS,
                range(len(tokens)),
                loaded(reference, True),
            ),
        )

    def _packed(self, parts: ProjectionSpec) -> tuple[Any, ...]:
        first, weights = parts[0], self._weights
        if first.layer is None:
            return weights.head.weights if first.name == "head" else (weights.embedding,)
        projections = weights.layers[first.layer].projections.values()
        return next(each.weights for each in projections if each.site == first.site)

    def _lora(self, parts: ProjectionSpec, rank: int, magnitude: float) -> LowRank:
        """A term whose update is about half as large as the weights."""
        shapes = [self._partition.shape(part) for part in parts]
        stack = [len(experts)] if (experts := self._plain.experts(parts)) else []
        b = {part: self._random(*stack, out_features, rank) for part, (out_features, _) in enumerate(shapes)}
        return LowRank(self._random(*stack, rank, shapes[0][1]), b, 0.5 * magnitude / rank**0.5, experts)

    def _cut(self, parts: ProjectionSpec, term: LowRank) -> LowRank:
        """The term for the reference's sample of the vocabulary."""
        rows = self._plain.vocab_rows
        if parts[0].name == "embedding":
            return replace(term, a=term.a[:, rows])
        return replace(term, b={0: term.b[0][rows]}) if parts[0].name == "head" else term

    def _cases(self) -> Iterator[tuple[str, Case, Tensor | slice]]:
        """Each op's name, a pass that runs it, and the columns of its result that the reference has."""
        spec, everything = self._partition.spec, slice(None)
        hidden = spec.hidden_size
        weight, bias = 1 + self._random(2, hidden) / 8

        def norm(given: _Operands, width: int = hidden) -> Norm:
            pack = given.side.backend.pack_vector
            shift = pack(bias[:width] - 1) if spec.family.layer_norm else None
            return Norm(pack(weight[:width]), spec.norm_epsilon, shift)

        def projection(given: _Operands, parts: ProjectionSpec) -> Projection[Any]:
            def bias(part: LinearSpec) -> Tensor:
                values = torch.arange((part.experts or 1) * self._partition.shape(part)[0]).cos() / 8
                return given.side.backend.pack_vector(
                    values.view(part.experts, -1) if part.experts else values
                )

            biases = tuple(bias(part) if part.bias and part.layer is not None else None for part in parts)
            return Projection(parts[0].site, given.side.matrices[parts], biases)

        def linear(given: _Operands, parts: ProjectionSpec) -> Any:
            ops, first, x = given.ops, parts[0], given.rows(hidden, residual=True)
            if first.name == "embedding":
                return ops.embed(given.side.matrices[parts][0], 1.0, first.site)
            if first.layer is None:
                return ops.linear(ops.keep_outputs(x), norm(given), projection(given, parts))[0]
            if first.split == "row":
                return ops.linear_residual(
                    x, given.rows(self._partition.shape(first)[1]), projection(given, parts)
                )
            # As in a real pass, a residual addition comes first. A GPU fuses that into the norm.
            x = linear(given, next(each for each in self._plain.kept if each[0].name == "o"))
            mlp = spec.layers[first.layer].feed_forward
            activation = Activation(mlp.activation if mlp else "silu")
            return ops.linear_activation(x, norm(given), projection(given, parts), activation)

        def one_part(given: _Operands, parts: ProjectionSpec, part: int) -> Any:
            width = parts[0].in_features
            x, its_norm = given.rows(width, residual=True), norm(given) if width == hidden else None
            return given.ops.linear(x, its_norm, projection(given, parts))[part]

        def element_wise(given: _Operands) -> Any:
            ops, x, y = given.ops, given.rows(hidden), given.rows(hidden + 1)
            x = ops.multiply(ops.scale(x, 0.5), ops.columns(y, 0, 1), Activation("sigmoid"))
            return ops.add(x, ops.columns(y, 1))

        def mix(given: _Operands, up: ProjectionSpec) -> Any:
            mixture, sample = _mixture(self._partition, up), self._plain.experts(up)
            down = next(each for each in self._plain.kept if each[0].name == "expert_down")
            others = given.side.backend.pack_vector(
                torch.tensor([each not in sample for each in range(mixture.count)])
            )
            logits = given.rows(mixture.count, change=lambda rows: rows.masked_fill(others > 0, _UNCHOSEN))
            experts = Experts(
                mixture.routing, projection(given, up), projection(given, down), mixture.activation
            )
            return given.ops.mix_experts(given.rows(hidden, residual=True), norm(given), logits, experts)

        def attend(given: _Operands, mixer: AttentionSpec, index: int) -> Any:
            angles = None
            counts = mixer.heads, mixer.kv_heads, mixer.kv_heads, mixer.heads
            q, k, v, other_q = (given.rows(len(self._partition.heads(n)) * mixer.head_size) for n in counts)
            if mixer.rotary is not None:
                rotary = self._weights.rotaries[mixer.rotary]
                frequencies = given.side.backend.pack_vector(rotary.frequencies.cpu())
                angles = given.ops.rotary_angles(replace(rotary, frequencies=frequencies))
            # Random heads under Gemma 4's scale of 1 give huge scores, which would magnify their rounding.
            scale = min(mixer.scale, mixer.head_size**-0.5)
            attention = Attention(*given.side.caches[index], scale, mixer.window, mixer.softcap)
            out = given.ops.attend(q, k, v, angles, attention)
            if any(each.kv_source == index for each in spec.layers):
                return given.ops.add(out, given.ops.attend(other_q, None, None, angles, attention))
            return out

        yield (
            "normalize",
            lambda given: given.ops.normalize(given.rows(hidden, True), norm(given)),
            everything,
        )
        yield "the element-wise ops", element_wise, everything
        for parts in self._plain.kept:
            if parts[0].experts:
                if len(parts) > 1:  # the gate and up; the same op takes the down
                    yield "the experts with LoRA", partial(mix, up=parts), everything
            elif parts[0].heads or parts[0].split == "none":
                for part, each in enumerate(parts):
                    yield f"{each.name} with LoRA", partial(one_part, parts=parts, part=part), everything
            else:
                name = "/".join(part.name for part in parts)
                columns = self._plain.vocab_rows if name == "head" else everything
                yield f"{name} with LoRA", partial(linear, parts=parts), columns
        for layer, index in self._layers.items():
            if isinstance(layer.mixer, AttentionSpec):
                yield "attention", partial(attend, mixer=layer.mixer, index=index), everything
        for (index, name), shape in self._partition.state_shapes().items():
            if index in self._layers.values() and name == "delta":
                yield "the delta rule", partial(self._delta_rule, index, shape), everything
            elif index in self._layers.values():
                yield "the convolution", partial(self._convolve, index, name, shape), everything

    def _convolve(self, index: int, name: str, shape: StateShape, given: _Operands) -> Any:
        own = self._vectors(index, given)
        state, weight = given.side.state((index, name), shape), own["conv"][: shape.width, 0]
        convolution = Convolution(state, weight, own.get("conv_bias"), silu=name != "conv")
        return given.ops.convolve(given.rows(shape.width), convolution)

    def _delta_rule(self, index: int, shape: StateShape, given: _Operands) -> Any:
        own, linears = self._vectors(index, given), self._partition.spec.linears
        q, k, v, a, b = (
            given.rows(self._partition.shape(linears[index, f"delta_{name}"])[0]) for name in "qkvab"
        )
        rule = DeltaRule(given.side.state((index, "delta"), shape), own["log_rate"], own["decay_bias"])
        return given.ops.delta_rule(q, k, v, a, b, rule)

    def _vectors(self, index: int, given: _Operands) -> dict[str, Tensor]:
        pack = given.side.backend.pack_vector
        return {name: pack(each.cpu()) for name, each in self._weights.layers[index].tensors.items()}

    def _results(self, side: _Side, case: Case, steps: Steps) -> dict[str, Tensor]:
        def read(number: int, width: int) -> Tensor:
            count = sum(len(chunk.tokens) for chunk in chunks)
            rows = torch.randn(count, width, generator=torch.Generator().manual_seed(number + count))
            return side.backend.pack_vector(rows.to(self._dtype))

        run = side.backend.compile(lambda ops: case(_Operands(side, ops, read)), step_tokens=None)
        results = {}
        for step, chunks in steps.items():
            results[step] = run(chunks).to("cpu", torch.float32, copy=True)
        return results

    def _check_sampler(self, reference: Backend[Any, Any]) -> None:
        # A few tokens have all the probability, so that rounding can't move a draw to its neighbour.
        logits = self._random(len(_SAMPLERS), self._partition.max_vocab_size) / 2
        logits[:, :: max(1, logits.shape[1] // 32)] += 24
        found = self._backend.sample(self._backend.pack_vector(logits.clone()), _SAMPLERS)
        for ours, expected in zip(found, reference.sample(logits, _SAMPLERS), strict=True):
            is_same = ours.token == expected.token and list(ours.top_ids) == list(expected.top_ids)
            self._judge(
                "the sampler", abs(ours.logprob - expected.logprob) if is_same else 1.0, _FLOAT32_TOLERANCE
            )

    def _check_collectives(self, group: TpGroup) -> None:
        rank, ranks = self._partition.rank, self._partition.world_size
        every = torch.arange(ranks * 4 * self._partition.spec.hidden_size).cos().view(ranks, 4, -1)
        mine = self._backend.pack_vector(every[rank].clone()).to(self._dtype)
        self._compare("all-gather", group.all_gather(mine).flatten(1), every.flatten(1), self._tolerance)
        group.all_reduce(mine)
        self._compare("all-reduce", mine, every.sum(0), self._tolerance)

    def _check_graphs(self, fast: _Side, largest: int) -> None:
        """Replay the serving graphs, with adapters that were loaded after their capture, and with none."""
        tokens = range(min(self._partition.spec.vocab_size, _VOCAB_SAMPLE))  # the same on every rank
        slots = self._model.state_slots if self._partition.state_shapes() else largest
        steps = replace(fast, tokens=tokens).steps(_GRAPH_SEQUENCES[: min(largest, slots)])
        steps["base model's decode"] = [chunk._replace(adapter=None) for chunk in steps["decode"]]
        for step, chunks in steps.items():
            replayed = self._model.forward(chunks).to("cpu", copy=True)
            rows = torch.split(self._model.body(chunks), 1)
            eager = self._model.logits(
                [(row, chunk.adapter) for row, chunk in zip(rows, chunks, strict=True)]
            ).cpu()
            # A random adapter can make a sound model overflow in float16.
            if (finite := eager.isfinite().all(1)).any():
                tolerance = _WHOLE_PASS_FACTOR * self._tolerance
                self._compare(f"the CUDA graph of a {step} step", replayed[finite], eager[finite], tolerance)

    def _compare(self, name: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
        found, expected = found.cpu().float(), expected.cpu().float()
        if expected.shape[1] < _NARROW:
            found, expected = found.reshape(1, -1), expected.reshape(1, -1)
        errors = (found - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-12)
        self._judge(name, float(errors.max()), tolerance)

    def _judge(self, name: str, error: float, tolerance: float) -> None:
        if not error <= tolerance:  # NaN fails too
            raise RefusalError(
                f"the self-test failed: {name} is off by {error:.2g} on {self._backend.description}, where "
                f"rounding explains {tolerance:g}; serve with --kernels reference, and report this line"
            )
        self._errors.append(error)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)


def _magnitude(weight: Weight) -> float:
    """The root mean square of a sample of the weights."""
    sample = _on_host(weight, slice(64))
    return float((sample if isinstance(sample, Tensor) else sample.floats()).square().mean().sqrt())
