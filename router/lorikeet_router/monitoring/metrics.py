"""The page at /metrics: LoRAX's and TGI's names, the gauges that an inference gateway reads, and our own."""

import time
from collections.abc import Iterable, Mapping
from itertools import islice

from lorikeet_router.engine.interface import AdapterRef, Occupancy
from lorikeet_router.models import Models
from lorikeet_router.monitoring.counts import RequestCounts, Usage
from lorikeet_router.monitoring.exposition import Page, labels
from lorikeet_router.runtime import ModelRuntime

_MOST_LISTED = 512  # names in one label


class Metrics:
    """On a server with several models, each series that belongs to one has the label `model_name`."""

    def __init__(self, models: Models, max_concurrent_requests: int) -> None:
        self.arrived = 0  # counted before a request has named its model
        self.without_model = RequestCounts()  # those that ended before they had one
        self._models = models
        self._max_concurrent_requests = max_concurrent_requests

    def text(self) -> str:
        mirrored, rest = Page(), Page()
        mirrored.counter("lorax_request_count", "Requests that arrived", self.arrived)
        if are_several := self._models.are_several:
            _add_outcomes(mirrored, self.without_model)
        for runtime in self._models:
            mirrored.common = rest.common = labels(model_name=runtime.name) if are_several else ""
            if are_several:
                rest.gauge("lorikeet_model_up", "1 unless the model has failed", int(runtime.engine.healthy))
            _ModelMetrics(runtime, self._max_concurrent_requests).add_to(mirrored, rest)
        lorax = tgi = "\n" + mirrored.text()
        for opening in ("\n", "\n# HELP ", "\n# TYPE "):
            tgi = tgi.replace(f"{opening}lorax_", f"{opening}tgi_")
        return lorax[1:] + tgi[1:] + rest.text()


