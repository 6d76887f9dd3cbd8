"""A model's weight files, single or sharded, checked against its spec before any weight is read."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorikeet_kernels.quantized import Quantized
from lorikeet_server.checkpoint.files import brief, file_stamp, read_json, refuse_gguf
from lorikeet_server.checkpoint.pickle_file import PickleFile
from lorikeet_server.checkpoint.quantization.formats import find_quantized
from lorikeet_server.checkpoint.quantization.packed_integers import IntegerWeight
from lorikeet_server.checkpoint.quantization.repacking import RepackPlan
from lorikeet_server.checkpoint.weight_files import (
    FLOAT_TYPES,
    QUANTIZED_TYPES,
    SafetensorsFile,
    unsupported_type,
)
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weight_names import Linear, WeightNames

logger = logging.getLogger(__name__)

WeightsFile = SafetensorsFile | PickleFile

_FORMATS: dict[str, type[WeightsFile]] = {
    "model.safetensors": SafetensorsFile,
    "pytorch_model.bin": PickleFile,
}
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias")  # frequencies and masks, which old code saved


class Checkpoint:
    def __init__(self, files: Mapping[str, WeightsFile], spec: ModelSpec) -> None:
        # By the tensors, since `model_type` doesn't settle it.
        modules = set(map(_module_of, files))
        self.naming = max(
            spec.family.weight_names,
            key=lambda each: sum(_module_of(name) in modules for name, _ in spec.tensors(each)),
        )
        if spec.kv_heads != spec.heads and any(linear.interleaved for linear in self.naming.linears.values()):
            raise RefusalError(
                "the checkpoint has a key for each head, and config.json has fewer; correct it"
            )
        shapes = dict(spec.tensors(self.naming))
        self._quantized, accounted = find_quantized(files, spec, self.naming)
        self.is_quantized, present = bool(self._quantized), files.keys() | self._quantized.keys()
        self.tables = list(shapes)[:2]  # the embedding and the head, or the one that stands for both
        if spec.tied_head and len(missing := [name for name in self.tables if name not in present]) == 1:
            self.tables.remove(missing[0])
            del shapes[missing[0]]
        for name, shape in shapes.items():
            if name in self._quantized:
                continue
            if name not in files:
                raise RefusalError(
                    f"the checkpoint has no tensor {name}; use a whole causal language model, "
                    "with the config.json that belongs to it"
                )
            tensor = files[name].describe(name)
            if not tensor.is_floating_point():
                raise unsupported_type(name, str(tensor.dtype))
            if (found := tuple(tensor.shape)) != shape:
                raise RefusalError(
                    f"the tensor {name} has the shape {list(found)}, and config.json implies {list(shape)}; "
                    "take both from the same model"
                )
        accounted |= shapes.keys() - self._quantized.keys()
        _check_leftovers(
            [name for name in files if name not in accounted and not name.endswith(BUFFERS)], self.naming
        )
        self._layers, self._files, self._shapes = spec.layers, files, shapes
        self.parameters = sum(map(math.prod, shapes.values()))

    def read(self, name: str, rows: slice, columns: slice) -> Tensor:
        """A quantised head comes dequantised."""
        if weight := self._quantized.get(name):
            return weight.floats(*map(_within, self._shapes[name], (rows, columns)))
        return self._files[name].read(name, rows, columns)

    def read_part(self, share: Partition, layer: int, part: str, kind: str) -> Tensor:
        """A shard's slice of a part's "bias", or of its "weight", as [out_features, in_features]."""
        (name, linear), inputs = self._find(layer, part, kind), share.of(part)[1]
        if weight := self._quantized.get(name):
            mine = _within(share.spec.shape(part)[1], inputs)
            return _take(share, linear, part, lambda columns: weight.floats(columns, mine))
        if kind == "weight" and self.naming.transposed:
            return share.take(linear, part, lambda columns: self.read(name, inputs, columns).T)
        return share.take(linear, part, lambda columns: self.read(name, columns, inputs))

    def placing(self, share: Partition, layer: int, parts: tuple[str, ...]) -> RepackPlan | None:
        """None unless a projection's codes can be kept: all parts have 4 bits, and the same groups."""
        weights = [self._quantized.get(self._find(layer, part, "weight")[0]) for part in parts]
        groups = [each.group_of for each in weights if isinstance(each, IntegerWeight) and each.bits == 4]
        if len(groups) < len(parts) or not all(torch.equal(groups[0], each) for each in groups):
            return None
        return RepackPlan.of(groups[0][share.of(parts[0])[1]])

    def read_codes(self, share: Partition, layer: int, part: str, placing: RepackPlan) -> Quantized:
        name, linear = self._find(layer, part, "weight")
        weight, inputs = self._quantized[name], _within(share.spec.shape(part)[1], share.of(part)[1])
        assert isinstance(weight, IntegerWeight)
        reads = (partial(weight.codes, inputs=inputs), weight.scales, weight.zeros)
        return placing.repack(*(_take(share, linear, part, read) for read in reads))

    def norm_name(self, layer: int | None, role: str) -> str:
        if layer is None:
            return self.naming.after_blocks(self._layers, self.naming.final_norm)
        return self.naming.in_block(layer, self.naming.norms[role])

    @property
    def head_bias(self) -> str:
        return f"{self.naming.after_blocks(self._layers, self.naming.head)}.bias"

    def _find(self, layer: int, part: str, kind: str) -> tuple[str, Linear]:
        module, linear = next(item for item in self.naming.linears.items() if part in item[1].parts)
        return f"{self.naming.in_block(layer, module)}.{kind}", linear


