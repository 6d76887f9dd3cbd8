"""GET /info: the model and the limits."""

from typing import cast

from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.config import VERSION, ServerConfig
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.text.tokenizer_pool import TOKENIZER_THREADS


class SelfTest(TypedDict):
    """The start-up comparison of the kernels with the reference ops."""

    checks: int
    largest_error: float
    seconds: float


class Info(TypedDict):
    """The fields of both LoRAX and TGI, since a typed client may require any of them."""

    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: str
    quantize: str | None
    kv_cache_dtype: str
    adapter_dtype: str
    kernels: str
    model_impl: str
    model_impl_lacks: list[str]
    self_test: SelfTest | None
    has_chat_template: bool
    steps_outgrowing_graphs: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_input_length: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    max_batch_window_tokens: int | None
    state_slots: int
    state_slot_bytes: int
    max_client_batch_size: int
    waiting_served_ratio: float
    max_waiting_tokens: int
    eager_prefill: bool
    validation_workers: int
    router: str
    version: str
    sha: None
    docker_label: None
    request_logger_url: None


def server_info(server: ServerConfig, runtime: ModelRuntime) -> Info:
    config, engine, model = runtime.config, runtime.engine, runtime.engine.info
    return {
        "model_id": config.model.model_id,
        "model_sha": config.model_sha,
        "model_dtype": model.dtype,
        "model_device_type": model.device,
        "model_pipeline_tag": "text-generation",
        "quantize": model.quantize or None,
        "kv_cache_dtype": model.kv_cache_dtype,
        "adapter_dtype": model.adapter_dtype,
        "kernels": model.kernels,
        "model_impl": "transformers" if config.model.uses_transformers else "lorikeet",
        "model_impl_lacks": list(config.model.lacks),
        "self_test": model.self_test and cast("SelfTest", model.self_test._asdict()),
        "has_chat_template": runtime.tokenizer.chat_template is not None,
        "steps_outgrowing_graphs": engine.eager_fallbacks,
        "max_concurrent_requests": server.network.max_concurrent_requests,
        "max_best_of": config.limits.max_best_of,
        "max_stop_sequences": config.limits.max_stop_sequences,
        "max_top_n_tokens": config.limits.max_top_n_tokens,
        "max_input_length": config.limits.max_input_tokens,
        "max_input_tokens": config.limits.max_input_tokens,
        "max_total_tokens": config.limits.max_total_tokens,
        "max_batch_total_tokens": model.block_count * model.block_size,
        "max_batch_window_tokens": model.window_block_count * model.block_size or None,
        "state_slots": model.slot_count,
        "state_slot_bytes": model.slot_bytes,
        "max_client_batch_size": config.limits.max_client_batch_size,
        # In LoRAX's terms: a waiting request joins the next step that has room, however many are running.
        "waiting_served_ratio": 0.0,
        "max_waiting_tokens": 0,
        "eager_prefill": True,
        "validation_workers": TOKENIZER_THREADS,
        "router": "lorikeet",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
        "request_logger_url": None,
    }


async def info(exchange: Exchange) -> Response:
    return JSONResponse(server_info(exchange.state.config, exchange.runtime))


ROUTES = [Route("/info", info, "Describe the model and the limits", reply=Info)]
