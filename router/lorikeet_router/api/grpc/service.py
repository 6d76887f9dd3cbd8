"""The methods of lorikeet.v1.Inference, and the statuses of their failures."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from itertools import islice
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from grpc.aio import InternalError

from lorikeet_proto import inference_pb2 as messages
from lorikeet_proto.inference_pb2_grpc import InferenceServicer
from lorikeet_router.api.admin.adapters import AdapterRoutes
from lorikeet_router.api.admin.info import server_info
from lorikeet_router.api.grpc.call import Call, Context
from lorikeet_router.api.grpc.translation import body_of, info_message, result_message
from lorikeet_router.api.http.auth import adopt_bearer
from lorikeet_router.api.http.errors import NO_KEY, UNEXPECTED, Failure
from lorikeet_router.api.http.exchange import Answer
from lorikeet_router.api.tgi.generate import NativeRoutes
from lorikeet_router.api.tgi.tokenize import TokenizeRoutes
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    ForbiddenError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnauthorizedError,
)
from lorikeet_router.pipeline.context import ID_HEADER, RequestContext
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.utils.concurrency import yield_to_loop
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant

logger = logging.getLogger(__name__)

# A unary reply is built whole. This is about three times what fits a client's default limit of 4 MiB.
_MAX_REPLY_TOKENS = 600_000
_STATUSES = (  # the first that fits counts
    (InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (UnauthorizedError, StatusCode.UNAUTHENTICATED),
    (ForbiddenError, StatusCode.PERMISSION_DENIED),
    (OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    (AdapterNotFoundError, StatusCode.NOT_FOUND),
    (AdapterError, StatusCode.FAILED_PRECONDITION),
)
_LONGEST_MESSAGE = 2000  # bytes; it travels percent-encoded in metadata, of which clients take 8 KiB


class Inference(InferenceServicer):
    """gRPC cancels a method's task at its deadline or its cancellation, which frees the request."""

    def __init__(self, runtime: ModelRuntime) -> None:
        config, engine = runtime.config, runtime.engine
        self.keys = runtime.keys
        self.engine = engine
        self._runtime = runtime
        self._native = NativeRoutes(config, engine.info.device, runtime.pipeline)
        self._tokenizing = TokenizeRoutes(config, runtime.pipeline)
        self._tokenize_replies = FairSemaphore(2)
        self._adapters = AdapterRoutes(config, engine, runtime.catalog)

    async def Generate(
        self, request: messages.GenerateRequest, context: Context
    ) -> messages.GenerateResponse:
        return result_message(await self._route(self._native.generate, request, context))

    async def GenerateStream(self, request: messages.GenerateStreamRequest, context: Context) -> None:  # type: ignore[override]
        await self._route(self._native.generate_stream, request, context)

    async def Tokenize(
        self, request: messages.TokenizeRequest, context: Context
    ) -> messages.TokenizeResponse:
        response = messages.TokenizeResponse()
        tokens = await self._route(self._tokenizing.tokenize, request, context)
        async with self._tokenize_replies.slot():
            async for token in yield_to_loop(islice(tokens, _MAX_REPLY_TOKENS)):
                response.tokens.add(**token)
        if next(tokens, None) is not None:
            await context.abort(
                StatusCode.INVALID_ARGUMENT,
                f"a gRPC reply holds at most {_MAX_REPLY_TOKENS} tokens; split the text, or use /tokenize",
            )
        return response

    async def Info(self, request: messages.InfoRequest, context: Context) -> messages.InfoResponse:
        async with self._serving(request, context, watched=False):
            return info_message(
                server_info(self._runtime.config, self._runtime.engine, self._runtime.tokenizer)
            )

    async def ListAdapters(
        self, request: messages.ListAdaptersRequest, context: Context
    ) -> messages.ListAdaptersResponse:
        async with self._serving(request, context, watched=False) as record:
            query = {field.name: str(value) for field, value in request.ListFields()}
            listing: Mapping[str, Any] = await self._adapters.listing(record.caller, query)
        return messages.ListAdaptersResponse(**listing)

    async def _route(
        self, handler: Callable[[dict[str, Any], Answer], Awaitable[None]], request: Message, context: Context
    ) -> Any:
        admission = self._runtime.admission
        async with self._serving(request, context, watched=True) as record:
            admission.require_room(record.caller)
            with admission.request(record.caller) as has_grown:
                has_grown(request.ByteSize())
                call, body = Call(context, record), body_of(request)
                adopt_bearer(body, record.caller)
                try:
                    await handler(body, call)
                except RequestError:
                    await call.end_stream()  # the tokens before the failure
                    raise
        return call.document

    @asynccontextmanager
    async def _serving(
        self, request: Message, context: Context, watched: bool
    ) -> AsyncIterator[RequestContext]:
        """Checks the key, and turns failures into statuses. A wrong key is logged even if not `watched`."""
        metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
        caller = self.keys.caller(metadata.get("authorization", ""))
        record = RequestContext.of(
            f"gRPC {request.DESCRIPTOR.name.removesuffix('Request')}", caller, metadata
        )
        with self._runtime.monitor.watching(record) if watched or caller is None else nullcontext():
            try:
                if caller is None:
                    raise UnauthorizedError(NO_KEY)
                current_tenant.set(caller.tenant_name)
                yield record
                record.succeeded()
                return
            except RequestError as error:
                otherwise = StatusCode.INTERNAL if self._runtime.engine.healthy else StatusCode.UNAVAILABLE
                status = next((code for kind, code in _STATUSES if isinstance(error, kind)), otherwise)
                failure = Failure.of(error, "/generate")
                record.failed(failure.status, error)
            except InternalError:  # the caller went away during a write
                raise asyncio.CancelledError from None
            except Exception as error:
                logger.exception("The gRPC call %s failed unexpectedly", record.id)
                status, failure = StatusCode.INTERNAL, UNEXPECTED
                record.failed(failure.status, error)
        message = failure.message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
        trailers = {"error-type": failure.kind, ID_HEADER: record.id, **failure.headers}
        await context.abort(status, message, tuple(trailers.items()))
