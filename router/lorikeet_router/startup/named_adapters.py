"""From the preloading flags to the adapters that the router loads at its start."""

# Unlike Path's methods, os.path's don't raise on an unknown user, an overlong name or a closed folder.
# ruff: noqa: PTH111

import os
from dataclasses import replace
from pathlib import Path

import huggingface_hub  # quick, since it imports each of its names on first use

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.config import NamedAdapter, RuntimeConfig
from lorikeet_router.config.aliases import Alias
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.checkpoints import is_folder
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.storage.s3_address import SCHEME, S3Address


def with_adapters_resolved(config: RuntimeConfig) -> RuntimeConfig:
    """Fill in the adapters to preload, the default adapter, and the hub token that callers may use."""
    sources, default = config.sources, None
    if config.adapters.adapter_id:
        default = _named(Alias(None, config.adapters.adapter_id), sources.adapter_source, published=True)
    token = huggingface_hub.get_token() if sources.use_global_hf_token else None
    if sources.use_global_hf_token and not token:
        raise LaunchError("--use-global-hf-token finds no token; set HF_TOKEN, or leave the flag out")
    return replace(
        config,
        sources=replace(sources, hub_token=token),
        named_adapters=_named_adapters(config, default),
        default_adapter=default.name if default else None,
    )


def _named_adapters(config: RuntimeConfig, default: NamedAdapter | None) -> tuple[NamedAdapter, ...]:
    flags = config.adapters
    listed = [(alias, flags.preloaded_adapter_source) for alias in flags.preloaded_adapter_ids]
    listed += [(alias, None) for alias in (*flags.lora_adapters, *flags.lora_modules)]
    # A private adapter that is preloaded by its id still needs each caller's own token. A name publishes it.
    adapters = [
        replace(
            _named(alias, source, published=alias.name is not None), pinned=alias.pinned, frozen=alias.frozen
        )
        for alias, source in listed
    ]
    by_name: dict[str, NamedAdapter] = {}
    for adapter in filter(None, [default, *adapters]):
        first = by_name.setdefault(adapter.name, adapter)
        if first.target.id != adapter.target.id:
            raise LaunchError(
                f"the name {adapter.name!r} is given to both {first.target.id} and {adapter.target.id}; "
                "rename one, as in --lora-adapters name=path"
            )
        if adapter.name in (config.model.model_id, *config.model.served_model_name):
            raise LaunchError(f"the name {adapter.name!r} is the model's; give the adapter another")
    return tuple(by_name.values())


def _named(alias: Alias, source: AdapterSource | None, *, published: bool) -> NamedAdapter:
    path = os.path.expanduser(alias.path)
    if source in (None, "local") and is_folder(path):
        return NamedAdapter(alias.name or alias.path, AdapterName(alias.path), _absolute(path))
    if path.startswith(SCHEME):
        try:
            return NamedAdapter(alias.name or path, AdapterName(path), S3Address.parse(path))
        except ValueError as error:
            raise LaunchError(f"the adapter {path}: {error}") from None
    if path.startswith(("/", "./", "../")):
        raise LaunchError(f"there is no folder {alias.path} for an adapter; check the path")
    name = alias.name or alias.path.partition("@")[0]  # as in TGI, requests leave out the revision
    return NamedAdapter(
        name, AdapterName(alias.path, source, huggingface_hub.get_token()), published=published
    )


def _absolute(folder: str) -> Path:
    """Make the path absolute and free of `..`, but keep its links: moving a link publishes a new version."""
    parts = Path(folder).absolute().parts
    settled = max(place for place, part in enumerate(parts, start=1) if place == 1 or part == "..")
    return Path(*parts[:settled]).resolve().joinpath(*parts[settled:])
