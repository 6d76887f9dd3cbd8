"""The device behind the gpu back end: a CUDA GPU, or Triton's interpreter on a CPU."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor


class Device(Protocol):
    torch_device: torch.device
    name: str

    def current(self) -> AbstractContextManager[object]:
        """A context in which this is the calling thread's current device."""

    def pinned_bytes(self, size: int) -> Tensor:
        """Host memory that the device can copy from asynchronously."""

    def send(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Enqueue a copy to the device behind the work so far, without waiting."""

    def copy_on_side_stream(self, data: Tensor) -> Tensor:
        """Copy from `pinned_bytes` on a stream of its own, and wait only for that stream."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` in a CUDA graph, and return the function that replays it."""

    def wait(self) -> None:
        """Wait for the steps so far. Raises if the device has failed."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    def peak_memory(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes that it held at once."""


class Cuda:
    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        torch.cuda.set_device(index)
        # cuBLAS would otherwise be free to add partial sums in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self._copies = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._captures = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._graph_pool = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch_device)

    def pinned_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def send(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        # torch reuses a pinned buffer only once its copy has run.
        pinned = torch.from_numpy(values).pin_memory()
        target = torch.empty_like(pinned, device=self.torch_device) if into is None else into
        return target.copy_(pinned, non_blocking=True)

    def copy_on_side_stream(self, data: Tensor) -> Tensor:
        with torch.cuda.stream(self._copies):
            copy = data.to(self.torch_device, non_blocking=True)
        self._copies.synchronize()
        return copy

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # Dropping a graph may free this stream's cuBLAS workspace, so none is dropped while others live.
        # The work first runs once on the same stream, since compiling and set-up can't be captured.
        self._captures.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._captures):
            work()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA meanwhile, which the default mode takes for an error.
        with torch.cuda.graph(graph, self._graph_pool, self._captures, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def wait(self) -> None:
        torch.cuda.current_stream(self.torch_device).synchronize()

    def memory(self) -> tuple[int, int]:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)

    def peak_memory(self, work: Callable[[], object]) -> int:
        self.memory()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before = torch.cuda.memory_reserved(self.torch_device)
        work()
        self.wait()
        # A pool can't be used again once its graphs are gone.
        self._graph_pool = torch.cuda.graph_pool_handle()
        return torch.cuda.max_memory_reserved(self.torch_device) - before


class Interpreter:
    torch_device = torch.device("cpu")
    name = "Triton's interpreter"

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def pinned_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def send(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        return torch.tensor(values) if into is None else into.copy_(torch.from_numpy(values))

    def copy_on_side_stream(self, data: Tensor) -> Tensor:
        return data.clone()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def wait(self) -> None:
        """Each launch has run when it returns."""

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def peak_memory(self, work: Callable[[], object]) -> int:
        before = psutil.Process().memory_info().rss
        work()
        return max(0, psutil.Process().memory_info().rss - before)
