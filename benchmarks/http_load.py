"""A closed-loop load on /v1/completions.

The client shares the cores with the server, so while the clock runs it only moves bytes. Requests are
encoded before, and replies are parsed and checked after.
"""

import asyncio
import json
import time

from benchmarks.workloads import BenchmarkError, Request

HOST = "127.0.0.1"
REQUEST_TIMEOUT_SECONDS = 1800


def run_load(port: int, requests: list[Request], concurrency: int) -> float:
    """Seconds taken to serve all the requests, with `concurrency` of them in flight."""
    messages = [_encode(request, port) for request in requests]
    try:
        seconds, replies = asyncio.run(_exchange_all(port, messages, concurrency))
    except OSError as error:
        raise BenchmarkError(f"A request failed: {error!r}") from error
    for request, reply in zip(requests, replies, strict=True):
        _check(request, reply)
    return seconds


async def _exchange_all(port: int, messages: list[bytes], concurrency: int) -> tuple[float, list[bytes]]:
    replies = [b""] * len(messages)
    waiting = enumerate(messages)

    async def client() -> None:
        for index, message in waiting:
            replies[index] = await asyncio.wait_for(_exchange(port, message), REQUEST_TIMEOUT_SECONDS)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(concurrency)))
    return time.perf_counter() - started, replies


async def _exchange(port: int, message: bytes) -> bytes:
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(message)
        return await reader.read()
    finally:
        writer.close()


def _encode(request: Request, port: int) -> bytes:
    body = json.dumps(
        {
            "model": request.adapter or "",
            "prompt": request.prompt,
            "max_tokens": request.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def _check(request: Request, reply: bytes) -> None:
    """A figure counts only if every request was computed in full."""
    head, _, body = reply.partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise BenchmarkError(f"A request failed: {reply.decode(errors='replace') or 'no reply'}")
    lines = _join_chunks(body).splitlines()
    payloads = [line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")]
    if payloads[-1:] == [b"[DONE]"]:
        payloads.pop()
    events = [json.loads(payload) for payload in payloads]
    for event in events:
        if "error" in event:
            raise BenchmarkError(f"A request failed: {event['error']}")
    usage = events[-1].get("usage") if events else None
    if usage is None:
        raise BenchmarkError("A stream ended without reporting its usage.")
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(request.prompt), request.new_tokens):
        raise BenchmarkError(f"Wanted {len(request.prompt)} tokens in and {request.new_tokens} out: {usage}")
    if usage["prompt_tokens_details"]["cached_tokens"]:
        raise BenchmarkError(f"A prompt came from the prefix cache, which flatters the server: {usage}")


def _join_chunks(body: bytes) -> bytes:
    """Undo HTTP's chunked transfer coding."""
    chunks: list[bytes] = []
    while body:
        size_line, _, rest = body.partition(b"\r\n")
        size = int(size_line, 16)
        if size == 0:
            return b"".join(chunks)
        chunks.append(rest[:size])
        body = rest[size + 2 :]
    raise BenchmarkError("A stream was cut off.")
