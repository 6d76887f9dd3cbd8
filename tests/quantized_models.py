"""transformers with PEFT as the judge of a model whose base weights are quantised."""

import torch
from transformers.pytorch_utils import Conv1D

from lorikeet_kernels.quantized import quantize, rotate
from tests.server.rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.tiny_models import Judge, prompt

# Every projection's inputs fill whole groups, also on each of two shards.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "stored_as": torch.float16}


class QuantizedJudge(Judge):
    """The base's products are replaced, so that adapters still get exact inputs and DoRA the original norms.

    With `bits`, the weights are first rounded as --quantize does it. `runs` are the numbers of inputs that
    share a step of 8-bit rounding, in the blocks and in the head: 0 for a whole row, None for no rounding.
    `orders` has, by their number, the order in which inputs make up runs.
    """

    def __init__(self, base, adapter=None, bits=None, runs=(None, None), orders=None):
        super().__init__(base, adapter)
        for name, module in self._model.named_modules():
            if isinstance(module, (torch.nn.Linear, Conv1D)) and ".lora_" not in name:
                head = "lm_head" in name
                module.forward = _product(module, bits and (8 if head else bits), runs[head], orders or {})


def _product(module, bits, run, orders):
    weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    order = orders.get(weight.shape[1], slice(None))
    weight = quantize(weight, bits).floats() if bits else weight[:, order]

    def forward(x):
        x = torch.nn.functional.pad(x[..., order], (0, weight.shape[1] - x.shape[-1]))
        x = rotate(x) if bits else x
        if run is not None:
            runs = x.unflatten(-1, (-1, run or x.shape[-1]))
            steps = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            x = ((runs / steps).round() * steps).flatten(-2)
        return torch.nn.functional.linear(x, weight, module.bias)

    return forward


def assert_matches(shard, judges):
    """Runs one batch with short requests for each adapter. `judges` is by adapter, and None's is the base.

    In about one request of fifty, an input lies halfway between two levels and rounds the other way, which
    shifts all that follows. So two of each adapter's four answers must match within float32's tolerance.
    """
    adapters = [*judges] * 4
    answers = shard.generate([Request(prompt(2, seed), each) for seed, each in enumerate(adapters)], 2)
    for index, (adapter, judge) in enumerate(judges.items()):
        own = answers[index :: len(judges)]
        distances = sorted(answer.distance(judge) for answer in own)
        assert distances[1] < FLOAT32_TOLERANCE, (adapter, distances)
        assert adapter is None or own[0].distance(judges[None]) > CLEARLY_WRONG
