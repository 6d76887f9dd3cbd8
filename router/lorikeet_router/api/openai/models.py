"""OpenAI's GET /v1/models and /v1/models/{id}, with vLLM's extra fields."""

import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.admin.adapters import ListingQuery
from lorikeet_router.api.http.errors import Failure
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.xinference.description import description
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import AdapterError, ForbiddenError
from lorikeet_router.models import Models, as_caller_of
from lorikeet_router.runtime import ModelRuntime

_STARTED_AT = int(time.time())


class ModelCard(BaseModel, extra="allow"):
    """On a server with several models, a base model's card also has Xinference's fields."""

    id: str = Field(description="What a request sends as `model`.")
    object: Literal["model"] = "model"
    created: int = Field(description="When the server started, in Unix time.")
    owned_by: str = "lorikeet"
    root: str = Field(description="The model's or the adapter's own id.")
    parent: str | None = Field(description="The base model's name; null for the base model itself.")
    max_model_len: int = Field(description="The most tokens of prompt and answer together.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    truncated: bool = Field(description="Whether there may be more adapters than are listed.")


async def models(exchange: Exchange) -> Response:
    """List the base models, the public adapters that have names, and the adapters under the roots."""
    served, query = exchange.state.models, exchange.http.query_params
    prefix, limit = ListingQuery.parse(query)
    runtimes, cards, truncated = [exchange.runtime] if "model" in query else list(served), {}, False
    for runtime in runtimes:
        for card in _named(served, runtime, exchange.context.caller):
            if card.id in cards:  # an earlier model has the name, so a request must add this one's
                card.id = f"{runtime.name}:{card.id}"
            if card.id.startswith(prefix):
                cards[card.id] = card
    for runtime in runtimes:
        caller = as_caller_of(runtime, exchange.context.caller)
        available, has_more = await runtime.registry.listings.available(caller, prefix, limit)
        cards |= {one.id: _card(runtime.config, one.id, one.id) for one in available if one.id not in cards}
        truncated |= has_more
    data = sorted(cards.values(), key=lambda card: card.parent is not None)[:limit]
    listing = ModelList(data=data, truncated=truncated or len(cards) > limit)
    return Response(listing.model_dump_json(), media_type="application/json")


async def model(exchange: Exchange) -> Response:
    """Describe a listed model, or any adapter that the caller could name in a request."""
    served, caller, name = exchange.state.models, exchange.context.caller, exchange.http.path_params["name"]
    runtime, hint = served.split(name)[0], ""
    if runtime is None and served.are_several and name.isprintable():
        with suppress(AdapterError, ForbiddenError):
            runtime = await served.base_of(AdapterName(name, token=caller.hub_token or None), caller)
    if runtime := runtime or served.first:
        if found := await _describe(served, runtime, name, as_caller_of(runtime, caller)):
            return JSONResponse(found.model_dump())
        hint = await runtime.registry.listings.hint(AdapterName(name), as_caller_of(runtime, caller))
    # A private adapter gets the same words as one that doesn't exist.
    message = f"Model not found: no model or adapter is called {name[:200]!r}{hint}"
    return exchange.dialect.response(Failure(404, "not_found", message))


async def _describe(served: Models, runtime: ModelRuntime, name: str, caller: Caller) -> ModelCard | None:
    if name == runtime.config.model.model_id:
        return _base_card(served, runtime, name)
    if found := next((one for one in _named(served, runtime, caller) if one.id == name), None):
        return found
    adapter_id = adapter_id_in(name, runtime.config)
    if not (adapter_id and name.isprintable() and caller.may_use(adapter_id)):
        return None
    opens = await runtime.registry.opens(AdapterName(adapter_id, token=caller.hub_token or None))
    return _card(runtime.config, name, adapter_id) if opens else None


def _base_card(served: Models, runtime: ModelRuntime, name: str) -> ModelCard:
    card = _card(runtime.config, name, None)
    return card.model_copy(update=description(runtime)) if served.are_several else card


def _named(served: Models, runtime: ModelRuntime, caller: Caller) -> list[ModelCard]:
    caller = as_caller_of(runtime, caller)
    cards = [_base_card(served, runtime, name) for name in runtime.config.listed_names]
    for one in runtime.registry.listings.names(caller):
        # A published adapter's repository may be private, so only its name is shown.
        is_open = not one.published and caller.may_use(one.target.id)
        cards.append(_card(runtime.config, one.name, one.target.id if is_open else one.name))
    return cards


def _card(config: RuntimeConfig, name: str, adapter_id: str | None) -> ModelCard:
    """`adapter_id` is None for the base model."""
    root, parent = (adapter_id, config.listed_names[0]) if adapter_id else (config.model.model_id, None)
    length = config.limits.max_total_tokens
    return ModelCard(id=name, created=_STARTED_AT, root=root, parent=parent, max_model_len=length)


_MISSING = {404: "`not_found`: no such model or adapter"}
ROUTES = [
    Route("/v1/models", models, "List the base models and the adapters that have names", reply=ModelList),
    Route(
        "/v1/models/{name:path}",
        model,
        "Describe the model or an adapter",
        reply=ModelCard,
        failures=_MISSING,
    ),
]
