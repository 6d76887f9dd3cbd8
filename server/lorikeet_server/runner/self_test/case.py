"""A case is a short pass around one op. This runs it on one side, with random operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorikeet_kernels.interface import Norm, Ops
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.runner.self_test.sides import Side, noise
from lorikeet_server.runner.self_test.steps import Steps, plain_steps


class Operands:
    """Random inputs for one run of an op. Both sides draw the same, in the same order."""

    def __init__(self, side: Side, ops: Ops[Any, Any, Any], read: Callable[[int, int], Tensor]) -> None:
        self.side, self.ops, self._read = side, ops, read
        self._inputs: list[object] = []  # the cpu back end reuses the memory of rows that are dropped

    def rows(
        self, width: int, residual: bool = False, change: Callable[[Tensor], Tensor] = lambda rows: rows
    ) -> Any:
        """`change` may drop columns only on the reference's side, which ignores the width."""
        dtype, number = torch.float32 if residual else self.side.dtype, len(self._inputs)
        # A callback that held `self` would keep the cpu back end's program for good.
        read, pack = self._read, self.side.backend.pack_vector
        self._inputs.append(
            self.ops.external_input(width, lambda: pack(change(read(number, width))).to(dtype))
        )
        return self._inputs[-1]

    def vector(self, values: Tensor) -> Tensor:
        return self.side.backend.pack_vector(values.cpu())

    def norm(self, spec: ModelSpec, width: int = 0) -> Norm:
        weight, bias = noise("norm", 2, width or spec.hidden_size) / 8
        shift = self.vector(bias) if spec.family.layer_norm else None
        return Norm(self.vector(1 + weight), spec.norm_epsilon, shift)


class Case(NamedTuple):
    name: str
    forward: Callable[[Operands], Any]
    steps: Callable[[Side], Steps] = plain_steps
    is_sampled: bool = False  # whether the reference computes only the sampled columns of the result

    def results(self, side: Side, dtype: torch.dtype) -> dict[str, Tensor]:
        """The rows of each step, for inputs that are rounded to `dtype`."""

        def read(number: int, width: int) -> Tensor:
            count = sum(len(chunk.tokens) for chunk in chunks)
            return noise((number, count), count, width).to(dtype)

        run = side.backend.compile(lambda ops: self.forward(Operands(side, ops, read)), step_tokens=None)
        results = {}
        for step, chunks in self.steps(side).items():
            results[step] = run(chunks).to("cpu", torch.float32, copy=True)
        return results
