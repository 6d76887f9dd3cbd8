"""PEFT must not pass for the judge of an adapter that it loads only in part."""

import pytest
import torch

from lorikeet.commands.verify.peft_side import ObstacleError, judge
from tests.support.tiny_models import TINY, edit_json, edit_tensors, write_adapter, write_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LAYER = "base_model.model.model.layers.0.self_attn"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (
            lambda at: edit_tensors(at / WEIGHTS, {f"{LAYER}.q_proj.lora_A.weight": torch.ones(4, 32)}),
            "drops 1",
        ),
        (lambda at: edit_tensors(at / WEIGHTS, {f"{LAYER}.o_proj.lora_A.weight": None}), "only a part"),
        (lambda at: edit_json(at / CONFIG, from_the_future=True), "only a part"),
        (lambda at: edit_json(at / CONFIG, without=["peft_type"]), "can't load"),
    ],
)
def test_what_peft_leaves_out_is_an_obstacle(tmp_path, damage, reason):
    base = write_model(tmp_path / "base")
    damage(write_adapter(tmp_path / "adapter", base))
    with pytest.raises(ObstacleError, match=reason):
        judge(str(base), str(tmp_path / "adapter"), TINY["vocab_size"], [])
