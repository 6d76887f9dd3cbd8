"""Reads a model's checkpoint, single or sharded. It is checked against the spec before any weight is read."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lorikeet_kernels.interface import DiskTable
from lorikeet_kernels.mxfp4 import Mxfp4
from lorikeet_kernels.quantized import Quantized
from lorikeet_server.checkpoint.disk_table import open_disk_table
from lorikeet_server.checkpoint.experts import Mxfp4Experts, Mxfp4Plan, find_experts
from lorikeet_server.checkpoint.files import brief, file_stamp, read_json, refuse_gguf
from lorikeet_server.checkpoint.quantization.formats import find_quantized
from lorikeet_server.checkpoint.quantization.packed_integers import IntegerWeight
from lorikeet_server.checkpoint.quantization.repacking import RepackPlan
from lorikeet_server.checkpoint.weight_files import (
    ALL,
    FLOAT_TYPES,
    QUANTIZED_TYPES,
    PickleFile,
    SafetensorsFile,
    WeightsFile,
    unsupported_type,
)
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import Module, checkpoint_shapes, is_unreached, modules_of
from lorikeet_server.model.spec import LinearSpec, ModelSpec, NormSpec, ProjectionSpec, TensorSpec
from lorikeet_server.model.weight_names import WeightNames
from lorikeet_server.model.wrappers import prefixes_in

logger = logging.getLogger(__name__)

_FORMATS: dict[str, type[WeightsFile]] = {
    "model.safetensors": SafetensorsFile,
    "pytorch_model.bin": PickleFile,
}
BUFFERS = (".inv_freq", ".attn.bias", ".attn.masked_bias")  # frequencies and masks, which old code saved


class Checkpoint:
    def __init__(self, files: Mapping[str, WeightsFile], spec: ModelSpec) -> None:
        """`files` has the file for each tensor's name."""
        # One `model_type` may be published under several sets of names, so take the set that matches best.
        stored = {name.rpartition(".")[0] for name in files}
        plain = spec.family.weight_names
        choices = [
            *plain,
            *(prefix.names(each) for prefix in prefixes_in(files, spec.model_type) for each in plain),
        ]
        names = max(choices, key=lambda each: len(stored & modules_of(spec, each).keys()))
        modules, shapes = modules_of(spec, names), checkpoint_shapes(spec, names)
        if not all(module.is_possible for module in modules.values()):
            raise RefusalError(
                "the checkpoint has a key for each head, and config.json has fewer; correct it"
            )
        self._files, self._names, self._spec = files, names, spec
        self.parameters = sum(map(math.prod, shapes.values()))
        self._fused = find_experts(files, spec.quantization, modules, shapes)
        self._modules: dict[LinearSpec | NormSpec, Module] = {}
        self._paths: dict[LinearSpec | NormSpec, list[str]] = {}  # one, or one for each expert
        for path, module in modules.items():
            for member in module.members:
                self._modules[member] = module
                self._paths.setdefault(member, []).append(path)
        self._quantized, used = find_quantized(files, spec.quantization, modules)
        self.is_quantized = bool(self._quantized) or any(each.quantized for each in self._fused.values())
        used.update(*(each.quantized for each in self._fused.values()))

        present = files.keys() | self._quantized.keys()
        missing = [table for table in (spec.embedding, spec.head) if self._name(table) not in present]
        self.has_one_table = spec.tied_head and len(missing) == 1
        if self.has_one_table:
            self.parameters -= math.prod(shapes.pop(self._name(missing[0])))
        self._missing_tables = missing
        floats = {name: shape for name, shape in shapes.items() if name not in self._quantized}
        _check_tensors(files, floats)
        _check_leftovers([name for name in files if name not in floats and name not in used], names, spec)

    def read(self, member: LinearSpec | NormSpec, kind: str, partition: Partition) -> Tensor:
        """A rank's slice of a "bias", or of a "weight" as [out_features, in_features]. It is dequantised.

        The experts' slices follow one another along the outputs.
        """
        if isinstance(member, NormSpec):
            name = self._name(member, kind)
            return self._files[name].read(name, ALL, ALL)
        if kind == "weight" and member in self._missing_tables:
            other = self._spec.head if member == self._spec.embedding else self._spec.embedding
            return self.read(other, kind, partition).T
        window = partition.window(member)
        if fused := self._fused.get(member):
            return fused.read(member, kind, *window)
        return _joined([self._read(member, path, kind, *window) for path in self._paths[member]])

    def read_tensor(self, layer: int, tensor: TensorSpec, partition: Partition) -> Tensor:
        name = self._names.tensor(layer, tensor.name)
        whole = self._files[name].read(name, ALL, ALL).float() * tensor.scale
        if not tensor.split:
            return whole
        runs = torch.split(whole, list(tensor.runs or [len(whole)]))
        return torch.cat([run.chunk(partition.world_size)[partition.rank] for run in runs])

    def input_table(self, partition: Partition) -> DiskTable:
        """A rank's rows of the per-layer inputs. They can be read after the checkpoint is closed."""
        name = self._names.input_table
        tokens = range(self._spec.vocab_size)[partition.tokens.start : partition.tokens.stop]
        return open_disk_table(self._files[name], name, tokens, partition.padded_vocab)

    def read_positions(self) -> Tensor:
        name = f"{self._names.positions}.weight"
        return self._files[name].read(name, ALL, ALL)

    def repack_plan(self, parts: ProjectionSpec, partition: Partition) -> RepackPlan | Mxfp4Plan | None:
        """How to keep a projection's stored codes. None unless all parts have 4 bits and the same groups."""
        if fused := self._fused.get(parts[0]):
            return Mxfp4Plan(partition.shape(parts[0])[1]) if isinstance(fused, Mxfp4Experts) else None
        weights = [self._quantized.get(f"{path}.weight") for part in parts for path in self._paths[part]]
        groups = [each.group_of for each in weights if isinstance(each, IntegerWeight) and each.bits == 4]
        if len(groups) < len(weights) or not all(torch.equal(groups[0], each) for each in groups):
            return None
        return RepackPlan.of(groups[0][partition.window(parts[0])[1]])

    def read_codes(
        self, linear: LinearSpec, partition: Partition, plan: RepackPlan | Mxfp4Plan
    ) -> Quantized | Mxfp4:
        outputs, inputs = partition.window(linear)
        if isinstance(fused := self._fused.get(linear), Mxfp4Experts):
            return fused.codes(linear, outputs, inputs)
        pieces = []
        for path in self._paths[linear]:
            weight = self._quantized[f"{path}.weight"]
            assert isinstance(weight, IntegerWeight)
            codes = partial(weight.codes, inputs=range(linear.in_features)[inputs])
            pieces.append(
                [self._select(linear, outputs, read) for read in (codes, weight.scales, weight.zeros)]
            )
        assert isinstance(plan, RepackPlan)
        return plan.repack(*map(_joined, zip(*pieces, strict=True)))

    def _read(self, linear: LinearSpec, path: str, kind: str, outputs: slice, inputs: slice) -> Tensor:
        module, name = self._modules[linear], f"{path}.{kind}"
        if weight := self._quantized.get(name):
            return self._select(
                linear, outputs, partial(weight.floats, inputs=range(linear.in_features)[inputs])
            )
        file = self._files[name]
        if kind == "weight" and module.transposed:
            return module.select(linear, outputs, lambda rows: file.read(name, inputs, rows).T)
        return module.select(linear, outputs, lambda rows: file.read(name, rows, inputs))

    def _name(self, member: LinearSpec | NormSpec, kind: str = "weight") -> str:
        return f"{self._paths[member][0]}.{kind}"

    def _select(self, linear: LinearSpec, outputs: slice, read: Callable[[range], Tensor]) -> Tensor:
        module = self._modules[linear]
        return module.select(linear, outputs, lambda rows: read(range(module.features[0])[rows]))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]


