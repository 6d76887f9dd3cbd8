"""OpenAI's GET /v1/models and /v1/models/{id}, with vLLM's extra fields."""

import time
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest

from lorikeet_router.adapters.catalog import Catalog
from lorikeet_router.api.access import caller_of
from lorikeet_router.api.errors import Failure
from lorikeet_router.config import RouterConfig
from lorikeet_router.keys import Caller
from lorikeet_router.request import AdapterName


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


def model_routes(config: RouterConfig, catalog: Catalog) -> APIRouter:
    routes = APIRouter()
    started_at = int(time.time())
    base = config.listed_names[0]

    def card(name: str, root: str, parent: str | None) -> ModelCard:
        length = config.max_total_tokens
        return ModelCard(id=name, created=started_at, root=root, parent=parent, max_model_len=length)

    def listed(caller: Caller) -> list[ModelCard]:
        cards = [card(name, config.model_id, None) for name in config.listed_names]
        for one in catalog.public_names():
            if caller.may_use(one.name):
                # A published adapter's repository may be private, so only its name is shown.
                is_open = not one.published and caller.may_use(one.target.id)
                cards.append(card(one.name, one.target.id if is_open else one.name, base))
        return cards

    async def opens(name: str, caller: Caller) -> bool:
        return caller.may_use(name) and await catalog.opens(AdapterName(name, token=caller.hub_token or None))

    @routes.get("/v1/models", response_model=ModelList)
    async def models(http: HttpRequest) -> Response:
        """The base model, and the public adapters that have been given names."""
        return JSONResponse(ModelList(data=listed(caller_of(http.scope))).model_dump())

    @routes.get("/v1/models/{name:path}", response_model=ModelCard)
    async def model(name: str, http: HttpRequest) -> Response:
        """A listed model, or any adapter that the caller could name in a request."""
        caller = caller_of(http.scope)
        found = next((one for one in listed(caller) if one.id == name), None)
        if found is None and name == config.model_id:
            found = card(name, name, None)
        if found is None and name.isprintable() and await opens(name, caller):
            found = card(name, name, base)
        if found is not None:
            return JSONResponse(found.model_dump())
        # A private adapter gets the same words as one that doesn't exist.
        failure = Failure(404, "not_found", f"Model not found: no model or adapter is called {name[:200]!r}")
        return JSONResponse(failure.body(http.scope["path"]), failure.status)

    return routes
