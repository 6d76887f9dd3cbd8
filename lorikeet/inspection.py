"""Whether a model can be served, and in what memory, without loading its weights."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorikeet.errors import LaunchError
from lorikeet.limits import token_limits
from lorikeet.logs import shard_log
from lorikeet.settings import Settings
from lorikeet.shard_process import server_command
from lorikeet.shard_settings import shard_settings
from lorikeet_router.sizes import format_size


@dataclass(frozen=True)
class Needs:
    """The answer of lorikeet_server.startup.inspection. Bytes are one shard's."""

    model_type: str
    parameters: int
    context_length: int
    dtype: str
    device: str
    weight_bytes: int
    token_bytes: int  # of KV cache
    free_bytes: int
    cache_share: float  # of the memory that is left, which the KV cache takes unless it is given a size
    adapter_share: float  # likewise, for the adapter pool
    quantize: str = ""  # as in "int4 from gptq"


def inspect_model(settings: Settings, folder: Path, *, with_weights: bool) -> Needs:
    return Needs(**ask_shard_package(settings, folder, *["--weights"] * with_weights))


def ask_shard_package(settings: Settings, folder: Path, *options: str) -> dict[str, Any]:
    """Only the shard's package understands a model, and it brings torch, so it gets a process."""
    command = server_command("lorikeet_server.startup.inspection", shard_settings(settings, folder))
    with shard_log(settings) as log:
        done = subprocess.run([*command, *options], stdout=subprocess.PIPE, stderr=log)
    if done.returncode:
        raise LaunchError(f"the model's check ended with status {done.returncode}; any lines above say why")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])  # a library may have printed before it
    if "refusal" in answer:
        raise LaunchError(answer["refusal"])
    return answer


def adapter_memory(settings: Settings, needs: Needs) -> int | None:
    if settings.adapter_memory_fraction is None:
        return settings.adapter_memory
    return int(settings.adapter_memory_fraction * needs.free_bytes)


def adapter_pool(settings: Settings, needs: Needs) -> int:
    """Its bytes, whether or not a flag sets them."""
    if (given := adapter_memory(settings, needs)) is not None:
        return given
    cache = (settings.max_batch_total_tokens or 0) * needs.token_bytes
    return int(needs.adapter_share * max(0, needs.free_bytes - needs.weight_bytes - cache))


def longest_request(settings: Settings, needs: Needs) -> int:
    """In tokens, or a refusal. A step's own memory isn't counted, so a GPU may still allow less."""
    left = needs.free_bytes - needs.weight_bytes
    if left < 0:
        smaller = "use more GPUs with --num-shard" if needs.device == "cuda" else "choose a smaller model"
        rounded = needs.quantize.startswith("int")
        smaller += "" if needs.quantize.startswith("int4") else ", or fewer bits with --quantize"
        remedy = "use --dtype bfloat16" if needs.dtype == "float32" and not rounded else smaller
        raise LaunchError(
            f"the model's weights need {format_size(needs.weight_bytes)}, and "
            f"{format_size(needs.free_bytes)} are free; free some memory or {remedy}"
        )
    pool = adapter_memory(settings, needs) or 0
    tokens = settings.max_batch_total_tokens or settings.max_total_tokens or 1
    if (needed := tokens * needs.token_bytes + pool) > left:
        length = "--max-batch-total-tokens" if settings.max_batch_total_tokens else "--max-total-tokens"
        raise LaunchError(
            f"a KV cache of {tokens} tokens and the adapter pool need {format_size(needed)}, and the weights "
            f"leave {format_size(left)}; lower {length} or --adapter-memory"
        )
    cache = settings.max_batch_total_tokens or int(needs.cache_share * (left - pool) / needs.token_bytes)
    return token_limits(settings, needs.context_length, cache)[1]


def describe(settings: Settings, needs: Needs) -> str:
    tokens = settings.max_batch_total_tokens or settings.max_total_tokens or needs.context_length
    cache, per_token = tokens * needs.token_bytes, format_size(needs.token_bytes)
    each = f" on each of {settings.num_shard} shards" if settings.num_shard > 1 else ""
    rows = {
        "Model": f"{needs.model_type}, {needs.parameters:,} parameters, up to {needs.context_length} tokens",
        "Weights": f"{format_size(needs.weight_bytes)} in {needs.quantize or needs.dtype}{each}",
        "KV cache": f"{format_size(cache)} for {tokens} tokens{each} ({per_token} a token)",
        "Together": f"{format_size(needs.weight_bytes + cache)}{each}",
        "Free": f"{format_size(needs.free_bytes)}{each} ({needs.device})",
    }
    return table(rows)


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':10}{text}" for name, text in rows.items())
