"""The shard's gRPC service; shard.proto says what each call means."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import grpc

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardServicer
from lorikeet_server.adapters.host_tier import HostTier
from lorikeet_server.adapters.loader import AdapterLoader, LoadedAdapter
from lorikeet_server.checkpoint.files import unreadable
from lorikeet_server.errors import RefusalError
from lorikeet_server.runner.compiled_model import LoadedModel
from lorikeet_server.runner.model_runner import ModelRunner
from lorikeet_server.step_socket import Enqueue

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_ADAPTER_THREADS = 6  # for checks, and as many for loads: twice what the router sends at once
_MAX_REASON = 2000  # bytes, each of which may take 3 in the status's header; gRPC drops those over 8 KiB


class Loader(Protocol):
    def check(self, folder: Path, blend: messages.Blend | None) -> messages.CheckAdapterResponse: ...

    def load(self, folder: Path, max_bytes: int, blend: messages.Blend | None) -> LoadedAdapter: ...


class Runner(Protocol):
    def enqueue(self, request: messages.StepRequest) -> Callable[[], messages.StepResponse]: ...


class Service(ShardServicer):
    """`new_runner` is given the loaded adapters by their numbers, and `upload` moves one to the device."""

    def __init__(
        self,
        info: messages.InfoResponse,
        loader: Loader,
        new_runner: Callable[[Mapping[int, LoadedAdapter]], Runner],
        give_up: Callable[[], object],
        upload: Callable[[object], object] = lambda packed: packed,
        host_tier_bytes: int = 0,
        rank: int = 0,
    ) -> None:
        self._info, self._loader, self._new_runner = info, loader, new_runner
        self._give_up, self._upload, self._rank = give_up, upload, rank
        self._host_tier = HostTier(host_tier_bytes)
        self.on_gpu = info.device == "cuda"
        self._adapters: dict[int, LoadedAdapter] = {}
        # These two read files, and may be slow or stuck. In pools of their own, any number of them leaves
        # the server's threads to the probes. gRPC skips a call that is cancelled in the queue.
        for name in ("CheckAdapter", "LoadAdapter"):
            method: Any = partial(getattr(self, name))
            method.experimental_thread_pool = ThreadPoolExecutor(_ADAPTER_THREADS, name)
            setattr(self, name, method)

    def Info(self, request: messages.InfoRequest, context: grpc.ServicerContext) -> messages.InfoResponse:
        return self._info

    def CheckAdapter(
        self, request: messages.CheckAdapterRequest, context: grpc.ServicerContext
    ) -> messages.CheckAdapterResponse:
        with _refusals_as_status(context):
            return self._loader.check(Path(request.folder), _blend(request))

    def LoadAdapter(
        self, request: messages.LoadAdapterRequest, context: grpc.ServicerContext
    ) -> messages.LoadAdapterResponse:
        from_disk = partial(self._loader.load, Path(request.folder), request.max_bytes, _blend(request))
        with _refusals_as_status(context):
            loaded = self._host_tier.fetch((request.folder, request.version), from_disk)
            self._adapters[request.adapter] = replace(loaded, packed=self._upload(loaded.packed))
        if not context.is_active():  # the router has given up, and its unload may have come already
            self._adapters.pop(request.adapter, None)
        return messages.LoadAdapterResponse(digest=loaded.digest)

    def UnloadAdapter(
        self, request: messages.UnloadAdapterRequest, context: grpc.ServicerContext
    ) -> messages.UnloadAdapterResponse:
        self._adapters.pop(request.adapter, None)
        return messages.UnloadAdapterResponse()

    def ListHostTier(
        self, request: messages.ListHostTierRequest, context: grpc.ServicerContext
    ) -> messages.ListHostTierResponse:
        held = [
            messages.AdapterVersion(folder=folder, version=version)
            for folder, version in self._host_tier.held()
        ]
        return messages.ListHostTierResponse(adapters=held)

    def DropFromHostTier(
        self, request: messages.AdapterVersion, context: grpc.ServicerContext
    ) -> messages.UnloadAdapterResponse:
        self._host_tier.drop((request.folder, request.version))
        return messages.UnloadAdapterResponse()

    def steps(self) -> Enqueue:
        """The function that runs one router's steps. An error that it can't answer ends the shard."""
        runner = self._new_runner(self._adapters)

        def fatal_on_error(function: Callable[..., Result], *arguments: object) -> Result:
            try:
                return function(*arguments)
            except Exception:
                logger.exception("Shard %d can't go on", self._rank)
                self._give_up()
                raise

        return lambda request: partial(fatal_on_error, fatal_on_error(runner.enqueue, request))


class ShardService(Service):
    """The service for Lorikeet's own model code."""

    def __init__(self, model: LoadedModel, give_up: Callable[[], object]) -> None:
        backend, size = model.backend, model.host_tier_bytes
        loader, runner = AdapterLoader(model.partition, backend, model.folder), partial(ModelRunner, model)
        try:
            backend.pin_host_memory(size)
        except RuntimeError as error:
            raise RefusalError(
                f"host memory can't be pinned ({error}); lower --adapter-host-memory"
            ) from error
        super().__init__(
            model.info, loader, runner, give_up, backend.upload_adapter, size, model.partition.rank
        )


def _blend(request: messages.CheckAdapterRequest | messages.LoadAdapterRequest) -> messages.Blend | None:
    return request.blend if request.HasField("blend") else None


@contextmanager
def _refusals_as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = _reason_for(error).encode(errors="replace")[:_MAX_REASON].decode(errors="ignore")
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)


def _reason_for(error: Exception) -> str:
    cause = error.__cause__ or error
    if isinstance(cause, FileNotFoundError):  # the router found the files before it called
        return (
            f"{cause.filename} is missing from the server's disk, though it was there when the adapter was "
            "found; try again, and let no other program clean the disk cache"
        )
    if isinstance(error, RefusalError):
        return str(error)
    logger.error("Reading an adapter failed", exc_info=error)
    if isinstance(error, OSError):
        return str(unreadable(error.filename or "its files", error))
    return f"reading it failed ({type(error).__name__}); the server's log has the cause"
