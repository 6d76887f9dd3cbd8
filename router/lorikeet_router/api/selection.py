"""Chooses the base model for a request's body, before any dialect has read it.

Afterwards the body reads as it would on a server with only that model, so dialects needn't know of others.
A field of the wrong type is left alone here, for the dialect to refuse.
"""

from contextlib import suppress
from typing import Any

from lorikeet_router.adapters.ids import BASE_MODEL, AdapterName
from lorikeet_router.adapters.model_names import names_the_base
from lorikeet_router.api.fields.adapter import AdapterSelection
from lorikeet_router.api.fields.base import AdapterId
from lorikeet_router.errors import AdapterError, InvalidRequestError
from lorikeet_router.models import Models
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.runtime import ModelRuntime

Json = dict[str, Any]

_LONGEST_NAME = 4096  # characters; the dialects refuse longer ones


class _Lookup(AdapterSelection):
    adapter_id: AdapterId


async def select_for_prompts(models: Models, body: Json, context: RequestContext) -> ModelRuntime | None:
    """Return the model of a request that runs prompts, or None if the server has none."""
    is_native = "inputs" in body
    fields = _object(body, "parameters") if is_native else body
    runtime, adapter_id = _read_native(models, body, fields) if is_native else _read_model(models, body)
    if runtime or not models.are_several or (first := models.first) is None:
        return runtime or models.first
    # A blend goes where its first member does.
    ids = _object(fields, "merged_adapters").get("ids")
    if names_the_base(adapter_id, first.config):
        adapter_id = ids[0] if isinstance(ids, list) and ids and isinstance(ids[0], str) else ""
    if adapter_id in ("", BASE_MODEL):
        return first
    return await _base_of(models, adapter_id, fields, context) or models.first


async def select_for_change(models: Models, body: Json, context: RequestContext) -> ModelRuntime | None:
    """Return the model of a request that loads or unloads an adapter, or None if the server has none."""
    if not (models.are_several and context.caller.is_admin):
        return models.first
    if base := _text(body, "base_model_name") or _text(body, "model"):
        if runtime := models.named(base) or models.resembling(base):
            return runtime
        raise InvalidRequestError(str(models.missing(base)))
    name = _text(body, "lora_name")
    if runtime := models.holding(name):
        return runtime
    with suppress(AdapterError):  # the route looks again, and has statuses of its own for a failure
        if target := _text(body, "lora_path") or name:
            return await _base_of(models, target, body, context, fresh=True) or models.first
    return models.first


def _read_model(models: Models, body: Json) -> tuple[ModelRuntime | None, str]:
    """Read `model`, and fold Xinference's `lora_name` into it."""
    runtime, adapter_id = models.split(model := _text(body, "model"))
    if lora_name := _text(body, "lora_name"):
        if adapter_id and (runtime or not any(names_the_base(model, one.config) for one in models)):
            raise InvalidRequestError(
                f"with `lora_name`, `model` must name a base model, and is {model[:100]!r}; "
                "GET /v1/models lists them"
            )
        del body["lora_name"]
        body["model"], adapter_id = f"{model}:{lora_name}" if runtime else lora_name, lora_name
    return runtime, adapter_id


def _read_native(models: Models, body: Json, parameters: Json) -> tuple[ModelRuntime | None, str]:
    """Read and remove the base's name, which is `model`, or the start of `adapter_id`."""
    runtime, adapter_id = models.split(_text(parameters, "adapter_id"))
    if runtime and adapter_id:
        parameters["adapter_id"] = adapter_id
    if not isinstance(model := body.get("model") or "", str):
        raise InvalidRequestError("`model` must be a base model's name, as a string")
    if named := models.named(model):
        if runtime not in (None, named):
            raise InvalidRequestError("`model` and `adapter_id` name different base models; keep one")
        del body["model"]
    elif model and models.are_several:
        raise InvalidRequestError(f"{models.missing(model)}. An adapter goes in `parameters.adapter_id`")
    return named or runtime, adapter_id


async def _base_of(
    models: Models, adapter_id: str, fields: Json, context: RequestContext, fresh: bool = False
) -> ModelRuntime | None:
    given = {name: fields.get(name) for name in ("adapter_source", "api_token")}
    try:
        name: AdapterName = _Lookup.parse(given | {"adapter_id": adapter_id}).adapter_name(adapter_id)
    except InvalidRequestError:
        return None
    context.adapter_id = adapter_id
    with context.admit(1):  # the lookup may wait for a download
        return await models.base_of(name, context.caller, fresh)


def _text(fields: Json, name: str) -> str:
    value = fields.get(name)
    return value if isinstance(value, str) and len(value) <= _LONGEST_NAME else ""


def _object(fields: Json, name: str) -> Json:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}
