"""Each shard's weights are, bit for bit, those that the format's own library reads."""

import pytest
import torch

from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import open_checkpoint
from lorikeet_server.distributed.partition import ALL, Partition
from lorikeet_server.model.config import read_spec

from .formats import FORMATS

pytestmark = pytest.mark.quantized


@pytest.mark.parametrize("name", FORMATS)
def test_every_slice_is_the_librarys(written, name):
    files = written(name)
    spec = read_spec(files.folder)
    with (
        open_checkpoint(files.folder, spec) as ours,
        open_checkpoint(files.dequantized, read_spec(files.dequantized)) as theirs,
    ):
        for share in [Partition(spec), Partition(spec, 1, 2), Partition(spec, 3, 4)]:
            precision = choose_precision(share, "", ours)
            assert precision.describe("float32") == FORMATS[name].held
            assert len(precision.kept) == 4 * spec.layers * FORMATS[name].held.startswith("int4")
            for parts, part in ((each, part) for each in spec.projections for part in each):
                expected = theirs.read_part(share, 1, part, "weight")
                assert torch.equal(ours.read_part(share, 1, part, "weight").float(), expected)
                if placing := precision.kept.get((1, parts)):
                    kept = ours.read_codes(share, 1, part, placing)
                    assert torch.equal(kept.floats() @ kept.arrange(torch.eye(kept.in_features)).T, expected)
        head = [each.read(each.tables[-1], slice(13, 50), ALL).float() for each in (ours, theirs)]
        assert torch.equal(*head)
