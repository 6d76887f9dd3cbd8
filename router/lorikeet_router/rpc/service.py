"""The methods of lorikeet.v1.Inference, and the statuses of their failures."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from google.protobuf.message import Message
from grpc import StatusCode
from grpc.aio import InternalError

from lorikeet_proto import inference_pb2 as messages
from lorikeet_proto.inference_pb2_grpc import InferenceServicer
from lorikeet_router.adapters.catalog import Catalog
from lorikeet_router.api.access import adopt_bearer, bearer_in, is_key
from lorikeet_router.api.adapters import AdapterRoutes
from lorikeet_router.api.errors import NO_KEY, UNEXPECTED, Failure
from lorikeet_router.api.exchange import Answer
from lorikeet_router.api.native import NativeRoutes
from lorikeet_router.api.status import server_info
from lorikeet_router.api.tokenize import TokenizeRoutes
from lorikeet_router.concurrency import in_turns
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
)
from lorikeet_router.jobs import TokenEngine
from lorikeet_router.pipeline import Pipeline
from lorikeet_router.rpc.call import Call, Context
from lorikeet_router.rpc.translation import body_of, info_message, result_message

logger = logging.getLogger(__name__)

_STATUSES = (  # the first that fits counts
    (InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    (AdapterNotFoundError, StatusCode.NOT_FOUND),
    (AdapterError, StatusCode.FAILED_PRECONDITION),
)
_LONGEST_MESSAGE = 2000  # bytes; it travels percent-encoded in metadata, of which clients take 8 KiB


class Inference(InferenceServicer):
    """gRPC cancels a method's task at its deadline or its cancellation, which frees the request."""

    def __init__(
        self, config: RouterConfig, engine: TokenEngine, pipeline: Pipeline, catalog: Catalog
    ) -> None:
        self._config = config
        self._engine = engine
        self._native = NativeRoutes(config, engine.info.device, pipeline)
        self._tokenizing = TokenizeRoutes(config, pipeline)
        self._adapters = AdapterRoutes(config, engine, catalog)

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
        async for token in in_turns(await self._route(self._tokenizing.tokenize, request, context)):
            response.tokens.add(**token)
        return response

    async def Info(self, request: messages.InfoRequest, context: Context) -> messages.InfoResponse:
        return info_message(server_info(self._config, self._engine))

    async def ListAdapters(
        self, request: messages.ListAdaptersRequest, context: Context
    ) -> messages.ListAdaptersResponse:
        token = await self._hub_token(context)
        async with self._failures_as_statuses(context):
            listing: Mapping[str, Any] = await self._adapters.listing(token)
        return messages.ListAdaptersResponse(**listing)

    async def _route(
        self, handler: Callable[[dict[str, Any], Answer], Awaitable[None]], request: Message, context: Context
    ) -> Any:
        token, call = await self._hub_token(context), Call(context)
        async with self._failures_as_statuses(context):
            body = body_of(request)
            adopt_bearer(body, token)
            try:
                await handler(body, call)
            except RequestError:
                await call.end_stream()  # the tokens before the failure
                raise
        return call.document

    async def _hub_token(self, context: Context) -> str:
        """The bearer, unless the server has a key: then the call ends here if the bearer isn't that."""
        metadata = dict(context.invocation_metadata() or ())
        token = bearer_in(str(metadata.get("authorization", "")))
        if self._config.api_key is None:
            return token
        if not is_key(token, self._config.api_key):
            await _abort(context, StatusCode.UNAUTHENTICATED, NO_KEY)
        return ""

    @asynccontextmanager
    async def _failures_as_statuses(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except RequestError as error:
            otherwise = StatusCode.INTERNAL if self._engine.healthy else StatusCode.UNAVAILABLE
            status = next((code for kind, code in _STATUSES if isinstance(error, kind)), otherwise)
            await _abort(context, status, Failure.of(error, "/generate"))
        except InternalError:  # the caller went away during a write
            raise asyncio.CancelledError from None
        except Exception:
            logger.exception("A gRPC call failed unexpectedly")
            await _abort(context, StatusCode.INTERNAL, UNEXPECTED)


async def _abort(context: Context, status: StatusCode, failure: Failure) -> NoReturn:
    message = failure.message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
    await context.abort(status, message, (("error-type", failure.kind),))
