"""The device behind the gpu back end: a CUDA GPU, or Triton's interpreter on a CPU.

Steps run on one stream, in order. Only adapters are uploaded on a second one.
"""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.gpu.pinned import RING_BYTES, StagingRing, Wait


class Device(ABC):
    """The copies between host and device, written once on top of each device's streams and events."""

    torch_device: torch.device
    name: str

    def __init__(self) -> None:
        self._ring = StagingRing(self.pin(RING_BYTES), self.record_event)

    def send(self, values: NDArray[Any] | Tensor, into: Tensor | None = None) -> Tensor:
        """Enqueue a copy to the device behind the work so far, without waiting. Tensors are contiguous."""
        source = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
        target = torch.empty_like(source, device=self.torch_device) if into is None else into
        if source.numel():
            self._ring.send(_bytes(source), _bytes(target))
        return target

    def receive(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Enqueue a copy of a contiguous tensor to the host. The result waits for that copy alone."""
        read, dtype, shape = self._ring.receive(_bytes(tensor)), tensor.dtype, tensor.shape
        return lambda: read().view(dtype).view(shape)

    def upload(self, pieces: Sequence[Tensor]) -> Tensor:
        """Join host bytes on the device, beside the steps. The result may be dropped while steps read it."""
        with self.side_stream():
            sizes = [len(piece) for piece in pieces]
            whole = torch.empty(sum(sizes), dtype=torch.uint8, device=self.torch_device)
            for target, piece in zip(torch.split(whole, sizes), pieces, strict=True):
                target.copy_(piece, non_blocking=True)
            self.wait()
        self.free_after_steps(whole)
        return whole

    def wait(self) -> None:
        """Wait for the current stream's work so far. Raises if the device has failed."""
        self.record_event()()

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """A context in which this is the calling thread's current device."""

    @abstractmethod
    def pin(self, size: int) -> Tensor:
        """Host bytes that the device copies asynchronously. torch rounds the size up to a power of two."""

    @abstractmethod
    def record_event(self) -> Wait:
        """Return a function that waits, in any thread, for the current stream's work up to now."""

    @abstractmethod
    def side_stream(self) -> AbstractContextManager[object]:
        """A context in which the calling thread's work doesn't queue behind the steps."""

    @abstractmethod
    def free_after_steps(self, tensor: Tensor) -> None:
        """When this tensor of the side stream is dropped, reuse it only after the steps enqueued by then."""

    @abstractmethod
    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` in a CUDA graph, and return the function that replays it. It may run once before."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def peak_memory(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes that it held at once. Then destroy all graphs so far."""


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).as_strided([tensor.numel()], [1]).view(torch.uint8)  # one element has any stride


class Cuda(Device):
    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        torch.cuda.set_device(index)
        # cuBLAS would otherwise be free to add partial sums in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.set_float32_matmul_precision("highest")  # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE changes the default
        self._copies = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._captures = torch.cuda.Stream(self.torch_device)  # type: ignore[no-untyped-call]
        self._graph_pool = torch.cuda.graph_pool_handle()
        # A graph that dies frees its stream's cuBLAS workspace, which the others use. So all die at once.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        super().__init__()

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.torch_device)

    def pin(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def record_event(self) -> Wait:
        event = torch.cuda.current_stream(self.torch_device).record_event()

        def wait() -> None:
            with self.current():  # a new thread would otherwise open a context on GPU 0
                event.synchronize()

        return wait

    def side_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._copies)

    def free_after_steps(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.default_stream(self.torch_device))

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # The work first runs once on the same stream, since compiling and set-up can't be captured.
        self._captures.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._captures):
            work()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Entering waits for the whole device, so later steps are ordered after that run. NCCL's watchdog
        # thread calls CUDA meanwhile, which the default mode takes for an error.
        gc.disable()  # a collection could destroy another graph, which would break this capture
        try:
            with torch.cuda.graph(graph, self._graph_pool, self._captures, capture_error_mode="thread_local"):
                work()
        finally:
            gc.enable()
        return graph.replay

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
        peak, with_graphs = torch.cuda.max_memory_reserved(self.torch_device), self._outside_torch()
        while self._graphs:
            self._graphs.pop().reset()
        self._graph_pool = torch.cuda.graph_pool_handle()  # a pool can't be used once its graphs are gone
        return peak - before + max(0, with_graphs - self._outside_torch())

    def _outside_torch(self) -> int:
        """The bytes in use that torch's allocator doesn't count, such as the graphs' own."""
        free, total = self.memory()
        return total - free - torch.cuda.memory_reserved(self.torch_device)


class Interpreter(Device):
    """The host as a device. Each launch has run when it returns, and a graph is just its function."""

    torch_device = torch.device("cpu")
    name = "Triton's interpreter"

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def pin(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def record_event(self) -> Wait:
        return lambda: None

    def side_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def free_after_steps(self, tensor: Tensor) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def peak_memory(self, work: Callable[[], object]) -> int:
        before = psutil.Process().memory_info().rss
        work()
        return max(0, psutil.Process().memory_info().rss - before)
