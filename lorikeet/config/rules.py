"""The rules between flags: what one implies for another, which contradict, and which have no effect."""

import ipaddress
import logging
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorikeet.config.environment import count_gpus, listed_gpus
from lorikeet.config.settings import Settings
from lorikeet_router.config.values import FP8_SUBSTITUTES, QUANTIZE_SUBSTITUTES
from lorikeet_router.errors import LaunchError
from lorikeet_router.storage.s3_address import SCHEME, S3Address

Notice = tuple[int, str]  # a log level and a message
Origins = Mapping[str, str]  # for each field that was set, the flag or variable that set it

# Prompts are computed in chunks, so they may be longer than --max-batch-prefill-tokens.
_ORDERED_LIMITS = (
    ("max_input_tokens", "below", "max_total_tokens"),
    ("max_input_tokens", "below", "max_batch_total_tokens"),
    ("max_total_tokens", "at most", "max_batch_total_tokens"),
    ("max_batch_prefill_tokens", "at most", "max_batch_total_tokens"),
)
_POOL_TYPES = ("kv_cache_dtype", "adapter_dtype")
# The fields that only Lorikeet's own model code honours, with the values that ask nothing of it.
_NATIVE_ONLY: dict[str, tuple[object, ...]] = {
    "quantize": (None,),
    "rope_factor": (1,),
    "kernels": ("auto", "reference"),
    "num_shard": (1,),
    "sharded": (False,),
    "cuda_graphs": ((),),
    "draft": ("lookup",),
    "speculate": (0,),
    "kv_cache_dtype": ("auto",),
    "adapter_dtype": ("auto",),
    "max_added_tokens": (0,),
    "adapter_host_memory": (0,),
    "max_batch_prefill_tokens": (0,),
    "prefix_caching": (False,),
}


def reconcile(
    given: Settings, origins: Origins, environment: Mapping[str, str]
) -> tuple[Settings, list[Notice]]:
    """Apply what flags imply for each other, refuse contradictions, and return the lines to log."""
    autos: dict[str, Any] = {field: "auto" for field in _POOL_TYPES if getattr(given, field) == given.dtype}
    given = replace(given, **autos)
    if given.uses_transformers:
        _refuse_native_flags(given, origins)
    _refuse_contradictions(given, origins)
    _refuse_shared_keys(given, origins)
    launch_notices = _launch_notices(given, origins) if given.allow_model_launch else []
    settings = replace(
        given,
        num_shard=_shard_count(given, origins, environment),
        adapter_id=given.adapter_id or None,
        quantize=QUANTIZE_SUBSTITUTES.get(given.quantize or "", given.quantize),
        kv_cache_dtype=FP8_SUBSTITUTES.get(given.kv_cache_dtype, given.kv_cache_dtype),
        adapter_dtype=FP8_SUBSTITUTES.get(given.adapter_dtype, given.adapter_dtype),
        prefix_caching=given.prefix_caching and not given.uses_transformers,
        cuda_graphs=() if given.eager else given.cuda_graphs,
        rope_scaling=given.rope_scaling or ("linear" if "rope_factor" in origins else None),
        default_adapter_source=given.default_adapter_source or given.adapter_source,
        model_id=SCHEME + given.model_id.removeprefix(SCHEME) if given.source == "s3" else given.model_id,
        adapter_root=(*given.adapter_root, *_lorax_roots(environment), *_upload_root(given, origins)),
    )
    if settings.default_adapter_source not in (None, *settings.allowed_adapter_sources):
        raise LaunchError(
            f"{origins['allowed_adapter_sources']} leaves out the default source, "
            f"{settings.default_adapter_source}; add it, or choose another default"
        )
    notices = [*_migration_notices(settings, origins, environment), *_key_notices(settings, environment)]
    notices += launch_notices
    notices += [
        (logging.WARNING, f"{origins[field]} has no effect: {reason}")
        for fields, is_idle, reason in _without_effect(settings)
        for field in fields.split()
        if is_idle and field in origins
    ]
    for field in ("quantize", *_POOL_TYPES):
        if (ours := getattr(settings, field)) != (theirs := getattr(given, field)):
            instead = f"{ours} is used instead, which has as many bits and rounds in its own way"
            notices.append((logging.WARNING, f"{origins[field]} {theirs}: {instead}"))
    return settings, notices


