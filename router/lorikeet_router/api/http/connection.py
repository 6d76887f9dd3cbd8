"""An HTTP connection that drops stalled clients, and closes idle ones when file descriptors run short."""

import logging
import math
from collections import OrderedDict
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorikeet_router.pipeline.admission import STALL_SECONDS
from lorikeet_router.utils.descriptors import max_http_connections

logger = logging.getLogger(__name__)

# This outlasts load balancers' idle timeouts (mostly 60 seconds, and 600 on Google Cloud). If we closed
# first, a balancer could send a request on a connection that is closing.
KEEP_ALIVE_SECONDS = 620
_HEAD_BYTES = 64 << 10  # the limit for the request line and headers
_WARNING_SECONDS = 60  # between two warnings about closed connections


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, with deadlines for the client and a limit on the number of connections.

    A periodic check closes a connection that has made no progress since the check before. Writing a token
    therefore needs no timer of its own.
    """

    # Descriptors belong to the process, so all ports share these.
    _open: ClassVar[set["Connection"]] = set()
    # Connections that wait for a complete request. The one that has waited longest comes first.
    _waiting: ClassVar[OrderedDict["Connection", None]] = OrderedDict()
    _warned_at: ClassVar[float] = -math.inf

    _head_bytes = 0  # bytes received since the last complete headers or piece of a body
    _unsent = 0  # bytes that were waiting for the client to read them at the last check
    _was_idle = False  # at the last check

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.timeout_keep_alive = KEEP_ALIVE_SECONDS
        self._next_check = self.loop.call_later(STALL_SECONDS, self._check)
        self._open.add(self)
        self._waiting[self] = None
        if len(self._open) > max_http_connections():
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep this object alive
        self._open.discard(self)
        self._waiting.pop(self, None)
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

    def on_message_complete(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._waiting.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self in self._open and not self.pipeline:
            self._waiting[self] = None
            self._waiting.move_to_end(self)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _make_room(self) -> None:
        """Close the connection that has waited longest for a whole request, which may be this new one."""
        oldest, _ = self._waiting.popitem(last=False)
        self._open.discard(oldest)
        oldest.transport.abort()
        if self.loop.time() > self._warned_at + _WARNING_SECONDS:
            Connection._warned_at = self.loop.time()
            logger.warning(
                "Closing idle connections, as the limit on open files allows %d; raise it with 'ulimit -n'",
                len(self._open),
            )

    def _check(self) -> None:
        """Close the connection if its client has stopped reading, or still hasn't sent a request."""
        is_answering = self.cycle is not None and not self.cycle.response_complete
        unsent = self.transport.get_write_buffer_size() if self.flow.write_paused or not is_answering else 0
        # Between requests, the keep-alive timer runs instead.
        is_idle = not is_answering and not unsent and self.timeout_keep_alive_task is None
        if 0 < self._unsent <= unsent or (is_idle and self._was_idle):
            self.transport.abort()  # its request is then cancelled, as after any hang-up
        else:
            self._unsent, self._was_idle = unsent, is_idle
            self._next_check = self.loop.call_later(STALL_SECONDS, self._check)
