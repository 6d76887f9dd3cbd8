"""The flags of `lorikeet serve`."""

import argparse
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.sizes import parse_size

DEFAULT_MODEL = "microsoft/Phi-3-mini-4k-instruct"
DEFAULT_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MOST_SHARDS = 64  # each is a process, and they start before the model's heads are known
_LARGEST_GRAPH = 4096


@dataclass(frozen=True)
class Settings:
    model_id: str
    revision: str | None
    dtype: str
    device: str
    kernels: str
    num_shard: int
    cuda_memory_fraction: float
    cuda_graphs: tuple[int, ...]
    hostname: str
    port: int
    adapter_roots: list[Path]
    adapter_memory: int | None
    adapter_host_memory: int | None
    max_input_tokens: int | None
    max_total_tokens: int | None
    max_batch_prefill_tokens: int | None
    max_batch_total_tokens: int | None
    max_batch_size: int
    max_concurrent_requests: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int
    payload_limit: int


def add_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model").add_argument
    model("--model-id", default=DEFAULT_MODEL, metavar="ID", help="hub id or folder (default: %(default)s)")
    model("--revision", help="branch, tag or commit on the hub (default: main)")
    model(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16", help="(default: bfloat16)"
    )

    hardware = parser.add_argument_group("hardware").add_argument
    hardware(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="(default: a GPU if torch has one)"
    )
    hardware(
        "--kernels",
        choices=["auto", "reference", "cpu", "gpu"],
        default="auto",
        help="(default: the device's own)",
    )
    hardware(
        "--num-shard",
        type=_shards,
        default=1,
        metavar="N",
        help="processes, each with a slice of the model and a GPU of its own (default: 1)",
    )
    hardware(
        "--cuda-memory-fraction",
        type=_fraction,
        default=1.0,
        metavar="F",
        help="of each GPU's memory (default: 1.0)",
    )
    hardware(
        "--cuda-graphs",
        type=_graph_sizes,
        default=DEFAULT_GRAPH_SIZES,
        metavar="N,N,...",
        help="batch sizes to capture, or 0 for none (default: 13 sizes from 1 to 256)",
    )

    address = parser.add_argument_group("address").add_argument
    address("--hostname", default="127.0.0.1", metavar="HOST", help="0.0.0.0 for all (default: %(default)s)")
    address("-p", "--port", type=_port, default=3000, help="0 picks a free one (default: %(default)s)")

    adapters = parser.add_argument_group("adapters").add_argument
    adapters(
        "--adapter-root",
        dest="adapter_roots",
        action="append",
        type=_folder,
        default=[],
        metavar="DIR",
        help='the adapter_id "x" means DIR/x; may repeat',
    )
    adapters(
        "--adapter-memory",
        type=_size,
        metavar="SIZE",
        help="for loaded adapters on each shard, as in 64MiB (default: a fifth of the free memory)",
    )
    adapters(
        "--adapter-host-memory",
        type=_size,
        metavar="SIZE",
        help="pinned, for adapters that have left a GPU (default: a fifth of the host's free memory)",
    )

    limits = parser.add_argument_group("limits")
    for flags, default, meaning in [
        ("--max-input-tokens --max-input-length", None, "of a prompt (default: one less than the total)"),
        ("--max-total-tokens", None, "of a prompt and its answer (default: the model's, if it fits)"),
        ("--max-batch-prefill-tokens", None, "a ceiling on the prompt tokens of one step"),
        ("--max-batch-total-tokens", None, "in the KV cache (default: sized from the free memory)"),
        ("--max-batch-size", 256, "requests that run at once; others wait"),
        ("--max-concurrent-requests", 1024, "requests that run or wait; others get 429"),
        ("--max-stop-sequences", 4, "in one request"),
        ("--max-top-n-tokens", 5, "likeliest tokens reported for each position"),
        ("--max-client-batch-size", 4, "prompts in one /v1/completions request"),
        ("--payload-limit", 2_000_000, "bytes of one request's body"),
    ]:
        text = f"{meaning} (default: {default})" if default else meaning
        limits.add_argument(*flags.split(), type=_count, default=default, metavar="N", help=text)


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _shards(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_MOST_SHARDS}")
    return int(text)


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")


def _graph_sizes(text: str) -> tuple[int, ...]:
    sizes = text.replace(",", " ").split()
    if not sizes or not all(size.isdecimal() and int(size) <= _LARGEST_GRAPH for size in sizes):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 0 nor sizes up to {_LARGEST_GRAPH}, as in 1,8,32"
        )
    return tuple(int(size) for size in sizes if int(size))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is more than any machine has")
    return size


def _folder(text: str) -> Path:
    # Unlike Path's methods, these don't raise, nor take an unset shell variable for the current folder.
    path = os.path.expanduser(text)  # noqa: PTH111
    if not os.path.isdir(path):  # noqa: PTH112
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(path).absolute()
