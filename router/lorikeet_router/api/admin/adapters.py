"""GET /adapters, and vLLM's routes that load and unload an adapter by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator
from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.listing import MAX_LISTED
from lorikeet_router.adapters.model_names import names_the_base
from lorikeet_router.adapters.usage import Entry
from lorikeet_router.api.fields.base import AdapterId, Fields
from lorikeet_router.api.fields.misplaced import find_misspelt
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.engine.interface import AdapterLocation, Strategy
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, InvalidRequestError, NameRefusedError
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.storage.files import AdapterSource

_PAGING = ("after", "after_id", "before", "before_id", "cursor", "offset", "page")
_OTHER_NAMES = {
    "pin": "pinned",
    "inplace": "load_inplace",
    "lora_source": "adapter_source",
    "freeze": "frozen",
}


class UnloadBody(Fields):
    lora_name: AdapterId = ""
    api_token: Annotated[str, Field(repr=False)] = ""

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        fields = type(self).model_fields
        spellings = {name: name for name in fields} | {k: v for k, v in _OTHER_NAMES.items() if v in fields}
        if found := find_misspelt(self.unknown, spellings):
            raise InvalidRequestError(
                f"the field {found[0]!r} would be ignored here; did you mean `{found[1]}`?"
            )
        return self


class LoadBody(UnloadBody):
    lora_path: AdapterId = ""
    load_inplace: bool = Field(False, description="Replace what the name stands for, if it is taken.")
    pinned: bool = Field(False, description="Keep the adapter in the pool until it is unloaded.")
    frozen: bool = Field(False, description="Stay at this version, whatever happens to the files.")
    adapter_source: AdapterSource | None = None
    base_model_name: AdapterId = Field("", description="If given, it must be a name of the server's model.")

    @model_validator(mode="after")
    def _refuse_unsupported_fields(self) -> Self:
        if self.unknown.get("tensorizer_config_dict"):  # in vLLM, it changes how the weights are read
            raise InvalidRequestError("`tensorizer_config_dict` is not supported on this route; leave it out")
        return self


class ListingQuery(NamedTuple):
    """The query string of /adapters and /v1/models."""

    prefix: str = ""
    limit: int = MAX_LISTED

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        for name in _PAGING:
            if query.get(name):
                raise InvalidRequestError(f"`{name}` would be ignored here; narrow the list with `prefix`")
        limit = query.get("limit") or str(MAX_LISTED)
        if not (limit.isdecimal() and len(limit) < 20):
            raise InvalidRequestError("`limit` must be a whole number, 0 or more")
        return cls(query.get("prefix", ""), min(int(limit), MAX_LISTED))


class Recipe(TypedDict):
    """What a request sends as `merged_adapters` to use a blend."""

    ids: list[str]
    weights: tuple[float, ...]
    merge_strategy: Strategy
    density: float
    majority_sign_method: str


class AdapterCard(TypedDict):
    """An adapter or a blend, as of its latest request. Only a classifier has `labels`."""

    id: str
    source: AdapterSource
    version: str
    blend: Strategy | None
    tier: Literal["device", "host", "disk"]
    rank: int
    size_bytes: int
    changes: tuple[str, ...]
    labels: tuple[str, ...]
    running: int
    requests: int
    last_used: int | None
    pinned: bool
    frozen: bool
    merged_adapters: Recipe | None


class AvailableCard(TypedDict):
    """An adapter that a root holds. Its files are not read until it is used."""

    id: str
    source: AdapterSource


class AdapterList(TypedDict):
    """`adapters` have been used or loaded. `truncated` says that the roots may hold more than `available`."""

    adapters: list[AdapterCard]
    available: list[AvailableCard]
    truncated: bool
    adapter_memory: int


async def list_adapters(runtime: ModelRuntime, caller: Caller, query: Mapping[str, str]) -> AdapterList:
    listings, (prefix, limit) = runtime.registry.listings, ListingQuery.parse(query)
    available, truncated = await listings.available(caller, prefix, limit)
    entries = [one for one in await listings.used(caller) if one.id.startswith(prefix)]
    frozen = {named.name for named in listings.names(caller) if named.frozen}
    placements = await runtime.engine.locate_adapters([entry.ref for entry in entries])
    return {
        "adapters": [_card(one, at, one.id in frozen) for one, at in zip(entries, placements, strict=True)],
        "available": [{"id": one.id, "source": one.source} for one in available],
        "truncated": truncated,
        "adapter_memory": runtime.engine.info.adapter_memory,
    }


async def listing(exchange: Exchange) -> Response:
    caller, query = exchange.context.caller, exchange.http.query_params
    return JSONResponse(await list_adapters(exchange.runtime, caller, query))


async def load(exchange: Exchange) -> None:
    # prime-rl posts each policy to SGLang's path under one name. To other callers a taken name is an error.
    is_trainers = exchange.state.config.auth.allow_training_controls
    name = await load_named(exchange, is_trainers and exchange.http.scope["path"] == "/load_lora_adapter")
    await exchange.reply.text(f"Success: LoRA adapter '{name}' added successfully.")


async def load_named(exchange: Exchange, replaces: bool) -> str:
    """Carry out a load, and return the name. `replaces` is the default of `load_inplace`."""
    exchange.context.caller.require_admin()
    body, runtime = LoadBody.parse(exchange.body), exchange.runtime
    exchange.context.adapter_id = body.lora_name
    in_place = body.load_inplace if "load_inplace" in body.model_fields_set else replaces
    with _as_in_vllm():
        _check_name(body.lora_name, runtime.config)
        if (models := exchange.state.models).are_several and (base := models.split(body.lora_name)[0]):
            raise NameRefusedError(
                f"requests would take that name for the model {base.name!r}; choose another"
            )
        if not body.lora_path:
            raise NameRefusedError("`lora_path` is empty; give the adapter's id or its folder")
        _check_base(body.base_model_name, runtime.config)
        target = AdapterName(body.lora_path, body.adapter_source, body.api_token.strip() or None)
        adapter = await runtime.registry.load(
            body.lora_name, target, in_place=in_place, pinned=body.pinned, frozen=body.frozen
        )
    exchange.reply.headers["x-adapter-version"] = adapter.ref.version
    return body.lora_name


async def unload(exchange: Exchange) -> None:
    exchange.context.caller.require_admin()
    body = UnloadBody.parse(exchange.body)
    exchange.context.adapter_id = body.lora_name
    with _as_in_vllm():
        _check_name(body.lora_name, exchange.runtime.config)
        name = AdapterName(body.lora_name, token=body.api_token.strip() or None)
        await exchange.runtime.registry.unload(name, exchange.context.caller)
    await exchange.reply.text(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _check_name(name: str, config: RuntimeConfig) -> None:
    if not name:
        raise NameRefusedError("`lora_name` is empty; give the adapter's name")
    if names_the_base(name, config) or name == config.default_adapter:
        raise NameRefusedError(f"{name!r} names the model that the server was started with; choose another")


def _check_base(name: str, config: RuntimeConfig) -> None:
    """Compare only the names' last parts, since the model may be served from a folder of that name."""
    known = {PurePosixPath(one).name.lower() for one in (config.model.model_id, *config.listed_names)}
    if name and PurePosixPath(name).name.lower() not in known:
        raise NameRefusedError(
            f"`base_model_name` is {name!r}, and the model is {config.listed_names[0]!r}; "
            "correct it or leave it out"
        )


