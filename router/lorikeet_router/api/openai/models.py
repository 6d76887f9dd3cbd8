"""OpenAI's GET /v1/models and /v1/models/{id}, with vLLM's extra fields."""

import time
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.adapters.registry import AdapterRegistry
from lorikeet_router.api.admin.adapters import ListingQuery
from lorikeet_router.api.http.auth import caller_of
from lorikeet_router.api.http.errors import Failure
from lorikeet_router.auth.keys import Caller
from lorikeet_router.config import RouterConfig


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


def model_routes(config: RouterConfig, catalog: AdapterRegistry) -> APIRouter:
    routes = APIRouter()
    started_at = int(time.time())
    base = config.listed_names[0]

    def card(name: str, root: str, parent: str | None) -> ModelCard:
        length = config.max_total_tokens
        return ModelCard(id=name, created=started_at, root=root, parent=parent, max_model_len=length)

    def named(caller: Caller) -> list[ModelCard]:
        cards = [card(name, config.model_id, None) for name in config.listed_names]
        for one in catalog.listings.names(caller):
            # A published adapter's repository may be private, so only its name is shown.
            is_open = not one.published and caller.may_use(one.target.id)
            cards.append(card(one.name, one.target.id if is_open else one.name, base))
        return cards

    async def opens(name: str, caller: Caller) -> bool:
        return caller.may_use(name) and await catalog.opens(AdapterName(name, token=caller.hub_token or None))

    @routes.get("/v1/models", response_model=ModelList)
    async def models(http: HttpRequest) -> Response:
        """The base model, the public adapters that have been given names, and those under the roots."""
        caller, (prefix, limit) = caller_of(http.scope), ListingQuery.parse(http.query_params)
        available, truncated = await catalog.listings.available(caller, prefix, limit)
        cards = {one.id: one for one in named(caller) if one.id.startswith(prefix)}
        cards |= {one.id: card(one.id, one.id, base) for one in available if one.id not in cards}
        listing = ModelList(data=list(cards.values())[:limit], truncated=truncated or len(cards) > limit)
        return Response(listing.model_dump_json(), media_type="application/json")

    @routes.get("/v1/models/{name:path}", response_model=ModelCard)
    async def model(name: str, http: HttpRequest) -> Response:
        """A listed model, or any adapter that the caller could name in a request."""
        caller = caller_of(http.scope)
        found = next((one for one in named(caller) if one.id == name), None)
        if found is None and name == config.model_id:
            found = card(name, name, None)
        adapter_id = adapter_id_in(name, config)
        if found is None and adapter_id and name.isprintable() and await opens(adapter_id, caller):
            found = card(name, adapter_id, base)
        if found is not None:
            return JSONResponse(found.model_dump())
        # A private adapter gets the same words as one that doesn't exist.
        hint = await catalog.listings.hint(AdapterName(name), caller)
        message = f"Model not found: no model or adapter is called {name[:200]!r}{hint}"
        failure = Failure(404, "not_found", message)
        return JSONResponse(failure.body(http.scope["path"]), failure.status)

    return routes
