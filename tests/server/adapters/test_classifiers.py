"""Adapters for SEQ_CLS and FEATURE_EXTRACTION, against the models that transformers has for those tasks."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel

from lorikeet_proto.shard_pb2 import Blend
from lorikeet_router.engine.interface import Job
from lorikeet_server.errors import RefusalError
from tests.support.local_engine import ref, together
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Shard
from tests.support.tiny_models import (
    Judge,
    class_logits,
    edit_json,
    edit_tensors,
    load_classifier,
    prompt,
    train_at_random,
    write_classifier,
    write_model,
)

CONFIG, WEIGHTS, SCORE = "adapter_config.json", "adapter_model.safetensors", "base_model.model.score"
TOKENS = prompt(12)


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("classifier"), llama)


@pytest.fixture
def classifier(original, tmp_path):
    return shutil.copytree(original, tmp_path / "classifier")


def pool(shard, folder, tokens=TOKENS, pooling="classify"):
    (vector,), _ = together(shard, (Job(tuple(tokens), 1, adapter=folder and ref(shard, folder)), pooling))
    return vector


def distance(vector, expected):
    assert len(vector) == len(expected)
    return (torch.tensor(vector) - expected).abs().max()


def test_classifiers_share_a_step_with_a_generator(llama, original, tmp_path, kernels):
    shard, other = Shard(llama, kernels), write_classifier(tmp_path, llama, labels=1, seed=1, use_dora=True)
    jobs = [(Job(tuple(TOKENS), 1, adapter=ref(shard, each)), "classify") for each in (original, other)]
    (first, second, (_, tokens)), steps = together(shard, *jobs, Job(tuple(TOKENS), 5))
    assert max(len(step.work) for step in steps) == 3
    assert distance(first, class_logits(llama, original, TOKENS)) < FLOAT32_TOLERANCE
    assert distance(second, class_logits(llama, other, TOKENS, labels=1)) < FLOAT32_TOLERANCE
    assert [each.id for each in tokens] == Judge(llama).generate(TOKENS, 5)[0]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["phi3", "phi", "gpt2", "gemma2"])
def test_the_last_token_that_is_not_padding_is_classified(tmp_path, family):
    base = write_model(tmp_path / "base", family, pad_token_id=7)
    shard, folder = Shard(base, prefill_tokens=5), write_classifier(tmp_path / "classifier", base)
    for tokens in ([7, *TOKENS, 7, 7, 7, 7], [7, 7, 7]):
        assert distance(pool(shard, folder, tokens), class_logits(base, folder, tokens)) < FLOAT32_TOLERANCE


def test_a_config_beside_it_names_the_labels_and_the_padding(shard, llama, classifier):
    assert shard.loader.check(classifier).labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    before, config = pool(shard, classifier), classifier / "config.json"
    config.write_text(json.dumps({"id2label": {"2": "c", "0": "a", "1": "b"}, "pad_token_id": TOKENS[-1]}))
    assert shard.loader.check(classifier).labels == ["a", "b", "c"]
    expected = class_logits(llama, classifier, TOKENS, pad_token_id=TOKENS[-1])
    assert distance(pool(shard, classifier), expected) < FLOAT32_TOLERANCE
    assert distance(before, expected) > CLEARLY_WRONG
    edit_json(config, id2label={"0": "a", "1": "b"})
    with pytest.raises(RefusalError, match="id2label"):
        shard.loader.check(classifier)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_token_needs_no_row_in_a_head_that_it_lacks(shard, llama, tmp_path):
    model = load_classifier(llama)
    model.resize_token_embeddings(97, mean_resizing=False)
    model = train_at_random(get_peft_model(model, LoraConfig(task_type="SEQ_CLS")))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    expected = model(input_ids=torch.tensor([[3, 96, 4]])).logits[0]
    assert distance(pool(shard, tmp_path, [3, 96, 4]), expected) < FLOAT32_TOLERANCE


def test_lora_and_a_bias_on_a_saved_head(shard, llama, tmp_path):
    model = load_classifier(llama)
    model.score = torch.nn.Linear(32, 3)
    options = LoraConfig(target_modules=["q_proj", "score"], lora_alpha=24, bias="lora_only")
    model = train_at_random(get_peft_model(model, options))
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / CONFIG, task_type="SEQ_CLS")
    with pytest.raises(RefusalError, match=r"score\.weight` is missing"):  # it was random in training
        shard.loader.check(tmp_path)
    edit_tensors(tmp_path / WEIGHTS, {f"{SCORE}.base_layer.weight": model.score.base_layer.weight.data})
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0]
    assert distance(pool(shard, tmp_path), expected) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("fields", "tensors", "reason"),
    [
        ({"task_type": "TOKEN_CLS"}, {}, "TOKEN_CLS"),
        ({"task_type": None}, {}, "isn't SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens"),
        ({"modules_to_save": None}, {f"{SCORE}.weight": None}, "is missing"),
        ({}, {f"{SCORE}.weight": torch.ones(3, 31)}, "shape"),
        ({}, {f"{SCORE}.weight": torch.ones(0, 32)}, "shape"),
        ({}, {f"{SCORE}.bias": torch.ones(1)}, "shape"),
        ({}, {f"{SCORE}.weight": torch.full((3, 32), torch.nan)}, "NaN"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(96, 32)}, "no place"),
    ],
)
def test_what_cannot_be_exact_is_refused(shard, classifier, fields, tensors, reason):
    edit_json(classifier / CONFIG, **fields)
    edit_tensors(classifier / WEIGHTS, tensors)
    with pytest.raises(RefusalError, match=reason):
        shard.loader.check(classifier)


def test_a_classifier_neither_generates_nor_blends_and_nothing_else_classifies(shard, original, folder):
    (error,), _ = together(shard, Job((1, 2), 3, adapter=ref(shard, original)))
    assert "generates nothing" in str(error)
    assert all("SEQ_CLS" in str(pool(shard, each)) for each in (None, folder))
    blend = Blend(folders=[str(folder), str(original)], weights=[1, 1], strategy="cat")
    with pytest.raises(RefusalError, match="classification head"):
        shard.loader.check(folder, blend)


def test_an_adapter_for_features_gives_the_states_of_the_model_without_a_head(shard, llama, tmp_path):
    options = LoraConfig(
        task_type="FEATURE_EXTRACTION", target_modules="all-linear", modules_to_save=["embed_tokens"]
    )
    train_at_random(get_peft_model(AutoModel.from_pretrained(llama), options)).save_pretrained(tmp_path)
    judge = PeftModel.from_pretrained(AutoModel.from_pretrained(llama), tmp_path)
    expected = judge(input_ids=torch.tensor([TOKENS])).last_hidden_state[0].mean(0)
    assert distance(pool(shard, tmp_path, pooling="mean"), expected) < FLOAT32_TOLERANCE
    assert distance(pool(shard, None, pooling="mean"), expected) > CLEARLY_WRONG
