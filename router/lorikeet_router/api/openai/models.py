"""OpenAI's GET /v1/models and /v1/models/{id}, with vLLM's extra fields."""

import time
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.admin.adapters import ListingQuery
from lorikeet_router.api.http.errors import Failure
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.runtime import ModelRuntime

_STARTED_AT = int(time.time())


class ModelCard(BaseModel):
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
    """List the base model, the public adapters that have names, and the adapters under the roots."""
    runtime, caller = exchange.runtime, exchange.context.caller
    prefix, limit = ListingQuery.parse(exchange.http.query_params)
    available, truncated = await runtime.registry.listings.available(caller, prefix, limit)
    cards = {one.id: one for one in _named(runtime, caller) if one.id.startswith(prefix)}
    cards |= {one.id: _card(runtime.config, one.id, one.id) for one in available if one.id not in cards}
    listing = ModelList(data=list(cards.values())[:limit], truncated=truncated or len(cards) > limit)
    return Response(listing.model_dump_json(), media_type="application/json")


async def model(exchange: Exchange) -> Response:
    """Describe a listed model, or any adapter that the caller could name in a request."""
    runtime, caller, name = exchange.runtime, exchange.context.caller, exchange.http.path_params["name"]
    config, registry = runtime.config, runtime.registry
    found = next((one for one in _named(runtime, caller) if one.id == name), None)
    if found is None and name == config.model.model_id:
        found = _card(config, name, None)
    adapter_id = adapter_id_in(name, config)
    if found is None and adapter_id and name.isprintable() and caller.may_use(adapter_id):
        opens = await registry.opens(AdapterName(adapter_id, token=caller.hub_token or None))
        found = _card(config, name, adapter_id) if opens else None
    if found is not None:
        return JSONResponse(found.model_dump())
    # A private adapter gets the same words as one that doesn't exist.
    hint = await registry.listings.hint(AdapterName(name), caller)
    message = f"Model not found: no model or adapter is called {name[:200]!r}{hint}"
    return exchange.dialect.response(Failure(404, "not_found", message))


def _named(runtime: ModelRuntime, caller: Caller) -> list[ModelCard]:
    cards = [_card(runtime.config, name, None) for name in runtime.config.listed_names]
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
    Route("/v1/models", models, "List the base model and the adapters that have names", reply=ModelList),
    Route(
        "/v1/models/{name:path}",
        model,
        "Describe the model or an adapter",
        reply=ModelCard,
        failures=_MISSING,
    ),
]
