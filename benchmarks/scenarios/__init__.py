"""One scenario a file. Its docstring's first line says what it measures, `POINT` what its points are, and
`run` takes the measurements and returns the ratios.
"""

from importlib import import_module

_NAMES = (
    "adapters",
    "fastest-peer",
    "one-stream",
    "phi",
    "families",
    "bandwidth",
    "phi-int4",
    "sampling",
    "limits",
    "many-adapters",
    "cold-adapter",
    "new-version",
    "long-prompt",
    "start",
    "speculation",
    "self-drafting",
    "flood",
    "router",
    "overlap",
    "churn",
    "run-batch",
)
SCENARIOS = {name: import_module(f"{__name__}.{name.replace('-', '_')}") for name in _NAMES}
