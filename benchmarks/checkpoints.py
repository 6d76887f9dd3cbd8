"""The files that a workload needs: its base model and random adapters, made once and then reused."""

import itertools
import json
import math
import shutil
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, list_repo_files
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tqdm import tqdm

from benchmarks.workloads import Config, ModelFiles, Workload, adapter_names

Shapes = dict[str, tuple[int, ...]]

DEFAULT_WORK_DIR = Path(__file__).resolve().parents[1] / "build" / "benchmarks"
MODEL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "model*.safetensors*"]
LORA_RANK = 16
WEIGHT_DEVIATION = 0.02
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]

PHI_3_MINI: Config = {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 32064,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "sliding_window": 2047,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "pad_token_id": SPECIAL_TOKENS.index("<unk>"),
    "bos_token_id": SPECIAL_TOKENS.index("<s>"),
    "eos_token_id": SPECIAL_TOKENS.index("</s>"),
}
PHI_3_TOY: Config = PHI_3_MINI | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}
# Small enough that thousands of its adapters fit in memory, and large enough that arithmetic sets its speed.
PHI_3_LITTLE: Config = PHI_3_TOY | {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "vocab_size": 8192,
}
RANDOM_MODELS = {"phi-3-mini": PHI_3_MINI, "phi-3-little": PHI_3_LITTLE, "phi-3-toy": PHI_3_TOY}


def prepare_files(workload: Workload, work_dir: Path, ranks: Sequence[int] = (LORA_RANK,)) -> ModelFiles:
    """The adapters take the ranks in turn."""
    home = work_dir / workload.model.rpartition("/")[2]
    if workload.model in RANDOM_MODELS:
        model = home / "model"
        if not model.exists():
            with new_folder(model) as folder:
                write_random_phi3(RANDOM_MODELS[workload.model], folder)
    else:
        model = download_model(workload.model)

    config = json.loads((model / "config.json").read_text())
    root = home / f"rank-{'-'.join(map(str, ranks))}"
    missing = [
        (n, name) for n, name in enumerate(adapter_names(workload.adapters)) if not (root / name).exists()
    ]
    for number, name in tqdm(missing, desc="writing adapters", leave=False, disable=None):
        with new_folder(root / name) as folder:
            write_random_adapter(config, number, folder, ranks[number % len(ranks)])
    return ModelFiles(model, root, config)


def download_model(repo: str) -> Path:
    """The model's folder in the hub's cache. Files are fetched by name: some mirrors list no commits."""
    names = [name for name in list_repo_files(repo) if any(fnmatch(name, each) for each in MODEL_FILES)]
    paths = [hf_hub_download(repo, name) for name in names]
    return Path(paths[0]).parent


def model_config(model: str) -> Config:
    return RANDOM_MODELS.get(model) or json.loads(Path(hf_hub_download(model, "config.json")).read_text())


def linear_shapes(config: Config) -> Shapes:
    """[out, in] of each linear layer of one Llama or Phi-3 block."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    if config["model_type"] == "phi3":
        widths = {"self_attn.qkv_proj": hidden + 2 * kv, "mlp.gate_up_proj": 2 * inner}
    else:
        widths = {"self_attn.q_proj": hidden, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        widths |= {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    shapes: Shapes = {name: (width, hidden) for name, width in widths.items()}
    return shapes | {"self_attn.o_proj": (hidden, hidden), "mlp.down_proj": (hidden, inner)}


def write_random_adapter(config: Config, seed: int, folder: Path, rank: int = LORA_RANK) -> None:
    """PEFT's format. B is random too, where PEFT would start it at zero, so no work can be skipped."""
    generator = torch.Generator().manual_seed(seed)
    shapes = linear_shapes(config)
    tensors = {}
    for block, (name, (outputs, inputs)) in itertools.product(
        range(config["num_hidden_layers"]), shapes.items()
    ):
        prefix = f"base_model.model.model.layers.{block}.{name}"
        tensors[f"{prefix}.lora_A.weight"] = _random_weights((rank, inputs), generator)
        tensors[f"{prefix}.lora_B.weight"] = _random_weights((outputs, rank), generator)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    adapter_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [name.rpartition(".")[2] for name in shapes],
    }
    _write_json(adapter_config, folder / "adapter_config.json")


def write_random_phi3(config: Config, folder: Path) -> None:
    """One file for each block, so that only one block is in memory at a time."""
    shards = _shard_shapes(config)
    sizes = [math.prod(shape) for shapes in shards for shape in shapes.values()]
    generator = torch.Generator().manual_seed(0)
    # Drawing billions of numbers takes minutes, so each matrix is a window at a random place in one pool.
    offsets = 2**20
    pool = _random_weights((max(sizes) + offsets,), generator)

    def weight(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:  # A norm's scale.
            return torch.ones(shape, dtype=torch.bfloat16)
        start = int(torch.randint(offsets, (), generator=generator))
        return pool[start : start + math.prod(shape)].view(shape).clone()

    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(
        tqdm(shards, desc="writing the checkpoint", leave=False, disable=None), start=1
    ):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: weight(shape) for name, shape in shapes.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, file)
    index = {"metadata": {"total_size": sum(sizes) * pool.element_size()}, "weight_map": weight_map}
    _write_json(index, folder / "model.safetensors.index.json")
    _write_json(config, folder / "config.json")
    _write_tokenizer(config["vocab_size"], folder / "tokenizer.json")


def _shard_shapes(config: Config) -> list[Shapes]:
    norm, table = (config["hidden_size"],), (config["vocab_size"], config["hidden_size"])
    block = linear_shapes(config) | {"input_layernorm": norm, "post_attention_layernorm": norm}
    blocks = [
        {f"model.layers.{index}.{name}.weight": shape for name, shape in block.items()}
        for index in range(config["num_hidden_layers"])
    ]
    return [
        {"model.embed_tokens.weight": table},
        *blocks,
        {"model.norm.weight": norm, "lm_head.weight": table},
    ]


def _write_tokenizer(vocab_size: int, path: Path) -> None:
    """Byte-level BPE padded with "aa", "ab", ..., so that the server has text to stream for every id."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(spellings, vocab_size - len(tokens)))
    vocab = {token: index for index, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(path), pretty=False)


def _random_weights(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.empty(shape).normal_(std=WEIGHT_DEVIATION, generator=generator).bfloat16()


def _write_json(content: Config, path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """The folder gets its name only when it is complete, so an interrupted run leaves nothing to reuse."""
    partial = path.with_name(path.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(path)
