"""The settings of the server, which all of its models share."""

# ruff: noqa: RUF009

import logging
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import values
from lorikeet_router.config.flag import flag


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """Network"""

    # HOSTNAME is not read, because containers set it to their own name.
    hostname: str = flag(
        "127.0.0.1", values.TEXT, "The address to listen on, or 0.0.0.0 for all", has_variable=False
    )
    port: int = flag(3000, values.PORT, "The HTTP port. With 0, a free one is picked", also="-p")
    grpc_port: int | None = flag(
        None, values.PORT, "Also serve gRPC, on this port of --hostname. With 0, a free one is picked"
    )
    ssl_certfile: Path | None = flag(
        None, values.FILE, "Serve HTTPS, and gRPC over TLS, with the certificate chain in this PEM file"
    )
    ssl_keyfile: Path | None = flag(
        None, values.FILE, "The certificate's private key, as a PEM file", "in --ssl-certfile"
    )
    max_concurrent_requests: int = flag(
        1024, values.COUNT, "The most requests that run or wait at once. Further ones get status 429"
    )
    payload_limit: int = flag(2_000_000, values.COUNT, "The most bytes in a request's body")
    graceful_termination_timeout: int = flag(
        90, values.SECONDS, "Seconds that open requests get to finish after SIGTERM or Ctrl-C"
    )


@dataclass(frozen=True, kw_only=True)
class AuthConfig:
    """Keys"""

    api_key: tuple[str, ...] = flag(
        (),
        values.KEYS,
        "Require this bearer token on every route but the health checks and the playground's page. "
        "Several are separated by spaces",
        secret=True,
    )
    admin_key: tuple[str, ...] = flag(
        (),
        values.ADMIN_KEYS,
        "The only keys that may load, unload and upload any adapter, and launch models",
        "--api-key",
        secret=True,
    )
    allow_model_launch: bool = flag(
        False,
        values.SWITCH,
        "Let the admin key launch and terminate base models, on Xinference's routes. "
        "Without --admin-key, the API key may. "
        "If no model is given, the server then starts with none",
    )
    tenant_keys: tuple[Tenant, ...] = flag(
        (),
        values.TENANTS,
        "A TOML file of tenants, each with its own keys, adapters and prefix cache. "
        "It is read again when it changes, and on SIGHUP",
    )

    allow_training_controls: bool = flag(
        False,
        values.SWITCH,
        "Let an admin's /pause hold all requests, and let /load_lora_adapter replace a name",
    )

    tenants_file: Path | None = None  # where `tenant_keys` was read from

    @property
    def needs_keys(self) -> bool:
        """Whether requests need a key. An admin key alone guards only the admin's routes."""
        return bool(self.api_key or self.tenant_keys)


@dataclass(frozen=True, kw_only=True)
class CorsConfig:
    """CORS"""

    cors_allow_origin: tuple[str, ...] = flag(
        (), values.ORIGINS, "The sites whose pages may call the server from a browser, or * for all"
    )
    cors_allow_method: tuple[str, ...] = flag(
        ("GET", "POST"), values.WORDS, "The HTTP methods that the allowed sites may use"
    )
    cors_allow_header: tuple[str, ...] = flag(
        (), values.WORDS, "Headers that the allowed sites may send, beside Content-Type and Authorization"
    )
    cors_expose_header: tuple[str, ...] = flag(
        (), values.WORDS, "Response headers that the allowed sites may read"
    )
    cors_allow_credentials: bool = flag(False, values.BOOL, "Let the allowed sites send cookies")


@dataclass(frozen=True, kw_only=True)
class MonitoringConfig:
    """Logs, metrics and traces"""

    log_level: int = flag(logging.INFO, values.LOG_LEVEL, "The lowest level that is logged", "info")
    json_output: bool = flag(False, values.SWITCH, "Write the log as one JSON object per line")
    env: bool = flag(
        False, values.SWITCH, "Log the versions, GPUs and settings at start-up", also="-e", has_variable=False
    )
    prometheus_port: int | None = flag(
        None, values.PORT, "Also serve /metrics, without a key, on this port of --hostname"
    )
    otlp_endpoint: str | None = flag(
        None, values.COLLECTOR, "Send a trace of each request to this OTLP/gRPC collector"
    )
    otlp_service_name: str = flag("lorikeet", values.TEXT, "The service name on exported traces")


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    """Downloads"""

    # The hub's client reads HUGGINGFACE_HUB_CACHE itself, once for the whole process.
    huggingface_hub_cache: Path | None = flag(
        None,
        values.NEW_FOLDER,
        "The folder for downloaded models and adapters",
        "the Hugging Face cache",
        has_variable=False,
    )
    download_only: bool = flag(
        False, values.SWITCH, "Download the model and the adapters that flags name, and exit"
    )


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Everything about the server but its models."""

    network: NetworkConfig = NetworkConfig()
    auth: AuthConfig = AuthConfig()
    cors: CorsConfig = CorsConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    downloads: DownloadConfig = DownloadConfig()
