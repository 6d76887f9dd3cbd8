"""transformers with PEFT as the judge of a model whose base weights are quantised."""

import re
from collections import defaultdict
from functools import partial

import torch
from transformers.pytorch_utils import Conv1D

from lorikeet_kernels.quantized import importance_of, quantize_parts
from lorikeet_server.startup.calibration import calibration_prompts
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.support.tiny_models import Judge, prompt

# Every projection's inputs fill whole groups, also on each of two shards.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "stored_as": torch.float16}


class QuantizedJudge(Judge):
    """The base's products are replaced, so that adapters still get exact inputs and DoRA the original norms.

    With `bits`, the weights are first rounded as --quantize does it. `runs` are the numbers of inputs that
    share a step of 8-bit rounding, in the blocks and in the head: 0 for a whole row, None for no rounding.
    `orders` has, by their number, the order in which inputs make up runs. Only a Llama can have `shards`.
    """

    def __init__(self, base, adapter=None, bits=None, runs=(None, None), orders=None, shards=1):
        super().__init__(base, adapter)
        samples = _calibration_inputs(Judge(base)._model) if bits == 4 else {}
        for name, modules in _projections(self._model).items():
            if name.endswith(".experts"):
                modules[0].forward = _experts_forward(modules[0], bits, runs[0], samples.get(name))
                continue
            head, summed = name.endswith("lm_head"), name.endswith(("o_proj", "down_proj"))
            weights = [
                each.weight.data.T if isinstance(each, Conv1D) else each.weight.data for each in modules
            ]
            slices = zip(*(weight.chunk(shards, dim=int(summed)) for weight in weights), strict=True)
            inputs = (
                samples[name].chunk(shards, dim=1) if summed and samples else [samples.get(name)] * shards
            )
            held = [
                _held(parts, bits and (8 if head else bits), orders or {}, x)
                for parts, x in zip(slices, inputs, strict=True)
            ]
            for module, *own in zip(modules, *held, strict=True):
                module.forward = partial(_product, own, module.bias, summed, runs[head])


def _projections(model):
    """The linear layers that read one input, under one of their names in the base model."""
    projections = defaultdict(list)
    for name, module in model.named_modules():
        is_linear = isinstance(module, (torch.nn.Linear, Conv1D)) and not re.search(
            r"\.lora_|expert_gate", name
        )
        if is_linear or type(module).__name__.endswith("MoeExperts"):
            name = name.removeprefix("base_model.model.").replace(".base_layer", "")
            name = re.sub(r"\.[kv]_proj", ".q_proj", name)
            projections[name.replace(".gate_proj", ".up_proj")].append(module)
    return projections


def _calibration_inputs(model):
    """The rows that each projection reads in transformers, for the prompts that --quantize int4 measures."""
    inputs = {}
    for name, (module, *_) in _projections(model).items():
        module.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0].flatten(0, -2)}))
    with torch.no_grad():
        model(
            torch.tensor(calibration_prompts(model.config.vocab_size, model.config.max_position_embeddings))
        )
    return inputs


def _experts_forward(module, bits, run, samples):
    """All of a layer's experts are quantised together. PEFT adds its update to the module's parameters."""
    inputs = {"gate_up_proj": samples, "down_proj": None}
    bases = {name: getattr(module, name).data.clone() for name in inputs}
    held = {name: _held([base.flatten(0, 1)], bits, {}, inputs[name])[0] for name, base in bases.items()}

    def product(name, expert, x):
        (arrange, weight), base = held[name], bases[name]
        update = getattr(module, name)[expert] - base[expert]
        return _product([(arrange, weight.chunk(len(base))[expert])], None, False, run, x) + x @ update.T

    def forward(rows, chosen, weights):
        out = torch.zeros_like(rows)
        for expert in chosen.unique():
            own, turns = torch.where(chosen == expert)
            gate, up = product("gate_up_proj", expert, rows[own]).chunk(2, dim=1)
            out[own] += weights[own, turns, None] * product("down_proj", expert, module.act_fn(gate) * up)
        return out

    return forward


def _held(parts, bits, orders, samples):
    """For each part of one shard's projection: how its inputs are arranged, and the floats that meet them."""
    if bits:
        return [
            (each.arrange, each.floats())
            for each in quantize_parts(parts, bits, None if samples is None else importance_of(samples))
        ]
    order = orders.get(parts[0].shape[1], slice(None))
    return [(lambda x: x[:, order], part[:, order]) for part in parts]


def _product(slices, bias, summed, run, x):
    rows, results = x.flatten(0, -2), []
    inputs = rows.chunk(len(slices), dim=1) if summed else [rows] * len(slices)
    for (arrange, weight), own in zip(slices, inputs, strict=True):
        values = arrange(own)
        if run is not None:
            runs = values.unflatten(1, (-1, run or values.shape[1]))
            steps = runs.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
            values = ((runs / steps).round() * steps).flatten(1)
        results.append(values @ weight.T)
    y = sum(results) if summed else torch.cat(results, dim=1)
    return (y if bias is None else y + bias).view(*x.shape[:-1], -1)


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
