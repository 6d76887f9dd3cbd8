"""Lorikeet serves one base model with a different LoRA adapter on every request."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["LLM", "AsyncClient", "Blend", "Client", "LoRARequest", "SamplingParams"]

if TYPE_CHECKING:
    from lorikeet.client import AsyncClient, Blend, Client
    from lorikeet.llm import LLM, LoRARequest, SamplingParams
else:

    def __getattr__(name: str) -> object:
        """Import on first use, so that the command line, the client and `LLM` don't wait for each other."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "client" if name in ("AsyncClient", "Blend", "Client") else "llm"
        return getattr(import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
