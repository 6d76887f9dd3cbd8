"""PUT and DELETE /adapters/{id}."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import WithJsonSchema
from starlette.convertors import PathConvertor, register_url_convertor
from typing_extensions import TypedDict

from lorikeet_router.adapters.uploads import Uploads
from lorikeet_router.api.admin.multipart import FileReceiver
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, ConflictError, TooLargeError
from lorikeet_router.storage.disk import DiskError
from lorikeet_router.storage.files import AdapterFiles
from lorikeet_router.storage.location import StoreError


class _IdConvertor(PathConvertor):
    regex = "(?s:.+)"  # never empty, so that /adapters/ still redirects to the listing


register_url_convertor("adapter_id", _IdConvertor())


class UploadBody(TypedDict):
    """An adapter's config, its safetensors weights and any tokenizer files. Other files are skipped."""

    files: list[Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]]


class Uploaded(TypedDict):
    """`version` is what requests report in `x-adapter-version`."""

    id: str
    version: str
    files: list[str]
    skipped: list[str]


class Deleted(TypedDict):
    id: str
    deleted: bool


async def upload(exchange: Exchange) -> None:
    runtime, adapter_id = exchange.runtime, _id_in(exchange)
    receiver = FileReceiver(exchange, runtime.config.sources.max_adapter_size)
    caller, others = exchange.context.caller, _others(exchange)

    async def base_of(files: AdapterFiles) -> Uploads:
        """The model that `?model=` names, or else the one that requests for the bare id will go to."""
        if not others or exchange.http.query_params.get("model"):
            return runtime.registry.uploads
        models = exchange.state.models
        base = models.holding(adapter_id) or await models.named_in(files, runtime)
        exchange.context.model = base.name
        return base.registry.uploads

    with _with_statuses():
        adapter = await runtime.registry.uploads.put(adapter_id, caller, receiver, others, base_of)
    version = exchange.reply.headers["x-adapter-version"] = adapter.ref.version
    files, skipped = sorted(receiver.sizes), receiver.skipped
    await exchange.reply.json(Uploaded(id=adapter_id, version=version, files=files, skipped=skipped))


async def delete(exchange: Exchange) -> None:
    adapter_id = _id_in(exchange)
    with _with_statuses():
        await exchange.runtime.registry.uploads.delete(adapter_id, exchange.context.caller, _others(exchange))
    await exchange.reply.json(Deleted(id=adapter_id, deleted=True))


def _others(exchange: Exchange) -> list[Uploads]:
    return [one.registry.uploads for one in exchange.state.models if one is not exchange.runtime]


def _id_in(exchange: Exchange) -> str:
    adapter_id: str = exchange.http.path_params["id"].removesuffix("/")  # a shell completes a folder with one
    exchange.context.adapter_id = adapter_id[:1024]
    return adapter_id


@contextmanager
def _with_statuses() -> Iterator[None]:
    try:
        yield
    except ConflictError as error:
        raise StatusError(409, "conflict", str(error)) from error
    except TooLargeError as error:
        raise StatusError(413, "validation", str(error)) from error
    except AdapterNotFoundError as error:
        raise StatusError(404, "not_found", str(error)) from error
    except DiskError as error:
        raise StatusError(507, "storage", str(error)) from error
    except AdapterError as error:
        if error.retry_after or isinstance(error, StoreError):
            raise StatusError(502, "storage", str(error)) from error
        raise StatusError(422, "validation", str(error)) from error


_FAILURES = {
    403: "`forbidden`: uploads are off, or the key may not write this id",
    404: "`not_found`: the upload root has no such adapter, or S3 no such bucket",
    409: "`conflict`: the id means something else, or overlaps another adapter's",
    422: "`validation`: the id, the files or the adapter are refused",
    429: "`overloaded`: the tenant has too many requests or unfinished uploads",
    502: "`storage`: S3 failed, or refused the server",
    507: "`storage`: the server's disk is full, or can't be written",
}
_BAD_BODIES = {
    400: "`validation`: the body is cut off, or is not valid multipart",
    408: "`validation`: the body stalled",
    413: "`validation`: the files are over --max-adapter-size or the tenant's quota",
    415: "`validation`: the content type is not multipart/form-data",
}
ROUTES = [
    Route(
        "/adapters/{id:adapter_id}",
        upload,
        "Upload an adapter, or replace it",
        verb="PUT",
        runs_prompts=False,
        body=UploadBody,
        body_media_type="multipart/form-data",
        reply=Uploaded,
        failures=_FAILURES | _BAD_BODIES,
    ),
    Route(
        "/adapters/{id:adapter_id}",
        delete,
        "Delete an uploaded adapter",
        verb="DELETE",
        runs_prompts=False,
        reply=Deleted,
        failures=_FAILURES,
    ),
]
