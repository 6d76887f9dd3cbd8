"""The process behind `lorikeet inspect`: it checks a model, and perhaps an adapter, without loading them.

Its arguments are a `Settings` and an `InspectRequest`, and it prints an `Inspection`, all as JSON.
"""

import logging
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

from google.protobuf import json_format

from lorikeet_proto.shard_pb2 import Inspection, InspectRequest, Settings
from lorikeet_server.errors import RefusalError


def main() -> None:
    # There is nothing to clean up, and a traceback would only follow the launcher's end.
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    logging.disable(logging.WARNING)  # the shard logs these when it starts
    try:
        answer = inspect(
            json_format.Parse(sys.argv[1], Settings()), json_format.Parse(sys.argv[2], InspectRequest())
        )
    except RefusalError as error:
        answer = Inspection(
            refusal=" ".join(str(error).splitlines()).encode(errors="backslashreplace").decode()
        )
    print(json_format.MessageToJson(answer, indent=None))


def inspect(settings: Settings, request: InspectRequest) -> Inspection:
    if settings.uses_transformers:
        from lorikeet_server.transformers_impl import startup

        return startup.inspect(settings, request)
    # Imported only now, because torch takes seconds and Ctrl-C may come meanwhile.
    from lorikeet_server.adapters.loader import AdapterLoader
    from lorikeet_server.checkpoint.precision import choose_precision
    from lorikeet_server.checkpoint.reader import open_checkpoint
    from lorikeet_server.startup.hardware import choose_hardware
    from lorikeet_server.startup.loading import model_info, read_partition
    from lorikeet_server.startup.memory import plan_memory

    folder, partition = Path(settings.model_folder), read_partition(settings)
    with open_checkpoint(folder, partition.spec) if request.with_weights else nullcontext() as checkpoint:
        precision = choose_precision(partition, settings.quantize, checkpoint)
    hardware = choose_hardware(settings)
    plan = plan_memory(settings, hardware, precision, hardware.free_memory())
    info = model_info(settings, hardware, precision, plan)
    answer = Inspection(model=info, parameters=partition.spec.parameters, memory=plan)
    if request.adapter_folder:
        loader = AdapterLoader(partition, hardware.backend, folder)
        answer.adapter.CopyFrom(loader.check(Path(os.fsdecode(request.adapter_folder))))
    return answer


if __name__ == "__main__":
    main()
