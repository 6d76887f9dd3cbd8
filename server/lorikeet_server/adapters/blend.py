"""Blends adapters for `merged_adapters`, by LoRAX's four strategies or by `cat`, the exact weighted sum.

LoRAX merges the A matrices and the B matrices separately, and gives the result the first adapter's scale.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorikeet_proto.shard_pb2 import Blend
from lorikeet_server.adapters.placement import AdaptedModule, AdapterPlacement
from lorikeet_server.adapters.saved import SavedAdapter
from lorikeet_server.adapters.updates import Read
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.checkpoint.weight_files import raw_bytes
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import Module


def blended(blend: Blend, adapters: Sequence[SavedAdapter]) -> list[tuple[AdapterPlacement, Read]]:
    """One or more adapters, each with its reader, whose updates add up to the blend's."""
    for number, adapter in enumerate(adapters, start=1):
        _require_plain(number, adapter, adapters[0])
    if blend.strategy == "cat":
        return [
            (_scaled(each.placement, weight), each.read)
            for each, weight in zip(adapters, blend.weights, strict=True)
        ]
    if len(adapters) == 1:  # LoRAX leaves it as it is, whatever its weight
        return [(adapters[0].placement, adapters[0].read)]
    if any(each.placement.experts for each in adapters):
        raise RefusalError(
            f"LoRA on experts can't be blended by {blend.strategy}; use the merge_strategy cat"
        )

    groups: dict[Module, list[tuple[float, SavedAdapter, AdaptedModule]]] = {}
    for weight, adapter in zip(blend.weights, adapters, strict=True):
        for placed in adapter.placement.modules:
            groups.setdefault(placed.module, []).append((weight, adapter, placed))
    merged, modules = dict[str, Tensor](), []
    for module, members in groups.items():
        path, weights = members[0][2].path, [weight for weight, _, _ in members]
        modules.append(
            AdaptedModule(path, module, {"a": f"{path}.a", "b": f"{path}.b"}, adapters[0].config.scale(path))
        )
        for role, name in modules[-1].tensors.items():
            tensors = [adapter.read(placed.tensors[role], False) for _, adapter, placed in members]
            tensors = [
                each.T if placed.transposed_pair else each
                for each, (*_, placed) in zip(tensors, members, strict=True)
            ]
            if len({each.shape for each in tensors}) > 1:
                raise RefusalError(
                    f"their ranks differ in {path}; use the merge_strategy cat, which takes any ranks"
                )
            merged[name] = tensors[0] if tensors[0].is_meta else _merge(blend, weights, tensors)
    return [(AdapterPlacement(modules, adapters[0].placement.vocab_size), lambda name, _: merged[name])]


def _require_plain(number: int, adapter: SavedAdapter, first: SavedAdapter) -> None:
    others = [
        name
        for each in adapter.placement.modules
        for role, name in each.tensors.items()
        if role not in ("a", "b")
    ]
    others += ["a classification head"] * bool(adapter.placement.classifier)
    others += ["alora_invocation_tokens"] * bool(adapter.config.alora_invocation_tokens)
    others += ["another vocabulary"] * (adapter.placement.vocab_size != first.placement.vocab_size)
    if others:
        raise RefusalError(
            f"only plain LoRA can be blended, and adapter {number} of them has {brief(others[0])}; "
            "ask for that one alone"
        )


def _scaled(placement: AdapterPlacement, weight: float) -> AdapterPlacement:
    return replace(
        placement,
        modules=[replace(each, scale=weight * each.scale) for each in placement.modules],
        experts=[replace(each, scale=weight * each.scale) for each in placement.experts],
    )


def _merge(blend: Blend, weights: list[float], tensors: list[Tensor]) -> Tensor:
    pruned = torch.stack(
        [_prune(blend, index, tensor.float().contiguous()) for index, tensor in enumerate(tensors)]
    )
    weighted = torch.tensor(weights)[:, None, None] * pruned
    if not blend.strategy.endswith("ties"):
        return weighted.sum(0)
    votes = (pruned if blend.sign_method == "total" else pruned.sign()).sum(0)
    agrees = pruned.sign() == torch.where(votes >= 0, 1, -1)
    return (weighted * agrees).sum(0) / agrees.sum(0).clamp(min=1)


def _prune(blend: Blend, index: int, tensor: Tensor) -> Tensor:
    if blend.strategy == "linear" or blend.density >= 1:
        return tensor
    if blend.strategy == "ties":
        largest = tensor.abs().flatten().topk(int(blend.density * tensor.numel())).indices
        return tensor * torch.zeros(tensor.numel()).index_fill_(0, largest, 1).view(tensor.shape)
    # Seeded by the content, so that every shard, replica and reload draws the same. As in LoRAX, what DARE
    # keeps is not divided by the density.
    seed = int.from_bytes(hashlib.sha256(b"%d " % index + raw_bytes(tensor)).digest()[:7])
    return tensor * (torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < blend.density)
