"""Adapters for mixtures of experts, and a check of a mixed batch."""

from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.support.tiny_models import Judge, prompt, write_adapter

FUSED = ["experts.gate_up_proj", "experts.down_proj"]


def write_full_adapter(folder, base, family, **options):
    """LoRA on attention, routers and all experts. For some families, PEFT takes `all-linear` to mean that."""
    if family in ("phimoe", "gpt_oss"):
        targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
        options = targets | {"target_parameters": [*FUSED, "router.weight"]} | options
    return write_adapter(folder, base, **({"lora_alpha": 16} | options))


def assert_serves(shard, adapter, judge, base):
    adapted, plain = shard.generate([Request(prompt(13), adapter), Request(prompt(4))], 2, chunk=11)
    without = Judge(base)
    assert adapted.distance(judge) < FLOAT32_TOLERANCE
    assert adapted.distance(without) > CLEARLY_WRONG
    assert plain.distance(without) < FLOAT32_TOLERANCE
