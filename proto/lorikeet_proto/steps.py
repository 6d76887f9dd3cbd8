"""How shard.proto's steps travel: on a Unix socket of their own, each message after its length.

A gRPC stream would cost the two processes half a millisecond more of CPU time for every step.
"""

import struct
from pathlib import Path

from lorikeet_proto.shard_pb2 import StepRequest, StepResponse

LENGTH = struct.Struct("<I")


def step_socket_path(socket_path: Path) -> str:
    """The path of the steps' socket, beside the shard's gRPC socket."""
    return f"{socket_path}s"


def framed(message: StepRequest | StepResponse) -> bytes:
    data = message.SerializeToString()
    return LENGTH.pack(len(data)) + data
