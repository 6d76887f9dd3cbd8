"""The page at /metrics: LoRAX's and TGI's names, the gauges that an inference gateway reads, and our own."""

import time
from collections.abc import Iterable, Mapping
from itertools import islice

from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import AdapterRef, Occupancy, TokenEngine
from lorikeet_router.monitoring.counts import EngineCounts, RequestCounts, Usage
from lorikeet_router.monitoring.exposition import Page, labels

_MOST_LISTED = 512  # names in one label


class Metrics:
    def __init__(self, config: RouterConfig, engine: TokenEngine, catalog: AdapterRegistry) -> None:
        self.requests = RequestCounts()
        self._work = engine.observer = EngineCounts()
        self._config = config
        self._engine = engine
        self._catalog = catalog

    def text(self) -> str:
        held, common, rest = self._engine.occupancy(), Page(), Page()
        self._of_both(common, held)
        self._of_either(rest, held)
        self._for_gateways(rest, held)
        self._of_adapters(rest, held)
        self._of_the_engine(rest)
        as_in_lorax = common.text()  # it has no label that a user wrote
        return as_in_lorax + as_in_lorax.replace("lorax_", "tgi_") + rest.text()

    def _of_both(self, page: Page, held: Occupancy) -> None:
        requests, work = self.requests, self._work
        failures = {labels(err=cause): count for cause, count in requests.failed.items()}
        page.counter("lorax_request_count", "Requests that arrived", requests.arrived)
        page.counter("lorax_request_success", "Requests that were answered in full", requests.succeeded)
        page.counter("lorax_request_failure", "Requests that were not, by the cause", failures)
        for name, about, histogram in (
            ("duration", "Seconds for an answer", requests.seconds),
            (
                "validation_duration",
                "Seconds to fetch the adapter and tokenise",
                requests.preparation_seconds,
            ),
            ("queue_duration", "Seconds of waiting, also for the adapter's load", requests.queue_seconds),
            ("inference_duration", "Seconds from the queue to the last token", requests.inference_seconds),
            ("mean_time_per_token_duration", "Those seconds for each token", requests.token_seconds),
            ("input_length", "Tokens of a prompt", requests.prompt_tokens),
            ("generated_tokens", "Tokens of an answer", requests.generated_tokens),
            ("max_new_tokens", "Tokens that an answer was allowed", requests.max_new_tokens),
        ):
            page.histogram(f"lorax_request_{name}", about, histogram)
        for name in ("count", "success"):
            page.counter(f"lorax_batch_inference_{name}", "Steps that were completed", work.steps)
        page.histogram("lorax_batch_inference_duration", "Seconds for a step", work.step_seconds)
        page.histogram("lorax_batch_next_size", "Sequences in a step", work.step_sequences)
        page.gauge("lorax_batch_current_size", "Sequences that run", held.running)
        used_tokens = held.used_blocks * self._engine.info.block_size
        page.gauge("lorax_batch_current_max_tokens", "Tokens of KV cache that they hold", used_tokens)

    def _of_either(self, page: Page, held: Occupancy) -> None:
        info = self._engine.info
        for name in ("lorax_queue_length", "tgi_queue_size"):
            page.gauge(name, "Sequences that wait", held.waiting)
        page.gauge("tgi_batch_max_total_tokens", "Tokens of KV cache", info.block_count * info.block_size)
        page.histogram("tgi_batch_forward_duration", "Seconds for a step", self._work.step_seconds)

    def _for_gateways(self, page: Page, held: Occupancy) -> None:
        """The names are vLLM's, which the Gateway API Inference Extension reads unless told otherwise."""
        info, model = self._engine.info, labels(model_name=self._config.listed_names[0], engine=0)
        page.gauge("vllm:num_requests_waiting", "Sequences that wait", {model: held.waiting})
        page.gauge("vllm:num_requests_running", "Sequences that run", {model: held.running})
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            page.gauge(name, "The KV cache's share in use", {model: held.used_blocks / info.block_count})
        blocks = labels(block_size=info.block_size, num_gpu_blocks=info.block_count)
        page.gauge("vllm:cache_config_info", "The KV cache's blocks", {blocks: 1})
        # The pool has bytes and not slots, so its room is told in adapters of the size that it holds now.
        resident, room = held.resident_adapters, self._config.max_concurrent_requests
        if held.adapter_bytes:
            room = len(resident) * info.adapter_memory // held.adapter_bytes
        adapters = labels(
            max_lora=room,
            running_lora_adapters=self._listed(resident),
            waiting_lora_adapters=self._listed(held.waiting_adapters - resident),
        )
        page.gauge(
            "vllm:lora_requests_info", "Adapters in the pool, as of this time", {adapters: time.time()}
        )

    def _listed(self, refs: Iterable[AdapterRef]) -> str:
        ids = (one for one in self._catalog.usage.public_ids(refs) if "," not in one)
        return ",".join(sorted(set(islice(ids, _MOST_LISTED))))

    def _of_adapters(self, page: Page, held: Occupancy) -> None:
        work = self._work
        for name, about, value in (
            ("adapters_resident", "Adapters in the pool", len(held.resident_adapters)),
            ("adapters_running", "Adapters of sequences that run", len(held.running_adapters)),
            ("adapters_waiting", "Adapters of sequences that wait", len(held.waiting_adapters)),
            ("adapter_pool_used_bytes", "What is in each shard's pool", held.adapter_bytes),
            ("adapter_pool_size_bytes", "What fits in it", self._engine.info.adapter_memory),
        ):
            page.gauge(f"lorikeet_{name}", about, value)
        page.histogram("lorikeet_adapter_load_seconds", "From disk into the pool", work.load_seconds)
        page.counter("lorikeet_adapter_unloads_total", "Adapters that left the pool", work.unloads)
        _add_usage(page, "adapter", self.requests.by_adapter)
        _add_usage(page, "tenant", self.requests.by_tenant)

    def _of_the_engine(self, page: Page) -> None:
        requests, work = self.requests, self._work
        page.histogram("lorikeet_first_token_seconds", "Until a first token", requests.first_token_seconds)
        page.counter("lorikeet_step_tokens_total", "Positions that were computed", work.step_tokens)
        for name, about, value in (
            ("cached_tokens", "Prompt tokens that came from the prefix cache", requests.cached_tokens),
            ("preemptions", "Sequences that gave up their KV cache", work.preemptions),
            ("drafted_tokens", "Tokens that speculation proposed", work.drafted),
            ("accepted_tokens", "Those that were right", work.accepted),
            ("shard_restarts", "Times that the shards were started again", work.restarts),
        ):
            page.counter(f"lorikeet_{name}_total", about, value)


def _add_usage(page: Page, owner: str, usages: Mapping[str, Usage]) -> None:
    for name in ("requests", "prompt_tokens", "generated_tokens"):
        series = {labelled: getattr(usage, name) for labelled, usage in usages.items()}
        page.counter(f"lorikeet_{owner}_{name}_total", f"By {owner}, counted as each request ends", series)
