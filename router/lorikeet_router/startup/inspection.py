"""Checks whether a model can be served, and with which limits, without loading its weights."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from google.protobuf import json_format

from lorikeet_proto.shard_pb2 import Inspection, InspectRequest
from lorikeet_router.config import LimitsConfig, RuntimeConfig
from lorikeet_router.engine.processes import server_command
from lorikeet_router.engine.shard_log import shard_log
from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.shard_settings import shard_settings


def inspect_model(
    config: RuntimeConfig, folder: Path, *, with_weights: bool = False, adapter: Path | None = None
) -> Inspection:
    """Run the shard's own checks, in a process of their own because they import torch."""
    request = InspectRequest(with_weights=with_weights, adapter_folder=os.fsencode(adapter or ""))
    command = server_command("lorikeet_server.startup.inspection", shard_settings(config, folder))
    with shard_log(config.relay_shard_log) as log:
        done = subprocess.run(
            [*command, json_format.MessageToJson(request)], stdout=subprocess.PIPE, stderr=log
        )
    if done.returncode:
        raise LaunchError(f"the model's check ended with status {done.returncode}; any lines above say why")
    answer = json_format.Parse(done.stdout.splitlines()[-1], Inspection())  # a library may have printed first
    if answer.refusal:
        raise LaunchError(answer.refusal)
    return answer


def longest_request(limits: LimitsConfig, found: Inspection) -> int:
    """The most tokens that a request could have. A step's memory isn't counted, so a GPU may allow fewer."""
    if found.memory.shortfall:
        raise LaunchError(found.memory.shortfall)
    cache_tokens = limits.max_batch_total_tokens or found.model.block_count * found.model.block_size
    return resolve_limits(limits, found.model.context_length, cache_tokens).max_total_tokens


def resolve_limits(limits: LimitsConfig, context_length: int, cache_tokens: int) -> LimitsConfig:
    """Fill in `max_input_tokens` and `max_total_tokens`, or check them against the model and the KV cache."""
    total = limits.max_total_tokens or min(context_length, cache_tokens)
    if total > context_length:
        raise LaunchError(f"the model takes {context_length} tokens; lower --max-total-tokens from {total}")
    if total > cache_tokens:
        raise LaunchError(
            f"the KV cache holds {cache_tokens} tokens; lower --max-total-tokens from {total}, "
            "or raise --max-batch-total-tokens"
        )
    if total < 2:
        raise LaunchError("a prompt and its answer take at least 2 tokens; raise --max-total-tokens")
    prompt = limits.max_input_tokens or total - 1
    if prompt >= total:
        raise LaunchError(
            f"a prompt of {prompt} tokens leaves no room for an answer in {total}; lower --max-input-tokens"
        )
    return replace(limits, max_input_tokens=prompt, max_total_tokens=total)
