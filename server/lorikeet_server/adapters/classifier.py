"""The head of a SEQ_CLS adapter. It reads only one row of a request, so it stays on the host, unsplit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lorikeet_server.adapters.placement import AdaptedModule
from lorikeet_server.adapters.updates import Read
from lorikeet_server.checkpoint.fields import parse_fields
from lorikeet_server.checkpoint.files import read_json
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import ModelSpec

_CONFIG = "config.json"


@dataclass(frozen=True)
class _HeadConfig:
    id2label: Mapping[str, str] | None
    pad_token_id: int | None


@dataclass(frozen=True)
class Classifier:
    weight: Tensor  # [labels, hidden]
    bias: Tensor
    labels: tuple[str, ...]
    pad_id: int | None  # as in transformers, the last token that isn't padding is classified

    @property
    def size_bytes(self) -> int:
        return self.weight.nbytes + self.bias.nbytes

    def logits(self, state: Tensor) -> Tensor:
        # Not a matrix product, whose order of summing may follow the operands' addresses.
        return (self.weight * state).sum(1) + self.bias


def read_classifier(placed: AdaptedModule, read: Read, folder: Path, spec: ModelSpec) -> Classifier:
    tensors = {role: read(name, True).float() for role, name in placed.tensors.items()}
    weight = tensors["weight"].clone()  # a copy keeps none of the file's tensors alive
    if "a" in tensors:
        weight += placed.scale * tensors["b"] @ tensors["a"]
    bias = torch.zeros(len(weight)) + tensors.get("bias", 0) + placed.scale * tensors.get("b_bias", 0)

    given = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
    config = parse_fields(_HeadConfig, {"pad_token_id": spec.pad_token_id} | given, f"its {_CONFIG}")
    ids = list(map(str, range(len(weight))))
    names = config.id2label or {each: f"LABEL_{each}" for each in ids}
    if names.keys() != set(ids):
        raise RefusalError(
            f"its head has {len(ids)} labels, and `id2label` in its {_CONFIG} doesn't name just the ids "
            f"0 to {len(ids) - 1}; take both files from the same run"
        )
    return Classifier(weight, bias, tuple(names[each] for each in ids), config.pad_token_id)