def _refuse_contradictions(settings: Settings, origins: Origins) -> None:
    def said(field: str) -> str:
        return f"{origins[field]} ({getattr(settings, field)})"

    for lesser, relation, greater in _ORDERED_LIMITS:
        low, high = getattr(settings, lesser), getattr(settings, greater)
        if low and high and (low >= high if relation == "below" else low > high):
            raise LaunchError(
                f"{said(lesser)} must be {relation} {said(greater)}; lower the one, or raise the other"
            )
    if settings.sharded and "num_shard" in origins and settings.num_shard < 2:
        raise LaunchError(f"{origins['sharded']} true contradicts {said('num_shard')}; leave one out")
    if settings.eager and "cuda_graphs" in origins and settings.cuda_graphs:
        raise LaunchError(
            f"{origins['eager']} turns off what {origins['cuda_graphs']} asks for; leave one out"
        )
    if settings.adapter_memory is not None and settings.adapter_memory_fraction is not None:
        raise LaunchError(
            f"{said('adapter_memory')} contradicts {said('adapter_memory_fraction')}; leave one out"
        )
    if settings.draft == "self" and not settings.speculate:
        raise LaunchError(f"{said('draft')} needs the number of tokens to draft; add --speculate 8")
    if (
        settings.draft == "self"
        and QUANTIZE_SUBSTITUTES.get(settings.quantize or "", settings.quantize) == "int4"
    ):
        raise LaunchError(
            f"{said('draft')} drafts in 4 bits, which {said('quantize')} has already; leave one out"
        )
    for field in _POOL_TYPES:
        if getattr(settings, field) not in ("auto", "int8", *FP8_SUBSTITUTES):
            raise LaunchError(
                f"{said(field)} must be int8 or the model's --dtype ({settings.dtype}); change one"
            )
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise LaunchError(f"{origins['ssl_keyfile']} needs its certificate; add --ssl-certfile")
    if settings.cors_allow_credentials and "*" in settings.cors_allow_origin:
        raise LaunchError(
            f"with {origins['cors_allow_credentials']}, any site could call in its visitors' names; "
            f"give {origins['cors_allow_origin']} the sites instead of *"
        )


def _refuse_native_flags(settings: Settings, origins: Origins) -> None:
    for field, harmless in _NATIVE_ONLY.items():
        if (origin := origins.get(field)) and getattr(settings, field) not in harmless:
            raise LaunchError(f"{origins['model_impl']} transformers can't honour {origin}; leave one out")


def _refuse_shared_keys(settings: Settings, origins: Origins) -> None:
    """A key with two owners would give the less trusted one the other's rights."""
    owners = {key: f"the tenant {one.name}" for one in settings.tenant_keys for key in one.keys}
    for field in ("api_key", "admin_key"):
        for key in getattr(settings, field):
            if owners.setdefault(key, origins[field]) != origins[field]:
                raise LaunchError(f"{origins[field]} and {owners[key]} share a key; give each its own")


def _launch_notices(settings: Settings, origins: Origins) -> list[Notice]:
    """Without an admin key, launching falls to the API key, or to anyone if requests need no key."""
    given, rights = origins["allow_model_launch"], "terminate models and read this machine's"
    if settings.admin_key:
        return []
    if settings.api_key:
        return [(logging.WARNING, f"With {given}, anyone who has the API key may {rights}; set ADMIN_KEY")]
    if settings.tenant_keys:
        raise LaunchError(f"{given} needs an admin, since no tenant may launch; set ADMIN_KEY")
    if not _is_loopback(settings.hostname):
        raise LaunchError(
            f"with {given}, anyone who can reach {settings.hostname} could {rights}; set ADMIN_KEY"
        )
    return []


def _key_notices(settings: Settings, environment: Mapping[str, str]) -> Iterator[Notice]:
    for name in ("API_KEY", "ADMIN_KEY"):
        if (count := len(environment.get(name, "").split())) > 1:  # it may have been meant as one passphrase
            yield logging.INFO, f"{name} has spaces, so each of its {count} words is a key"
    if environment.get("ADMIN_KEY") == "" and not settings.admin_key:
        yield logging.WARNING, "ADMIN_KEY is empty, so loading and unloading need no key of their own"
    if environment.get("TENANT_KEYS") == "" and not settings.tenant_keys:
        yield logging.WARNING, "TENANT_KEYS is empty, so there are no tenants"
    if settings.api_key or settings.tenant_keys:
        return
    if environment.get("API_KEY") == "":
        yield logging.WARNING, "API_KEY is empty, so requests need no key"
    if not (settings.download_only or _is_loopback(settings.hostname)):
        remedy = "set API_KEY or --tenant-keys"
        yield logging.WARNING, f"Anyone who can reach {settings.hostname} may use the server; {remedy}"


def _is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname.strip("[]")).is_loopback
    except ValueError:
        return hostname.lower() == "localhost"


def _upload_root(settings: Settings, origins: Origins) -> tuple[Path | S3Address, ...]:
    """The upload root as one more adapter root, unless it is one already."""
    if (root := settings.adapter_upload_root) is None:
        return ()
    given, source = origins["adapter_upload_root"], "s3" if isinstance(root, S3Address) else "local"
    if source not in settings.allowed_adapter_sources:
        raise LaunchError(f"{given} needs {source} in {origins['allowed_adapter_sources']}; add it")
    if not (settings.admin_key or settings.needs_keys or _is_loopback(settings.hostname)):
        raise LaunchError(
            f"with {given}, anyone who can reach {settings.hostname} could write; set ADMIN_KEY"
        )
    try:
        if isinstance(root, Path):
            root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"{given}: {root} can't be created ({error.strerror})") from None
    return () if root in settings.adapter_root else (root,)


