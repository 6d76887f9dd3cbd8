import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lorikeet_kernels.interface import Chunk

_Weights: TypeAlias = NDArray[Any]  # [out_features, in_features]: float32, or bfloat16 viewed as int16
_Stack: TypeAlias = tuple[_Weights, int]  # that many matrices, one below the other

STRIP: int
BLOCK_TOKENS: int

def variants() -> list[str]: ...
def zeros(rows: int, width: int, /) -> NDArray[np.float32]: ...
def float16_to_bfloat16(bits: NDArray[np.int16], /) -> None: ...  # in place

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1

class Finish(enum.Enum):
    store = 0
    add = 1
    gate = 2

class ActivationKind(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    cap = 3
    sigmoid = 4
    clamped = 5

class Among(enum.Enum):
    all = 0
    chosen = 1
    near = 2

class Activation:
    def __init__(self, kind: ActivationKind, limit: float, alpha: float = 1, /) -> None: ...

class Machine:
    def __init__(self, variant: str, threads: int, /) -> None: ...
    def sample(
        self, logits: NDArray[np.float32], metadata: Sequence[tuple[object, ...]], /
    ) -> list[tuple[int, float, list[int], list[float]]]: ...

class Matrix:
    @property
    def out_features(self) -> int: ...
    @property
    def in_features(self) -> int: ...

class Arena:
    def __init__(self, run_bytes: int, /) -> None: ...
    def pack(self, weights: _Weights, /) -> Matrix: ...
    def pack_mxfp4(self, dtype: Dtype, codes: NDArray[np.uint8], scales: NDArray[np.uint8], /) -> Matrix: ...
    def pack_codes(
        self,
        dtype: Dtype,
        bits: int,
        in_features: int,
        codes: NDArray[np.uint8],
        scales: NDArray[np.float32],
        zeros: NDArray[np.uint8],
        rotated: bool,
        order: Sequence[int],
        input_scales: Sequence[float],
        /,
    ) -> Matrix: ...

class Adapter:
    def __init__(self, size_bytes: int, /) -> None: ...
    def set(
        self,
        site: int,
        terms: Sequence[tuple[_Weights, float, Sequence[tuple[int, _Weights]], Sequence[float]]],
        vectors: Sequence[tuple[int, Sequence[float], Sequence[float]]],
        /,
    ) -> None: ...
    def set_experts(
        self,
        site: int,
        terms: Sequence[
            tuple[_Stack, float, Sequence[tuple[int, _Stack]], Sequence[int], Sequence[Sequence[float]]]
        ],
        /,
    ) -> None: ...
    @property
    def bytes(self) -> int: ...

class KvCache:
    def __init__(
        self, dtype: Dtype, blocks: int, layers: int, heads: int, head_size: int, quantized: bool, /
    ) -> None: ...
    @property
    def bytes(self) -> int: ...

class State:
    def __init__(self, slots: NDArray[np.float32], /) -> None: ...

class Norm:
    def __init__(
        self, weight: Sequence[float], epsilon: float, bias: Sequence[float], site: int, /
    ) -> None: ...

class Projection:
    def __init__(
        self, site: int, weights: Sequence[Matrix], biases: Sequence[Sequence[float]], /
    ) -> None: ...

class Routing:
    def __init__(self, top_k: int, among: Among, margin: float, scales: Sequence[float], /) -> None: ...

class Experts:
    def __init__(
        self, routing: Routing, up: Projection, down: Projection, activation: Activation, /
    ) -> None: ...

class Program:
    def __init__(self, machine: Machine, /) -> None: ...
    def add_buffer(self, width: int, outputs_only: bool, /) -> int: ...
    def embed(self, table: Matrix, scale: float, site: int, out: int, /) -> None: ...
    def embed_positions(self, table: Matrix, out: int, /) -> None: ...
    def normalize(self, x: int, norm: Norm, /) -> None: ...
    def rotary_angles(
        self, frequencies: NDArray[np.float32], switch: int, magnitude: float, out: int, /
    ) -> None: ...
    def linear(
        self,
        x: int,
        norm: Norm | None,
        projection: Projection,
        activation: Activation,
        finish: Finish,
        outs: Sequence[int],
        /,
    ) -> None: ...
    def attention(
        self,
        q: int,
        kv: tuple[int, int] | None,
        angles: int | None,
        cache: KvCache,
        layer: int,
        scale: float,
        window: int,
        cap: float,
        sinks: Sequence[float],
        out: int,
        /,
    ) -> None: ...
    def mix_experts(self, x: int, norm: Norm, logits: int, experts: Experts, out: int, /) -> None: ...
    def convolve(
        self,
        x: int,
        state: State,
        weight: Sequence[Sequence[float]],
        bias: Sequence[float],
        silu: bool,
        out: int,
        /,
    ) -> None: ...
    def delta_rule(
        self, inputs: Sequence[int], state: State, rate: Sequence[float], bias: Sequence[float], out: int, /
    ) -> None: ...
    def keep_outputs(self, x: int, out: int, /) -> None: ...
    def add(self, x: int, out: int, /) -> None: ...
    def copy(self, x: int, first: int, factor: float, out: int, /) -> None: ...
    def multiply(self, x: int, gate: int, activation: Activation, /) -> None: ...
    def hand_over(self, buffer: int, change: Callable[[NDArray[np.float32]], object], /) -> None: ...
    def run(self, chunks: Sequence[Chunk], result: int, /) -> NDArray[np.float32]: ...
