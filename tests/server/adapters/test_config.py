"""Each field of PEFT's LoraConfig is honoured (see test_parity.py), changes nothing, or is refused."""

import dataclasses
import json
import math

import peft
import pytest

from lorikeet_server.adapters.config import CONFIG, read_lora_config
from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter

MODULE = "model.layers.0.self_attn.q_proj"
HONOURED = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "alora_invocation_tokens",
}
HARMLESS = [
    {"auto_mapping": {"base_model_class": "LlamaForCausalLM", "parent_library": "transformers"}},
    {"base_model_name_or_path": "C:\\another", "revision": "v2", "peft_version": "0.3.0"},
    {"inference_mode": False, "lora_dropout": 0.5, "task_type": None},
    {"fan_in_fan_out": True, "ensure_weight_tying": True, "qalora_group_size": 4},
    {"megatron_core": "builtins", "megatron_config": {}, "runtime_config": {"ephemeral_gpu_offload": True}},
    {"merge_weights": True, "enable_lora": None},
    {"eva_config": {"rho": 1.0}, "corda_config": {"corda_method": "kpm"}, "astra_config": {"verbose": True}},
    {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}, "lora_ga_config": {"stable_gamma": 4}},
    {"velora_config": {"num_groups": 4}},
    {"monteclora_config": {"num_samples": 2}},
    *({"init_lora_weights": name} for name in (False, "gaussian", "eva", "orthogonal", "mica", "nora")),
]
REFUSED = [
    ("peft_type", "ADALORA"),
    ("task_type", "TOKEN_CLS"),
    ("bias", "some"),
    ("use_dora", "yes"),
    ("use_qalora", True),
    ("modules_to_save", "lm_head"),
    ("trainable_token_indices", [-1]),
    ("target_parameters", "mlp.up_proj.weight"),
    ("lora_B_layout", "other"),
    ("layer_replication", [[0, 2], [0, 2]]),
    ("alora_invocation_tokens", "<start>"),
    # PEFT fills an empty one of these with defaults, and turns the method on.
    *((name, value) for name in ("use_bdlora", "arrow_config", "kasa_config") for value in ({}, {"a": 1})),
    *(
        ("init_lora_weights", name)
        for name in ("pissa", "pissa_niter_4", "olora", "OLoRA", "corda", "astra", "loftq", "lora_ga")
    ),
    *((name, True) for name in ("use_mora", "use_moslora", "lora_use_mixer")),
    ("lora_nums", 4),
    ("r", 0),
    ("r", 2.5),
    ("r", None),
    ("lora_alpha", None),
    ("lora_alpha", math.inf),
    ("lora_alpha", "large"),
    ("use_rslora", "false"),  # true, to PEFT
    ("rank_pattern", {"q_proj": -1}),
    ("alpha_pattern", ["q_proj"]),
    ("target_modules", 7),
    ("layers_to_transform", "all"),
]


def test_every_field_of_peft_has_been_considered():
    considered = HONOURED | {name for fields in HARMLESS for name in fields} | {name for name, _ in REFUSED}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - considered == set()


def assert_served_as_peft_does(shard, base, adapter):
    adapted, plain = shard.generate([Request(prompt(9), adapter), Request(prompt(9))], 1)
    judge = Judge(base, adapter)
    assert adapted.distance(judge) < FLOAT32_TOLERANCE
    assert plain.distance(judge) > CLEARLY_WRONG


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fields", HARMLESS, ids=str)
def test_a_harmless_field_changes_nothing_in_peft(shard, llama, folder, fields):
    edit_json(folder / CONFIG, **fields)
    assert_served_as_peft_does(shard, llama, folder)


@pytest.mark.parametrize(
    "options", [{"velora_config": {"num_groups": 4}}, {"monteclora_config": {"num_samples": 2}}], ids=str
)
def test_what_a_training_method_saves_for_itself_is_passed_over(shard, llama, tmp_path, options):
    assert_served_as_peft_does(shard, llama, write_adapter(tmp_path, llama, **options))


def test_a_field_that_is_left_out_takes_pefts_default(shard, llama, tmp_path):
    write_adapter(tmp_path, llama, r=8, lora_alpha=99, target_modules=None)
    (tmp_path / CONFIG).write_text('{"peft_type": "LORA"}')
    assert_served_as_peft_does(shard, llama, tmp_path)


