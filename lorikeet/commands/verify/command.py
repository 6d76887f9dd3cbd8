"""Runs a few prompts through a real shard and through PEFT, both in float32, and compares the logprobs."""

import asyncio
import math
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorikeet.commands.inspect import InspectedAdapter, inspected
from lorikeet_router.config import LimitsConfig, RuntimeConfig
from lorikeet_router.engine.interface import AdapterRef, Job, SampledToken, SamplingParams
from lorikeet_router.errors import LaunchError, RequestError
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.startup.model import LocalModel, fetch_model
from lorikeet_router.utils.helper_process import HelperError, RemoteError, call_blocking

TOLERANCE = 2e-3
_JUDGE = "lorikeet.commands.verify.peft_side:judge"
_PeftLogprobs = dict[str, list[float | None]]
_PROMPTS = (
    "The quick brown fox jumps over the lazy dog, and then",
    "Question: How many customers ordered twice in 2021?\nAnswer:",
    "def mean(values):\n    return",
)
# Rounding alone would exceed the tolerance, and the adapter would get the blame.
_UNROUNDED: dict[str, Any] = {
    "dtype": "float32",
    "quantize": None,
    "kv_cache_dtype": "auto",
    "adapter_dtype": "auto",
}
_NEW_TOKENS, _TOP_TOKENS, _OWN_TOKENS = 12, 5, 8


def verify(config: RuntimeConfig) -> None:
    model = fetch_model(config)
    if model.config.default_adapter is None:
        raise LaunchError("--verify compares an adapter's answers; name one with --adapter")
    with inspected(model) as adapter:
        assert adapter is not None
        _compare(model, adapter)


def _compare(model: LocalModel, adapter: InspectedAdapter) -> None:
    if adapter.traits.labels:
        raise LaunchError("--verify compares generated tokens, and a classifier has none; leave it out")
    prompts = _prompts(adapter)
    # The two sides run one after the other, so that the memory holds only one copy of the model.
    try:
        answers = asyncio.run(_generate(model, adapter.folder, prompts))
    except RequestError as error:
        raise LaunchError(f"adapter {adapter.id!r}: {error}") from error
    ours = [logprob for answer in answers for token in answer for _, logprob in token.top]
    peft = _ask_peft(adapter, prompts, answers)
    difference, effect = _largest_difference(ours, peft["adapted"]), _largest_difference(ours, peft["plain"])
    print(f"Largest difference from PEFT: {difference:.1e}, over {len(ours)} logprobs in float32")
    print(f"Largest effect of the adapter: {effect:.1e}", flush=True)
    if not difference <= TOLERANCE:
        raise LaunchError(
            f"the answers differ from PEFT's by more than {TOLERANCE:g}; "
            "don't serve this adapter, and report it with its adapter_config.json"
        )
    if effect <= TOLERANCE:
        print("It matches PEFT, but changes these prompts' answers too little for that to show much.")
    else:
        print("It matches PEFT.")


def _prompts(adapter: InspectedAdapter) -> list[tuple[int, ...]]:
    """The last prompt includes the adapter's added tokens. Each ends with the invocation of an aLoRA."""
    prompts = [adapter.tokenizer.encode(text) for text in _PROMPTS]
    prompts[-1] += sorted(adapter.tokenizer.changes.tokens)[-_OWN_TOKENS:]
    size, invocation = adapter.traits.vocab_size, adapter.traits.invocation
    return [(*(token for token in prompt if token < size), *invocation) or (0,) for prompt in prompts]


async def _generate(
    model: LocalModel, folder: Path, prompts: list[tuple[int, ...]]
) -> list[list[SampledToken]]:
    config, length = model.config, max(map(len, prompts)) + _NEW_TOKENS
    config = replace(
        config,
        model=replace(config.model, model_id=str(model.folder), revision=None, **_UNROUNDED),
        hardware=replace(config.hardware, cuda_graphs=(), speculate=0),
        # Nothing is preloaded: the jobs name the very files that PEFT reads.
        adapters=replace(
            config.adapters, adapter_id=None, preloaded_adapter_ids=(), lora_adapters=(), lora_modules=()
        ),
        limits=LimitsConfig(max_batch_total_tokens=2 * length, max_batch_size=1),
    )
    async with ModelRuntime.start(config) as runtime:
        traits = await runtime.engine.check_adapter(folder)
        ref = AdapterRef(folder, "", traits.size_bytes, traits.invocation)
        sampling = SamplingParams(top_n=_TOP_TOKENS)
        jobs = [Job(prompt, _NEW_TOKENS, sampling=sampling, adapter=ref) for prompt in prompts]
        return [[token async for token in runtime.engine.submit(job)] for job in jobs]


def _ask_peft(
    adapter: InspectedAdapter, prompts: list[tuple[int, ...]], answers: list[list[SampledToken]]
) -> _PeftLogprobs:
    samples = [
        {
            "tokens": [*prompt, *(token.id for token in answer[:-1])],
            "ids": [[token_id for token_id, _ in token.top] for token in answer],
        }
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    os.environ["HF_HUB_OFFLINE"] = "1"  # or PEFT looks on the hub for a file that a folder lacks
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))  # an exception, so that the helper is ended too
    try:
        logprobs: _PeftLogprobs = call_blocking(
            _JUDGE, str(adapter.base_folder), str(adapter.folder), adapter.traits.vocab_size, samples
        )
    except HelperError as error:
        is_obstacle = isinstance(error, RemoteError) and error.kind == "ObstacleError"
        said = " ".join(str(error).split())
        cause = said if is_obstacle else f"transformers with PEFT failed ({said[:300]})"
        raise LaunchError(
            f"the adapter can't be verified, as {cause}; "
            "compare its answers with those of the program that trained it"
        ) from error
    return logprobs


def _largest_difference(ours: list[float], theirs: list[float | None]) -> float:
    gaps = [abs(one - other) for one, other in zip(ours, theirs, strict=True) if other is not None]
    return max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap, default=math.inf)
