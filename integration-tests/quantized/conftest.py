from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.support.quantized_models import WIDE
from tests.support.tiny_models import edit_tensors, write_model

from .formats import FORMATS


@dataclass(frozen=True)
class Written:
    folder: Path
    dequantized: Path  # an ordinary checkpoint of the weights that the format's library reads from it


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    @cache
    def write(name):
        root, case = tmp_path_factory.mktemp("quantized"), FORMATS[name]
        base = write_model(root / "base", case.family, **(WIDE | case.config))
        weights = case.write(base, root / "quantized")
        assert len(weights) >= 8
        if case.family == "gpt2":
            weights = {name: weight.T.contiguous() for name, weight in weights.items()}
        edit_tensors(base / "model.safetensors", {name: each.contiguous() for name, each in weights.items()})
        return Written(root / "quantized", base)

    return write
