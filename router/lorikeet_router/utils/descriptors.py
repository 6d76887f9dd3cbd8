"""How the process's file descriptors are divided, so that connections can't take them all.

Three quarters go to HTTP connections and an eighth to gRPC's. The rest is for adapters' files, downloads and
helper processes. A few more, above the soft limit, are kept for restarting the shards.
"""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

_RESERVED = 64
_MACOS_OPEN_FILES = 10240  # its hard limit is infinite, but it may refuse more than this


def raise_open_file_limit() -> None:
    """Raise the soft limit, which shells set to 256 or 1,024, to the highest possible less the reserve."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in (hard, max(soft, _MACOS_OPEN_FILES), soft):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(most - _RESERVED, most // 2), hard))
            return


@contextmanager
def reserved_descriptors() -> Iterator[None]:
    """Let the block open files even if all others are in use. What it opens stays valid afterwards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # no reserve was set aside
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft + _RESERVED, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@cache  # the reserve must not count while it is open
def max_http_connections() -> int:
    """The limit for both HTTP ports together."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4


def max_grpc_connections() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1 << 20)
