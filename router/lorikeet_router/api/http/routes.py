"""Every route, with the types that it reads and writes. A test compares this with the app."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from lorikeet_router.api.admin.adapters import AdapterList, LoadBody, UnloadBody
from lorikeet_router.api.admin.info import Info
from lorikeet_router.api.http import examples
from lorikeet_router.api.openai.chat_body import ChatBody
from lorikeet_router.api.openai.completions_body import CompletionsBody
from lorikeet_router.api.openai.models import ModelCard, ModelList
from lorikeet_router.api.openai.replies import ChatChunk, ChatCompletion, Completion
from lorikeet_router.api.tgi.body import GenerateBody, TokenizeBody
from lorikeet_router.api.tgi.pooling import Embedded, EmbeddingList, Label
from lorikeet_router.api.tgi.pooling_body import ClassifyBatchBody, ClassifyBody, EmbedBody, EmbeddingsBody
from lorikeet_router.api.tgi.replies import Result, StreamEvent
from lorikeet_router.api.tgi.tokenize import ChatTokens, PromptToken


@dataclass(frozen=True, slots=True)
class Operation:
    """It is a POST if it has a body, and else a GET."""

    path: str
    summary: str
    body: object = None  # this and the next two are types
    reply: object = None
    event: object = None  # of a stream
    bodies: examples.Examples = field(default_factory=dict)
    reply_example: object = None
    media_type: str | None = None  # of a reply that is neither JSON nor empty
    failures: Mapping[int, str] = field(default_factory=dict)  # beside those that every POST has


_ON_REQUESTS = {
    424: "`generation`: the adapter is missing or refused, a step failed, or the server is stopping",
    429: "`overloaded`: too many requests at once",
}
_ON_OPENAI_REQUESTS = {404: "`not_found`: no such adapter", **_ON_REQUESTS}
_ON_NAMES = {
    400: "`InvalidUserInput`: the name or the pin is refused; or `validation`: the body is not JSON",
    404: "`NotFoundError`: no such adapter or name",
    424: "`generation`: the server is stopping",
    500: "`InternalServerError`: the adapter was refused, or couldn't be fetched",
}


def _native(path: str, summary: str, body: object, reply: object, bodies: examples.Examples) -> Operation:
    return Operation(path, summary, body, reply, bodies=bodies, failures=_ON_REQUESTS)


def _openai(path: str, summary: str, body: object, reply: object, bodies: examples.Examples) -> Operation:
    return Operation(path, summary, body, reply, bodies=bodies, failures=_ON_OPENAI_REQUESTS)


def _generating() -> Iterator[Operation]:
    whole = _native("/generate", "Generate one result", GenerateBody, Result, examples.GENERATE)
    yield replace(whole, reply_example=examples.RESULT)
    streamed = _native("/generate_stream", "Stream tokens", GenerateBody, None, examples.GENERATE_STREAM)
    yield replace(streamed, event=StreamEvent)
    either = _native(
        "/", "Generate a list of one result, or a stream", GenerateBody, list[Result], examples.ROOT
    )
    yield replace(either, event=StreamEvent, reply_example=[examples.RESULT])
    yield Operation(
        "/invocations",
        "For SageMaker: as /, chat or completions, by the body",
        GenerateBody | ChatBody | CompletionsBody,
        list[Result] | ChatCompletion | Completion,
        StreamEvent | ChatChunk | Completion,
        examples.INVOCATIONS,
        failures=_ON_REQUESTS,
    )


def _openais() -> Iterator[Operation]:
    chat = _openai("/v1/chat/completions", "Answer a conversation", ChatBody, ChatCompletion, examples.CHAT)
    yield replace(chat, event=ChatChunk)
    plain = _openai("/v1/completions", "Continue a text", CompletionsBody, Completion, examples.COMPLETIONS)
    yield replace(plain, event=Completion)
    yield _openai("/v1/embeddings", "Embed texts", EmbeddingsBody, EmbeddingList, examples.EMBEDDINGS)
    yield Operation("/v1/models", "List the base model and the adapters that have names", reply=ModelList)
    missing = {404: "`not_found`: no such model or adapter"}
    yield Operation(
        "/v1/models/{name}", "Describe the model or an adapter", reply=ModelCard, failures=missing
    )


def _reading() -> Iterator[Operation]:
    tokens = _native("/tokenize", "Split a prompt", TokenizeBody, list[PromptToken], examples.TOKENIZE)
    yield replace(tokens, reply_example=examples.TOKENS)
    yield _native("/chat_tokenize", "Render and split a chat", ChatBody, ChatTokens, examples.CHAT_TOKENIZE)
    yield _native("/embed", "Embed a text", EmbedBody, Embedded, examples.EMBED)
    labels = _native("/classify", "Score a classifier's labels", ClassifyBody, list[Label], examples.CLASSIFY)
    yield replace(labels, reply_example=examples.LABELS)
    yield _native(
        "/classify_batch",
        "The same for several texts",
        ClassifyBatchBody,
        list[list[Label]],
        examples.CLASSIFY_BATCH,
    )


def _adapters() -> Iterator[Operation]:
    stopping = {424: _ON_NAMES[424]}
    yield Operation(
        "/adapters",
        "List the adapters in use, and those under the roots",
        reply=AdapterList,
        failures=stopping,
    )
    for prefix, server in (("/v1", "vLLM"), ("", "SGLang")):
        for verb, summary, body, bodies in (
            ("load", "Load an adapter under a name", LoadBody, examples.LOAD),
            ("unload", "Unload an adapter", UnloadBody, examples.UNLOAD),
        ):
            path, summary = f"{prefix}/{verb}_lora_adapter", f"{summary}, as in {server}"
            yield Operation(path, summary, body, bodies=bodies, media_type="text/plain", failures=_ON_NAMES)


def _server() -> Iterator[Operation]:
    for path in ("/ready", "/health", "/ping", "/"):
        failure = "`healthcheck`: the shard is stalled or restarting, or the server is stopping"
        yield Operation(path, "Check that requests make progress", failures={503: failure})
    yield Operation("/live", "Check that the router runs", failures={503: "`healthcheck`: it has given up"})
    yield Operation("/startup", "Check that a token was generated", failures={500: "`generation`: it failed"})
    yield Operation("/info", "Describe the model and the limits", reply=Info)
    tenant = {403: "`forbidden`: the key is a tenant's"}
    yield Operation("/metrics", "Report to Prometheus", media_type="text/plain", failures=tenant)
    for path in ("/api-doc/openapi.json", "/openapi.json"):
        yield Operation(path, "This document", reply=dict[str, object])
    yield Operation("/docs", "This document's page", media_type="text/html")
    yield Operation("/ui", "The playground", media_type="text/html")


OPERATIONS: Mapping[str, list[Operation]] = {  # by their headings
    "Generating": list(_generating()),
    "OpenAI": list(_openais()),
    "Tokens, embeddings and labels": list(_reading()),
    "Adapters": list(_adapters()),
    "Server": list(_server()),
}
