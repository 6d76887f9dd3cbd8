"""All flags in one flat namespace, as a command line has them, and their split into the config's sections."""

import logging
from dataclasses import dataclass, fields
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

    models: tuple[
        RuntimeConfig, ...
    ] = ()  # all models to serve, if --config lists any; `runtime` is the first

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
