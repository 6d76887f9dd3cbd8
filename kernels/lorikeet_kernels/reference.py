"""The reference back end, in plain PyTorch. It is slow and obvious, and each fast op is tested against it.

Weights and the KV cache are stored in the model's type. All arithmetic is float32.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from lorikeet_kernels.int8_adapters import rounded_to_int8
from lorikeet_kernels.interface import (
    NO_SITE,
    NONE_ALLOWED,
    NOT_FINITE,
    Activation,
    AllReduce,
    Attention,
    CacheShape,
    Chunk,
    ClampedSwiglu,
    CompiledForward,
    Convolution,
    DeltaRule,
    DiskTable,
    Experts,
    Forward,
    HostBackend,
    LowRank,
    Norm,
    Projection,
    Rotary,
    Routing,
    SamplerOutput,
    SamplingMetadata,
    StateShape,
    Update,
    slot_bytes,
    state_views,
)
from lorikeet_kernels.kv_cache import BLOCK_SIZE, KvCache, block_bytes, key_rotation
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized, rotate

SCORE_LIMIT = 1e38  # an extreme penalty must not make a score infinite
_FLOAT32 = torch.finfo(torch.float32)

# One tensor for each chunk, so that no op can mix two sequences up.
Rows = list[Tensor]
Weight = Tensor | Quantized | Mxfp4
Matrix = Weight | list[Weight]  # the list has a weight for each expert
Observer = Callable[[int, Tensor], object]  # is shown each projection's site and its input rows


class ReferenceOps:
    attends_outputs = True

    def __init__(
        self, chunks: Sequence[Chunk], all_reduce: AllReduce | None, observe: Observer | None = None
    ) -> None:
        self._chunks = chunks
        self._observe = observe
        self._all_reduce = all_reduce

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows:
        assert isinstance(table, Tensor)

        def rows(chunk: Chunk) -> Tensor:
            tokens = list(chunk.tokens)
            return _updated(table[tokens].float(), _update(chunk, site), 0, lambda a: a.T[tokens]) * scale

        return self._reduced(list(map(rows, self._chunks)))

    def look_up(self, table: DiskTable) -> Rows:
        device = torch.get_default_device()
        return self._reduced([table.read(chunk.tokens).to(device, torch.float32) for chunk in self._chunks])

    def external_input(self, width: int, read: Callable[[], Tensor]) -> Rows:
        return list(torch.split(read(), [len(chunk.tokens) for chunk in self._chunks]))

    def embed_positions(self, table: Matrix) -> Rows:
        assert isinstance(table, Tensor)
        return [table[_positions(chunk)].float() for chunk in self._chunks]

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        def normed(rows: Tensor, chunk: Chunk) -> Tensor:
            update = _update(chunk, norm.site)
            own = Norm(update.gains.get(0, norm.weight), norm.epsilon, update.shifts.get(0, norm.bias))
            return _normalize(rows.reshape(-1, len(norm.weight)), own).view(rows.shape)

        return list(map(normed, x, self._chunks))

    def add(self, x: Rows, y: Rows) -> Rows:
        return list(map(torch.add, x, y))

    def scale(self, x: Rows, factor: float) -> Rows:
        return [rows * factor for rows in x]

    def multiply(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        return [
            rows * activate(gates, activation).repeat_interleave(rows.shape[1] // gates.shape[1], dim=1)
            for rows, gates in zip(x, gate, strict=True)
        ]

    def columns(self, x: Rows, first: int = 0, count: int | None = None) -> Rows:
        return [rows[:, first:][:, :count].clone() for rows in x]

    def rotary_angles(self, rotary: Rotary) -> Rows:
        return [
            angles_of(rotary, _positions(chunk), torch.tensor(chunk.rotary_length)) for chunk in self._chunks
        ]

    def linear(self, x: Rows, norm: Norm | None, projection: Projection[Matrix]) -> Sequence[Rows]:
        return list(self._parts(self.normalize(x, norm) if norm else x, projection))

    def linear_activation(
        self, x: Rows, norm: Norm | None, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        parts = zip(*self.linear(x, norm, projection), strict=True)
        return [activate(first, activation) * (others[0] if others else 1) for first, *others in parts]

    def linear_residual(
        self, residual: Rows | None, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        (projected,) = map(self._reduced, self._parts(x, projection))
        projected = self.normalize(projected, post_norm) if post_norm else projected
        return projected if residual is None else self.add(residual, projected)

    def mix_experts(self, x: Rows, norm: Norm, logits: Rows, experts: Experts[Matrix]) -> Rows:
        x = self.normalize(x, norm)
        if self._observe:
            self._observe(experts.up.site, torch.cat(x))
        mixed = map(partial(_mix_experts, experts), x, logits, self._chunks)
        return self._reduced(list(mixed))

    def attend(
        self, q: Rows, k: Rows | None, v: Rows | None, angles: Rows | None, attention: Attention[KvCache]
    ) -> Rows:
        return [
            _attend(chunk, q[index], attention, *(rows[index] if rows else None for rows in (k, v, angles)))
            for index, chunk in enumerate(self._chunks)
        ]

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        return [_convolve(chunk, rows, convolution) for chunk, rows in zip(self._chunks, x, strict=True)]

    def delta_rule(self, q: Rows, k: Rows, v: Rows, a: Rows, b: Rows, rule: DeltaRule) -> Rows:
        return list(map(partial(_delta_rule, rule), self._chunks, q, k, v, a, b))

    def keep_outputs(self, x: Rows) -> Rows:
        return [rows[len(rows) - chunk.outputs :] for rows, chunk in zip(x, self._chunks, strict=True)]

    def _reduced(self, x: Rows) -> Rows:
        whole = torch.cat(x)
        if self._all_reduce:
            self._all_reduce(whole)
        return list(torch.split(whole, [len(rows) for rows in x]))

    def _parts(self, x: Rows, projection: Projection[Matrix]) -> Iterator[Rows]:
        if self._observe:
            self._observe(projection.site, torch.cat(x))
        for part, (weight, bias) in enumerate(zip(projection.weights, projection.biases, strict=True)):
            bases = torch.split(_product(torch.cat(x), weight), [len(rows) for rows in x])
            results = [
                _updated(base, _update(chunk, projection.site), part, partial(linear, rows))
                for rows, base, chunk in zip(x, bases, self._chunks, strict=True)
            ]
            yield results if bias is None else [result + bias for result in results]


def _product(x: Tensor, weight: Matrix) -> Tensor:
    assert not isinstance(weight, list)
    if isinstance(weight, Quantized):
        return weight.product(x)
    return linear(x, weight.floats() if isinstance(weight, Mxfp4) else weight.float())


def _update(chunk: Chunk, site: int) -> Update:
    updates: dict[int, Update] = chunk.adapter or {}
    return updates.get(site, Update())


def _updated(base: Tensor, update: Update, part: int, shrink: Callable[[Tensor], Tensor]) -> Tensor:
    for term in update.terms:
        if part in term.b:
            scale = term.scale if term.rank_scales is None else term.scale * term.rank_scales
            base = base + (scale * shrink(term.a.float())) @ term.b[part].float().T
    return base * update.gains.get(part, 1) + update.shifts.get(part, 0)


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts and their weights, both [rows, top_k]."""
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    chosen, weights = order[:, : routing.top_k], []
    for turn in range(routing.top_k):
        own, rivals = (
            ranked[:, turn, None],
            ranked[:, : routing.top_k] if routing.among == "chosen" else ranked,
        )
        if routing.among == "near":
            left = ranked[:, turn:]
            rivals = left.masked_fill((own - left) / left.abs().maximum(own) > routing.margin, -torch.inf)
        weights.append(1 / (rivals - own).exp().sum(1))
    return chosen, torch.stack(weights, dim=1) * (1 if routing.scales is None else routing.scales[chosen])


