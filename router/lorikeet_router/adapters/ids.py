"""How a request names an adapter or a blend, before anything has been looked up."""

from dataclasses import dataclass, field

from lorikeet_router.engine.interface import SignMethod, Strategy
from lorikeet_router.storage.files import AdapterSource

BASE_MODEL = "__base_model__"  # the id of the base model, even on a server that has a default adapter


@dataclass(frozen=True, slots=True)
class AdapterName:
    id: str
    source: AdapterSource | None = None  # None: the adapter roots first, then the hub
    token: str | None = field(default=None, repr=False)  # the caller's, for a private adapter on the hub


@dataclass(frozen=True, slots=True)
class BlendName:
    """The adapters that a request wants merged, and how to merge them."""

    members: tuple[AdapterName, ...]
    weights: tuple[float, ...]
    strategy: Strategy
    density: float
    sign_method: SignMethod
