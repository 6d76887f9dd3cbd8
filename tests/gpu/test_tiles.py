"""Tables of tile sizes: what the back end reads of those that `make gpu-tune` writes."""

import json
from dataclasses import asdict

import pytest
import torch

from lorikeet_kernels.gpu.kernels import attention
from lorikeet_kernels.gpu.kernels.tiles import (
    CANDIDATES,
    DEFAULT_TILES,
    FOLDER_VARIABLE,
    Tiles,
    table_path,
    tiles_for,
    write_table,
)
from tests.support.shard_rig import Request, Shard

TUNED = Tiles(**{kernel: candidates[0] for kernel, candidates in CANDIDATES.items()})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))


def test_every_default_is_a_candidate():
    assert all(getattr(DEFAULT_TILES, kernel) in CANDIDATES[kernel] for kernel in asdict(DEFAULT_TILES))


def test_a_table_is_for_its_own_device_and_for_16_bits():
    write_table(table_path("NVIDIA H100 80GB HBM3"), TUNED, {})
    assert tiles_for("NVIDIA H100 80GB HBM3", torch.float16) == TUNED != DEFAULT_TILES
    assert tiles_for("NVIDIA H100 80GB HBM3", torch.float32) == DEFAULT_TILES
    assert tiles_for("NVIDIA H100 PCIe", torch.float16) == DEFAULT_TILES


def test_the_shard_launches_with_its_devices_table(phi3, device, monkeypatch):
    write_table(table_path(device.name), TUNED, {})
    launch, tiles = attention._launch, set()
    monkeypatch.setattr(attention, "_launch", lambda *args: tiles.add(args[6]) or launch(*args))
    shard = Shard(phi3, "gpu", dtype="bfloat16", graph_sizes=[])
    shard.generate([Request([1, 2])], 1)
    assert tiles == {TUNED.attend_prefill} and "tuned tiles" in shard.model.info.kernels


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"version": 0, "tiles": {}}, "version 0"),
        ({"version": 1, "tiles": {"attend_prefill": {"width": 64, "warps": 8, "stages": 2}}}, "no candidate"),
        ([], "unusable"),
    ],
)
def test_an_unusable_table_is_named_and_the_defaults_serve(caplog, table, reason):
    table_path("gpu").write_text(json.dumps(table))
    assert tiles_for("gpu", torch.bfloat16) == DEFAULT_TILES
    assert reason in caplog.text and "gpu.json" in caplog.text