class _ModelMetrics:
    def __init__(self, runtime: ModelRuntime, max_concurrent_requests: int) -> None:
        self.requests = runtime.requests
        self._runtime = runtime
        self._engine = runtime.engine
        self._work = runtime.counts
        self._max_concurrent_requests = max_concurrent_requests

    def add_to(self, mirrored: Page, rest: Page) -> None:
        held = self._engine.occupancy()
        self._add_mirrored(mirrored, held)
        self._add_unmirrored(rest, held)
        self._add_vllm(rest, held)
        self._add_adapters(rest, held)
        self._add_pools(rest, held)
        self._add_engine(rest)

    def _add_mirrored(self, page: Page, held: Occupancy) -> None:
        """The metrics that LoRAX and TGI both have, under names that differ only in the prefix."""
        requests, work = self.requests, self._work
        _add_outcomes(page, requests)
        for name, about, histogram in (
            ("duration", "Seconds per request", requests.seconds),
            (
                "validation_duration",
                "Seconds to fetch the adapter and tokenise",
                requests.preparation_seconds,
            ),
            ("queue_duration", "Seconds of waiting, also for the adapter's load", requests.queue_seconds),
            ("inference_duration", "Seconds from the queue to the last token", requests.inference_seconds),
            ("mean_time_per_token_duration", "Inference seconds per generated token", requests.token_seconds),
            ("input_length", "Tokens of a prompt", requests.prompt_tokens),
            ("generated_tokens", "Tokens of an answer", requests.generated_tokens),
            ("max_new_tokens", "Token limit of an answer", requests.max_new_tokens),
        ):
            page.histogram(f"lorax_request_{name}", about, histogram)
        for name in ("count", "success"):
            page.counter(f"lorax_batch_inference_{name}", "Steps that were completed", work.steps)
        page.histogram("lorax_batch_inference_duration", "Seconds for a step", work.step_seconds)
        page.histogram("lorax_batch_next_size", "Sequences in a step", work.step_sequences)
        page.gauge("lorax_batch_current_size", "Sequences that run", held.running)
        used_tokens = held.used_blocks * self._engine.info.block_size
        page.gauge("lorax_batch_current_max_tokens", "Tokens of KV cache in use", used_tokens)

    def _add_unmirrored(self, page: Page, held: Occupancy) -> None:
        """The metrics that LoRAX and TGI name differently, or that only one of them has."""
        info = self._engine.info
        for name in ("lorax_queue_length", "tgi_queue_size"):
            page.gauge(name, "Sequences that wait", held.waiting)
        page.gauge("tgi_batch_max_total_tokens", "Tokens of KV cache", info.block_count * info.block_size)
        page.histogram("tgi_batch_forward_duration", "Seconds for a step", self._work.step_seconds)

    def _add_vllm(self, page: Page, held: Occupancy) -> None:
        """The gauges that the Gateway API Inference Extension reads by default, under vLLM's names."""
        info = self._engine.info
        model = labels(engine=0) if page.common else labels(model_name=self._runtime.name, engine=0)
        page.gauge("vllm:num_requests_waiting", "Sequences that wait", {model: held.waiting})
        page.gauge("vllm:num_requests_running", "Sequences that run", {model: held.running})
        used = max(
            held.used_blocks / info.block_count, held.used_window_blocks / max(1, info.window_block_count)
        )
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            page.gauge(name, "The KV cache's share in use", {model: used})
        blocks = labels(block_size=info.block_size, num_gpu_blocks=info.block_count)
        page.gauge("vllm:cache_config_info", "The KV cache's blocks", {blocks: 1})
        # The pool has no slots, so max_lora is how many adapters of the present average size would fit.
        resident, room = held.resident_adapters, self._max_concurrent_requests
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
        ids = (one for one in self._runtime.registry.usage.public_ids(refs) if "," not in one)
        return ",".join(sorted(set(islice(ids, _MOST_LISTED))))

    def _add_adapters(self, page: Page, held: Occupancy) -> None:
        work = self._work
        for name, about, value in (
            ("adapters_resident", "Adapters in the pool", len(held.resident_adapters)),
            ("adapters_running", "Adapters of sequences that run", len(held.running_adapters)),
            ("adapters_waiting", "Adapters of sequences that wait", len(held.waiting_adapters)),
            ("adapter_pool_used_bytes", "Bytes in use in each shard's adapter pool", held.adapter_bytes),
            (
                "adapter_pool_size_bytes",
                "Size of each shard's adapter pool",
                self._engine.info.adapter_memory,
            ),
        ):
            page.gauge(f"lorikeet_{name}", about, value)
        page.histogram(
            "lorikeet_adapter_load_seconds", "Seconds to load an adapter into the pool", work.load_seconds
        )
        page.counter("lorikeet_adapter_unloads_total", "Adapters that left the pool", work.unloads)
        _add_usage(page, "adapter", self.requests.by_adapter)
        _add_usage(page, "tenant", self.requests.by_tenant)

    def _add_pools(self, page: Page, held: Occupancy) -> None:
        """The pools that only some models have."""
        info = self._engine.info
        for name, about, used, size in (
            (
                "window_blocks",
                "KV blocks of layers with a window",
                held.used_window_blocks,
                info.window_block_count,
            ),
            ("state_slots", "Slots of recurrent state", held.used_slots, info.slot_count),
        ):
            if size:
                page.gauge(f"lorikeet_{name}", about, size)
                page.gauge(f"lorikeet_{name}_used", f"{about} that running sequences hold", used)

    def _add_engine(self, page: Page) -> None:
        requests, work = self.requests, self._work
        page.histogram("lorikeet_first_token_seconds", "Seconds to first token", requests.first_token_seconds)
        page.counter("lorikeet_step_tokens_total", "Positions that were computed", work.step_tokens)
        for name, about, value in (
            ("cached_tokens", "Prompt tokens that came from the prefix cache", requests.cached_tokens),
            ("preemptions", "Sequences that gave up their KV cache", work.preemptions),
            ("drafted_tokens", "Tokens that speculation proposed", work.drafted),
            ("accepted_tokens", "Drafted tokens that were accepted", work.accepted),
            ("shard_restarts", "Times that the shards were started again", work.restarts),
        ):
            page.counter(f"lorikeet_{name}_total", about, value)


def _add_outcomes(page: Page, requests: RequestCounts) -> None:
    failures = {labels(err=cause): count for cause, count in requests.failed.items()}
    page.counter("lorax_request_success", "Requests that were answered in full", requests.succeeded)
    page.counter("lorax_request_failure", "Requests that failed, by cause", failures)


def _add_usage(page: Page, owner: str, usages: Mapping[str, Usage]) -> None:
    for name in ("requests", "prompt_tokens", "generated_tokens"):
        series = {labelled: getattr(usage, name) for labelled, usage in usages.items()}
        page.counter(f"lorikeet_{owner}_{name}_total", f"By {owner}, counted as each request ends", series)
