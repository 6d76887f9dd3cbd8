"""From the flags to where adapters may come from."""

from lorikeet.settings import Settings
from lorikeet_router.config import SourceConfig


def source_config(settings: Settings) -> SourceConfig:
    return SourceConfig(roots=settings.adapter_root, default_source=settings.default_adapter_source)
