"""The methods of both clients. Each returns a `Call`: what to send, and how to parse the reply."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, Unpack
from urllib.parse import quote, urlencode

from lorikeet.client.options import (
    NATIVE_NAMES,
    OPENAI_NAMES,
    Blend,
    ChatOptions,
    ClassifyOptions,
    EmbedOptions,
    GenerateOptions,
    SourceOptions,
    StreamOptions,
    TokenizeOptions,
    spelt,
)
from lorikeet.client.results import (
    AdapterInfo,
    Answer,
    AvailableAdapters,
    ChatAnswer,
    ChatChunk,
    ChatChunkReader,
    Chunk,
    Label,
    ServerInfo,
    Span,
    UploadedAdapter,
    read,
    read_all,
    read_answer,
    read_chat_answer,
    read_chunk,
)
from lorikeet.client.uploads import Upload

T = TypeVar("T")
Messages = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Call(Generic[T]):
    path: str
    body: dict[str, Any] | Upload | None = field(repr=False)
    read: Callable[[Any], T]  # takes the reply's JSON, or each event's
    adapter: str | Blend | None = None
    bearer: str | None = field(default=None, repr=False)
    is_json: bool = True
    method: str = ""  # by default, GET without a body and POST with one


def generate(prompt: str, **options: Unpack[GenerateOptions]) -> Call[Answer]:
    """Continue a prompt. Greedy unless an option asks for sampling."""
    body = _generate_body(prompt, options, GenerateOptions)
    return Call("generate", body, read_answer, options.get("adapter"))


def generate_stream(prompt: str, **options: Unpack[StreamOptions]) -> Call[Chunk | None]:
    """Continue a prompt, token by token."""
    body = _generate_body(prompt, options, StreamOptions)
    return Call("generate_stream", body, read_chunk, options.get("adapter"))


def chat(messages: Messages, **options: Unpack[ChatOptions]) -> Call[ChatAnswer]:
    """Answer a conversation, or one message of the user. Samples unless `temperature` is 0."""
    return Call(
        "v1/chat/completions", _chat_body(messages, options), read_chat_answer, options.get("adapter")
    )


def chat_stream(messages: Messages, **options: Unpack[ChatOptions]) -> Call[ChatChunk | None]:
    """Answer a conversation, piece by piece."""
    body = _chat_body(messages, options) | {"stream": True, "stream_options": {"include_usage": True}}
    return Call("v1/chat/completions", body, ChatChunkReader(), options.get("adapter"))


def embed(text: str, **options: Unpack[EmbedOptions]) -> Call[list[float]]:
    """Return a text's embedding, from the served model with the adapter."""
    body = _native_body(text, options, EmbedOptions)
    return Call("embed", body, lambda reply: reply["embeddings"], options.get("adapter"))


def embed_batch(texts: list[str], **options: Unpack[EmbedOptions]) -> Call[list[list[float]]]:
    """Return an embedding for each text."""
    return Call(
        "v1/embeddings",
        {"input": texts} | _openai_fields(options, EmbedOptions),
        lambda reply: [entry["embedding"] for entry in reply["data"]],
        options.get("adapter"),
    )


def classify(text: str, **options: Unpack[ClassifyOptions]) -> Call[list[Label]]:
    """Classify a text with an adapter's classification head. The best label comes first."""
    body = _native_body(text, options, ClassifyOptions)
    return Call("classify", body, lambda reply: read_all(Label, reply), options.get("adapter"))


def classify_batch(texts: list[str], **options: Unpack[ClassifyOptions]) -> Call[list[list[Label]]]:
    """Classify each text."""
    return Call(
        "classify_batch",
        _native_body(texts, options, ClassifyOptions),
        lambda reply: [read_all(Label, labels) for labels in reply],
        options.get("adapter"),
    )


def tokenize(text: str, **options: Unpack[TokenizeOptions]) -> Call[list[Span]]:
    """Return the tokens that `generate` would start from."""
    body = _native_body(text, options, TokenizeOptions)
    body["add_special_tokens"] = body["parameters"].pop("add_special_tokens", None)
    return Call("tokenize", body, lambda reply: read_all(Span, reply), options.get("adapter"))


