"""The settings, in sections: a `RuntimeConfig` for each model, and a `ServerConfig` for what they share.

A section's docstring is its heading in --help.
"""

from importlib.metadata import version

from lorikeet_router.config.model import (
    AdapterConfig,
    GenerationConfig,
    HardwareConfig,
    LimitsConfig,
    ModelConfig,
    NamedAdapter,
    RuntimeConfig,
    SourceConfig,
)
from lorikeet_router.config.server import (
    AuthConfig,
    CorsConfig,
    DownloadConfig,
    MonitoringConfig,
    NetworkConfig,
    ServerConfig,
)

__all__ = [
    "VERSION",
    "AdapterConfig",
    "AuthConfig",
    "CorsConfig",
    "DownloadConfig",
    "GenerationConfig",
    "HardwareConfig",
    "LimitsConfig",
    "ModelConfig",
    "MonitoringConfig",
    "NamedAdapter",
    "NetworkConfig",
    "RuntimeConfig",
    "ServerConfig",
    "SourceConfig",
]

VERSION = version("lorikeet")
