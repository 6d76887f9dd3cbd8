"""The routes with which TRL, prime-rl and SkyRL inspect and steer a server, and load each new policy."""

from typing import Literal, Self

from pydantic import Field, model_validator
from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from lorikeet_router.api.admin.adapters import LOAD_FAILURES, LoadBody, load_named
from lorikeet_router.api.fields.base import Fields
from lorikeet_router.api.http.exchange import Exchange, Handler
from lorikeet_router.api.http.route import Route
from lorikeet_router.config import VERSION
from lorikeet_router.engine.interface import LogprobsMode, PauseMode, TokenEngine
from lorikeet_router.errors import ForbiddenError, InvalidRequestError
from lorikeet_router.utils.concurrency import gather

# Trainers compare their adapters' rank and number with vLLM's limits. Ours is in bytes: --adapter-memory.
_NO_LIMIT = 2**31 - 1
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class ControlBody(Fields):
    """A control's fields may also stand in the query string, and the body may then be left out."""

    @classmethod
    def read(cls, exchange: Exchange) -> Self:
        """Check the caller's authority, and read the fields from both places."""
        exchange.context.caller.require_admin()
        query = {name: _BOOLEANS.get(text.lower(), text) for name, text in exchange.http.query_params.items()}
        return cls.parse(query | exchange.body)

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name in sorted(self.unknown.keys() - {"api_token"}):  # the bearer is copied there
            raise InvalidRequestError(f"the field {name[:40]!r} would be ignored here; leave it out")
        return self


class PauseBody(ControlBody):
    mode: PauseMode = Field(
        "abort", description="Open requests end at their next token, are waited for, or are frozen."
    )
    wait_for_inflight_requests: bool = Field(False, description="vLLM's older way to say `wait`.")
    clear_cache: bool = Field(True, description="Also empty the prefix cache.")


class ResetBody(ControlBody):
    reset_running_requests: bool = Field(False, description="Also compute the running requests again.")


class PauseStatus(TypedDict):
    status: Literal["paused", "resumed"]


class IsPaused(TypedDict):
    is_paused: bool


class ResetResult(TypedDict):
    success: Literal[True]


class ModelSettings(TypedDict):
    model: str
    dtype: str
    max_model_len: int
    logprobs_mode: LogprobsMode


class VllmConfig(TypedDict):
    """The parts of vLLM's configuration that trainers read. Rank and number of adapters have no limit."""

    model_config: ModelSettings
    lora_config: dict[Literal["max_lora_rank", "max_loras"], int]
    parallel_config: dict[Literal["tensor_parallel_size", "data_parallel_size"], int]
    weight_transfer_config: None


class ServerInfo(TypedDict):
    vllm_config: VllmConfig


class WorldSize(TypedDict):
    world_size: int


class Version(TypedDict):
    version: str


class Replaced(TypedDict):
    status: Literal["ok"]
    lora_name: str


def _engines(exchange: Exchange) -> list[TokenEngine]:
    return [runtime.engine for runtime in exchange.state.models if not runtime.failure]


async def pause(exchange: Exchange) -> None:
    body = PauseBody.read(exchange)
    if not exchange.state.config.auth.allow_training_controls:
        raise ForbiddenError(
            "a pause would stop every caller's requests; start the server with --allow-training-controls"
        )
    mode, engines = "wait" if body.wait_for_inflight_requests else body.mode, _engines(exchange)
    await gather([engine.pause(mode) for engine in engines])
    if body.clear_cache:
        for engine in engines:
            engine.reset_prefix_cache()
    await exchange.reply.json(PauseStatus(status="paused"))


async def resume(exchange: Exchange) -> None:
    ControlBody.read(exchange)
    for engine in _engines(exchange):
        engine.resume()
    await exchange.reply.json(PauseStatus(status="resumed"))


async def is_paused(exchange: Exchange) -> Response:
    return JSONResponse(IsPaused(is_paused=any(engine.is_paused for engine in _engines(exchange))))


async def reset_prefix_cache(exchange: Exchange) -> None:
    body = ResetBody.read(exchange)
    for engine in _engines(exchange):
        engine.reset_prefix_cache(body.reset_running_requests)
    await exchange.reply.json(ResetResult(success=True))


async def server_info(exchange: Exchange) -> Response:
    config = exchange.runtime.config
    settings: VllmConfig = {
        "model_config": {
            "model": config.model.model_id,
            "dtype": f"torch.{exchange.runtime.engine.info.dtype}",
            "max_model_len": config.limits.max_total_tokens,
            "logprobs_mode": config.generation.logprobs_mode,
        },
        "lora_config": {"max_lora_rank": _NO_LIMIT, "max_loras": _NO_LIMIT},
        "parallel_config": {"tensor_parallel_size": config.hardware.num_shard, "data_parallel_size": 1},
        "weight_transfer_config": None,
    }
    return JSONResponse(ServerInfo(vllm_config=settings))


async def world_size(exchange: Exchange) -> Response:
    return JSONResponse(WorldSize(world_size=exchange.runtime.config.hardware.num_shard))


async def version(exchange: Exchange) -> Response:
    return JSONResponse(Version(version=VERSION))


async def replace_adapter(exchange: Exchange) -> None:
    await exchange.reply.json(Replaced(status="ok", lora_name=await load_named(exchange, replaces=True)))


def _control(path: str, handler: Handler, summary: str, body: type, reply: type, **example: object) -> Route:
    return Route(
        path,
        handler,
        summary,
        runs_prompts=False,
        has_model=False,
        needs_body=False,
        body=body,
        reply=reply,
        examples={summary: example},
        failures={424: "`generation`: the server is stopping"},
    )


ROUTES = [
    _control("/pause", pause, "Hold all generation", PauseBody, PauseStatus, mode="keep", clear_cache=False),
    Route("/is_paused", is_paused, "Tell whether generation is held", reply=IsPaused),
    _control("/resume", resume, "End a pause", ControlBody, PauseStatus),
    _control("/reset_prefix_cache", reset_prefix_cache, "Empty the prefix cache", ResetBody, ResetResult),
    Route("/server_info", server_info, "Describe the model as vLLM does", reply=ServerInfo),
    Route("/get_world_size", world_size, "Count the shards", reply=WorldSize),
    Route("/version", version, "Tell Lorikeet's version", reply=Version),
    Route(
        "/skyrl/v1/load_lora_adapter",
        replace_adapter,
        "Load an adapter under a name, or replace it, as in SkyRL",
        runs_prompts=False,
        body=LoadBody,
        reply=Replaced,
        examples={"A policy's next version": {"lora_name": "policy", "lora_path": "pirate"}},
        failures=LOAD_FAILURES,
    ),
]
