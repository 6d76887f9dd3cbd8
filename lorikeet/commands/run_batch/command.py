"""Runs a batch's lines through the server's own HTTP app, in this process and with no socket."""

import asyncio
import json
import logging
import os
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import uvloop
from starlette.types import ASGIApp, Message
from tqdm import tqdm

from lorikeet.commands.run_batch.batch import Batch
from lorikeet.commands.run_batch.input_file import Line, read_lines
from lorikeet.config.settings import Settings
from lorikeet.offline import check_offline, for_each, requests_at_once
from lorikeet_router.api.http.app import create_app
from lorikeet_router.api.state import AppState
from lorikeet_router.config import NetworkConfig, ServerConfig
from lorikeet_router.errors import LaunchError
from lorikeet_router.models import Models
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.storage.checkpoints import is_folder
from lorikeet_router.utils.descriptors import raise_open_file_limit

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


def run_batch(settings: Settings, input_file: Path, output_file: Path) -> None:
    check_offline(settings)
    raise_open_file_limit()
    if settings.log_level > logging.DEBUG:  # the output file has every request's outcome
        logging.getLogger("lorikeet_router.requests").setLevel(max(settings.log_level, logging.WARNING))
    began, loading_seconds = time.perf_counter(), 0.0
    if not input_file.exists():
        raise LaunchError(f"there is no file {input_file}; check --input-file")
    try:
        with closing(Batch(output_file)) as batch:
            batch.add_lines(read_lines(input_file, _model_of(settings), settings.payload_limit))
            batch.resume()
            logger.info("%s has %d lines, and %d are answered already", input_file, batch.lines, batch.done)
            if batch.done < batch.lines:
                loading_seconds = uvloop.run(_load_and_answer(settings, batch))
            batch.rewrite()
    except OSError as error:
        raise LaunchError(
            f"can't write {output_file} ({error.strerror}); mend that, and run again"
        ) from error
    except sqlite3.OperationalError as error:
        raise LaunchError(f"can't keep the lines in a temporary file ({error}); set TMPDIR") from error
    except (asyncio.CancelledError, KeyboardInterrupt):
        logger.warning(
            "Stopped after %d of %d lines; the same command goes on from there", batch.done, batch.lines
        )
        sys.exit(130)
    seconds = time.perf_counter() - began - loading_seconds
    logger.info("Finished %s in %.3f s, not counting the model's start", output_file, seconds)
    if batch.failed:
        logger.warning(
            "%d of %d lines failed. The first is line %d: %s", batch.failed, batch.lines, *batch.first_failure
        )


def _model_of(settings: Settings) -> str:
    """What has to stay the same for a run to be resumed."""
    name = os.path.realpath(settings.model_id) if is_folder(settings.model_id) else settings.model_id
    return json.dumps([name, settings.revision, settings.adapter_id])


async def _load_and_answer(settings: Settings, batch: Batch) -> float:
    """Return the seconds that the model took to start and to stop."""
    began, task = time.perf_counter(), asyncio.current_task()
    assert task is not None
    async with ModelRuntime.start(settings.runtime) as runtime:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        ready = time.perf_counter()
        await _answer_all(settings, runtime, batch)
        answering_seconds = time.perf_counter() - ready
    return time.perf_counter() - began - answering_seconds


async def _answer_all(settings: Settings, runtime: ModelRuntime, batch: Batch) -> None:
    network = NetworkConfig(max_concurrent_requests=sys.maxsize, payload_limit=settings.payload_limit)
    state = AppState(ServerConfig(network=network, monitoring=settings.server.monitoring), Models([runtime]))
    app = create_app(state)

    async def answer(line: Line) -> None:
        if line.problem:
            batch.add_result(line, None, "invalid_request", line.problem)
        else:
            while (response := await _post(app, line))["status_code"] == 429:
                await asyncio.sleep(_RETRY_SECONDS)
            if not runtime.engine.healthy:
                raise LaunchError("the model has stopped; the same command goes on from here")
            batch.add_result(line, response, *_failure_in(response))
        bar.update()

    # With `disable=None` the bar is drawn only on a terminal.
    bar = tqdm(total=batch.lines, initial=batch.done, unit="line", disable=settings.json_output or None)
    with closing(state.monitor), bar:
        await for_each(answer, batch.pending(), requests_at_once(runtime.config))


async def _post(app: ASGIApp, line: Line) -> dict[str, Any]:
    """Call the app as a web server would, and return the `response` of the line's result."""
    unread = asyncio.Queue[Message]()
    unread.put_nowait({"type": "http.request", "body": line.body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json"), (b"x-request-id", line.id.encode())]
    scope = {"type": "http", "method": "POST", "path": line.url, "query_string": b"", "headers": headers}
    await app(scope, unread.get, send)
    start, *parts = sent
    body = json.loads(b"".join(part["body"] for part in parts))
    return {"status_code": start["status"], "request_id": line.id, "body": body}


def _failure_in(response: dict[str, Any]) -> tuple[str, str]:
    """Return a failed response's kind and message, which dialects nest differently, or two empty strings."""
    if response["status_code"] == 200:
        return "", ""
    error = (body := response["body"])["error"]
    return (error["type"], error["message"]) if isinstance(error, dict) else (body["error_type"], error)
