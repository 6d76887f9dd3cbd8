"""An HTTP connection that gives up on a client which stalls. uvicorn's own waits for one without end."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorikeet_router.admission import STALL_SECONDS

_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """Two looks in a row that find the same stall end it, so that requests and tokens need no timers."""

    _head_bytes = 0  # since the parser last got to a body
    _unsent = 0  # at the last look, if the client was being waited for
    _was_idle = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._next_look = asyncio.get_running_loop().call_later(STALL_SECONDS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The address and headers may have at most {_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._was_idle = 0, False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _look(self) -> None:
        is_answering = self.cycle is not None and not self.cycle.response_complete
        unsent = self.transport.get_write_buffer_size() if self.flow.write_paused or not is_answering else 0
        is_idle = not is_answering and not unsent
        if 0 < self._unsent <= unsent or (is_idle and self._was_idle):
            self.transport.abort()  # its request is then cancelled, as after any hang-up
        else:
            self._unsent, self._was_idle = unsent, is_idle
            self._next_look = asyncio.get_running_loop().call_later(STALL_SECONDS, self._look)