@contextmanager
def open_checkpoint(folder: Path, spec: ModelSpec) -> Iterator[Checkpoint]:
    kind, filenames = _find_files(folder)
    with ExitStack() as stack:
        files: dict[str, WeightsFile] = {}
        # As in transformers, the index only names the files, and a later file's tensor wins.
        for filename in filenames:
            file = kind(folder / filename, types=QUANTIZED_TYPES if spec.scheme else FLOAT_TYPES)
            stack.callback(file.close)
            files |= dict.fromkeys(file.entries, file)
        yield Checkpoint(files, spec)


def stamp_of(folder: Path) -> object:
    """Changes when the weight files do."""
    return {
        path.name: file_stamp(path) for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern)
    }


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _within(size: int, window: slice) -> range:
    return range(size)[window]


def _take(share: Partition, linear: Linear, part: str, read: Callable[[range], Tensor]) -> Tensor:
    return share.take(linear, part, lambda columns: read(range(columns.start, columns.stop)))


def _find_files(folder: Path) -> tuple[type[WeightsFile], list[str]]:
    for single, kind in _FORMATS.items():
        if (folder / single).exists():
            return kind, [single]
        if (index := folder / f"{single}.index.json").exists():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(
                isinstance(file, str) for file in weight_map.values()
            ):
                raise RefusalError(f"{index} has no `weight_map` from tensors to files; fetch it again")
            return kind, sorted(set(weight_map.values()))
    refuse_gguf(folder)
    raise RefusalError(
        f"{folder} has neither {' nor '.join(_FORMATS)}, nor an index of their shards; "
        "fetch the weights, or write them with transformers' save_pretrained"
    )


def _check_leftovers(names: list[str], naming: WeightNames) -> None:
    # Inside the model, a spare tensor means other mathematics. Beside it, it is something like a value head.
    inside = {module.split(".")[0] for module in (naming.blocks, naming.head)}
    for name in names:
        if name.split(".")[0] in inside:
            raise RefusalError(
                f"the checkpoint has the tensor {brief(name)}, for which config.json has no place; "
                "take both from the same model"
            )
    if names:
        logger.warning("The checkpoint has tensors beside the model, which aren't used: %s", brief(names))
