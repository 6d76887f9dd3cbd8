"""The shortcuts that the tests give Triton's interpreter change no result."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


def outcome(operator, tensor, other):
    try:
        result = operator(tensor, other)
    except Exception as error:
        return type(error)
    data = result.handle.data
    return result.type, result.shape, result.handle.dtype, data.dtype, data.shape, data.tobytes()


@triton.jit
def call_with_operands(source, check: tl.constexpr):
    row = tl.load(source + tl.arange(0, 4))
    column, scalar = row[:, None], tl.load(source)
    integers = row.to(tl.int32), column.to(tl.int64), row.to(tl.uint8), scalar.to(tl.int32)
    check(
        *integers, row, column.to(tl.float16), row.to(tl.bfloat16), row > 9, scalar > 9, source + integers[0]
    )


@pytest.mark.filterwarnings("ignore")
def test_each_operator_on_each_pair_of_types_gives_tritons_own_result_or_error():
    from tests.support.fast_interpreter import OPERATORS

    def check(*tensors):
        for name, tensor, other in itertools.product(OPERATORS, tensors, [*tensors, 3, -2, 0.5, True]):
            operator = getattr(tl.tensor, name)
            expected = outcome(operator.__wrapped__, tensor, other)
            assert outcome(operator, tensor, other) == expected, (name, tensor.type, other)
        checked.append(len(tensors))

    checked = []
    for values in ([1.0, 1, 1, 1], [27.5, -3, 0.25, 100]):  # the second launch uses what the first has traced
        call_with_operands[(1,)](torch.tensor(values), check)
    assert checked == [10, 10]
