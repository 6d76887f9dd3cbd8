"""All flags in one flat namespace, as a command line has them, and their split into the config's sections."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from lorikeet_router import config
from lorikeet_router.config import RuntimeConfig, ServerConfig


@dataclass(frozen=True, kw_only=True)
class Settings(
    config.ModelConfig,
    config.HardwareConfig,
    config.SourceConfig,
    config.AdapterConfig,
    config.LimitsConfig,
    config.GenerationConfig,
    config.NetworkConfig,
    config.AuthConfig,
    config.CorsConfig,
    config.MonitoringConfig,
    config.DownloadConfig,
):
    """Every flag's value. The rules between flags read this, and everything else gets sections."""

    # All models to serve, if --config lists any. `runtime` is then the first.
    models: tuple[RuntimeConfig, ...] = ()
    starts_empty: bool = False  # no model is named, and all will be launched
    # With --allow-model-launch, this makes a model's config from the server's flags and a caller's.
    configure: Callable[[Mapping[str, object], Mapping[str, object]], RuntimeConfig] | None = field(
        default=None, compare=False, repr=False
    )

    @property
    def served(self) -> tuple[RuntimeConfig, ...]:
        """The models that a server starts with."""
        return self.models or (() if self.starts_empty else (self.runtime,))

    @property
    def runtime(self) -> RuntimeConfig:
        is_plain = not self.json_output and self.log_level <= logging.INFO  # as a shard writes it by itself
        return RuntimeConfig(**self._sections(RuntimeConfig), relay_shard_log=not is_plain)

    @property
    def server(self) -> ServerConfig:
        return ServerConfig(**self._sections(ServerConfig))

    def _sections(self, group: type) -> dict[str, Any]:
        return {
            name: section(**{each.name: getattr(self, each.name) for each in fields(section)})
            for name, section in group.__annotations__.items()
            if section in SECTIONS
        }


SECTIONS = Settings.__bases__
