"""A model's safetensors files, single or sharded, checked against its spec before any weight is read."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor

from lorikeet_server.errors import RefusalError
from lorikeet_server.files import ALL, TensorFile, brief, read_json
from lorikeet_server.model.spec import ModelSpec

logger = logging.getLogger(__name__)

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
BLOCKS = "model.layers"
ATTENTION_NORM, MLP_NORM = "input_layernorm.weight", "post_attention_layernorm.weight"
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, files: dict[str, TensorFile], spec: ModelSpec) -> None:
        shapes = dict(_expected_shapes(spec))
        if spec.tied_head and (EMBEDDING in files) != (HEAD in files):
            del shapes[HEAD if EMBEDDING in files else EMBEDDING]
        for name, shape in shapes.items():
            if name not in files:
                raise RefusalError(
                    f"the checkpoint has no tensor {name}; use a whole causal language model, "
                    "with the config.json that belongs to it"
                )
            if (found := tuple(files[name].describe(name).shape)) != shape:
                raise RefusalError(
                    f"the tensor {name} has the shape {list(found)}, and config.json implies {list(shape)}; "
                    "take both from the same model"
                )
        _check_leftovers([name for name in files if name not in shapes and not name.endswith(".inv_freq")])
        self._files = {name: files[name] for name in shapes}
        self.parameters = sum(file.describe(name).numel() for name, file in self._files.items())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self._files[name].read(name, rows, columns)


@contextmanager
def open_checkpoint(folder: Path, spec: ModelSpec) -> Iterator[Checkpoint]:
    with ExitStack() as stack:
        files: dict[str, TensorFile] = {}
        # As in transformers, the index only names the files, and a later file's tensor wins.
        for filename in _filenames(folder):
            file = stack.enter_context(TensorFile(folder / filename))
            files |= dict.fromkeys(file.entries, file)
        yield Checkpoint(files, spec)


def _filenames(folder: Path) -> list[str]:
    if (folder / _SINGLE_FILE).exists():
        return [_SINGLE_FILE]
    if not (folder / _INDEX).exists():
        raise RefusalError(
            f"{folder} has neither {_SINGLE_FILE} nor {_INDEX}; "
            "write them with transformers' save_pretrained, since other formats aren't supported yet"
        )
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise RefusalError(f"{folder / _INDEX} has no `weight_map` from tensors to files; fetch it again")
    return sorted(set(weight_map.values()))


def _expected_shapes(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield EMBEDDING, (spec.vocab_size, spec.hidden_size)
    yield HEAD, (spec.vocab_size, spec.hidden_size)
    yield FINAL_NORM, (spec.hidden_size,)
    for layer in range(spec.layers):
        for norm in (ATTENTION_NORM, MLP_NORM):
            yield f"{BLOCKS}.{layer}.{norm}", (spec.hidden_size,)
        for module, parts in spec.modules.items():
            columns, inputs = spec.fused_shape(parts)
            yield f"{BLOCKS}.{layer}.{module}.weight", (columns, inputs)
            if parts[0] in spec.biased_parts:
                yield f"{BLOCKS}.{layer}.{module}.bias", (columns,)


def _check_leftovers(names: list[str]) -> None:
    # Inside the model, a spare tensor means other mathematics. Beside it, it is something like a value head.
    for name in names:
        if name.startswith(("model.", "lm_head.")):
            raise RefusalError(
                f"the checkpoint has the tensor {brief(name)}, for which config.json has no place; "
                "take both from the same model"
            )
    if names:
        logger.warning("The checkpoint has tensors beside the model, which aren't used: %s", brief(names))
