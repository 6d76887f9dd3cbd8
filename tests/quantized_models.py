"""transformers with PEFT as the judge of a model whose base weights are quantised."""

import torch
from transformers.pytorch_utils import Conv1D

from lorikeet_kernels.quantized import quantize, rotate
from tests.server.rig import FLOAT32_TOLERANCE
from tests.tiny_models import Judge

# Every projection's inputs fill two groups or more, also on each of two shards.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "stored_as": torch.float16}
ROUNDING_TOLERANCE = 0.1  # in a logprob, for inputs that are rounded to 8 bits in another way


class QuantizedJudge(Judge):
    """The base's products are replaced, so that adapters still get exact inputs and DoRA the original norms.

    `runs` are the numbers of inputs that share a step of 8-bit rounding, in the blocks and in the head: 0 for
    a whole row, and None for no rounding. With `bits`, the weights are first rounded as --quantize does it.
    """

    def __init__(self, base, adapter=None, bits=None, runs=(None, None)):
        super().__init__(base, adapter)
        for name, module in self._model.named_modules():
            if isinstance(module, (torch.nn.Linear, Conv1D)) and ".lora_" not in name:
                head = "lm_head" in name
                module.forward = _product(module, bits and (8 if head else bits), runs[head])


def _product(module, bits, run):
    weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    if bits:
        weight = quantize(weight, bits).floats()

    def forward(x):
        x = torch.nn.functional.pad(x, (0, weight.shape[1] - x.shape[-1]))
        x = rotate(x) if bits else x
        if run is not None:
            runs = x.unflatten(-1, (-1, run or x.shape[-1]))
            steps = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            x = ((runs / steps).round() * steps).flatten(-2)
        return torch.nn.functional.linear(x, weight, module.bias)

    return forward


def assert_like_the_judge(answers, judges, base_judge):
    """An input that lies halfway between two levels may round either way, and then all after it differs a bit.

    So most answers are to be exact, and all of them far closer to their own judge than to the bare base.
    """
    distances = [answer.distance(judge) for answer, judge in zip(answers, judges, strict=True)]
    for judge in set(judges):
        own = [distance for distance, each in zip(distances, judges, strict=True) if each is judge]
        assert min(own) < FLOAT32_TOLERANCE, distances
    assert max(distances) < ROUNDING_TOLERANCE, distances
    for answer, judge in zip(answers, judges, strict=True):
        assert judge is base_judge or answer.distance(base_judge) > 5 * ROUNDING_TOLERANCE
