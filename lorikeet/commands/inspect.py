"""Asks the shard's package whether a model can be served, and in what memory, without loading its weights."""

import os
import subprocess
from pathlib import Path

from google.protobuf import json_format

from lorikeet.config.limits import token_limits
from lorikeet.config.settings import Settings
from lorikeet.config.shard_settings import shard_settings
from lorikeet.logs import shard_log
from lorikeet_proto.shard_pb2 import Inspection, InspectRequest
from lorikeet_router.engine.processes import server_command
from lorikeet_router.errors import LaunchError
from lorikeet_router.utils.sizes import format_size


def inspect_model(
    settings: Settings, folder: Path, *, with_weights: bool = False, adapter: Path | None = None
) -> Inspection:
    """The check runs in a process of its own, because the shard's package imports torch."""
    request = InspectRequest(with_weights=with_weights, adapter_folder=os.fsencode(adapter or ""))
    command = server_command("lorikeet_server.startup.inspection", shard_settings(settings, folder))
    with shard_log(settings) as log:
        done = subprocess.run(
            [*command, json_format.MessageToJson(request)], stdout=subprocess.PIPE, stderr=log
        )
    if done.returncode:
        raise LaunchError(f"the model's check ended with status {done.returncode}; any lines above say why")
    answer = json_format.Parse(done.stdout.splitlines()[-1], Inspection())  # a library may have printed first
    if answer.refusal:
        raise LaunchError(answer.refusal)
    return answer


def longest_request(settings: Settings, found: Inspection) -> int:
    """The most tokens that a request could have. A step's memory isn't counted, so a GPU may allow fewer."""
    if found.memory.shortfall:
        raise LaunchError(found.memory.shortfall)
    cache_tokens = settings.max_batch_total_tokens or found.model.block_count * found.model.block_size
    return token_limits(settings, found.model.context_length, cache_tokens)[1]


def describe(settings: Settings, found: Inspection) -> str:
    model, memory = found.model, found.memory
    tokens = settings.max_batch_total_tokens or settings.max_total_tokens or model.context_length
    cache, per_token = tokens * memory.token_bytes, format_size(memory.token_bytes)
    each = f" on each of {settings.num_shard} shards" if settings.num_shard > 1 else ""
    rows = {
        "Model": f"{model.model_type}, {found.parameters:,} parameters, up to {model.context_length} tokens",
        "Weights": f"{format_size(memory.weight_bytes)} in {model.quantize or model.dtype}{each}",
        "KV cache": f"{format_size(cache)} for {tokens} tokens{each} ({per_token} a token)",
        "Together": f"{format_size(memory.weight_bytes + cache)}{each}",
        "Free": f"{format_size(memory.free_bytes)}{each} ({model.device})",
    }
    return table(rows)


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':10}{text}" for name, text in rows.items())
