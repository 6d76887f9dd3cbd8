"""The real router, in this process, on a shard that only waits. `contestants.router` starts it."""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TextIO

import grpc

from lorikeet.commands.serve.server import run_server
from lorikeet.config.settings import Settings
from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from lorikeet_router.engine.processes import ShardProcesses
from lorikeet_router.startup.model import LocalModel
from lorikeet_router.startup.named_adapters import with_adapters_resolved
from lorikeet_server.step_socket import serve_steps

VOCAB = 512  # the toy model's
WORDS = range(300, VOCAB)  # whole ASCII words, so that every token is streamed as it comes


class SimulatedShard(ShardServicer):
    def __init__(self, step_seconds: float, row_seconds: float, steps: TextIO) -> None:
        self._step_seconds = step_seconds
        self._row_seconds = row_seconds
        self._steps = steps  # a line for each: when it began and ended

    def Info(self, request: messages.InfoRequest, context: grpc.ServicerContext) -> messages.InfoResponse:
        return messages.InfoResponse(
            vocab_size=VOCAB,
            context_length=4096,
            block_size=16,
            block_count=1 << 20,
            step_tokens=2048,
            keys_per_token=4096,
            attention_span=4096,
        )

    def step(self, request: messages.StepRequest) -> Callable[[], messages.StepResponse]:
        began, response = time.perf_counter(), messages.StepResponse()
        for work in request.work:
            if work.sample:
                token = WORDS[(work.sequence + work.position) % len(WORDS)]
                response.outcomes.add(sequence=work.sequence, token=token, logprob=-1)
        if request.work:
            end = began + self._step_seconds + self._row_seconds * len(request.work)
            time.sleep(max(0, end - time.perf_counter()))
            self._steps.write(f"{began} {time.perf_counter()}\n")
        return lambda: response

    def _no_adapters(self, request: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the simulated shard has no adapters")

    CheckAdapter = LoadAdapter = UnloadAdapter = _no_adapters  # type: ignore[assignment]
    ListHostTier = DropFromHostTier = _no_adapters  # type: ignore[assignment]


def run_shard(socket_path: Path, args: argparse.Namespace, router: Connection) -> None:
    with args.steps.open("w", buffering=1) as steps:
        server = grpc.server(ThreadPoolExecutor(2))
        shard = SimulatedShard(args.step_ms / 1000, args.row_ms / 1000, steps)
        add_ShardServicer_to_server(shard, server)
        serve_steps(socket_path, lambda: shard.step, overlap=False)
        server.add_insecure_port(f"unix:{socket_path}")
        server.start()
        router.send(True)
        router.poll(None)  # until the router has gone
        server.stop(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--port", "--streams"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True, help="the toy model's folder")
    parser.add_argument("--step-ms", type=float, required=True, help="the wait of every step")
    parser.add_argument("--row-ms", type=float, required=True, help="and for each of its sequences")
    parser.add_argument("--steps", type=Path, required=True, help="a file for the steps' times")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    settings = Settings(
        model_id="base", port=args.port, max_batch_size=args.streams, max_concurrent_requests=2 * args.streams
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        # They are never started, since the simulated shard takes their socket.
        processes = ShardProcesses(messages.Settings(shards=1, model_folder=folder))
        socket_path, (ours, theirs) = Path(folder, "shard"), context.Pipe()
        processes.socket_paths = [socket_path]
        context.Process(target=run_shard, args=(socket_path, args, theirs), daemon=True).start()
        theirs.close()
        ours.recv()
        config = with_adapters_resolved(settings.runtime)
        run_server(settings.server, [(LocalModel(config, args.tokenizer, ""), processes)])


if __name__ == "__main__":
    main()
