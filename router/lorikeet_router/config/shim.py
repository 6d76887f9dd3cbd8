"""The flat config's names, until every module reads the sections."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from lorikeet_router.config.model import RuntimeConfig
from lorikeet_router.config.server import ServerConfig

_RENAMED = {"served_names": "served_model_name", "tenants": "tenant_keys"}


class Cors(NamedTuple):
    origins: tuple[str, ...]
    methods: tuple[str, ...]
    headers: tuple[str, ...]
    exposed_headers: tuple[str, ...]
    credentials: bool


@dataclass(frozen=True, kw_only=True)
class RouterConfig(RuntimeConfig):
    server: ServerConfig
    version: str = version("lorikeet")

    def __getattr__(self, name: str) -> Any:
        if name == "cors":
            return Cors(*vars(self.server.cors).values()) if self.server.cors.cors_allow_origin else None
        if name == "grammars":
            return not self.generation.disable_grammar_support
        name = _RENAMED.get(name, name)
        for section in (self.model, self.limits, self.generation, self.server.network, self.server.auth):
            if hasattr(section, name):
                return getattr(section, name)
        raise AttributeError(name)