@contextmanager
def open_checkpoint(folder: Path, spec: ModelSpec) -> Iterator[Checkpoint]:
    kind, filenames = _find_files(folder)
    with ExitStack() as stack:
        files: dict[str, WeightsFile] = {}
        # As in transformers, the index only names the files, and a later file's tensor wins.
        for filename in filenames:
            file = kind(folder / filename, types=QUANTIZED_TYPES if spec.quantization else FLOAT_TYPES)
            stack.callback(file.close)
            files |= dict.fromkeys(file.entries, file)
        yield Checkpoint(files, spec)


def stamp_of(folder: Path) -> object:
    """A value that changes when the weight files do."""
    return {
        path.name: file_stamp(path) for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern)
    }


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


def _check_tensors(files: Mapping[str, WeightsFile], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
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


def _check_leftovers(tensors: list[str], weight_names: WeightNames, spec: ModelSpec) -> None:
    # Inside the model, a spare tensor means other mathematics. Beside it, it is something like a value head.
    inside = {path.split(".")[0] for path in (weight_names.layers, weight_names.head)}
    names = [name for name in tensors if not (name.endswith(BUFFERS) or is_unreached(name, spec))]
    for name in names:
        if name.split(".")[0] in inside:
            raise RefusalError(
                f"the checkpoint has the tensor {brief(name)}, for which config.json has no place; "
                "take both from the same model"
            )
    if names:
        logger.warning("The checkpoint has tensors beside the model, which aren't used: %s", brief(names))
