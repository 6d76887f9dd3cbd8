"""The settings of one served model. Each field that is made with `flag` is the flag of that name."""

# ruff: noqa: RUF009

from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.config import aliases, values
from lorikeet_router.config.aliases import Alias
from lorikeet_router.config.flag import flag
from lorikeet_router.engine.interface import LogprobsMode, Watermark
from lorikeet_router.storage.files import AdapterSource
from lorikeet_router.storage.s3_address import S3Address

DEFAULT_MODEL = "microsoft/Phi-3-mini-4k-instruct"
DEFAULT_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_TRANSFORMERS_LACKS = (
    *("batched steps", "chunked prefill", "prefix cache", "speculation", "several shards", "quantisation"),
    *("CUDA graphs", "blends", "aLoRA", "classifiers", "added tokens"),
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Base model"""

    model_id: str = flag(
        DEFAULT_MODEL,
        values.TEXT,
        "The model to serve: a folder, a hub id, id@revision or s3://bucket/prefix. "
        "An adapter is served on the base model that it names",
    )
    source: AdapterSource | None = flag(None, values.SOURCE, "With s3, --model-id may leave out s3://")
    revision: str | None = flag(None, values.TEXT, "The model's branch, tag or commit on the hub", "main")
    served_model_name: tuple[str, ...] = flag(
        (), values.NAMES, "The names that the /v1 routes give the base model", "its id"
    )
    model_impl: str = flag(
        "auto",
        values.one_of("auto", "vllm", "transformers"),
        "With transformers, that library and PEFT run the model: any that it knows, but slowly. "
        "The other two values mean Lorikeet's own code, and never fall back",
    )
    dtype: str = flag("bfloat16", values.DTYPE, "The number type of the weights, adapters and KV cache")
    quantize: str | None = flag(
        None,
        values.QUANTIZE,
        "Quantise the base model's weights while loading. LoRAX's and TGI's values work",
        "off",
    )
    kv_cache_dtype: str = flag(
        "auto",
        values.POOL_DTYPE,
        "int8 fits about twice as many tokens in the KV cache, and changes answers a little. "
        "auto is --dtype. vLLM's and TGI's fp8 values mean int8",
    )
    adapter_dtype: str = flag(
        "auto",
        values.POOL_DTYPE,
        "int8 fits about twice as many adapters in the pool, and changes answers a little. "
        "auto is --dtype. The fp8 values mean int8",
    )
    rope_scaling: str | None = flag(
        None,
        values.one_of("linear", "dynamic"),
        "The kind of RoPE scaling, for a model that has none of its own",
        "linear, with --rope-factor",
    )
    rope_factor: float = flag(1.0, values.FACTOR, "The factor by which RoPE scaling extends the context")
    tokenizer_config_path: Path | None = flag(
        None, values.FILE, "A file to use instead of the model's tokenizer_config.json"
    )
    chat_template: str | None = flag(
        None, values.TEMPLATE, "The Jinja chat template, as a file or as text", "the model's"
    )
    weights_cache_override: Path | None = flag(
        None, values.FOLDER, "Read the weights from this folder, and only the other files from --model-id"
    )

    @property
    def uses_transformers(self) -> bool:
        return self.model_impl == "transformers"

    @property
    def lacks(self) -> tuple[str, ...]:
        """What the model's implementation can't do, for the log and /info."""
        return _TRANSFORMERS_LACKS if self.uses_transformers else ()


@dataclass(frozen=True, kw_only=True)
class HardwareConfig:
    """Hardware"""

    device: str = flag("auto", values.DEVICE, "Where the model runs. With auto, on a GPU if there is one")
    kernels: str = flag("auto", values.KERNELS, "The kernel back end. With auto, the one for the device")
    skip_self_test: bool = flag(
        False, values.SWITCH, "Don't compare the kernels with the reference ops at start-up"
    )
    num_shard: int = flag(1, values.SHARDS, "The tensor-parallel size. Each shard is a process with one GPU")
    sharded: bool = flag(False, values.BOOL, "Start a shard on each visible GPU, unless --num-shard is given")
    cuda_memory_fraction: float = flag(1.0, values.FRACTION, "The share of each GPU's memory to use")
    cuda_graphs: tuple[int, ...] = flag(
        DEFAULT_GRAPH_SIZES,
        values.GRAPH_SIZES,
        "The batch sizes to capture CUDA graphs for, or 0 for none",
        "13 sizes from 1 to 256",
    )
    eager: bool = flag(False, values.SWITCH, "Capture no CUDA graphs, like --cuda-graphs 0")
    speculate: int = flag(
        0,
        values.DRAFTS,
        "Speculative decoding: how many tokens to draft in each step, at most",
        also="--speculative-tokens",
    )
    draft: str = flag(
        "lookup",
        values.one_of("lookup", "self"),
        "Where --speculate gets its drafts. lookup matches n-grams in the request's text. "
        "self also runs a 4-bit copy of the model under the request's adapter, which helps on any text",
    )
    shard_timeout: int = flag(
        120, values.COUNT, "Restart a shard that takes more seconds than this for a step or an adapter load"
    )


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """Adapter sources"""

    adapter_root: tuple[Path | S3Address, ...] = flag(
        (), values.ROOTS, 'A folder or S3 prefix that holds adapters: the adapter_id "x" then means DIR/x'
    )
    adapter_upload_root: Path | S3Address | None = flag(
        None,
        values.UPLOAD_ROOT,
        "A folder or S3 prefix that adapters may be uploaded to. It is also a root",
        "uploads are off",
    )
    default_adapter_source: AdapterSource | None = flag(
        None, values.SOURCE, "Where to look when a request names no adapter_source", "the roots, then the hub"
    )
    adapter_source: AdapterSource | None = flag(
        None, values.SOURCE, "The source of --adapter-id, and the default of --default-adapter-source"
    )
    allowed_adapter_sources: tuple[AdapterSource, ...] = flag(
        ("local", "hub", "s3"), values.SOURCES, "The sources that requests may load adapters from"
    )
    allowed_s3_buckets: tuple[S3Address, ...] = flag(
        (), values.BUCKETS, "S3 buckets that requests may load adapters from"
    )
    use_global_hf_token: bool = flag(
        False,
        values.SWITCH,
        "Let every caller use the private adapters that the server's own hub token can read",
        also="--lorax-use-global-hf-token",
    )
    adapter_refresh_interval: float = flag(
        60, values.SECONDS, "Seconds after which the hub or S3 is asked again for an adapter's newest version"
    )
    adapter_cache: Path | None = flag(
        None,
        values.NEW_FOLDER,
        "The folder of the adapters' disk cache",
        "lorikeet/adapters in the hub cache",
    )
    adapter_cache_size: int = flag(20 << 30, values.SIZE, "The size limit of the disk cache", "20GiB")
    max_adapter_size: int = flag(8 << 30, values.SIZE, "The size limit of one adapter's files", "8GiB")
    max_concurrent_downloads: int = flag(8, values.COUNT, "How many adapters may download at once")
    adapter_download_timeout: float = flag(300, values.COUNT, "Seconds that one adapter's download may take")

    hub_token: str | None = field(default=None, repr=False)  # the server's, found for --use-global-hf-token
    quiet_seconds: float = 1.5  # how long an adapter's files must be unchanged to count as a version
    any_folder: bool = False  # an absolute id may lie outside the roots, for `LLM`'s local caller


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """Loaded adapters"""

    adapter_id: str | None = flag(
        None, values.TEXT, "The adapter for requests that name none. It is loaded at start-up"
    )
    preloaded_adapter_ids: tuple[Alias, ...] = flag((), aliases.IDS, "Adapters to load at start-up")
    preloaded_adapter_source: AdapterSource | None = flag(
        None, values.SOURCE, "The source of --preloaded-adapter-ids", "as for requests"
    )
    lora_adapters: tuple[Alias, ...] = flag(
        (), aliases.IDS_OR_PAIRS, "Adapters to load at start-up, with optional names, as in TGI"
    )
    lora_modules: tuple[Alias, ...] = flag(
        (), aliases.MODULES, "Adapters to load at start-up, with names, as in vLLM"
    )
    max_added_tokens: int = flag(256, values.ROWS, "How many tokens an adapter may add to the vocabulary")
    adapter_memory: int | None = flag(
        None,
        values.SIZE,
        "Each shard's memory for loaded adapters (the adapter pool), as in 64MiB",
        "a fifth of what the weights leave",
    )
    adapter_memory_fraction: float | None = flag(
        None, values.SHARE, "The adapter pool's size, as a share of the memory that is free at start-up"
    )
    adapter_host_memory: int | None = flag(
        None,
        values.SIZE,
        "Pinned host memory for adapters that were evicted from a GPU",
        "a fifth of the host's free memory",
    )


@dataclass(frozen=True, kw_only=True)
class LimitsConfig:
    """Limits"""

    # In the four counts of tokens, 0 means automatic. A running model's config has the first two worked out.
    max_input_tokens: int = flag(
        0, values.TOKENS, "The most tokens in a prompt", "one less than the total", also="--max-input-length"
    )
    max_total_tokens: int = flag(
        0,
        values.TOKENS,
        "The most tokens in a prompt and its answer together",
        "the model's context, if the KV cache holds it",
        also="--max-model-len",
    )
    max_batch_prefill_tokens: int = flag(
        0, values.TOKENS, "The most prompt tokens in one step. A longer prompt takes several", "automatic"
    )
    max_batch_total_tokens: int = flag(
        0, values.TOKENS, "The size of the KV cache, in tokens", "sized from the free memory"
    )
    prefix_caching: bool = flag(True, values.BOOL, "Reuse the KV cache of prompts that begin alike")
    max_batch_size: int = flag(256, values.COUNT, "The most requests that run at once. Further ones wait")
    max_best_of: int = flag(20, values.COUNT, "The largest best_of that a request may ask for")
    max_stop_sequences: int = flag(64, values.COUNT, "The most stop strings in one request")
    max_top_n_tokens: int = flag(20, values.COUNT, "The most top logprobs that a request may ask for")
    max_client_batch_size: int = flag(1024, values.COUNT, "The most prompts in one /v1/completions request")


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """Generation"""

    generation_config: str | Path = flag(
        "vllm",
        values.GENERATION_CONFIG,
        "Where sampling defaults come from. With auto, the adapter's or the model's generation_config.json; "
        "with vllm, the API's own; or a folder with such a file",
    )
    override_generation_config: tuple[tuple[str, object], ...] = flag(
        (), values.JSON_OBJECT, 'Sampling defaults that win over those, as in {"temperature": 0.5}'
    )
    # The watermark's defaults are LoRAX's and TGI's.
    watermark_gamma: float = flag(0.5, values.PART, "The share of the vocabulary on a watermark's green list")
    watermark_delta: float = flag(2.0, values.BIAS, "The logit bias of the tokens on that green list")
    return_full_text: bool = flag(
        False, values.SWITCH, "Make / and /invocations repeat the prompt in the answer by default, as in TGI"
    )
    logprobs_mode: LogprobsMode = flag(
        "raw_logprobs",
        values.one_of(*get_args(LogprobsMode)),
        "Report the model's own logprobs, or those of the distribution that was sampled",
    )
    disable_grammar_support: bool = flag(
        False, values.SWITCH, "Refuse requests for structured output or tool calls"
    )
    reasoning_parser: str | None = flag(
        None,
        # All but the first two are vLLM's names. They matter only if the chat template shows no thoughts.
        values.one_of(
            *("auto", "none", "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3", "nemotron_v3"),
            *("nano_v3", "gemma4", "mistral", "openai_gptoss"),
        ),
        "Move a chat completion's thoughts from `content` to `reasoning`",
        "auto, but none for the families of version 0.1.0",
    )
    embedding_dim: int | None = flag(
        None, values.COUNT, "Cut embeddings to N dimensions, unless a request gives its own number", "all"
    )

    @property
    def watermark(self) -> Watermark:
        return Watermark(self.watermark_gamma, self.watermark_delta)


@dataclass(frozen=True, slots=True)
class NamedAdapter:
    """An adapter that a flag or /v1/load_lora_adapter has registered under a name, which may be its id."""

    name: str
    target: AdapterName  # the only hub token that is ever kept here is the operator's
    folder: Path | S3Address | None = None  # given by the operator, so it may lie outside the roots
    published: bool = False  # the operator's token opens it for every caller, not only for the first load
    private: bool = False  # callers need hub tokens of their own, so no listing shows the name
    pinned: bool = False  # it is never evicted from the adapter pool
    frozen: bool = False  # it stays at the version that was loaded


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Everything about one served model."""

    model: ModelConfig = ModelConfig()
    hardware: HardwareConfig = HardwareConfig()
    sources: SourceConfig = SourceConfig()
    adapters: AdapterConfig = AdapterConfig()
    limits: LimitsConfig = LimitsConfig()
    generation: GenerationConfig = GenerationConfig()

    # Whether the shards' log goes through this process's `logging`. If not, they write to its standard error,
    # where they can draw progress bars.
    relay_shard_log: bool = True

    # These are worked out from the flags while the model starts.
    model_sha: str | None = None  # the hub commit or S3 version; None for a folder
    named_adapters: tuple[NamedAdapter, ...] = ()  # the adapters to preload
    default_adapter: str | None = None  # the name of the adapter for requests that name none

    @property
    def listed_names(self) -> tuple[str, ...]:
        """The model's names on the /v1 routes, which also accept its id."""
        return self.model.served_model_name or (self.model.model_id,)
