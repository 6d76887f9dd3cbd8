"""The base's modules that an adapter may change, by their paths."""

import re
from dataclasses import dataclass

from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weight_names import Linear

_IN_BLOCK = re.compile(r"(?P<blocks>[a-z.]+)\.(?P<number>0|[1-9][0-9]{0,8})\.(?P<name>.+)")


@dataclass(frozen=True)
class Module:
    """A linear layer or a norm. The embedding and the head are linear layers of one part, in no block."""

    layer: int | None
    linear: Linear | None = None
    norm: str = ""  # its role in a block, or "final"
    transposed: bool = False  # its weight is [in_features, out_features]
    number: int | None = None  # of its block, as its path has it

    @property
    def parts(self) -> tuple[str, ...]:
        return self.linear.parts if self.linear else (f"{self.norm} norm",)


EMBEDDING = Module(None, Linear(("embedding",)), transposed=True)
HEAD = Module(None, Linear(("head",)))
SCORE = Module(None, Linear(("score",)))  # a classifier has this in place of the head


class Modules:
    """A fused pair applies exactly to a split base, and the reverse. So all its names serve."""

    def __init__(self, spec: ModelSpec, task: str) -> None:
        # An adapter for features is trained on the model without its head, whose paths are shorter.
        self._prefixes = ("", "model.") if task == "FEATURE_EXTRACTION" else ("",)
        self._outside: dict[str, Module] = {}
        self._inside: dict[tuple[str, str], tuple[int, Linear | None, str, bool]] = {}
        own = spec.family.weight_names
        for naming in own + spec.family.adapter_names:
            for name, linear in naming.linears.items():
                if spec.heads == spec.kv_heads or not linear.interleaved:
                    self._inside[naming.blocks, name] = naming.first_block, linear, "", naming.transposed
        for naming in own:
            self._inside |= {
                (naming.blocks, naming.norms[role]): (naming.first_block, None, role, False)
                for role in spec.norms
            }
            self._outside[naming.embedding] = EMBEDDING
            self._outside[naming.after_blocks(spec.layers, naming.head)] = HEAD
            self._outside[naming.after_blocks(spec.layers, naming.final_norm)] = Module(None, norm="final")
        if task == "SEQ_CLS":
            self._outside = {path: each for path, each in self._outside.items() if each != HEAD}
            self._outside["score"] = SCORE

    def at(self, path: str) -> Module | None:
        """Its layer may be one that the model lacks."""
        return next((found for prefix in self._prefixes if (found := self._at(prefix + path))), None)

    def _at(self, path: str) -> Module | None:
        found = _IN_BLOCK.fullmatch(path)
        if not found or (found["blocks"], found["name"]) not in self._inside:
            return self._outside.get(path)
        first_block, linear, norm, transposed = self._inside[found["blocks"], found["name"]]
        return Module(int(found["number"]) - first_block, linear, norm, transposed, int(found["number"]))

    def exists(self, name: str) -> bool:
        """Whether a config's name for a module means something in the model."""
        paths = [*self._outside, *(inside for _, inside in self._inside)]
        return any(f".{name}." in f".{path}." for path in paths)