@pytest.mark.parametrize(("name", "value"), REFUSED, ids=str)
def test_any_other_field_is_refused_by_name(folder, name, value):
    edit_json(folder / CONFIG, **{name: value})
    with pytest.raises(RefusalError, match=f'["`]{name}["`]'):
        read_lora_config(folder)


@pytest.mark.parametrize("value", [None, False, [], {}])
def test_an_unknown_field_that_is_off_is_accepted(folder, value):
    edit_json(folder / CONFIG, a_field_of_the_future=value)
    assert read_lora_config(folder).scale(MODULE) == 2


def test_another_method_is_named_before_its_fields(tmp_path):
    (tmp_path / CONFIG).write_text('{"beta1": 0.85, "bias": "all", "peft_type": "ADALORA"}')
    with pytest.raises(RefusalError, match="ADALORA"):
        read_lora_config(tmp_path)


REFUSED_IN_CORPUS = {
    "adalora": "ADALORA",
    "adapterhub-not-peft": "neither PEFT's format",
    "block-diagonal-rank-14": "use_bdlora",
    "hand-written-no-peft-type": "neither PEFT's format",
    "ia3": "IA3",
    "kasa-changes-base": "kasa_config",
    "phi3.5-prompt-tuning": "PROMPT_TUNING",
    "trainable-tokens-only": "TRAINABLE_TOKENS",
}
MLX_SCALES = {"mlx-alpha-and-scale-with-weights": 10, "mlx-scale-20": 20}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_real_configs_are_read_as_peft_reads_them_or_refused_by_name(corpus):
    folders = [path.parent for path in corpus.glob(f"adapters/*/{CONFIG}")]
    assert {folder.name for folder in folders} > REFUSED_IN_CORPUS.keys()
    names = ["self_attn.q_proj", "self_attn.qkv_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
    for folder in folders:
        if folder.name in REFUSED_IN_CORPUS:
            with pytest.raises(RefusalError, match=REFUSED_IN_CORPUS[folder.name]):
                read_lora_config(folder)
            continue
        if folder.name in MLX_SCALES:
            assert read_lora_config(folder).scale(MODULE) == MLX_SCALES[folder.name]
            continue
        ours, theirs = read_lora_config(folder), peft.LoraConfig.from_pretrained(folder)
        assert ours.rank(MODULE) == theirs.r, folder
        assert ours.scale(MODULE) == theirs.lora_alpha / theirs.r ** (0.5 if theirs.use_rslora else 1), folder
        if json.loads((folder / CONFIG).read_text())["target_modules"] is None:
            continue
        for layer, module in ((layer, f"model.layers.{layer}.{name}") for layer in (0, 12) for name in names):
            targeted = bool(peft.tuners.tuners_utils.check_target_module_exists(theirs, module))
            assert (ours.field_that_omits(module, layer) is None) == targeted, (folder, module)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.1.dev0@ab12", peft.__version__])
def test_a_field_that_its_peft_does_not_know_is_a_note_and_is_reported_once(
    shard, llama, folder, caplog, version
):
    edit_json(folder / CONFIG, unsloth_training_method="qlora", run={"id": 7}, peft_version=version)
    shard.load(folder)
    with pytest.warns(UserWarning, match="Unexpected keyword"):
        assert_served_as_peft_does(shard, llama, folder)
    (warning,) = caplog.messages
    assert '["run", "unsloth_training_method"]' in warning


@pytest.mark.parametrize("version", ["0.23.0", "0.22.1.dev0@ab12", "1.0", "0.100.0rc1", "nightly"])
def test_an_unknown_field_of_a_newer_peft_is_refused_if_it_is_set(folder, version):
    edit_json(folder / CONFIG, peft_version=version, use_future=False, unsloth_training_method="qlora")
    assert read_lora_config(folder).ignored_fields == ("unsloth_training_method",)
    edit_json(folder / CONFIG, use_future=True)
    with pytest.raises(RefusalError, match=r'"use_future".*newer'):
        read_lora_config(folder)


def test_whole_numbers_may_be_written_as_floats_at_any_depth(folder):
    def read(number):
        lists = {"layers_to_transform": [number], "alora_invocation_tokens": [number]}
        maps = {"rank_pattern": {"q_proj": number}, "trainable_token_indices": {"lm_head": [number]}}
        edit_json(folder / CONFIG, r=number, **lists, **maps)
        return repr(read_lora_config(folder))

    assert read(4.0) == read(4)
