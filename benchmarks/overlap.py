"""Does the router keep a fast shard busy? The real router, over HTTP, against a shard that only waits.

python -m benchmarks.overlap --streams 128 --step-ms 5
"""

import argparse
import multiprocessing
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import psutil

from benchmarks.checkpoints import PHI_3_TOY, write_random_phi3
from benchmarks.http_load import HOST, run_load
from benchmarks.machine import describe_hardware
from benchmarks.workloads import Workload, draw_requests
from lorikeet.model_source import ModelSource
from lorikeet.serving import serve
from lorikeet.settings import Settings
from lorikeet.shard_process import ShardProcesses
from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server
from lorikeet_server.back_to_back import back_to_back

VOCAB = PHI_3_TOY["vocab_size"]
WORDS = range(300, VOCAB)  # whole ASCII words, so that every token is streamed as it comes


class SimulatedShard(ShardServicer):
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self.steps: list[tuple[float, float]] = []  # when each began and ended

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

    def Step(
        self, requests: Iterator[messages.StepRequest], context: grpc.ServicerContext
    ) -> Iterator[messages.StepResponse]:
        return back_to_back(self._step, requests)  # as the real shard does

    def _step(self, request: messages.StepRequest) -> messages.StepResponse:
        began, response = time.perf_counter(), messages.StepResponse()
        for work in request.work:
            if work.sample:
                token = WORDS[(work.sequence + work.position) % len(WORDS)]
                response.outcomes.add(sequence=work.sequence, token=token, logprob=-1)
        if request.work:
            time.sleep(max(0, began + self._step_seconds - time.perf_counter()))
            self.steps.append((began, time.perf_counter()))
        return response

    def _no_adapters(self, request: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the simulated shard has no adapters")

    CheckAdapter = LoadAdapter = UnloadAdapter = _no_adapters  # type: ignore[assignment]
    ListHostTier = DropFromHostTier = _no_adapters  # type: ignore[assignment]


def run_shard(socket_path: Path, step_seconds: float, connection: Connection) -> None:
    """Answers each message with the steps since the last one."""
    shard, server = SimulatedShard(step_seconds), grpc.server(ThreadPoolExecutor(2))
    add_ShardServicer_to_server(shard, server)
    server.add_insecure_port(f"unix:{socket_path}")
    server.start()
    while connection.recv():
        steps, shard.steps = shard.steps, []
        connection.send(steps)


def run_router(folder: Path, port: int, streams: int) -> None:
    settings = Settings(port=port, max_batch_size=streams, max_concurrent_requests=2 * streams)
    no_processes: list[subprocess.Popen[str]] = []
    shards = ShardProcesses(no_processes, [folder / "shard"])
    serve(settings, ModelSource(folder, None), shards)


def wait_for_port(port: int, router: multiprocessing.process.BaseProcess) -> None:
    while router.is_alive():
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.05)
    raise SystemExit("The router did not start.")


def measure(args: argparse.Namespace, port: int, shard: Connection, router: psutil.Process) -> None:
    workload = Workload("", 3 * args.streams, args.streams, 128, args.new_tokens, adapters=0)
    rng, shares = random.Random(0), []
    for number in range(1, args.rounds + 1):
        requests, cpu_before = draw_requests(workload, "base", VOCAB, rng), sum(router.cpu_times()[:2])
        seconds = run_load(port, requests, args.streams)
        cpu, tokens = sum(router.cpu_times()[:2]) - cpu_before, workload.requests * workload.new_tokens
        shard.send(True)
        steps = shard.recv()
        shares.append(sum(end - start for start, end in steps) / (steps[-1][1] - steps[0][0]))
        print(
            f"round {number}: shard busy {shares[-1]:.1%}, {tokens / len(steps):.0f} tokens a step, "
            f"{tokens / seconds:.0f} tokens/s, {1e6 * cpu / tokens:.0f} us of the router's CPU a token"
        )
    print(f"Median: the shard is busy {statistics.median(shares):.1%} of the time, on {describe_hardware()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how busy the router keeps a simulated shard.")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # a socket's path must be short
        folder, (ours, theirs) = Path(name), context.Pipe()
        write_random_phi3(PHI_3_TOY, folder)  # for its tokenizer
        shard = context.Process(target=run_shard, args=(folder / "shard", args.step_ms / 1000, theirs))
        router = context.Process(target=run_router, args=(folder, port, args.streams))
        try:
            shard.start()
            theirs.close()
            ours.send(True)
            ours.recv()
            router.start()
            wait_for_port(port, router)
            measure(args, port, ours, psutil.Process(router.pid))
        finally:
            for process in multiprocessing.active_children():
                process.kill()
                process.join()


if __name__ == "__main__":
    main()
