"""From the preloading flags to the adapters that the router loads at its start."""

# Unlike Path's methods, os.path's don't raise on an unknown user, an overlong name or a closed folder.
# ruff: noqa: PTH111

import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub import get_token

from lorikeet.config.settings import Settings
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.config import NamedAdapter
from lorikeet_router.config.aliases import Alias
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.checkpoints import is_folder
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.storage.s3_address import SCHEME, S3Address


def default_adapter(settings: Settings) -> NamedAdapter | None:
    """The one for requests that name none."""
    if not settings.adapter_id:
        return None
    return _named(Alias(None, settings.adapter_id), settings.adapter_source, published=True)


def named_adapters(settings: Settings) -> tuple[NamedAdapter, ...]:
    listed = [(alias, settings.preloaded_adapter_source) for alias in settings.preloaded_adapter_ids]
    listed += [(alias, None) for alias in (*settings.lora_adapters, *settings.lora_modules)]
    # An id still takes each caller's own token. To give it a name is to offer it to all of them.
    adapters = [
        replace(_named(alias, source, published=alias.name is not None), pinned=alias.pinned)
        for alias, source in listed
    ]
    by_name: dict[str, NamedAdapter] = {}
    for adapter in filter(None, [default_adapter(settings), *adapters]):
        first = by_name.setdefault(adapter.name, adapter)
        if first.target.id != adapter.target.id:
            raise LaunchError(
                f"the name {adapter.name!r} is given to both {first.target.id} and {adapter.target.id}; "
                "rename one, as in --lora-adapters name=path"
            )
        if adapter.name in (settings.model_id, *settings.served_model_name):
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
    return NamedAdapter(name, AdapterName(alias.path, source, get_token()), published=published)


def _absolute(folder: str) -> Path:
    """Links stay in it, as moving one is how a new version is published. No id may have a `..`."""
    parts = Path(folder).absolute().parts
    settled = max(place for place, part in enumerate(parts, start=1) if place == 1 or part == "..")
    return Path(*parts[:settled]).resolve().joinpath(*parts[settled:])
