"""Finds the place of every tensor of an adapter in the model, or refuses the adapter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lorikeet_server.adapters.config import CONFIG, MERGE, LoraConfig
from lorikeet_server.errors import RefusalError
from lorikeet_server.files import brief
from lorikeet_server.model.naming import Linear
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.tensor_file import Entry

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?"
    r"(?P<module>(?P<blocks>[a-z.]+)\.(?P<number>0|[1-9][0-9]{0,8})\.(?P<name>\w+(?:\.\w+){1,2}))\.lora_(?P<matrix>[AB])\.weight"
)
# VeLoRA and MonteCLoRA save this state, and read it only in training.
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_OTHER_BASE = "serve it on the model that it was trained on"


@dataclass(frozen=True)
class Pair:
    """One module's A and B."""

    module: str
    layer: int
    linear: Linear
    scale: float
    a: str  # the tensors' names
    b: str


def place(entries: Mapping[str, Entry], config: LoraConfig, spec: ModelSpec) -> list[Pair]:
    tensors = [name for name in entries if not _TRAINING_STATE.search(name)]
    if not tensors:
        raise RefusalError(
            "its weights file holds no tensors, as happens when a model is saved while it is sharded "
            "by DeepSpeed or FSDP; save it again"
        )
    # A fused pair applies exactly to a split base, and the reverse. So every naming of the network serves.
    known = {
        (naming.blocks, name): (naming.first_block, linear)
        for naming in spec.family.namings + spec.family.kin
        for name, linear in naming.linears.items()
        if spec.heads == spec.kv_heads or not linear.interleaved
    }
    modules: dict[tuple[int, str, tuple[str, str]], dict[str, str]] = {}
    for tensor in tensors:
        found = _TENSOR_NAME.fullmatch(tensor)
        if not found or (key := (found["blocks"], found["name"])) not in known:
            raise RefusalError(
                f"the tensor {brief(tensor)} is not a LoRA matrix of a {spec.model_type} block's linear "
                f"layer, and only those are supported yet; {_OTHER_BASE}, or {MERGE}"
            )
        matrices = modules.setdefault((int(found["number"]), found["module"], key), {})
        if matrices.setdefault(found["matrix"], tensor) != tensor:
            raise RefusalError(f"the tensor {tensor} is there twice, under two prefixes; keep one")

    pairs = []
    for (number, module, key), matrices in sorted(modules.items()):
        first_block, linear = known[key]
        if not 0 <= (layer := number - first_block) < spec.layers:
            raise RefusalError(f"it adapts {module}, and the model has {spec.layers} blocks; {_OTHER_BASE}")
        if missing := {"A", "B"} - matrices.keys():
            raise RefusalError(f"the tensor {module}.lora_{missing.pop()}.weight is missing; save it again")
        if field := config.field_that_omits(module, number):
            raise RefusalError(
                f"it has tensors for {module}, which `{field}` in {CONFIG} omits; make the two agree"
            )
        _check_shapes(matrices, entries, config.rank(module), spec.fused_shape(linear.parts))
        pairs.append(Pair(module, layer, linear, config.scale(module), matrices["A"], matrices["B"]))
    _check_overlaps(pairs)
    return pairs


def _check_overlaps(pairs: list[Pair]) -> None:
    owners: dict[tuple[int, str], str] = {}
    for pair in pairs:
        for part in pair.linear.parts:
            if (owner := owners.setdefault((pair.layer, part), pair.module)) != pair.module:
                raise RefusalError(
                    f"it adapts both {owner} and {pair.module}, and no model has the two; "
                    "keep the tensors of one layout"
                )


def _check_shapes(
    matrices: Mapping[str, str], entries: Mapping[str, Entry], rank: int, base_shape: tuple[int, int]
) -> None:
    columns, inputs = base_shape
    a, b = entries[matrices["A"]].shape, entries[matrices["B"]].shape
    if len(a) == 2 and a[0] != rank and (a[1], b) == (inputs, (columns, a[0])):
        raise RefusalError(
            f"the tensor {matrices['A']} has rank {a[0]}, and its {CONFIG} says {rank} "
            "(`r`, `rank_pattern`), so its scale is in doubt; take both files from the same run"
        )
    for matrix, found, wanted in (("A", a, (rank, inputs)), ("B", b, (columns, rank))):
        if found != wanted:
            raise RefusalError(
                f"the tensor {matrices[matrix]} has the shape {brief(found)}, where this model needs "
                f"{list(wanted)}; {_OTHER_BASE}"
            )
