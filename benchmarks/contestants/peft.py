"""transformers with PEFT, in a process of its own.

PEFT is given every advantage short of merging an adapter, after which it could serve no other: no HTTP,
no text, full static batches without padding, and only the adapters that the mix uses. It takes the slower
`adapter_names` path only when a batch really mixes adapters.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.contestants.contestant import Contestant
from benchmarks.machine import PeakMemory
from benchmarks.workloads import ModelFiles, Workload
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request


class Peft(Contestant):
    def __init__(self, files: ModelFiles, workload: Workload, dtype: str) -> None:
        super().__init__("peft" if dtype == "bfloat16" else f"peft-{dtype}", files, workload)
        self._dtype = dtype

    def lack(self) -> str | None:
        return None if find_spec("peft") else "run 'make dev'"

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        self.details = ", ".join(f"{name} {version(name)}" for name in ("peft", "transformers", "torch"))
        context = multiprocessing.get_context("spawn")
        self._connection, worker_end = context.Pipe()
        arguments = (worker_end, log, self.files, self.workload.concurrency, self._dtype)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        worker_end.close()
        assert self._process.pid is not None
        try:
            with self._connection, closing(PeakMemory(self._process.pid)) as self.memory:
                yield
        finally:
            self._process.terminate()
            self._process.join()

    def time(self, requests: list[Request]) -> float:
        try:
            self._connection.send(requests)
            return float(self._connection.recv())
        except (EOFError, ConnectionError):
            self._process.join()
            raise BenchmarkError(f"it exited with code {self._process.exitcode}") from None


def _serve(connection: Connection, log: Path, files: ModelFiles, batch_size: int, dtype: str) -> None:
    """Answer each list of requests with the seconds that they took."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops this process.
    with log.open("w") as output:
        os.dup2(output.fileno(), sys.stderr.fileno())
    model, loaded = None, None
    while True:
        requests = connection.recv()
        adapters = sorted({request.adapter for request in requests} - {None})
        if adapters != loaded:
            del model  # or both would be in memory
            model, loaded = load_model(files, adapters, dtype, "cpu"), adapters
        started = time.perf_counter()
        generate(model, requests, batch_size, is_mixed=len(adapters) > 1)
        connection.send(time.perf_counter() - started)


def load_model(files: ModelFiles, adapters: list[str], dtype: str, device: str) -> Any:
    # These imports take seconds, which only the worker should pay.
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()  # type: ignore[no-untyped-call]  # Its lock would outlive `terminate`.
    model: Any = AutoModelForCausalLM.from_pretrained(files.model, dtype=getattr(torch, dtype))
    model.to(device)
    model.generation_config.eos_token_id = None  # Ignores end tokens, without `min_new_tokens`' extra pass.
    for name in adapters:
        # Without this option, PEFT would run a bfloat16 model's adapters in float32.
        options: dict[str, Any] = {"adapter_name": name, "autocast_adapter_dtype": False}
        if isinstance(model, PeftModel):
            model.load_adapter(str(files.adapter_root / name), **options)
        else:
            model = PeftModel.from_pretrained(model, files.adapter_root / name, **options)
    return model.eval()


def generate(model: Any, requests: list[Request], batch_size: int, is_mixed: bool) -> None:
    for start in range(0, len(requests), batch_size):
        _generate_batch(model, requests[start : start + batch_size], is_mixed)


@torch.inference_mode()
def _generate_batch(model: Any, batch: list[Request], is_mixed: bool) -> None:
    prompts = torch.tensor([request.prompt for request in batch], device=model.device)
    new_tokens = batch[0].new_tokens
    routing = {"adapter_names": [request.adapter for request in batch]} if is_mixed else {}
    output = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        do_sample=False,
        **routing,
    ).cpu()  # Waits for a GPU.
    if (generated := output.shape[1] - prompts.shape[1]) != new_tokens:
        raise BenchmarkError(f"PEFT generated {generated} tokens instead of {new_tokens}.")
