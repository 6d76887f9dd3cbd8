"""The kernels' tile sizes: the defaults, and the tables that `make gpu-tune` writes for one kind of GPU."""

import json
import logging
import os
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

VERSION = 1  # It rises when a change to a kernel makes earlier measurements void.
FOLDER_VARIABLE = "LORIKEET_GPU_TILES"
_PACKAGED = Path(__file__).with_name("tuned")


@dataclass(frozen=True)
class Tile:
    width: int  # a shrink's inputs for each step, an expand's columns, or attention's most keys for each step
    warps: int
    stages: int  # of the software pipeline
    splits: int = 1  # the most programs that share a shrink's inputs


@dataclass(frozen=True)
class Tiles:
    shrink_decode: Tile = Tile(128, 2, 5, splits=16)
    expand_decode: Tile = Tile(256, 2, 1)
    shrink_prefill: Tile = Tile(64, 4, 4, splits=4)
    expand_prefill: Tile = Tile(64, 4, 1)
    attend_decode: Tile = Tile(64, 4, 2)
    attend_prefill: Tile = Tile(32, 4, 3)  # 64 keys spill on sm_80


DEFAULT_TILES = Tiles()
# What `make gpu-tune` tries, and all that a table may hold. No tile of 64 rows gets 8 warps, because Triton
# has miscompiled that shape for Hopper.
_ATTENTION = [Tile(keys, 4, stages) for keys in (32, 64) for stages in (1, 2, 3)]
CANDIDATES = {
    "shrink_decode": [
        Tile(width, warps, stages, splits)
        for width, stages in ((64, 7), (128, 3), (128, 5), (256, 3))
        for warps in (1, 2, 4)
        for splits in (8, 16)
    ],
    "expand_decode": [Tile(width, warps, 1) for width in (128, 256, 512) for warps in (1, 2, 4)],
    "shrink_prefill": [
        Tile(width, 4, stages, splits) for width in (64, 128) for stages in (3, 4) for splits in (2, 4, 8)
    ],
    "expand_prefill": [Tile(width, 4, stages) for width in (32, 64, 128) for stages in (1, 2)],
    "attend_decode": _ATTENTION,
    "attend_prefill": _ATTENTION,
}


def tiles_for(device_name: str, dtype: torch.dtype) -> Tiles:
    """The device's table, if it has one. Tables are for the 16-bit types, in which they are measured."""
    path = table_path(device_name)
    if dtype == torch.float32 or not (path.exists() or os.environ.get(FOLDER_VARIABLE)):
        return DEFAULT_TILES
    try:
        return _read_table(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning(
            "Using the default tile sizes, since %s is unusable (%r); run make gpu-tune", path, error
        )
        return DEFAULT_TILES


def table_path(device_name: str) -> Path:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or _PACKAGED)
    return folder / (re.sub(r"[^a-z0-9]+", "-", device_name.lower()) + ".json")


def write_table(path: Path, tiles: Tiles, notes: dict[str, object]) -> None:
    """`notes` say how the table was measured. Nothing reads them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # A server may start meanwhile.
    partial.write_text(json.dumps({"version": VERSION, **notes, "tiles": asdict(tiles)}, indent=2) + "\n")
    partial.replace(path)


def _read_table(path: Path) -> Tiles:
    table, tiles = json.loads(path.read_bytes()), {}
    if table["version"] != VERSION:
        raise ValueError(f"it has version {table['version']}, and these kernels need {VERSION}")
    for kernel, sizes in table["tiles"].items():
        known = CANDIDATES[kernel]
        if Tile(**sizes) not in known:
            raise ValueError(f"{kernel} has sizes that are no candidate")
        tiles[kernel] = known[known.index(Tile(**sizes))]  # JSON may spell 64 as 64.0
    return replace(DEFAULT_TILES, **tiles)