def info(*, model: str | None = None) -> Call[ServerInfo]:
    """Describe the model and the server's limits."""
    return Call(_address("info", model=model), None, lambda reply: read(ServerInfo, reply))


def adapters(*, model: str | None = None, hub_token: str | None = None) -> Call[list[AdapterInfo]]:
    """List the adapters and blends that have been used or loaded, including the token's private ones."""
    return Call(
        _address("adapters", model=model),
        None,
        lambda reply: read_all(AdapterInfo, reply["adapters"]),
        bearer=hub_token,
    )


def available_adapters(prefix: str = "", *, model: str | None = None) -> Call[AvailableAdapters]:
    """List the adapters in the server's adapter roots, whether or not they have been used."""

    def ids(reply: Any) -> AvailableAdapters:
        return AvailableAdapters([card["id"] for card in reply["available"]], reply["truncated"])

    return Call(_address("adapters", prefix=prefix, model=model), None, ids)


def load_adapter(
    adapter: str,
    *,
    name: str | None = None,
    replace: bool = False,
    pinned: bool = False,
    frozen: bool = False,
    **options: Unpack[SourceOptions],
) -> Call[None]:
    """Load an adapter ahead of its first request, under its own id or another name.

    A `frozen` name stays at the version that is loaded now.
    """
    name = adapter if name is None else name
    body = {"lora_name": name, "lora_path": adapter, "load_inplace": replace, "pinned": pinned}
    fields = spelt(options, SourceOptions, OPENAI_NAMES) | ({"frozen": True} if frozen else {})
    fields |= {"base_model_name": options["model"]} if options.get("model") else {}
    return Call("v1/load_lora_adapter", body | fields, lambda _: None, name, is_json=False)


def unload_adapter(name: str, *, model: str | None = None, hub_token: str | None = None) -> Call[None]:
    """Forget a name or an id, and free its memory once its running requests have ended."""
    body = {"lora_name": name, "api_token": hub_token} | ({"base_model_name": model} if model else {})
    return Call("v1/unload_lora_adapter", body, lambda _: None, name, is_json=False)


def upload_adapter(
    folder: str | os.PathLike[str],
    name: str | None = None,
    *,
    model: str | None = None,
    progress: bool | None = None,
) -> Call[UploadedAdapter]:
    """Upload an adapter's or a checkpoint's folder, under `name` or else the folder's own name.

    Optimiser state is left out. A progress bar is shown on a terminal, unless `progress` says otherwise.
    """
    path = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100 (a link keeps its own name)
    name = path.name if name is None else name
    return Call(
        _adapter_path(name, model),
        Upload(path, progress),
        lambda reply: read(UploadedAdapter, reply),
        name,
        method="PUT",
    )


def delete_adapter(name: str, *, model: str | None = None) -> Call[None]:
    """Remove an uploaded adapter from the server's upload root."""
    return Call(_adapter_path(name, model), None, lambda _: None, name, method="DELETE")


def _adapter_path(name: str, model: str | None) -> str:
    if not name or not {".", ".."}.isdisjoint(name.split("/")):  # an address can't carry these
        raise ValueError(f"{name!r} can't be an adapter's id; give a name such as team/sql")
    return _address(f"adapters/{quote(name)}", model=model)


def _native_body(inputs: object, options: Mapping[str, Any], known: type) -> dict[str, Any]:
    base = {"model": options["model"]} if options.get("model") else {}
    return {"inputs": inputs, **base, "parameters": spelt(options, known, NATIVE_NAMES)}


def _openai_fields(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    fields = spelt(options, known, OPENAI_NAMES)
    if base := options.get("model"):
        fields["model"] = f"{base}:{fields['model']}" if fields.get("model") else base
    return fields


def _address(path: str, **query: str | None) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def _generate_body(prompt: str, options: Mapping[str, Any], known: type) -> dict[str, Any]:
    body = _native_body(prompt, options, known)
    body["parameters"] |= {"details": True, "return_full_text": False}
    return body


def _chat_body(messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return {"messages": [dict(message) for message in listed]} | _openai_fields(options, ChatOptions)
