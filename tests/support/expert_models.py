"""A check of a mixed batch, for the tests of mixtures of experts."""

from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request
from tests.support.tiny_models import Judge, prompt


def assert_serves(shard, adapter, judge, base):
    adapted, plain = shard.generate([Request(prompt(13), adapter), Request(prompt(4))], 2, chunk=11)
    without = Judge(base)
    assert adapted.distance(judge) < FLOAT32_TOLERANCE
    assert adapted.distance(without) > CLEARLY_WRONG
    assert plain.distance(without) < FLOAT32_TOLERANCE
