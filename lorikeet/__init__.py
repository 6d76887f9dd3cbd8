"""Lorikeet serves one base model with a different LoRA adapter on every request."""

from typing import TYPE_CHECKING

__all__ = ["AsyncClient", "Blend", "Client"]

if TYPE_CHECKING:
    from lorikeet.client import AsyncClient, Blend, Client
else:

    def __getattr__(name: str) -> object:
        """The command line has no use for the client, and shouldn't wait for its imports."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from lorikeet import client

        return getattr(client, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
