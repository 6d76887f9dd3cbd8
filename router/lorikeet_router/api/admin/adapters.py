"""GET /adapters, and vLLM's routes that load and unload an adapter by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.listing import MAX_LISTED
from lorikeet_router.adapters.model_names import names_the_base
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.adapters.usage import Entry
from lorikeet_router.api.fields.base import AdapterId, Fields
from lorikeet_router.api.http.errors import StatusError
from lorikeet_router.api.http.exchange import Reply
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import AdapterLocation, Strategy, TokenEngine
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, InvalidRequestError, NameRefusedError
from lorikeet_router.storage.files import AdapterSource

_PAGING = ("after", "after_id", "before", "before_id", "cursor", "offset", "page")


class UnloadBody(Fields):
    lora_name: AdapterId = ""
    api_token: Annotated[str, Field(repr=False)] = ""

    # vLLM's and SGLang's own handles for an adapter or a call. There too, the name alone decides.
    _HANDLES: ClassVar[tuple[str, ...]] = ("lora_int_id", "lora_id", "rid", "http_worker_ipc", "lora_path")

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        fields = type(self).model_fields
        for name, value in self.unknown.items():
            if value and name not in self._HANDLES:
                close = get_close_matches(name[:40].lower(), fields, 1)
                remedy = f"did you mean `{close[0]}`?" if close else f"the fields are {', '.join(fields)}"
                raise InvalidRequestError(f"the field {name[:40]!r} would be ignored here; {remedy}")
        return self


class LoadBody(UnloadBody):
    lora_path: AdapterId = ""
    load_inplace: bool = Field(False, description="Replace what the name stands for, if it is taken.")
    pinned: bool = Field(False, description="Keep the adapter in the pool until it is unloaded.")
    adapter_source: AdapterSource | None = None
    base_model_name: AdapterId = Field("", description="If given, it must be a name of the server's model.")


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


class AdapterRoutes:
    def __init__(self, config: RouterConfig, engine: TokenEngine, catalog: AdapterRegistry) -> None:
        self._config = config
        self._engine = engine
        self._catalog = catalog

    async def listing(self, caller: Caller, query: Mapping[str, str] | None = None) -> AdapterList:
        prefix, limit = ListingQuery.parse(query or {})
        available, truncated = await self._catalog.listings.available(caller, prefix, limit)
        entries = [one for one in await self._catalog.listings.used(caller) if one.id.startswith(prefix)]
        placements = await self._engine.locate_adapters([entry.ref for entry in entries])
        return {
            "adapters": list(map(_card, entries, placements)),
            "available": [{"id": one.id, "source": one.source} for one in available],
            "truncated": truncated,
            "adapter_memory": self._engine.info.adapter_memory,
        }

    async def load(self, raw: dict[str, Any], reply: Reply) -> None:
        reply.record.caller.require_admin()
        body = LoadBody.parse(raw)
        reply.record.adapter_id = body.lora_name
        with _as_in_vllm():
            self._check_name(body.lora_name)
            if not body.lora_path:
                raise NameRefusedError("`lora_path` is empty; give the adapter's id or its folder")
            self._check_base(body.base_model_name)
            target = AdapterName(body.lora_path, body.adapter_source, body.api_token.strip() or None)
            adapter = await self._catalog.load(
                body.lora_name, target, in_place=body.load_inplace, pinned=body.pinned
            )
        reply.headers["x-adapter-version"] = adapter.ref.version
        await reply.text(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, raw: dict[str, Any], reply: Reply) -> None:
        reply.record.caller.require_admin()
        body = UnloadBody.parse(raw)
        reply.record.adapter_id = body.lora_name
        with _as_in_vllm():
            self._check_name(body.lora_name)
            name = AdapterName(body.lora_name, token=body.api_token.strip() or None)
            await self._catalog.unload(name, reply.record.caller)
        await reply.text(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _check_name(self, name: str) -> None:
        if not name:
            raise NameRefusedError("`lora_name` is empty; give the adapter's name")
        if names_the_base(name, self._config) or name == self._config.default_adapter:
            raise NameRefusedError(
                f"{name!r} names the model that the server was started with; choose another"
            )

    def _check_base(self, name: str) -> None:
        """Compare only the last parts, since the model may be served from a folder of that name."""
        known = (self._config.model_id, *self._config.served_names)
        if name and PurePosixPath(name).name.lower() not in (
            PurePosixPath(one).name.lower() for one in known
        ):
            raise NameRefusedError(
                f"`base_model_name` is {name!r}, and the model is {self._config.listed_names[0]!r}; "
                "correct it or leave it out"
            )


def _card(entry: Entry, placement: AdapterLocation) -> AdapterCard:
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
        failure = StatusError(500, "InternalServerError", str(error))
        failure.retry_after = error.retry_after
        raise failure from error
