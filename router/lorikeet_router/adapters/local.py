"""Adapters in folders under the operator's roots."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from lorikeet_router.adapters.files import ADDED_TOKENS, CONFIG, WEIGHTS, AdapterFiles
from lorikeet_router.errors import AdapterError, AdapterNotFoundError


def find_local(roots: Sequence[Path], adapter_id: str) -> AdapterFiles | None:
    """Return the adapter as it is right now, from the first root that has a folder of that name.

    The id is confined by its spelling, before the disk is touched. Links inside a root are the operator's
    own, and are followed.
    """
    name = PurePath(adapter_id)
    if ".." in name.parts:
        return None
    for root in roots:
        if name.is_absolute() and not any(map(name.is_relative_to, (root.absolute(), root.resolve()))):
            continue
        # Unlike Path.is_dir, this takes an overlong name for a missing one.
        if os.path.isdir(root / name):  # noqa: PTH112
            return _describe((root / name).resolve())
    return None


def _describe(folder: Path) -> AdapterFiles:
    config, weights, added_tokens = (_stamp(folder / name) for name in (CONFIG, WEIGHTS, ADDED_TOKENS))
    if config is None:
        raise AdapterNotFoundError(f"its folder has no {CONFIG}; name the folder that PEFT saved")
    # Missing weights are left to the shard, which can say what the folder holds instead.
    return AdapterFiles("local", folder, f"{config}/{weights}/{added_tokens}")


def _stamp(path: Path) -> str | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AdapterError(f"the server can't read its {path.name} ({error.strerror})") from error
    # The change time catches a copy that keeps the size and the modification time, as `cp -p` may.
    return f"{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"