def _mix_experts(experts: Experts[Matrix], x: Tensor, logits: Tensor, chunk: Chunk) -> Tensor:
    def parts(projection: Projection[Matrix], expert: int, inputs: Tensor) -> Iterator[Tensor]:
        terms = [term for term in _update(chunk, projection.site).terms if expert in term.experts]
        update = Update(tuple(term.of_expert(term.experts.index(expert)) for term in terms))
        for part, (weights, biases) in enumerate(zip(projection.weights, projection.biases, strict=True)):
            assert isinstance(weights, list)
            y = _updated(_product(inputs, weights[expert]), update, part, partial(linear, inputs))
            yield y if biases is None else y + biases[expert]

    (chosen, weights), activation, out = (
        _route(logits, experts.routing),
        experts.activation,
        torch.zeros_like(x),
    )
    for expert in set(chosen.flatten().tolist()):
        rows, turns = torch.where(chosen == expert)
        gate, up = parts(experts.up, expert, x[rows])
        if isinstance(activation, ClampedSwiglu):
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            inner = (up + 1) * gate * torch.sigmoid(activation.alpha * gate)
        else:
            inner = activate(gate, activation) * up
        (down,) = parts(experts.down, expert, inner)
        out[rows] += weights[rows, turns, None] * down
    return out


