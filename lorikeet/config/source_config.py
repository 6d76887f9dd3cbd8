"""From the flags to where adapters may come from."""

from dataclasses import replace

from huggingface_hub import get_token

from lorikeet.config.settings import Settings
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.model_bucket import own_cache


def source_config(settings: Settings) -> SourceConfig:
    token = get_token() if settings.use_global_hf_token else None
    if settings.use_global_hf_token and not token:
        raise LaunchError("--use-global-hf-token finds no token; set HF_TOKEN, or leave the flag out")
    folder = settings.adapter_cache or own_cache() / "adapters"
    return replace(settings.runtime.sources, hub_token=token, adapter_cache=folder)
