"""All that the forward pass needs to know of a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from lorikeet_server.checkpoint.quantization.config import QuantizationConfig
from lorikeet_server.model.families import Family
from lorikeet_server.model.rotary import RotarySpec
from lorikeet_server.model.weight_names import WeightNames


@dataclass(frozen=True)
class AttentionSpec:
    scale: float
    window: int | None  # the keys that a token sees, its own included
    rotary: RotarySpec | None


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    family: Family
    vocab_size: int
    hidden_size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int
    attentions: tuple[AttentionSpec, ...]  # one for each block
    norms: tuple[str, ...]  # those of a block; see WeightNames
    norm_epsilon: float
    activation: Literal["silu", "gelu"]
    score_cap: float | None
    logit_cap: float | None
    context_length: int
    tied_head: bool
    biased_parts: frozenset[str]
    end_ids: frozenset[int]
    pad_id: int | None = None  # only classifiers heed it
    scheme: QuantizationConfig | None = None  # of a checkpoint that comes quantised

    @property
    def layers(self) -> int:
        return len(self.attentions)

    @property
    def rotaries(self) -> list[RotarySpec]:
        return list(dict.fromkeys(each.rotary for each in self.attentions if each.rotary))

    @cached_property
    def projections(self) -> tuple[tuple[str, ...], ...]:
        """A block's, in the order in which they run, and the parts of each."""
        gated = any("gate" in linear.parts for linear in self.family.weight_names[0].linears.values())
        return ("q", "k", "v"), ("o",), ("gate", "up") if gated else ("up",), ("down",)

    def site_of(self, layer: int | None, part: str) -> tuple[int, int]:
        """The number by which the back end knows a part's projection, and the part's index in it."""
        if layer is None:
            return self.layers * len(self.projections) + ("head", "embedding").index(part), 0
        number = next(number for number, parts in enumerate(self.projections) if part in parts)
        return layer * len(self.projections) + number, self.projections[number].index(part)

    def norm_site(self, layer: int | None, role: str) -> int:
        """They come last, so that the table of an adapter without norms stays short."""
        final = self.site_of(None, "embedding")[0] + 1
        return final if layer is None else final + 1 + layer * len(self.norms) + self.norms.index(role)

    def norm_width(self, role: str) -> int:
        return self.head_size if role in ("q", "k") else self.hidden_size

    def shape(self, part: str) -> tuple[int, int]:
        """The columns and inputs of one part of a block's projections."""
        hidden, inner = self.hidden_size, self.inner_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q": (queries, hidden),
            "k": (keys, hidden),
            "v": (keys, hidden),
            "o": (hidden, queries),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (hidden, inner),
        }[part]

    def fused_shape(self, parts: tuple[str, ...]) -> tuple[int, int]:
        return sum(self.shape(part)[0] for part in parts), self.shape(parts[0])[1]

    def tensors(self, naming: WeightNames) -> Iterator[tuple[str, tuple[int, ...]]]:
        """A checkpoint's names and shapes. The embedding and the head come first; a tied one lacks one."""

        def norm(module: str, width: int) -> Iterator[tuple[str, tuple[int, ...]]]:
            yield f"{module}.weight", (width,)
            if self.family.layer_norm:
                yield f"{module}.bias", (width,)

        head = naming.after_blocks(self.layers, naming.head)
        for table in (naming.embedding, head):
            yield f"{table}.weight", (self.vocab_size, self.hidden_size)
        if "head" in self.biased_parts:
            yield f"{head}.bias", (self.vocab_size,)
        if naming.positions:
            yield f"{naming.positions}.weight", (self.context_length, self.hidden_size)
        yield from norm(naming.after_blocks(self.layers, naming.final_norm), self.hidden_size)
        for layer in range(self.layers):
            for role in self.norms:
                yield from norm(naming.in_block(layer, naming.norms[role]), self.norm_width(role))
            for module, linear in naming.linears.items():
                name, shape = naming.in_block(layer, module), self.fused_shape(linear.parts)
                yield f"{name}.weight", shape[::-1] if naming.transposed else shape
                if linear.parts[0] in self.biased_parts:
                    yield f"{name}.bias", shape[:1]

    @property
    def parameters(self) -> int:
        stored = sum(math.prod(shape) for _, shape in self.tensors(self.family.weight_names[0]))
        return stored - self.tied_head * self.vocab_size * self.hidden_size

    @property
    def block_parameters(self) -> int:
        return sum(math.prod(self.fused_shape(parts)) for parts in self.projections)