def _card(entry: Entry, placement: AdapterLocation, frozen: bool) -> AdapterCard:
    recipe = None
    if blend := entry.ref.blend:
        recipe = Recipe(
            ids=[member.id for member in entry.members],
            weights=blend.weights,
            merge_strategy=blend.strategy,
            density=blend.density,
            majority_sign_method=blend.sign_method,
        )
    return {
        "id": entry.id,
        "source": entry.source,
        "version": entry.ref.version,
        "blend": None if entry.ref.blend is None else entry.ref.blend.strategy,
        "tier": placement.tier,
        "rank": entry.traits.rank,
        "size_bytes": entry.traits.size_bytes,
        "changes": entry.traits.changes,
        "labels": entry.traits.labels,
        "running": placement.running,
        "requests": entry.requests,
        "last_used": entry.last_used,
        "pinned": placement.pinned,
        "frozen": frozen,
        "merged_adapters": recipe,
    }


@contextmanager
def _as_in_vllm() -> Iterator[None]:
    try:
        yield
    except NameRefusedError as error:
        raise StatusError(400, "InvalidUserInput", str(error)) from error
    except AdapterNotFoundError as error:
        raise StatusError(404, "NotFoundError", str(error)) from error
    except AdapterError as error:
        raise StatusError(500, "InternalServerError", str(error)) from error


_STOPPING = {424: "`generation`: the server is stopping"}
LOAD_FAILURES = _STOPPING | {
    400: "`InvalidUserInput`: the name or the pin is refused; or `validation`: the body is not JSON",
    404: "`NotFoundError`: no such adapter or name",
    500: "`InternalServerError`: the adapter was refused, or couldn't be fetched",
}
_LOAD = {"Another name for an adapter": {"lora_name": "captain", "lora_path": "pirate"}}
_UNLOAD = {"That name": {"lora_name": "captain"}}
_LISTING = "List the adapters in use, and those under the roots"
ROUTES = [Route("/adapters", listing, _LISTING, reply=AdapterList, failures=_STOPPING)] + [
    Route(
        f"{prefix}/{handler.__name__}_lora_adapter",
        handler,
        f"{summary}, as in {server}",
        runs_prompts=False,
        body=body,
        examples=examples,
        media_type="text/plain",
        failures=LOAD_FAILURES,
    )
    for prefix, server in (("/v1", "vLLM"), ("", "SGLang"))
    for handler, summary, body, examples in (
        (load, "Load an adapter under a name", LoadBody, _LOAD),
        (unload, "Unload an adapter", UnloadBody, _UNLOAD),
    )
]