def _lorax_roots(environment: Mapping[str, str]) -> tuple[S3Address, ...]:
    """The adapter root in LoRAX's variables, where it looks for an S3 adapter whose id names no bucket."""
    if not (bucket := environment.get("PREDIBASE_MODEL_BUCKET")):
        return ()
    try:
        return (S3Address.parse(f"{bucket}/{environment.get('PREDIBASE_MODEL_FOLDER', '').strip('/')}"),)
    except ValueError as error:
        raise LaunchError(f"PREDIBASE_MODEL_BUCKET and PREDIBASE_MODEL_FOLDER: {error}") from None


def _shard_count(settings: Settings, origins: Origins, environment: Mapping[str, str]) -> int:
    if "num_shard" in origins or not settings.sharded:
        return settings.num_shard
    if (gpus := count_gpus(environment)) < 2:
        raise LaunchError(
            f"{origins['sharded']} true needs two or more GPUs, and finds {gpus}; "
            "leave it out, or give --num-shard"
        )
    return gpus


def _migration_notices(
    settings: Settings, origins: Origins, environment: Mapping[str, str]
) -> Iterator[Notice]:
    """Notices for settings that act otherwise than a user of LoRAX, TGI or vLLM would expect."""
    hostname = environment.get("HOSTNAME")
    if hostname and hostname not in (socket.gethostname(), settings.hostname) and "hostname" not in origins:
        yield logging.INFO, f"HOSTNAME is ignored: containers set it to their name; use --hostname {hostname}"
    gpus = listed_gpus(environment) or 0
    if gpus > 1 and settings.device != "cpu" and not origins.keys() & {"num_shard", "sharded"}:
        yield logging.INFO, f"Only the first of {gpus} visible GPUs is used; --sharded true uses all"
    if "sharded" in origins and not settings.sharded and settings.num_shard > 1:
        yield logging.INFO, f"{origins['sharded']} is ignored: {origins['num_shard']} sets the shards"
    if environment.get("PREDIBASE_MODEL_FOLDER") and not environment.get("PREDIBASE_MODEL_BUCKET"):
        yield logging.WARNING, "PREDIBASE_MODEL_FOLDER has no effect without PREDIBASE_MODEL_BUCKET"
    for root in settings.adapter_root:
        if (
            source := "s3" if isinstance(root, S3Address) else "local"
        ) not in settings.allowed_adapter_sources:
            yield logging.WARNING, f"The root {root} has no effect: --allowed-adapter-sources lacks {source}"
    if settings.adapter_upload_root is None and any(tenant.uploads for tenant in settings.tenant_keys):
        yield logging.WARNING, "The tenants' `uploads` have no effect without --adapter-upload-root"
    if any(alias.base_model_name for alias in settings.lora_modules):
        yield logging.INFO, "base_model_name in --lora-modules is ignored: the base is always --model-id"
    if settings.source in ("hub", "local"):
        yield logging.INFO, f"{origins['source']} is ignored: --model-id is a folder if one has that name"
    if settings.default_adapter_source == "local" and not settings.adapter_root:
        yield logging.WARNING, "Local adapters are read only under an --adapter-root, and none is given"
    in_s3 = settings.allowed_s3_buckets or any(isinstance(root, S3Address) for root in settings.adapter_root)
    if settings.default_adapter_source == "s3" and not in_s3:
        yield logging.WARNING, "S3 is off until --allowed-s3-buckets or --adapter-root names a bucket"


def _without_effect(settings: Settings) -> list[tuple[str, bool, str]]:
    """Rows of fields, whether the other settings leave them without effect, and why."""
    allowed, requests = settings.allowed_adapter_sources, settings.max_concurrent_requests
    capped = f"--max-concurrent-requests is only {requests}"
    return [
        ("rope_scaling", settings.rope_factor == 1, "nothing is stretched without --rope-factor above 1"),
        (
            "cors_allow_method cors_allow_header cors_expose_header cors_allow_credentials",
            not settings.cors_allow_origin,
            "no site is allowed until --cors-allow-origin names it",
        ),
        ("otlp_service_name", not settings.otlp_endpoint, "no traces are sent without --otlp-endpoint"),
        (
            "preloaded_adapter_source",
            not settings.preloaded_adapter_ids,
            "it is the source of --preloaded-adapter-ids, and there are none",
        ),
        (
            "adapter_source",
            not settings.adapter_id and settings.default_adapter_source != settings.adapter_source,
            "there is no --adapter-id, and requests follow --default-adapter-source",
        ),
        ("allowed_s3_buckets", "s3" not in allowed, "--allowed-adapter-sources lacks s3"),
        ("use_global_hf_token", "hub" not in allowed, "--allowed-adapter-sources lacks hub"),
        (
            "adapter_refresh_interval",
            not {"hub", "s3"} & set(allowed),
            "it is for the hub and S3, which --allowed-adapter-sources lacks",
        ),
        ("max_batch_size", settings.max_batch_size > requests, capped),
        ("max_client_batch_size", settings.max_client_batch_size > requests, capped),
        ("max_best_of", settings.max_best_of > requests, capped),
        ("env", settings.log_level > logging.INFO, "--log-level hides its lines"),
    ]
