"""The shard's process. The launcher starts it, with a `Settings` message as JSON.

It answers on standard output with one line: `ready`, or the reason why not. It exits when standard input
closes, which happens however the launcher ends.
"""

import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from google.protobuf import json_format

from lorikeet_proto.shard_pb2 import Settings
from lorikeet_server.errors import RefusalError

# For the calls that return at once. Checks and loads of adapters have their own.
_WORKER_THREADS = 4
# How long a step may wait for the interpreter while an adapter is being read, in seconds.
_SWITCH_INTERVAL = 0.0005


class _Records(logging.Formatter):
    """The format that the router's engine/shard_log.py reads: a record separator, then a line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        return "\x1e" + json.dumps([record.levelno, super().format(record)])


def main() -> None:
    settings = json_format.Parse(sys.argv[1], Settings())
    # A service manager signals every process, and the launcher needs this one to finish its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Adapters of all sizes come and go on a GPU, and fixed segments would leave its memory in pieces.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # Large tensors then get huge pages. Loading would otherwise spend half of its time on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    lifeline = threading.Thread(target=_exit_with_launcher, args=(Path(settings.socket_path),))
    lifeline.start()
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as status:
        os.dup2(2, 1)  # so that no library's print can pass for the status
        handler = logging.StreamHandler()
        if os.environ.get("LORIKEET_LOG_RECORDS"):
            handler.setFormatter(_Records())
        logging.basicConfig(
            handlers=[handler], format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S"
        )
        logging.getLogger("lorikeet_server").setLevel(logging.ERROR if settings.rank else logging.INFO)
        try:
            server = _serve(settings)
        except RefusalError as error:
            print(" ".join(str(error).splitlines()), file=status)
            return
        except Exception as error:
            logging.exception("The shard failed while it started")
            print(
                f"the shard failed with {type(error).__name__}; the lines above have the cause", file=status
            )
            return
        print("ready", file=status)
    lifeline.join()
    del server  # it stops serving once nothing refers to it


def _serve(settings: Settings) -> object:
    # Imported only now, because torch takes seconds and the launcher may end meanwhile.
    gc.disable()  # imports make many objects, and next to no garbage
    import grpc

    from lorikeet_proto.shard_pb2_grpc import add_ShardServicer_to_server
    from lorikeet_server.service import Service, ShardService
    from lorikeet_server.startup.loading import load_model
    from lorikeet_server.step_socket import serve_steps

    gc.freeze()
    gc.enable()
    service: Service
    if settings.uses_transformers:
        from lorikeet_server.transformers_impl.startup import start_service

        service = start_service(settings, give_up=lambda: os._exit(1))
    else:
        service = ShardService(load_model(settings), give_up=lambda: os._exit(1))
    gc.freeze()  # or a full collection would walk all of torch's objects in the middle of a step
    sys.setswitchinterval(_SWITCH_INTERVAL)
    server = grpc.server(
        ThreadPoolExecutor(_WORKER_THREADS), options=[("grpc.max_receive_message_length", -1)]
    )
    add_ShardServicer_to_server(service, server)
    server.add_insecure_port(f"unix:{settings.socket_path}")
    server.start()
    serve_steps(Path(settings.socket_path), service.steps, overlap=service.on_gpu)
    return server


def _exit_with_launcher(socket_path: Path) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(socket_path.parent, ignore_errors=True)
    os._exit(0)  # the shard holds nothing that needs saving, and a step may be under way


if __name__ == "__main__":
    main()
