"""From the flags to where adapters may come from."""

from huggingface_hub import get_token

from lorikeet.config.settings import Settings
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.model_bucket import own_cache


def source_config(settings: Settings) -> SourceConfig:
    token = get_token() if settings.use_global_hf_token else None
    if settings.use_global_hf_token and not token:
        raise LaunchError("--use-global-hf-token finds no token; set HF_TOKEN, or leave the flag out")
    return SourceConfig(
        cache_folder=settings.adapter_cache or own_cache() / "adapters",
        roots=settings.adapter_root,
        default_source=settings.default_adapter_source,
        allowed=settings.allowed_adapter_sources,
        buckets=settings.allowed_s3_buckets,
        hub_token=token,
        cache_bytes=settings.adapter_cache_size,
        max_adapter_bytes=settings.max_adapter_size,
        downloads_at_once=settings.max_concurrent_downloads,
        download_seconds=settings.adapter_download_timeout,
        refresh_seconds=settings.adapter_refresh_interval,
    )
