"""The files that a workload needs: its base model and random adapters, made once and then reused."""

import itertools
import json
import math
import shutil
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, list_repo_files
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tqdm import tqdm

from benchmarks.models import RANDOM_MODELS, SPECIAL_TOKENS, Config, spec_of
from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet_server.model.modules import ExpertsModule, Module, checkpoint_shapes, modules_of
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weight_names import FUSED_EXPERTS

Shapes = dict[str, tuple[int, ...]]

DEFAULT_WORK_DIR = Path(__file__).resolve().parents[1] / "build" / "benchmarks"
MODEL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "model*.safetensors*"]
LORA_RANK = 16
WEIGHT_DEVIATION = 0.02


def prepare_files(workload: Workload, work_dir: Path, ranks: Sequence[int] = (LORA_RANK,)) -> ModelFiles:
    """The adapters take the ranks in turn."""
    home = work_dir / workload.model.rpartition("/")[2]
    if workload.model in RANDOM_MODELS:
        model = home / "model"
        if not model.exists():
            with new_folder(model) as folder:
                write_random_model(RANDOM_MODELS[workload.model], folder)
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


def lora_targets(spec: ModelSpec) -> dict[str, Module]:
    """The modules that the adapters change, by path: every linear layer in the blocks but the routers."""
    modules = modules_of(spec, spec.family.weight_names[0])
    return {
        path: module
        for path, module in modules.items()
        if module.linears and not module.table and module.linears[0].split != "none"
    }


def write_random_adapter(
    config: Config, seed: int, folder: Path, rank: int = LORA_RANK, scale: int = 1
) -> None:
    """PEFT's format. B is random too, where PEFT would start it at zero, so no work can be skipped."""
    generator, tensors, modules, parameters = torch.Generator().manual_seed(seed), {}, set(), set()
    for path, module in lora_targets(spec_of(config)).items():
        if isinstance(module, ExpertsModule):
            # PEFT nests one wrapper for each stacked parameter, and the first is innermost.
            parts = map(module.part, FUSED_EXPERTS.values())
            layers = dict(zip((f"{path}.base_layer", path), parts, strict=True))
            parameters |= {f"{path.rpartition('.')[2]}.{name}" for name in FUSED_EXPERTS}
        else:
            layers = {path: module}
            modules.add(path.rpartition(".")[2])
        for name, layer in layers.items():
            (outputs, inputs), ranks = layer.features, rank * (layer.linears[0].experts or 1)
            tensors[f"base_model.model.{name}.lora_A.weight"] = _random_weights((ranks, inputs), generator)
            tensors[f"base_model.model.{name}.lora_B.weight"] = _random_weights((outputs, ranks), generator)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    adapter_config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": scale * rank}
    adapter_config["target_modules"] = sorted(modules)
    if parameters:
        adapter_config |= {"target_parameters": sorted(parameters), "peft_version": "0.22.0"}
    _write_json(adapter_config, folder / "adapter_config.json")


def write_random_model(config: Config, folder: Path) -> None:
    """One file for each block, so that only one block is in memory at a time."""
    spec = spec_of(config)
    names, by_block = spec.family.weight_names[0], defaultdict[str, Shapes](dict)
    for name, shape in checkpoint_shapes(spec, names).items():
        if not (spec.tied_head and name == f"{names.head}.weight"):
            by_block[name.removeprefix(f"{names.layers}.").partition(".")[0]][name] = shape
    shards = list(by_block.values())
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
