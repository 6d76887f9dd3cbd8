"""The base model that an adapter names, for when --model-id is the adapter."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.files import ADAPTER_CONFIG
from lorikeet_router.storage.model_name import HubModel
from lorikeet_router.storage.s3_address import S3Address

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_QUANTISED = re.compile(r"(?<![a-z\d])([48]-?bit|bnb|nf4|int[48]|gptq|awq|gguf)(?![a-z])", re.IGNORECASE)
_UNREADABLE = re.compile(r"^mlx-community/|(?<![a-z])(gguf|mlx)(?![a-z])", re.IGNORECASE)
# Unsloth publishes each 4-bit copy beside the ordinary weights, which have the name without this ending.
_UNSLOTH_COPY = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)


def named_base(folder: Path) -> tuple[str | None, str | None]:
    """The name and revision of the base model, as the config of the adapter in `folder` gives them."""
    # This imports pydantic, which the shards' start shouldn't wait for.
    from lorikeet_router.text.config import TokenizerError, read_json

    try:
        config = read_json(folder / ADAPTER_CONFIG)
    except TokenizerError as error:
        raise LaunchError(str(error)) from error
    name = config.get("base_model_name_or_path") or config.get("model")  # the second is MLX's
    revision = config.get("revision")
    return name if isinstance(name, str) else None, revision if isinstance(revision, str) else None


def is_quantised(base: str) -> bool:
    return _QUANTISED.search(re.split(r"[/\\]", base.rstrip("/\\"))[-1]) is not None


def on_its_base(config: RuntimeConfig, adapter: Path | HubModel | S3Address, folder: Path) -> RuntimeConfig:
    """The config that serves the adapter's base, with the adapter (the parsed --model-id) as its default."""
    adapter_id, on_hub = config.model.model_id, isinstance(adapter, HubModel)
    if isinstance(adapter, HubModel):
        adapter_id = f"{adapter.repo}/{adapter.checkpoint}".rstrip("/")
        adapter_id += "" if adapter.revision == "main" else f"@{adapter.revision}"
    if other := config.adapters.adapter_id:
        raise LaunchError(f"{adapter_id} is an adapter, and so is {other}; give their base as the model")
    base, revision = named_base(folder)
    remedy = f"give its base as --model-id, and add --adapter-id {adapter_id}"
    if not base:
        raise LaunchError(f"{adapter_id} is an adapter that doesn't name its base; {remedy}")
    if copy := _UNSLOTH_COPY.fullmatch(base):
        logger.warning(
            "%s was trained on the 4-bit %s. On %s, its answers can differ a little from training",
            *(adapter_id, base, copy[1]),
        )
        base, revision = copy[1], None
    elif is_quantised(base) and _UNREADABLE.search(base):
        raise LaunchError(
            f"{adapter_id} is an adapter for the quantised {base}, which can't be served; "
            f"give the ordinary copy as --model-id, and add --adapter-id {adapter_id}"
        )
    # Only the operator's own adapter may choose a folder on this machine.
    elif isinstance(adapter, Path) and os.path.isdir(base):  # noqa: PTH112
        revision = None
    elif not _HUB_ID.fullmatch(base):
        raise LaunchError(
            f"{adapter_id} is an adapter whose base is {base}, a path on its trainer's machine; {remedy}"
        )
    logger.info("%s is an adapter for %s. Requests that name no adapter get it", adapter_id, base)
    return replace(
        config,
        model=replace(config.model, model_id=base, revision=revision),
        adapters=replace(config.adapters, adapter_id=adapter_id),
        sources=replace(config.sources, adapter_source="hub" if on_hub else None),
    )
