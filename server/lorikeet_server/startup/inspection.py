"""Says what a model would need of this machine, without loading it. The launcher runs it as a process.

It takes a shard's `Settings` as JSON, and `--weights` to check the checkpoint's files too. It prints a JSON
object: the fields of `Needs` in lorikeet/inspection.py, or a `refusal`. With `--adapter FOLDER`, they are
the fields of `AdapterTraits` in lorikeet_router/jobs.py.
"""

import json
import logging
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

from google.protobuf import json_format

from lorikeet_proto.shard_pb2 import Settings
from lorikeet_server.errors import RefusalError


def main() -> None:
    # There is nothing to clean up, and a traceback would only follow the launcher's end.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    logging.disable(logging.WARNING)  # the shard says these when it starts
    try:
        settings, options = json_format.Parse(sys.argv[1], Settings()), sys.argv[2:]
        if options[:1] == ["--adapter"]:
            answer = traits(settings, Path(options[1]))
        else:
            answer = needs(settings, with_weights="--weights" in options)
    except RefusalError as error:
        answer = {"refusal": " ".join(str(error).splitlines())}
    print(json.dumps(answer))


def needs(settings: Settings, *, with_weights: bool) -> dict[str, object]:
    # Imported only now, because torch takes seconds and Ctrl-C may come meanwhile.
    from lorikeet_kernels.interface import CacheShape
    from lorikeet_server.checkpoint.precision import choose_precision
    from lorikeet_server.checkpoint.reader import open_checkpoint
    from lorikeet_server.startup.hardware import choose_hardware
    from lorikeet_server.startup.loading import ADAPTER_SHARE, read_share

    folder = Path(settings.model_folder)
    share = read_share(settings)
    spec = share.spec
    with open_checkpoint(folder, spec) if with_weights else nullcontext() as checkpoint:
        precision = choose_precision(share, settings.quantize, checkpoint)
    hardware = choose_hardware(settings)
    dtype = str(hardware.dtype).removeprefix("torch.")
    backend, shape = hardware.backend, CacheShape(spec.layers, share.kv_heads, spec.head_size)
    return {
        "model_type": spec.model_type,
        "parameters": spec.parameters,
        "context_length": spec.context_length,
        "dtype": dtype,
        "quantize": precision.describe(dtype),
        "device": backend.device,
        "weight_bytes": precision.weight_bytes(hardware.dtype.itemsize),
        "token_bytes": backend.block_bytes(shape) // backend.block_size,
        "free_bytes": hardware.free_memory(),
        "cache_share": hardware.cache_share,
        "adapter_share": ADAPTER_SHARE,
    }


def traits(settings: Settings, adapter: Path) -> dict[str, object]:
    from lorikeet_server.adapters.loader import AdapterLoader
    from lorikeet_server.startup.hardware import choose_hardware
    from lorikeet_server.startup.loading import read_share

    loader = AdapterLoader(
        read_share(settings), choose_hardware(settings).backend, Path(settings.model_folder)
    )
    found = loader.check(adapter)
    counts = {"size_bytes": found.size_bytes, "rank": found.rank, "vocab_size": found.vocab_size}
    return counts | {name: list(getattr(found, name)) for name in ("invocation", "changes", "labels")}


if __name__ == "__main__":
    main()
