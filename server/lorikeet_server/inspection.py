"""Says what a model would need of this machine, without loading it. The launcher runs it as a process.

It takes a shard's `Settings` as JSON, and `--weights` to check the checkpoint's files too. It prints a JSON
object: the fields of `Needs` in lorikeet/inspection.py, or a `refusal`.
"""

import json
import logging
import signal
import sys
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
        answer = needs(json_format.Parse(sys.argv[1], Settings()), with_weights="--weights" in sys.argv[2:])
    except RefusalError as error:
        answer = {"refusal": " ".join(str(error).splitlines())}
    print(json.dumps(answer))


def needs(settings: Settings, *, with_weights: bool) -> dict[str, object]:
    from lorikeet_kernels.interface import CacheShape
    from lorikeet_server.hardware import choose_hardware
    from lorikeet_server.model.checkpoint import open_checkpoint
    from lorikeet_server.model.share import Share
    from lorikeet_server.model.spec import read_spec

    folder = Path(settings.model_folder)
    spec = read_spec(folder)
    share = Share(spec, 0, settings.shards)
    if with_weights:
        with open_checkpoint(folder, spec):
            pass
    hardware = choose_hardware(settings)
    backend, shape = hardware.backend, CacheShape(spec.layers, share.kv_heads, spec.head_size)
    parameters = spec.layers * spec.block_parameters + spec.vocab_size * spec.hidden_size * (
        2 - spec.tied_head
    )
    return {
        "model_type": spec.model_type,
        "parameters": parameters,
        "context_length": spec.context_length,
        "dtype": str(hardware.dtype).removeprefix("torch."),
        "device": backend.device,
        "weight_bytes": parameters // share.count * hardware.dtype.itemsize,
        "token_bytes": backend.block_bytes(shape) // backend.block_size,
        "free_bytes": hardware.free_memory(),
        "cache_share": hardware.cache_share,
    }


if __name__ == "__main__":
    main()
