"""The GET routes: health, limits and the models' names."""

import time

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from lorikeet_router.adapters.catalog import Catalog
from lorikeet_router.api.errors import Failure
from lorikeet_router.config import RouterConfig
from lorikeet_router.jobs import TokenEngine
from lorikeet_router.pipeline import TOKENIZER_THREADS


def status_routes(config: RouterConfig, engine: TokenEngine, catalog: Catalog) -> APIRouter:
    routes = APIRouter()
    started_at = int(time.time())

    async def health() -> Response:
        if engine.healthy:
            return Response()
        failure = Failure(503, "healthcheck", "unhealthy")
        return JSONResponse(failure.body("/health"), failure.status)

    for path in ("/", "/health", "/ping"):
        routes.add_api_route(path, health, methods=["GET", "HEAD"])

    @routes.get("/info")
    async def info() -> Response:
        return JSONResponse(_info(config, engine))

    @routes.get("/v1/models")
    async def models() -> Response:
        card = {
            "object": "model",
            "created": started_at,
            "owned_by": "lorikeet",
            "max_model_len": config.max_total_tokens,
        }
        cards = [{"id": name, "root": config.model_id, "parent": None} for name in config.listed_names]
        for named in catalog.public_names():
            root = named.name if named.published else named.target.id  # its repository may be private
            cards.append({"id": named.name, "root": root, "parent": config.listed_names[0]})
        return JSONResponse({"object": "list", "data": [one | card for one in cards]})

    return routes


def _info(config: RouterConfig, engine: TokenEngine) -> dict[str, object]:
    """The fields of both LoRAX and TGI, since a typed client may require any of them."""
    model = engine.info
    return {
        "model_id": config.model_id,
        "model_sha": config.model_sha,
        "model_dtype": model.dtype,
        "model_device_type": model.device,
        "model_pipeline_tag": "text-generation",
        "kernels": model.kernels,
        "steps_outgrowing_graphs": engine.outgrown_steps,
        "max_concurrent_requests": config.max_concurrent_requests,
        "max_best_of": 1,
        "max_stop_sequences": config.max_stop_sequences,
        "max_top_n_tokens": config.max_top_n_tokens,
        "max_input_length": config.max_input_tokens,
        "max_input_tokens": config.max_input_tokens,
        "max_total_tokens": config.max_total_tokens,
        "max_batch_total_tokens": model.block_count * model.block_size,
        "max_client_batch_size": config.max_client_batch_size,
        # In LoRAX's terms: a waiting request joins the next step that has room, however many are running.
        "waiting_served_ratio": 0.0,
        "max_waiting_tokens": 0,
        "eager_prefill": True,
        "validation_workers": TOKENIZER_THREADS,
        "router": "lorikeet",
        "version": config.version,
        "sha": None,
        "docker_label": None,
        "request_logger_url": None,
    }
