"""The cases of the ops that treat each row on its own and read no projection."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lorikeet_kernels.interface import Activation, DiskTable
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weights import Weights
from lorikeet_server.runner.self_test.case import Case, Operands
from lorikeet_server.runner.self_test.sides import noise
from lorikeet_server.runner.self_test.steps import FEW_TOKENS, first_token_steps


def row_cases(spec: ModelSpec, weights: Weights) -> Iterator[Case]:
    hidden = spec.hidden_size
    for width in sorted({norm.width for norm in spec.norms.values()}):
        yield Case("normalize", partial(_normalize, spec, width))
    yield Case("the element-wise ops", partial(_element_wise, hidden))
    for table, width in (weights.positions, hidden), (weights.query_scales, 1):
        if table is not None:
            yield Case("the table of positions", partial(_embed_positions, width))
    if spec.input_table_width:
        yield Case("the table of per-layer inputs", partial(_look_up, hidden), first_token_steps)


def _normalize(spec: ModelSpec, width: int, given: Operands) -> Any:
    """A norm of another width than the residual stream's takes groups, such as heads."""
    x = given.rows(width, residual=True) if width == spec.hidden_size else given.rows(3 * width)
    return given.ops.normalize(x, given.norm(spec, width))


def _element_wise(width: int, given: Operands) -> Any:
    ops, x, y = given.ops, given.rows(width), given.rows(width + 1)
    x = ops.multiply(ops.scale(x, 0.5), ops.columns(y, 0, 1), Activation("sigmoid"))
    return ops.add(ops.multiply(x, given.rows(width), Activation("silu")), ops.columns(y, 1))


def _embed_positions(width: int, given: Operands) -> Any:
    return given.ops.embed_positions(given.side.backend.pack(noise("positions", FEW_TOKENS, width)))


def _look_up(width: int, given: Operands) -> Any:
    values = noise("table", FEW_TOKENS, width)
    table = DiskTable(FEW_TOKENS, width, lambda rows: values[list(rows)])
    return given.ops.look_up(table)
