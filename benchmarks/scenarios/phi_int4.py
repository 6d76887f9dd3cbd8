"""The scenario `bandwidth` on P's model."""

from functools import partial

from benchmarks.scenarios import bandwidth

POINT = bandwidth.POINT
run = partial(bandwidth.run, workload="P")
