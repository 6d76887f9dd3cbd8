"""What the launcher tells the router, with every default already resolved."""

from dataclasses import dataclass, field
from pathlib import Path

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.engine.interface import Watermark
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.storage.s3_address import S3Address

DEFAULT_WATERMARK = Watermark(gamma=0.5, delta=2.0)  # LoRAX's and TGI's


@dataclass(frozen=True, slots=True)
class Cors:
    origins: tuple[str, ...]
    methods: tuple[str, ...]
    headers: tuple[str, ...]
    exposed_headers: tuple[str, ...]
    credentials: bool


@dataclass(frozen=True, slots=True)
class Collector:
    """The OTLP collector that traces are sent to."""

    url: str
    service_name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceConfig:
    """Where adapters may come from, and how they are kept."""

    cache_folder: Path
    roots: tuple[Path | S3Address, ...] = ()
    default_source: AdapterSource | None = None  # None: the adapter roots first, then the hub
    allowed: tuple[AdapterSource, ...]
    buckets: tuple[S3Address, ...] = ()  # what requests may name in S3, beside the roots
    hub_token: str | None = field(default=None, repr=False)  # the server's own, lent to every caller
    cache_bytes: int
    max_adapter_bytes: int
    downloads_at_once: int
    download_seconds: float
    refresh_seconds: float  # for which the hub's or S3's answer is trusted
    quiet_seconds: float = 1.5  # for which files must be at rest to count as a version


@dataclass(frozen=True, slots=True)
class NamedAdapter:
    """An adapter that a flag or vLLM's route has given a name, which may be its own id."""

    name: str
    target: AdapterName  # only the operator's token is ever kept here
    folder: Path | S3Address | None = None  # the operator's own, which no root or bucket need open
    published: bool = False  # whether that token opens it for every caller, or only for the first load
    private: bool = False  # its callers need tokens of their own, so no list shows the name
    pinned: bool = False  # it stays in the adapter pool


@dataclass(frozen=True, slots=True)
class RouterConfig:
    model_id: str  # the hub id, or the folder as the operator typed it
    model_sha: str | None  # the hub commit; None for a folder
    sources: SourceConfig
    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int  # prompts in one /v1/completions body
    payload_limit: int  # bytes of one request body
    version: str
    max_best_of: int = 2
    watermark: Watermark = DEFAULT_WATERMARK  # for the requests that ask for one
    return_full_text: bool = False  # the default on / and /invocations
    embedding_dim: int | None = None  # the default of `dimensions`
    grammars: bool = True  # whether answers can be held to formats and to tools
    served_names: tuple[str, ...] = ()
    named_adapters: tuple[NamedAdapter, ...] = ()  # loaded at the start
    default_adapter: str | None = None  # the name of the one for requests that name none
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tenants: tuple[Tenant, ...] = ()
    cors: Cors | None = None
    collector: Collector | None = None

    @property
    def needs_keys(self) -> bool:
        """An admin key alone guards only loading and unloading."""
        return self.api_key is not None or bool(self.tenants)

    @property
    def listed_names(self) -> tuple[str, ...]:
        """The model's names on the /v1 routes. Its id is understood too."""
        return self.served_names or (self.model_id,)
