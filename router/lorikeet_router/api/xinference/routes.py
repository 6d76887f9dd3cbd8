"""Xinference's routes, which exist only with --allow-model-launch. Listing and describing are OpenAI's."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import cast

from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from lorikeet_router.adapters.ids import BASE_MODEL, AdapterName
from lorikeet_router.adapters.model_names import PLACEHOLDER_MODELS, names_the_base
from lorikeet_router.api.http.errors import Failure, StatusError
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.api.http.route import Route
from lorikeet_router.api.openai.dialect import OpenAiDialect, OpenAiError
from lorikeet_router.api.xinference.body import LaunchBody
from lorikeet_router.api.xinference.description import description
from lorikeet_router.errors import (
    ForbiddenError,
    InvalidRequestError,
    LaunchError,
    ModelNotFoundError,
    ModelUnavailableError,
    NoRoomError,
    OverloadedError,
)
from lorikeet_router.manager import Instance, ModelManager
from lorikeet_router.storage.disk import on_own_thread

_RESERVED = ("instances", BASE_MODEL, *PLACEHOLDER_MODELS)
_MOST_LAUNCHES = 8  # at once; each may run a download and a check of its own


class XinferenceError(OpenAiError):
    detail: str


class XinferenceDialect(OpenAiDialect):
    """OpenAI's errors with `detail` added, which is all that Xinference's client reads."""

    error_schema = XinferenceError

    def error_body(self, failure: Failure) -> XinferenceError:
        return cast(XinferenceError, {**super().error_body(failure), "detail": failure.message})


DIALECT = XinferenceDialect()


class Launched(TypedDict):
    model_uid: str


class Progress(TypedDict):
    """`progress` rises to 1 by stages. `error` says why a launch has failed."""

    progress: float
    stage: str
    status: str
    error: str | None


class InstanceCard(TypedDict):
    model_name: str
    model_uid: str
    model_ability: object
    replica: int
    status: str
    instance_created_ts: int


async def auth(exchange: Exchange) -> Response:
    """The client sends its key only if it is told to here."""
    config = exchange.state.config.auth
    return JSONResponse({"auth": config.needs_keys or bool(config.admin_key)})


async def launch(exchange: Exchange) -> None:
    manager, body = _manager(exchange), LaunchBody.parse(exchange.body)
    assert manager.configure is not None
    uid = body.model_uid or next(name for name in _names_like(body.model_name) if _is_free(manager, name))
    sent = body.sent_flags(on_cpu=exchange.body.get("n_gpu", "auto") is None)
    try:
        config = await on_own_thread(partial(manager.configure, body.chosen_flags(uid), sent))
    except LaunchError as error:
        raise StatusError(400, "validation", str(error)) from error
    await _require_no_adapter(manager, uid)
    if not _is_free(manager, uid) or config.listed_names != (uid,):
        raise StatusError(
            400, "validation", f"the name {uid!r} is taken or unusable; give another `model_uid`"
        )
    if len(manager.models.launching) >= _MOST_LAUNCHES:
        raise OverloadedError(f"{_MOST_LAUNCHES} models are being launched; try again when one is ready")
    instance = manager.launch(config)  # it goes on if the client hangs up
    if exchange.http.query_params.get("wait_ready", "true").lower() not in ("false", "0"):
        await instance.settled.wait()
        _require_success(instance)
    await exchange.reply.json(Launched(model_uid=uid))


async def terminate(exchange: Exchange) -> None:
    await _manager(exchange).terminate(_instance(exchange))
    await exchange.reply.json(None)


async def cancel(exchange: Exchange) -> None:
    if (instance := _instance(exchange)).status != "CREATING":
        raise StatusError(400, "validation", f"{instance.name!r} is not being launched; terminate it instead")
    await terminate(exchange)


async def progress(exchange: Exchange) -> Response:
    one = _instance(exchange)
    error = _reason(one.error) if one.error else None
    return JSONResponse(Progress(progress=one.progress, stage=one.stage, status=one.status, error=error))


async def instances(exchange: Exchange) -> Response:
    uid, name = map(exchange.http.query_params.get, ("model_uid", "model_name"))
    cards = [
        InstanceCard(
            model_name=one.model_id,
            model_uid=one.name,
            model_ability=description(one.runtime)["model_ability"] if one.runtime else [],
            replica=1,
            status=one.status,
            instance_created_ts=one.created,
        )
        for one in _manager(exchange).instances.values()
        if (one.name == uid if uid else not name or name in (one.name, one.model_id))
    ]
    return JSONResponse(cards)


def _manager(exchange: Exchange) -> ModelManager:
    if not exchange.context.caller.is_admin:
        raise ForbiddenError("launching and terminating take the server's admin key; send it as the bearer")
    assert exchange.state.manager is not None
    return exchange.state.manager


def _instance(exchange: Exchange) -> Instance:
    known, uid = _manager(exchange).instances, exchange.http.path_params["name"]
    if uid not in known:
        raise ModelNotFoundError(f"no base model has the uid {uid[:200]!r}; GET /v1/models lists them")
    return known[uid]


def _names_like(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def _is_free(manager: ModelManager, name: str) -> bool:
    """A launch that has failed leaves its name free. A model that has failed keeps it until terminated."""
    if (known := manager.instances.get(name)) and (known.runtime or known.status != "ERROR"):
        return False
    return name not in _RESERVED and not any(names_the_base(name, one.config) for one in manager.models)


async def _require_no_adapter(manager: ModelManager, uid: str) -> None:
    """The model would answer the requests that are meant for an adapter of that name."""
    for runtime in manager.models:
        if runtime.registry.has_name(uid) or await runtime.registry.opens(AdapterName(uid, "local")):
            raise InvalidRequestError(f"{uid!r} is the name of an adapter; give another `model_uid`")


def _require_success(instance: Instance) -> None:
    if isinstance(error := instance.error, NoRoomError):
        raise ModelUnavailableError(str(error))
    if error is not None:
        status, kind = (400, "validation") if isinstance(error, LaunchError) else (500, "internal")
        raise StatusError(status, kind, f"{instance.name} can't be launched: {_reason(error)}")
    if instance.status != "READY":
        raise StatusError(499, "cancelled", f"the launch of {instance.name} was cancelled")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, LaunchError) else "an internal error; the server's log has it"


_ADMIN = {403: "`forbidden`: it takes the admin key"}
_UNKNOWN = _ADMIN | {404: "`not_found`: no model has that uid"}
_NOT_LAUNCHED = {
    400: "`validation`: a flag, the name or the model is refused",
    429: "`overloaded`: too many launches at once",
    499: "`cancelled`: the launch was cancelled",
    503: "`overloaded`: there is no memory for the model, or the server is stopping",
}
_EXAMPLES = {"Phi-1.5": {"model_name": "microsoft/phi-1_5", "model_uid": "phi", "max_total_tokens": 1024}}
_UID = "/v1/models/{name:path}"
_change = partial(Route, runs_prompts=False, has_model=False, reply=type(None), failures=_UNKNOWN)
ROUTES = [
    Route("/v1/cluster/auth", auth, "Say whether to send a key", needs_key=False, reply=dict[str, bool]),
    _change(
        "/v1/models",
        launch,
        "Launch a base model. With ?wait_ready=false, the answer comes at once",
        body=LaunchBody,
        reply=Launched,
        examples=_EXAMPLES,
        failures=_ADMIN | _NOT_LAUNCHED,
    ),
    Route("/v1/models/instances", instances, "List the launches", reply=list[InstanceCard], failures=_ADMIN),
    Route(f"{_UID}/progress", progress, "Follow a launch", reply=Progress, failures=_UNKNOWN),
    _change(f"{_UID}/cancel", cancel, "Cancel a launch", verb="POST"),
    _change(_UID, terminate, "Terminate a base model, once its open requests have ended", verb="DELETE"),
]
