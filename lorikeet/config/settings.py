"""The flags that take effect. The parser, --help and docs/reference/flags.md are all made from this."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from lorikeet.config import aliases, values
from lorikeet.config.aliases import Alias
from lorikeet.config.flag import Flag
from lorikeet.config.quantize import QUANTIZE
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.config import DEFAULT_WATERMARK
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.storage.s3_address import S3Address

DEFAULT_MODEL = "microsoft/Phi-3-mini-4k-instruct"
DEFAULT_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True, kw_only=True)
class Model:
    model_id: Annotated[
        str, Flag(values.TEXT, "A folder, a hub id, id@revision, or s3://bucket/prefix; it may be an adapter")
    ] = DEFAULT_MODEL
    source: Annotated[
        AdapterSource | None, Flag(values.SOURCE, "With s3, --model-id may leave out s3://")
    ] = None
    revision: Annotated[str | None, Flag(values.TEXT, "A branch, tag or commit", "main")] = None
    dtype: Annotated[
        str,
        Flag(
            values.one_of("float32", "bfloat16", "float16"), "The type of the weights, adapters and KV cache"
        ),
    ] = "bfloat16"
    quantize: Annotated[
        str | None,
        Flag(QUANTIZE, "Rounds the base's weights as they load; LoRAX's and TGI's names too", "off"),
    ] = None
    rope_scaling: Annotated[
        str | None,
        Flag(
            values.one_of("linear", "dynamic"),
            "Rotary scaling, for a model that has none",
            "linear, given a factor",
        ),
    ] = None
    rope_factor: Annotated[float, Flag(values.FACTOR, "How far that scaling stretches the context")] = 1.0
    tokenizer_config_path: Annotated[
        Path | None, Flag(values.FILE, "Read instead of the model's tokenizer_config.json")
    ] = None
    chat_template: Annotated[
        str | None, Flag(values.TEMPLATE, "A Jinja template, or its file", "the model's")
    ] = None
    huggingface_hub_cache: Annotated[
        Path | None,
        Flag(
            values.NEW_FOLDER,
            "The folder for downloaded models and adapters",
            "the hub client's",
            variable=False,
        ),
    ] = None
    weights_cache_override: Annotated[
        Path | None,
        Flag(values.FOLDER, "A folder with the weights; only the other files come from --model-id"),
    ] = None
    download_only: Annotated[bool, Flag(values.SWITCH, "Download the model and named adapters, and exit")] = (
        False
    )


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: Annotated[
        str,
        Flag(values.one_of("auto", "cpu", "cuda"), "Where the model runs; auto takes a GPU if there is one"),
    ] = "auto"
    kernels: Annotated[
        str,
        Flag(values.one_of("auto", "reference", "cpu", "gpu"), "The back end; auto takes the device's own"),
    ] = "auto"
    num_shard: Annotated[
        int, Flag(values.SHARDS, "The tensor-parallel size: processes, each with its own GPU")
    ] = 1
    sharded: Annotated[bool, Flag(values.BOOL, "Without --num-shard, a shard for each visible GPU")] = False
    cuda_memory_fraction: Annotated[float, Flag(values.FRACTION, "The share of each GPU's memory to use")] = (
        1.0
    )
    cuda_graphs: Annotated[
        tuple[int, ...],
        Flag(values.GRAPH_SIZES, "Batch sizes to capture, or 0 for none", "13 sizes from 1 to 256"),
    ] = DEFAULT_GRAPH_SIZES
    eager: Annotated[bool, Flag(values.SWITCH, "The same as --cuda-graphs 0")] = False
    speculate: Annotated[
        int,
        Flag(
            values.DRAFTS,
            "Tokens to guess from a request's own text, and check in one step",
            also="--speculative-tokens",
        ),
    ] = 0


@dataclass(frozen=True, kw_only=True)
class Sources:
    adapter_root: Annotated[
        tuple[Path | S3Address, ...], Flag(values.ROOTS, 'The adapter_id "x" means DIR/x')
    ] = ()
    default_adapter_source: Annotated[
        AdapterSource | None,
        Flag(values.SOURCE, "The source for requests that name none", "the roots, then the hub"),
    ] = None
    adapter_source: Annotated[
        AdapterSource | None, Flag(values.SOURCE, "The source of --adapter-id, and the default for requests")
    ] = None
    allowed_adapter_sources: Annotated[
        tuple[AdapterSource, ...], Flag(values.SOURCES, "Where adapters may come from")
    ] = ("local", "hub", "s3")
    allowed_s3_buckets: Annotated[
        tuple[S3Address, ...], Flag(values.BUCKETS, "S3 buckets that requests may load adapters from")
    ] = ()
    use_global_hf_token: Annotated[
        bool,
        Flag(
            values.SWITCH,
            "Every caller may use what the server's hub token opens",
            also="--lorax-use-global-hf-token",
        ),
    ] = False
    adapter_refresh_interval: Annotated[
        int, Flag(values.SECONDS, "Seconds within which a moved branch or S3 object takes effect")
    ] = 60
    adapter_cache: Annotated[
        Path | None,
        Flag(values.NEW_FOLDER, "The disk cache for adapters", "lorikeet/adapters in the hub's cache"),
    ] = None
    adapter_cache_size: Annotated[int, Flag(values.SIZE, "The disk cache's budget", "20GiB")] = 20 << 30
    max_adapter_size: Annotated[int, Flag(values.SIZE, "The limit on one adapter's files", "8GiB")] = 8 << 30
    max_concurrent_downloads: Annotated[int, Flag(values.COUNT, "Adapters that download at once")] = 8
    adapter_download_timeout: Annotated[int, Flag(values.COUNT, "Seconds for one adapter to arrive")] = 300


@dataclass(frozen=True, kw_only=True)
class Adapters:
    adapter_id: Annotated[
        str | None, Flag(values.TEXT, "An adapter for the requests that name none, loaded at the start")
    ] = None
    preloaded_adapter_ids: Annotated[
        tuple[Alias, ...], Flag(aliases.IDS, "Adapters to load at the start")
    ] = ()
    preloaded_adapter_source: Annotated[
        AdapterSource | None, Flag(values.SOURCE, "The source of --preloaded-adapter-ids", "as for requests")
    ] = None
    lora_adapters: Annotated[
        tuple[Alias, ...], Flag(aliases.IDS_OR_PAIRS, "Adapters to load at the start, as TGI spells it")
    ] = ()
    lora_modules: Annotated[
        tuple[Alias, ...], Flag(aliases.MODULES, "Adapters to load at the start, as vLLM spells it")
    ] = ()
    max_added_tokens: Annotated[
        int, Flag(values.ROWS, "How far an adapter may grow the model's vocabulary")
    ] = 256
    adapter_memory: Annotated[
        int | None,
        Flag(values.SIZE, "Each shard's pool of loaded adapters, as in 64MiB", "a fifth of what is left"),
    ] = None
    adapter_memory_fraction: Annotated[
        float | None,
        Flag(values.SHARE, "The adapter pool, as a share of the memory that is free at the start"),
    ] = None
    adapter_host_memory: Annotated[
        int | None,
        Flag(
            values.SIZE,
            "Pinned host memory for adapters evicted from a GPU",
            "a fifth of the host's free memory",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_input_tokens: Annotated[
        int | None,
        Flag(values.TOKENS, "The longest prompt", "one less than the total", also="--max-input-length"),
    ] = None
    max_total_tokens: Annotated[
        int | None,
        Flag(
            values.TOKENS,
            "The limit on prompt plus answer",
            "the model's, if it fits",
            also="--max-model-len",
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[
        int | None, Flag(values.TOKENS, "A ceiling on the prompt tokens of one step")
    ] = None
    max_batch_total_tokens: Annotated[
        int | None, Flag(values.TOKENS, "Tokens in the KV cache", "sized from the free memory")
    ] = None
    prefix_caching: Annotated[
        bool, Flag(values.BOOL, "Whether requests reuse the KV cache of earlier ones")
    ] = True
    max_batch_size: Annotated[int, Flag(values.COUNT, "Requests that run at once; others wait")] = 256
    max_concurrent_requests: Annotated[
        int, Flag(values.COUNT, "Requests that run or wait; others get 429")
    ] = 1024
    max_best_of: Annotated[int, Flag(values.COUNT, "Answers that one request may sample to pick from")] = 20
    max_stop_sequences: Annotated[int, Flag(values.COUNT, "Stop strings in one request")] = 64
    max_top_n_tokens: Annotated[int, Flag(values.COUNT, "Likeliest tokens reported for each position")] = 20
    max_client_batch_size: Annotated[int, Flag(values.COUNT, "Prompts in one /v1/completions request")] = 1024
    payload_limit: Annotated[int, Flag(values.COUNT, "Bytes of one request's body")] = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Answers:
    watermark_gamma: Annotated[
        float, Flag(values.PART, "The share of the vocabulary that a watermark favours")
    ] = DEFAULT_WATERMARK.gamma
    watermark_delta: Annotated[float, Flag(values.BIAS, "The bias on the logits of favoured tokens")] = (
        DEFAULT_WATERMARK.delta
    )
    return_full_text: Annotated[
        bool, Flag(values.SWITCH, "As in TGI, / and /invocations repeat the prompt unless told not to")
    ] = False
    disable_grammar_support: Annotated[
        bool, Flag(values.SWITCH, "Refuse requests with a format or with tools to call")
    ] = False
    embedding_dim: Annotated[
        int | None, Flag(values.COUNT, "Embeddings keep their first N numbers by default", "all")
    ] = None


@dataclass(frozen=True, kw_only=True)
class Access:
    # Containers set HOSTNAME to their own name.
    hostname: Annotated[
        str, Flag(values.TEXT, "The address to listen on, or 0.0.0.0 for all", variable=False)
    ] = "127.0.0.1"
    port: Annotated[int, Flag(values.PORT, "The HTTP port; 0 picks a free one", also="-p")] = 3000
    grpc_port: Annotated[
        int | None, Flag(values.PORT, "Also serve gRPC, on this port of --hostname; 0 picks a free one")
    ] = None
    served_model_name: Annotated[
        tuple[str, ...], Flag(values.NAMES, "The base model's names on the /v1 routes", "its id")
    ] = ()
    api_key: Annotated[
        str | None, Flag(values.KEY, "A bearer token for every route but health and the playground's page")
    ] = field(default=None, repr=False)
    admin_key: Annotated[
        str | None, Flag(values.KEY, "The only key that may load and unload adapters", "--api-key")
    ] = field(default=None, repr=False)
    tenant_keys: Annotated[
        tuple[Tenant, ...],
        Flag(values.TENANTS, "Keys that are confined to their own adapters and prefix cache"),
    ] = ()
    cors_allow_origin: Annotated[
        tuple[str, ...], Flag(values.ORIGINS, "Sites whose pages may call the server, or * for all")
    ] = ()
    cors_allow_method: Annotated[
        tuple[str, ...], Flag(values.WORDS, "HTTP methods that those sites may use")
    ] = ("GET", "POST")
    cors_allow_header: Annotated[
        tuple[str, ...],
        Flag(values.WORDS, "Headers that those sites may send, beside Content-Type and Authorization"),
    ] = ()
    cors_expose_header: Annotated[
        tuple[str, ...], Flag(values.WORDS, "Reply headers that those sites may read")
    ] = ()
    cors_allow_credentials: Annotated[bool, Flag(values.BOOL, "Whether those sites may send cookies")] = False


@dataclass(frozen=True, kw_only=True)
class Operation:
    log_level: Annotated[int, Flag(values.LOG_LEVEL, "The lowest level that is logged", "info")] = (
        logging.INFO
    )
    json_output: Annotated[bool, Flag(values.SWITCH, "Log a JSON object a line")] = False
    prometheus_port: Annotated[
        int | None, Flag(values.PORT, "Also serve /metrics, without a key, on this port of --hostname")
    ] = None
    otlp_endpoint: Annotated[
        str | None, Flag(values.COLLECTOR, "Send a trace of each request to this OTLP/gRPC collector")
    ] = None
    otlp_service_name: Annotated[str, Flag(values.TEXT, "The service name on exported traces")] = "lorikeet"
    env: Annotated[
        bool, Flag(values.SWITCH, "First log the versions, GPUs and settings", also="-e", variable=False)
    ] = False
    graceful_termination_timeout: Annotated[
        int, Flag(values.SECONDS, "Seconds for running requests to finish after a signal")
    ] = 90
    shard_timeout: Annotated[
        int, Flag(values.COUNT, "Seconds for one step or adapter load, after which the shard is restarted")
    ] = 120


@dataclass(frozen=True, kw_only=True)
class Settings(Model, Hardware, Sources, Adapters, Limits, Answers, Access, Operation):
    """Each base class is a heading, and each field a flag."""
