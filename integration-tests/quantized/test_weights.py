"""Each shard's weights are, bit for bit, those that the format's own library reads."""

import pytest
import torch

from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import open_checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec

from .formats import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_every_slice_is_the_librarys(written, name):
    files = written(name)
    spec = read_spec(files.folder)
    with (
        open_checkpoint(files.folder, spec) as ours,
        open_checkpoint(files.dequantized, read_spec(files.dequantized)) as theirs,
    ):
        for partition in [Partition(spec), Partition(spec, 1, 2), Partition(spec, 3, 4)]:
            precision = choose_precision(partition, "", ours)
            assert precision.describe("float32") == FORMATS[name].held
            assert len(precision.kept) == len(spec.projections) * FORMATS[name].held.startswith("int4")
            for parts in (*spec.projections.values(), (spec.head,)):
                for part in parts:
                    expected = theirs.read(part, "weight", partition).float()
                    assert torch.equal(ours.read(part, "weight", partition).float(), expected)
                    if plan := precision.kept.get(parts):
                        kept = ours.read_codes(part, partition, plan)
                        assert torch.equal(
                            kept.floats() @ kept.arrange(torch.eye(kept.in_features)).T, expected
                        )
