"""Opens the files of models and adapters, and reads those that are JSON."""

import json
import os
import stat
from io import BufferedReader
from pathlib import Path
from typing import Any

from lorikeet_server.errors import RefusalError

MAX_JSON_BYTES = 32 << 20
_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    try:
        with open_file(path) as file:
            # Given bytes, json.loads accepts a BOM and UTF-16 too.
            content = json.loads(read_opening(file, path) + file.read(MAX_JSON_BYTES))
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{path} is not valid JSON ({error}); repair it or fetch it again") from error
    if not isinstance(content, dict):
        raise RefusalError(f"{path} doesn't hold a JSON object; repair it or fetch it again")
    return content


def brief(value: object) -> str:
    """A value from a file as JSON, shortened to fit in a message."""
    text = json.dumps(value)
    return text if len(text) <= 120 else text[:117] + "..."


def read_opening(file: BufferedReader, path: Path) -> bytes:
    """Read a file's first bytes, and refuse it if they show a Git LFS pointer."""
    opening = file.read(len(_LFS_POINTER))
    if opening == _LFS_POINTER:
        raise RefusalError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return opening


def open_file(path: Path) -> BufferedReader:
    try:
        # Opening a pipe would otherwise hold this thread until someone writes to it.
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise RefusalError(f"{path} is not a regular file; put the file itself there")
    return file


def unreadable(path: object, error: OSError) -> RefusalError:
    if isinstance(error, FileNotFoundError):
        return RefusalError(f"{path} is missing; put it there")
    if isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError):
        return RefusalError(f"{path} can't be read ({error.strerror}); check the file and its permissions")
    return RefusalError(
        f"the server's disk failed while it read {path} ({error.strerror}); check the disk, and try again"
    )


def refuse_gguf(folder: Path) -> None:
    """Explain why a folder lacks transformers' files, if the reason is that it holds GGUF."""
    if found := min(folder.glob("*.[gG][gG][uU][fF]"), default=None):
        raise RefusalError(
            f"{folder} holds GGUF weights ({found.name}), which aren't read; use the original transformers "
            "checkpoint, with --quantize int8 or int4 to save memory"
        )


def file_stamp(path: Path) -> tuple[int, int] | None:
    """A value that changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