def _positions(chunk: Chunk) -> Tensor:
    return torch.arange(chunk.position, chunk.position + len(chunk.tokens))


def angles_of(rotary: Rotary, positions: Tensor, rotary_lengths: Tensor) -> Tensor:
    frequencies = rotary.frequencies
    if len(frequencies) > 1:
        rows = torch.maximum(positions + 1, rotary_lengths) - rotary.switch
        frequencies = frequencies.index_select(0, rows.clamp(0, len(frequencies) - 1))
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.magnitude


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "cap":
        return activation.limit * torch.tanh(x / activation.limit)
    if activation.kind == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    if activation.kind == "sigmoid":
        return torch.sigmoid(x)
    return torch.nn.functional.silu(x) if activation.kind == "silu" else x


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        x = x - x.mean(dim=1, keepdim=True)
    mean = x.square().mean(dim=1, keepdim=True)
    # An overflow must end as NaN, which fails the request, and not as a row of zeros.
    scale = torch.rsqrt(mean + norm.epsilon).where(mean.isfinite(), torch.nan)
    return x * scale * norm.weight + (0 if norm.bias is None else norm.bias)


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    """RoPE on [tokens, heads, size]. Dimension i turns with i + pairs, and those past 2 * pairs stay."""
    if angles is None:
        return heads
    cos, sin = angles[:, None].chunk(2, dim=2)
    pairs = cos.shape[2]
    first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def _attend(
    chunk: Chunk,
    q: Tensor,
    attention: Attention[KvCache],
    k: Tensor | None,
    v: Tensor | None,
    angles: Tensor | None,
) -> Tensor:
    if not len(q):
        return q
    dropped = len(chunk.tokens) - len(q)  # by keep_outputs
    chunk = chunk._replace(tokens=chunk.tokens[dropped:], position=chunk.position + dropped)
    cache, size = attention.cache, attention.cache.heads.shape[-1]

    def rotated(rows: Tensor) -> Tensor:
        heads = _rotate(rows.view(len(rows), -1, size), angles)
        return heads if cache.scales is None else rotate(heads, key_rotation(size))

    q = rotated(q)
    # Blocks behind the window may have passed to other sequences.
    first = max(0, chunk.position + 1 - attention.window) if attention.window else 0
    seen = torch.arange(first, chunk.position + len(chunk.tokens))
    blocks = chunk.window_blocks if attention.window and chunk.window_blocks else chunk.blocks
    slots = torch.tensor(blocks)[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
    if k is not None and v is not None:
        cache.write(attention.layer, slots[chunk.position - first :], rotated(k), v.view(len(v), -1, size))

    stored = cache.read(attention.layer, slots)
    keys, values = stored.repeat_interleave(q.shape[1] // stored.shape[2], dim=2)
    scores = torch.einsum("qhd,khd->hqk", q, keys) * attention.scale
    if attention.cap:
        scores = activate(scores, Activation("cap", attention.cap))
    distance = _positions(chunk)[:, None] - seen
    hidden = (distance < 0) | (distance >= (attention.window or len(seen)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(q), 1)], dim=2)
    weights = scores.softmax(dim=2)[..., : len(seen)]
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def _first_state(chunk: Chunk, states: Tensor) -> Tensor:
    return states[chunk.state_slot].clone() if chunk.position else states.new_zeros(states.shape[1:])


def _convolve(chunk: Chunk, x: Tensor, convolution: Convolution) -> Tensor:
    inputs, taps = torch.cat([_first_state(chunk, convolution.state), x]), convolution.weight.shape[1]
    for count, slot in chunk.state_writes:
        convolution.state[slot] = inputs[count : count + taps - 1]
    y = torch.zeros_like(x) if convolution.bias is None else convolution.bias
    for tap, weight in enumerate(convolution.weight.T):
        y = y + weight * inputs[tap : tap + len(x)]
    return torch.nn.functional.silu(y) if convolution.silu else y


def _delta_rule(
    rule: DeltaRule, chunk: Chunk, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor
) -> Tensor:
    heads = len(rule.log_rate)
    state = _first_state(chunk, rule.state).view(heads, -1, rule.state.shape[2])
    key_size = state.shape[1]

    def unit(rows: Tensor) -> Tensor:
        rows = rows.view(len(rows), -1, key_size)
        rows = rows * torch.rsqrt(rows.square().sum(dim=2, keepdim=True) + 1e-6)
        return rows.repeat_interleave(heads // rows.shape[1], dim=1)[..., None]

    q, k, v = unit(q) * key_size**-0.5, unit(k), v.view(len(v), heads, -1)
    decay, beta = torch.exp(-rule.log_rate.exp() * torch.nn.functional.softplus(a + rule.bias)), b.sigmoid()
    outputs = []
    for token in range(len(v)):
        state = state * decay[token, :, None, None]
        delta = beta[token, :, None] * (v[token] - (k[token] * state).sum(dim=1))
        state = state + k[token] * delta[:, None]
        outputs.append((q[token] * state).sum(dim=1).flatten())
        for count, slot in chunk.state_writes:
            if count == token + 1:
                rule.state[slot] = state.flatten(0, 1)
    return torch.stack(outputs)


def saturated(setting: float, lowest: float = _FLOAT32.min) -> float:
    """Clamp a setting to float32's range. A plain cast could give 0 or infinity, and then NaN scores."""
    return min(max(setting, lowest), _FLOAT32.max)


def _penalize(scores: Tensor, params: SamplingMetadata) -> Tensor:
    history = torch.tensor(params.history, dtype=torch.long)
    present = torch.bincount(history, minlength=len(scores)) > 0
    counts = torch.bincount(history[params.counted_from :], minlength=len(scores))
    penalty = saturated(params.repetition_penalty, _FLOAT32.tiny)
    frequency, presence = saturated(params.frequency_penalty), saturated(params.presence_penalty)
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty).clamp(-SCORE_LIMIT, SCORE_LIMIT)
    penalized -= counts * frequency + (counts > 0) * presence
    masked = scores == -torch.inf
    return torch.where(present & ~masked, penalized.clamp(-SCORE_LIMIT, SCORE_LIMIT), scores)


def _members(tokens: bytes, vocab_size: int) -> Tensor:
    bits = np.unpackbits(np.frombuffer(tokens or b"\0", np.uint8), count=vocab_size, bitorder="little")
    return torch.from_numpy(bits == 1)


def _edited(logits: Tensor, params: SamplingMetadata) -> Tensor:
    scores = logits.clone()
    scores[list(params.biased_ids)] += torch.tensor(params.biases)
    if params.mask is not None:
        scores[~_members(params.mask, len(scores))] = -torch.inf
    return _penalize(scores, params) if params.history else scores


def _keep_share(scores: Tensor, keys: Tensor, share: float) -> Tensor:
    """Keep the tokens with the highest keys, until they have this share of the probability."""
    order = torch.from_numpy(np.argsort(-keys.numpy()))  # several times as fast as torch's
    cumulative = scores[order].exp().cumsum(0)
    last = order[cumulative >= share * cumulative[-1]][0]
    return scores.where(keys >= keys[last], -torch.inf)


def _processed(scores: Tensor, params: SamplingMetadata) -> Tensor:
    """The logits of the distribution that is sampled, in float64. The highest is 0."""
    edited, scores = scores, (scores - scores.max()).double()
    if params.temperature > 0:
        scores /= saturated(params.temperature, _FLOAT32.tiny)
        scores[scores.exp() < params.min_p] = -torch.inf
        if 0 < params.top_k < len(scores):
            scores[edited < edited.topk(params.top_k).values[-1]] = -torch.inf
        if params.top_p < 1:
            scores = _keep_share(scores, scores.exp(), params.top_p)
        if params.typical_p < 1:  # it prefers the tokens whose surprise is nearest the entropy
            logprobs, shares = scores.log_softmax(0), scores.softmax(0)
            scores = _keep_share(scores, -(logprobs - shares.xlogy(shares).sum()).abs(), params.typical_p)
    if params.green_list is not None:
        scores[_members(params.green_list, len(scores))] += saturated(params.green_bias)
    return scores - scores.max()


def sample_row(logits: Tensor, params: SamplingMetadata) -> SamplerOutput:
    logprobs = logits.log_softmax(dim=0)
    if logprobs.isnan().any():
        return SamplerOutput(NOT_FINITE, 0.0, (), ())
    if (scores := _edited(logits, params)).max() == -torch.inf:
        return SamplerOutput(NONE_ALLOWED, 0.0, (), ())
    scores = _processed(scores, params)
    if params.temperature > 0:
        cumulative = scores.exp().cumsum(0)
        token = int((cumulative <= params.draw * cumulative[-1]).sum())
    else:
        token = int(scores.argmax())
    if params.processed_logprobs:
        logits, logprobs = scores, scores.log_softmax(dim=0).float()
    top = logits.argsort(descending=True, stable=True)[: params.top_n].tolist() if params.top_n else []
    return SamplerOutput(token, float(logprobs[token]), top, logprobs[top].tolist())


class ReferenceBackend(HostBackend[Matrix]):
    block_size = BLOCK_SIZE

    def __init__(
        self,
        dtype: torch.dtype,
        device: str = "cpu",
        observe: Observer | None = None,
        int8_adapters: bool = False,
    ) -> None:
        self.int8_adapters = int8_adapters
        self._observe = observe
        self._dtype = dtype
        self._device = torch.device(device)
        self.device = self._device.type

    @property
    def description(self) -> str:
        return "reference" if self.device == "cpu" else f"reference ({self._device})"

    def pack(self, weight: Tensor) -> Tensor:
        return weight.to(self._device, self._dtype, copy=True)

    def pack_quantized(self, weights: Sequence[Quantized]) -> tuple[Matrix, ...]:
        return tuple(map(self._moved, weights))

    def pack_experts(self, weights: Sequence[Weight], experts: int) -> tuple[Matrix, ...]:
        def split(weight: Weight) -> list[Weight]:
            if isinstance(weight, Tensor):
                return list(self.pack(weight).chunk(experts))
            moved = self._moved(weight)
            names = [name for name in ("codes", "scales", "zeros") if hasattr(moved, name)]
            pieces = zip(*(getattr(moved, name).chunk(experts) for name in names), strict=True)
            return [replace(moved, **dict(zip(names, piece, strict=True))) for piece in pieces]

        return tuple(map(split, weights))

    def _moved(self, weight: Quantized | Mxfp4) -> Quantized | Mxfp4:
        tensors = {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}
        return replace(weight, **{name: value.to(self._device) for name, value in tensors.items()})  # type: ignore[arg-type]

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, torch.float32, copy=True)

    def adapter_bytes(self, updates: Mapping[int, Update]) -> int:
        terms = [term for update in updates.values() for term in update.terms]
        elements = sum(matrix.numel() for term in terms for matrix in (term.a, *term.b.values()))
        vectors = sum(vector.numel() for update in updates.values() for vector in update.vectors)
        if self.int8_adapters:
            return elements + 4 * (vectors + sum(term.rank * (len(term.experts) or 1) for term in terms))
        return elements * self._dtype.itemsize + 4 * vectors

    def pack_adapter(self, updates: Mapping[int, Update]) -> dict[int, Update]:
        def packed(term: LowRank) -> LowRank:
            pack = self.pack if term.rank_scales is None else lambda levels: levels.to(self._device)
            scales = None if term.rank_scales is None else self.pack_vector(term.rank_scales)
            return replace(
                term, a=pack(term.a), b={part: pack(b) for part, b in term.b.items()}, rank_scales=scales
            )

        def copied(vectors: Mapping[int, Tensor]) -> dict[int, Tensor]:
            return {part: self.pack_vector(vector) for part, vector in vectors.items()}

        return {
            site: Update(tuple(map(packed, update.terms)), copied(update.gains), copied(update.shifts))
            for site, update in (rounded_to_int8(updates) if self.int8_adapters else updates).items()
        }

    def block_bytes(self, shape: CacheShape) -> int:
        return block_bytes(shape, self._dtype)

    def make_cache(self, shape: CacheShape, blocks: int) -> KvCache:
        return KvCache.empty(shape, blocks, self._dtype, self._device)

    def make_states(self, shapes: Sequence[StateShape], slots: int) -> list[Tensor]:
        return state_views(torch.empty(slots, slot_bytes(shapes) // 4, device=self._device), shapes)

    def compile(
        self,
        forward: Forward[Matrix, KvCache],
        all_reduce: AllReduce | None = None,
        step_tokens: int | None = 0,
    ) -> CompiledForward:
        def run(chunks: Sequence[Chunk], sampled: Tensor | None = None) -> Tensor:
            # The ops' indices and masks are then made on the device too.
            with nullcontext() if self.device == "cpu" else self._device:
                return torch.cat(forward(ReferenceOps(chunks, all_reduce, self._observe)))

        return run

    def sample(self, logits: Tensor, metadata: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
        return [sample_row(row, params) for row, params in zip(logits.cpu(), metadata, strict=True)]

    def wait(self) -> None:
        if self.device == "cuda":  # a GPU that has failed must stop the shard, and not fail every request
            torch.cuda.synchronize(self._device)
