"""One HTTP request, from its first byte to its last: its body, its errors, and the client hanging up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lorikeet_router.api.fields.adapter import AdapterFields, adopt_bearer
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter
from lorikeet_router.api.fields.unsupported import FOREIGN
from lorikeet_router.api.http.body import may_skip_body, read_json
from lorikeet_router.api.http.errors import UNEXPECTED, Dialect, Failure
from lorikeet_router.api.http.reply import Reply
from lorikeet_router.api.selection import select_for_change, select_for_prompts
from lorikeet_router.api.state import AppState
from lorikeet_router.errors import InvalidRequestError, RequestError
from lorikeet_router.pipeline.context import ID_HEADER
from lorikeet_router.runtime import ModelRuntime

if TYPE_CHECKING:
    from lorikeet_router.api.http.route import Route

logger = logging.getLogger(__name__)

CALLER, DIALECT = "lorikeet.caller", "lorikeet.dialect"  # the keys that the middleware adds to a scope
_PARAMETERS = {*FOREIGN, *AdapterFields.model_fields, "seed", "stream", "top_k"}


class Exchange:
    """What a route's handler is given: the request, the model that serves it, and the reply.

    A POST's handler writes to `reply`, so no generator or queue stands between a token and the connection.
    A GET's handler returns a response.
    """

    has_grown: Callable[[int], None]  # a PUT's handler calls it with the bytes that it holds in memory

    def __init__(self, state: AppState, scope: Scope, receive: Receive, send: Send) -> None:
        self.state = state
        self.http = HttpRequest(scope, receive)
        self.dialect: Dialect = scope[DIALECT]
        route = f"{scope['method']} {quote(scope['path'][:100], errors='replace')}"
        self.context = state.new_context(route, scope.get(CALLER), self.http.headers)
        self.body: dict[str, Any] = {}
        self.reply = Reply(send, self.context.id)
        self._runtime: ModelRuntime | None = None

    @property
    def runtime(self) -> ModelRuntime:
        """The model that serves this request. Handlers get it nowhere else."""
        return self.state.require(self._runtime, self.http.query_params.get("model", ""))

    def by_query(self) -> AbstractContextManager[None]:
        """Choose the model of a request that has no JSON body, by `?model=`."""
        self._runtime = self.state.model_called(self.http.query_params.get("model", ""))
        return self.state.serving(self._runtime, self.context)

    def refusal(self, error: RequestError, failure: Failure | None = None) -> JSONResponse:
        """Log and count a request that fails outside a POST's handler, and return its response."""
        failure = failure or self.dialect.failure(error)
        with self.state.monitor.watching(self.context):
            self.context.failed(failure.status, error)
        response = self.dialect.response(failure)
        response.headers[ID_HEADER] = self.context.id
        return response

    async def post(self, route: "Route") -> None:
        """Read the body and run the handler, which is cancelled if the client goes away."""
        context = self.context
        with self.state.monitor.watching(context):
            try:
                if await self._handle(route):
                    context.succeeded()
                return
            except ClientDisconnect:
                return
            except RequestError as error:
                failure = self.dialect.failure(error)
                context.failed(failure.status, error)
            except Exception as error:
                logger.exception(
                    "The request %s to %r failed unexpectedly", context.id, self.http.scope["path"]
                )
                failure = UNEXPECTED
                context.failed(failure.status, error)
            await self.reply.fail(failure, self.dialect)

    async def _handle(self, route: "Route") -> bool:
        """Return whether the client stayed to the end."""
        admission, caller, http = self.state.admission, self.context.caller, self.http
        if route.runs_prompts:
            admission.require_room(caller)  # so that a full server doesn't even read the body
        with ExitStack() as held:
            has_grown = held.enter_context(admission.request(caller))
            if route.verb:  # not cancelled by a hang-up, so that a change is never left half made
                self.has_grown = has_grown
                if route.has_model:
                    held.enter_context(self.by_query())
                await route.handler(self)
                return True
            if route.needs_body or not may_skip_body(http):
                self.body = await read_json(http, self.state.config.network.payload_limit, has_grown)
            if route.has_model:
                adopt_bearer(self.body, caller)
            if http.scope["query_string"]:
                _refuse_parameters_in(http.query_params)

            async def answer() -> None:
                # Release the budget in the handler's own task, before the client's next request can arrive.
                with held:
                    if route.has_model:
                        select = select_for_prompts if route.runs_prompts else select_for_change
                        self._runtime = await select(self.state.models, self.body, self.context)
                        held.enter_context(self.state.serving(self._runtime, self.context))
                    await route.handler(self)

            return await _until_hang_up(answer(), http.receive)


Handler = Callable[[Exchange], Awaitable[Response | None]]


def _refuse_parameters_in(query: Mapping[str, str]) -> None:
    refuse_stray_adapter(query, "name the adapter in the body, not in the address")
    for name in query:
        if name in _PARAMETERS:
            raise InvalidRequestError(f"`{name}` would be ignored in the address; send it in the body")


async def _until_hang_up(answering: Awaitable[None], receive: Receive) -> bool:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    answer, watcher = asyncio.ensure_future(answering), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([answer, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        answer.cancel()
    if answer.done():
        answer.result()
    return answer.done()
