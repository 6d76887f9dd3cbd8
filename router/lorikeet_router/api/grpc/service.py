"""The methods of lorikeet.v1.Inference, and the statuses of their failures."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from itertools import islice
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode
from grpc.aio import InternalError, ServicerContext

from lorikeet_proto import inference_pb2 as messages
from lorikeet_proto.inference_pb2_grpc import InferenceServicer
from lorikeet_router.api.admin.adapters import list_adapters
from lorikeet_router.api.admin.info import server_info
from lorikeet_router.api.fields.adapter import adopt_bearer
from lorikeet_router.api.grpc.translation import body_of, info_message, result_message
from lorikeet_router.api.http.errors import NATIVE, NO_KEY, UNEXPECTED
from lorikeet_router.api.http.headers import cost_headers, model_headers
from lorikeet_router.api.http.reply import Headers, header_value
from lorikeet_router.api.selection import select_for_prompts
from lorikeet_router.api.state import AppState
from lorikeet_router.api.tgi.body import GenerateBody, TokenizeBody
from lorikeet_router.api.tgi.replies import EventWriter, result
from lorikeet_router.api.tgi.tokenize import prompt_tokens
from lorikeet_router.errors import (
    AdapterError,
    AdapterNotFoundError,
    ForbiddenError,
    InvalidRequestError,
    ModelUnavailableError,
    OverloadedError,
    RequestError,
    UnauthorizedError,
)
from lorikeet_router.pipeline.admission import STALL_SECONDS
from lorikeet_router.pipeline.context import ID_HEADER, RequestContext
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.utils.concurrency import yield_to_loop
from lorikeet_router.utils.fair_share import FairSemaphore, current_tenant

logger = logging.getLogger(__name__)

Call = ServicerContext[Any, Any]

# A unary reply is built whole. This is about three times what fits a client's default limit of 4 MiB.
_MAX_REPLY_TOKENS = 600_000
_STATUSES = (  # the first that fits counts
    (InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (UnauthorizedError, StatusCode.UNAUTHENTICATED),
    (ForbiddenError, StatusCode.PERMISSION_DENIED),
    (OverloadedError, StatusCode.RESOURCE_EXHAUSTED),
    (ModelUnavailableError, StatusCode.UNAVAILABLE),
    (AdapterNotFoundError, StatusCode.NOT_FOUND),
    (AdapterError, StatusCode.FAILED_PRECONDITION),
)
_LONGEST_MESSAGE = 2000  # bytes; it travels percent-encoded in metadata, of which clients take 8 KiB
_LONGEST_HEADER = 2048  # longer ones, such as a blend's ids, are left out for the same reason


class Inference(InferenceServicer):
    """gRPC cancels a method's task at its deadline or its cancellation, which frees the request."""

    def __init__(self, state: AppState) -> None:
        self._state = state
        self._tokenize_replies = FairSemaphore(2)

    async def Generate(self, message: messages.GenerateRequest, call: Call) -> messages.GenerateResponse:
        async with (
            self._serving(message, call) as context,
            self._admitted(message, context) as (runtime, fields),
        ):
            body = GenerateBody.parse(fields)
            (samples,) = await runtime.pipeline.generate(body.whole_request(runtime.config), context)
            best = samples[0].generation
            headers = {**model_headers(runtime, best.adapter, len(body.inputs)), **cost_headers(best)}
            await _send_headers(call, context, headers)
            return result_message(result(samples, body.parameters, body.text_prefix()))

    async def GenerateStream(self, message: messages.GenerateStreamRequest, call: Call) -> None:  # type: ignore[override]
        async with (
            self._serving(message, call) as context,
            self._admitted(message, context) as (runtime, fields),
        ):
            body = GenerateBody.parse(fields)
            async with runtime.pipeline.run(body.streamed_request(runtime.config), context) as (generation,):
                headers = model_headers(runtime, generation.adapter, len(body.inputs))
                writer = EventWriter(generation, body.parameters, body.text_prefix())
                async for token in generation:
                    if generation.generated_tokens == 1:
                        await _send_headers(call, context, headers)
                    try:
                        async with asyncio.timeout(STALL_SECONDS):
                            await call.write(messages.GenerateStreamResponse(**writer.write(token)))  # type: ignore[arg-type]
                    except TimeoutError:  # the caller has stopped reading, which counts as hanging up
                        raise asyncio.CancelledError from None

    async def Tokenize(self, message: messages.TokenizeRequest, call: Call) -> messages.TokenizeResponse:
        async with (
            self._serving(message, call) as context,
            self._admitted(message, context) as (runtime, fields),
        ):
            body, response = TokenizeBody.parse(fields), messages.TokenizeResponse()
            tokenizing = runtime.pipeline.tokenize(body.request(runtime.config), context)
            async with tokenizing as tokenized, self._tokenize_replies.slot():
                tokens = prompt_tokens(tokenized)
                async for token in yield_to_loop(islice(tokens, _MAX_REPLY_TOKENS)):
                    response.tokens.add(**token)
            if next(tokens, None) is not None:
                raise InvalidRequestError(
                    f"a gRPC reply holds at most {_MAX_REPLY_TOKENS} tokens; split the text, or use /tokenize"
                )
            await _send_headers(call, context, {})
            return response

    async def Info(self, message: messages.InfoRequest, call: Call) -> messages.InfoResponse:
        async with self._serving(message, call, watched=False) as context:
            with self._model_called(message.model, context) as runtime:
                return info_message(server_info(self._state.config, runtime))

    async def ListAdapters(
        self, message: messages.ListAdaptersRequest, call: Call
    ) -> messages.ListAdaptersResponse:
        async with self._serving(message, call, watched=False) as context:
            query = {field.name: str(value) for field, value in message.ListFields()}
            with self._model_called(message.model, context) as runtime:
                listing: Mapping[str, Any] = await list_adapters(runtime, context.caller, query)
        return messages.ListAdaptersResponse(**listing)

    @contextmanager
    def _model_called(self, name: str, context: RequestContext) -> Iterator[ModelRuntime]:
        runtime = self._state.require(self._state.model_called(name), name)
        with self._state.serving(runtime, context):
            yield runtime

    @asynccontextmanager
    async def _admitted(
        self, message: Message, context: RequestContext
    ) -> AsyncIterator[tuple[ModelRuntime, dict[str, Any]]]:
        """Charge a message to its tenant, and yield its model, and its fields as a native body."""
        self._state.admission.require_room(context.caller)
        with self._state.admission.request(context.caller) as has_grown:
            has_grown(message.ByteSize())
            fields = body_of(message)
            adopt_bearer(fields, context.caller)
            runtime = await select_for_prompts(self._state.models, fields, context)
            with self._state.serving(runtime, context):
                yield self._state.require(runtime), fields

    @asynccontextmanager
    async def _serving(
        self, message: Message, call: Call, watched: bool = True
    ) -> AsyncIterator[RequestContext]:
        """Check the key, and turn failures into statuses. A wrong key is logged even if not `watched`."""
        state = self._state
        metadata = {name: str(value) for name, value in call.invocation_metadata() or ()}
        caller = state.keys.caller(NATIVE.authorization(metadata))
        context = state.new_context(
            f"gRPC {message.DESCRIPTOR.name.removesuffix('Request')}", caller, metadata
        )
        with state.monitor.watching(context) if watched or caller is None else nullcontext():
            try:
                if caller is None:
                    raise UnauthorizedError(NO_KEY)
                current_tenant.set(caller.tenant_name)
                yield context
                context.succeeded()
                return
            except RequestError as error:
                is_healthy = any(one.engine.healthy for one in state.models if one.name == context.model)
                otherwise = StatusCode.INTERNAL if is_healthy else StatusCode.UNAVAILABLE
                status = next((code for kind, code in _STATUSES if isinstance(error, kind)), otherwise)
                failure = NATIVE.failure(error)
                context.failed(failure.status, error)
            except InternalError:  # the caller went away during a write
                raise asyncio.CancelledError from None
            except Exception as error:
                logger.exception("The gRPC call %s failed unexpectedly", context.id)
                status, failure = StatusCode.INTERNAL, UNEXPECTED
                context.failed(failure.status, error)
        details = failure.message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
        trailers = {"error-type": failure.kind, ID_HEADER: context.id, **failure.headers}
        await call.abort(status, details, tuple(trailers.items()))


async def _send_headers(call: Call, context: RequestContext, headers: Headers) -> None:
    values = {name: header_value(value) for name, value in {ID_HEADER: context.id, **headers}.items()}
    await call.send_initial_metadata(tuple(one for one in values.items() if len(one[1]) <= _LONGEST_HEADER))
