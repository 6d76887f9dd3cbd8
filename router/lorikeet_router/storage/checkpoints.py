"""A training run's `checkpoint-N` folders, and `latest`, which means the highest complete one."""

# Unlike Path's methods, os.path's don't raise on an overlong name or a closed folder.
# ruff: noqa: PTH112, PTH208

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

LATEST = "latest"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_MOST_NAMED = 5


def is_checkpoint(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def sort_newest_first(paths: Iterable[str]) -> list[str]:
    """Return the checkpoints that these relative paths name or lie in, the highest first."""
    names = {name for path in paths if is_checkpoint(name := path.partition("/")[0])}
    return sorted(names, key=lambda name: (int(name.partition("-")[2]), name), reverse=True)


def in_folder(run: Path) -> list[str]:
    """Return the checkpoints in a folder, the highest first. A folder that can't be read has none."""
    with suppress(OSError, ValueError):
        return sort_newest_first(os.listdir(run))
    return []


def means_latest(path: Path) -> bool:
    """Whether the path is `run/latest` and no real folder. DeepSpeed leaves a file of that name."""
    return path.name == LATEST and not os.path.isdir(path)


def is_folder(path: str | Path) -> bool:
    """Whether the path is a folder, or the `latest` of a run that has checkpoints."""
    return os.path.isdir(path) or (means_latest(Path(path)) and bool(in_folder(Path(path).parent)))


def select(paths: Collection[str], subfolder: str, is_complete: Callable[[Collection[str]], bool]) -> str:
    """Resolve `latest` among a repository's paths. A subfolder is empty or ends with a slash."""
    run = subfolder.removesuffix(f"{LATEST}/")
    if not f"/{subfolder}".endswith(f"/{LATEST}/") or under(paths, subfolder):
        return subfolder
    candidates = (f"{run}{name}/" for name in sort_newest_first(under(paths, run)))
    return next((one for one in candidates if is_complete(under(paths, one))), subfolder)


def under(paths: Iterable[str], subfolder: str) -> list[str]:
    return [path.removeprefix(subfolder) for path in paths if path.startswith(subfolder)]


def advice(checkpoints: Sequence[str]) -> str:
    """Return what to tell someone who named a run's folder, given its checkpoints with the highest first."""
    more = f" and {len(checkpoints) - _MOST_NAMED} more" if len(checkpoints) > _MOST_NAMED else ""
    return (
        f"it is a training run with {', '.join(checkpoints[:_MOST_NAMED])}{more}; "
        f"add /{checkpoints[0]} to its path, or /{LATEST} for the highest checkpoint"
    )
