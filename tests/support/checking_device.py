"""A device for Triton's interpreter that fails where a real GPU would fail, or would be wrong by chance.

- A graph replays the launches and torch ops of its capture, so a value that was baked in stays.
- A capture fails on a sync or a host tensor, and a replay on memory that has been freed since.
- Work counts as running until the host has waited for a later event of its stream. Until then, the host and
  the other stream may not touch its memory, and the other stream's allocator may not get it back.
- Programs of one launch may not touch an address that another one writes, nor leave the allocations.
- Fresh buffers hold NaN, and so does a graph's scratch after each replay.

It checks what runs inside `current()`, in one thread at a time. Device memory is what was made there on
`torch_device`, or computed from such memory.
"""

import itertools
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from lorikeet_kernels.gpu.device import Interpreter

HOST, STEPS, SIDE = "the host", "the steps' stream", "the side stream"
_READ_ON_HOST = {"tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_DATA = {"nonzero", "masked_select", "_unique2", "bincount", "equal", "_local_scalar_dense"}
_launch = InterpretedFunction.run


class DeviceFault(BaseException):
    """Not an Exception, so that the model runner can't take it for a failed step and try again."""


class _Access(NamedTuple):
    start: int
    end: int
    writes: bool
    time: int


class _Captured:
    """A tensor as a graph knows it: by its address, which doesn't keep it alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise DeviceFault("a graph uses memory that was freed after its capture")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._geometry)


class CheckingDevice(Interpreter):
    torch_device = torch.device("cpu", 0)  # the index tells its allocations from the host's

    def __init__(self):
        self.waits = 0  # how often the host has waited for the last work of the steps' stream
        self._ends, self._pinned, self._freed_by_event = {}, set(), set()  # by the storage's address
        self._running, self._clock, self._stream = {STEPS: [], SIDE: []}, itertools.count(), STEPS
        self._graph = self._scratch = self._late_fault = None
        self._entered = self._unchecked = False
        super().__init__()

    @contextmanager
    def current(self):
        with ExitStack() as stack:
            if not self._entered:
                launch = lambda kernel, *args, **options: self._launch(kernel, args, options)  # noqa: E731
                stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
                stack.enter_context(self._with(_entered=True))
                stack.enter_context(_HostReads(self))
                stack.enter_context(_Ops(self))
            yield
        if fault := self._late_fault:
            self._late_fault = None
            raise fault

    def pin(self, size):
        self._pinned.add((memory := super().pin(size)).data_ptr())
        weakref.finalize(memory.untyped_storage(), self._pinned.discard, memory.data_ptr())
        return memory

    def record_event(self):
        return partial(self._wait, self._stream, next(self._clock))

    def side_stream(self):
        return self._with(_stream=SIDE)

    def free_after_steps(self, tensor):
        self._freed_by_event.add(_base(tensor))

    def capture(self, work):
        graph, scratch = [], []
        with self.current():
            work()
            with self._with(_graph=graph, _scratch=scratch):
                work()
        return partial(self._replay, graph, scratch)

    def _with(self, **attributes):
        return mock.patch.multiple(self, **attributes)

    def _replay(self, graph, scratch):
        with self._with(_unchecked=True):
            for node, operands in graph:
                node(*tree_map_only(_Captured, _Captured.tensor, operands))
            for tensor in scratch:  # all graphs share one pool
                _poison(tensor)

    def _wait(self, stream, time):
        if self._graph is not None:
            raise DeviceFault("a sync inside a capture")
        running = self._running[stream]
        self._running[stream] = [access for access in running if access.time > time]
        self.waits += stream == STEPS and bool(running) and not self._running[stream]

    def _on_device(self, tensor):
        return _base(tensor) in self._ends

    def _op(self, op, args, options):
        name, inputs = op.overloadpacket.__name__, _tensors((args, options))
        if op.is_view:
            return op(*args, **options)
        sources, target = list(filter(self._on_device, inputs)), options.get("device")
        masked = name.startswith("index") and any(each.dtype == torch.bool for each in inputs[1:])
        if name == "copy_":
            crosses = len(sources) == 1
            waits = crosses and not (args[2:] == (True,) or options.get("non_blocking"))
        else:
            waits = sources and (masked or name in _SIZED_BY_DATA)
        if waits:
            self.wait()
        on_device = bool(sources) or target == self.torch_device
        if self._graph is None:
            result = self._execute(op, args, options, self._stream if on_device else HOST)
            if waits:
                self.wait()
        else:
            self._require_device(inputs, on_device, name)
            # A capture changes no tensor. Other ops run only for their results' shapes.
            result = options.get("out", args[0]) if op._schema.is_mutable else op(*args, **options)
        known = set(map(_base, inputs))
        fresh = [each for each in _tensors(result) if on_device and _base(each) not in known | {0}]
        for tensor in fresh:
            self._allocate(tensor)
            if self._graph is not None:
                self._scratch.append(tensor.zero_())  # a valid index, for the ops that follow
            elif "empty" in name:
                _poison(tensor)
        if self._graph is not None and (fresh or op._schema.is_mutable):
            self._record(partial(self._replay_op, op), args, options, fresh)
        return result

    def _replay_op(self, op, args, options, outputs):
        results = _tensors(self._execute(op, args, options, STEPS))
        for output, result in zip(outputs, results, strict=False):
            _poison(output) if "empty" in op.__name__ else output.copy_(result)

    def _execute(self, op, args, options, stream):
        written = _tensors(options.get("out", args[0])) if op._schema.is_mutable else []
        for tensor in _tensors((args, options)):
            if tensor.numel() and (self._on_device(tensor) or _base(tensor) in self._pinned):
                last = sum(
                    (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
                end = tensor.data_ptr() + (last + 1) * tensor.itemsize
                self._access(stream, tensor.data_ptr(), end, any(tensor is each for each in written))
        return op(*args, **options)

    def _launch(self, kernel, args, options):
        if self._graph is None:
            return self._run_kernel(kernel, args, options)
        self._require_device(_tensors((args, options)), True, kernel.fn.__name__)
        return self._record(partial(self._run_kernel, kernel), args, options)

    def _run_kernel(self, kernel, args, options):
        ends = self._ends | {
            _base(each): _base(each) + each.untyped_storage().nbytes() for each in _tensors((args, options))
        }
        starts, ends = np.array(sorted(ends.items()), np.uint64).T
        ends_before = np.append(np.uint64(0), ends)  # of the last allocation that starts before an address
        touched = {False: [], True: []}  # addresses and programs, of loads and of stores

        def watched(name, writes):
            real = getattr(interpreter_builder, name)

            def access(pointers, *rest):
                addresses = pointers.data[rest[writes].data.astype(bool, copy=False)]
                if (addresses >= ends_before[starts.searchsorted(addresses, "right")]).any():
                    raise DeviceFault(f"{kernel.fn.__name__} touches memory that is freed or out of bounds")
                touched[writes].append((addresses, hash(interpreter_builder.grid_idx)))
                return real(pointers, *rest)

            return mock.patch.object(interpreter_builder, name, access)

        with self._with(_unchecked=True), watched("create_masked_load", False):  # noqa: SIM117
            with watched("create_masked_store", True):
                _launch(kernel, *args, **options)
        loads, stores = map(_joined, touched.values())
        if _race(loads, stores):
            raise DeviceFault(f"programs of {kernel.fn.__name__} race")
        for writes, (addresses, _) in enumerate((loads, stores)):
            for at in np.unique(np.searchsorted(starts, addresses, "right") - 1):
                self._access(self._stream, int(starts[at]), int(ends[at]), bool(writes))

    def _record(self, node, *operands):
        self._graph.append((node, tree_map_only(Tensor, _Captured, operands)))

    def _require_device(self, tensors, on_device, name):
        if not on_device or not all(self._on_device(each) for each in tensors if each.numel()):
            raise DeviceFault(f"a host tensor inside a capture, in {name}")

    def _access(self, stream, start, end, writes):
        for other in self._running.keys() - {stream}:
            for access in self._running[other]:
                if access.start < end and start < access.end and (writes or access.writes):
                    raise DeviceFault(f"{stream} uses memory before the event of {other}")
        if stream != HOST:
            self._running[stream].append(_Access(start, end, writes, next(self._clock)))

    def _allocate(self, tensor):
        storage = tensor.untyped_storage()
        self._ends[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
        weakref.finalize(storage, self._free, storage.data_ptr(), self._stream).atexit = False

    def _free(self, start, owner):
        """torch's allocator gives freed memory straight back to the stream that it was allocated on."""
        end = self._ends.pop(start)
        for stream, running in self._running.items():
            used = any(start <= access.start < end for access in running)
            if used and stream != owner and start not in self._freed_by_event:
                self._late_fault = DeviceFault(f"memory of {owner} was freed before the event of {stream}")
            if used:  # only the address goes, since the host's allocator may hand it out again
                running[:] = [
                    each._replace(start=0, end=0) if start <= each.start < end else each for each in running
                ]
        self._freed_by_event.discard(start)


class _Ops(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self._device._unchecked:
            return op(*args, **kwargs or {})
        return self._device._op(op, args, kwargs or {})


class _HostReads(TorchFunctionMode):
    """On a CPU these reach no torch op, but on a GPU they wait for the stream."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device = self._device
        if not device._unchecked and function.__name__ in _READ_ON_HOST and device._on_device(args[0]):
            device.wait()
        return function(*args, **kwargs or {})


def _joined(accesses):
    """From pairs of addresses and a program to [addresses, programs]."""
    addresses, programs = zip((np.empty(0, np.uint64), 0), *accesses, strict=True)
    programs = np.repeat(np.array(programs).view(np.uint64), list(map(len, addresses)))
    return np.stack([np.concatenate(addresses), programs])


def _race(loads, stores):
    """Whether a program touches an address that another writes. Both are [addresses, programs]."""
    written, first = np.unique(stores[0], return_index=True)
    if not len(written):
        return False
    addresses, programs = np.hstack([loads, stores])
    at = np.searchsorted(written, addresses).clip(max=len(written) - 1)
    return ((written[at] == addresses) & (stores[1][first][at] != programs)).any()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _base(tensor):
    return tensor.untyped_storage().data_ptr()


def _poison(tensor):
    tensor.fill_(
        torch.nan
        if tensor.is_floating_point()
        else tensor.dtype == torch.bool or torch.iinfo(tensor.dtype).max
    )
