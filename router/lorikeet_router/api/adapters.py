"""GET /adapters, and vLLM's routes that load and unload an adapter by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from lorikeet_router.adapters.catalog import Catalog, Entry
from lorikeet_router.api.errors import StatusError
from lorikeet_router.api.exchange import Reply
from lorikeet_router.api.fields import AdapterId, Fields
from lorikeet_router.api.model_field import names_the_base
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, NameRefusedError
from lorikeet_router.jobs import Placement, Strategy, TokenEngine
from lorikeet_router.keys import Caller
from lorikeet_router.request import AdapterName, AdapterSource


class UnloadBody(Fields):
    lora_name: AdapterId = ""
    api_token: Annotated[str, Field(repr=False)] = ""


class LoadBody(UnloadBody):
    lora_path: AdapterId = ""
    load_inplace: bool = False
    adapter_source: AdapterSource | None = None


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


class AdapterList(TypedDict):
    adapters: list[AdapterCard]
    adapter_memory: int


class AdapterRoutes:
    def __init__(self, config: RouterConfig, engine: TokenEngine, catalog: Catalog) -> None:
        self._config = config
        self._engine = engine
        self._catalog = catalog

    async def listing(self, caller: Caller) -> AdapterList:
        entries = await self._catalog.shown_to(caller.hub_token or None)
        entries = [one for one in entries if all(caller.may_use(member.id) for member in one.members)]
        placements = await self._engine.locate_adapters([entry.ref for entry in entries])
        cards = list(map(_card, entries, placements))
        return {"adapters": cards, "adapter_memory": self._engine.info.adapter_memory}

    async def load(self, raw: dict[str, Any], reply: Reply) -> None:
        reply.record.caller.require_admin()
        body = LoadBody.parse(raw)
        reply.record.adapter_id = body.lora_name
        with _as_in_vllm():
            self._check_name(body.lora_name)
            if not body.lora_path:
                raise NameRefusedError("`lora_path` is empty; give the adapter's id or its folder")
            target = AdapterName(body.lora_path, body.adapter_source, body.api_token.strip() or None)
            await self._catalog.load(body.lora_name, target, in_place=body.load_inplace)
        await reply.text(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, raw: dict[str, Any], reply: Reply) -> None:
        reply.record.caller.require_admin()
        body = UnloadBody.parse(raw)
        reply.record.adapter_id = body.lora_name
        with _as_in_vllm():
            self._check_name(body.lora_name)
            await self._catalog.unload(AdapterName(body.lora_name, token=body.api_token.strip() or None))
        await reply.text(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _check_name(self, name: str) -> None:
        if not name:
            raise NameRefusedError("`lora_name` is empty; give the adapter's name")
        if names_the_base(name, self._config) or name == self._config.default_adapter:
            raise NameRefusedError(
                f"{name!r} names the model that the server was started with; choose another"
            )


def _card(entry: Entry, placement: Placement) -> AdapterCard:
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
