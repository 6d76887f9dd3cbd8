"""Turns the route table into OpenAPI 3.1."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema
from starlette.routing import compile_path

from lorikeet_router.api.http.route import Route
from lorikeet_router.api.http.routes import dialect_at, routes_of, sections_of
from lorikeet_router.config import VERSION, ServerConfig

Json = dict[str, Any]
Schemas = Mapping[tuple[object, JsonSchemaMode], Json]

_ABOUT = """\
A base model, and a LoRA adapter chosen by each request. The routes are those of LoRAX, TGI, OpenAI and
Anthropic.
On a server with several base models, any body may name one as `model`, and any GET as `?model=`.

`null` means absent. An unknown field is ignored, unless it looks meant to change the answer. A body that
fits its schema still gets 422 if it passes a limit in `/info`, or if its fields contradict each other."""
_ABOUT_STREAMS = (
    "A stream has a `data:` line for each {events}; `x-event-data` is their schema. A failure is its "
    "last event. Chat and completions end with `data: [DONE]`. Lines that start with `:` keep the connection."
)
_ON_EVERY_POST = {
    400: "`validation`: the body is not JSON",
    403: "`forbidden`: the key doesn't open the adapter, or may not load and unload",
    408: "`validation`: the body took too long to arrive",
    413: "`validation`: the body is too large",
    415: "`validation`: the content type is not JSON",
    422: "A bad field, a length over its limit, or messages or tools that can't be used",
    500: "The server failed, and `error_type` tells in what",
}
_STOPPING = {503: "`overloaded`: the server is stopping; send the request again"}
_NO_KEY = {401: "`unauthorized`: the server's key is missing or wrong"}
_BEARER = {
    "type": "http",
    "scheme": "bearer",
    "description": "The server's key, if it has one. Otherwise your token for private adapters on the hub.",
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value  # or the properties of a schema that is an example would change their order

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Bodies take null for any field that has a default, which their types don't tell."""
        if self.mode == "serialization":
            return super().default_schema(schema)
        nullable = self.nullable_schema(core_schema.nullable_schema(schema["schema"]))
        default = schema.get("default")
        return (
            nullable if default is None or isinstance(default, BaseModel) else nullable | {"default": default}
        )


def openapi_document(config: ServerConfig) -> Json:
    schemas, definitions = _schemas(config)
    paths: dict[str, Json] = {}
    for heading, routes in sections_of(config).items():
        for route in routes:
            if route.summary:
                described = {"tags": [heading], **_described(route, schemas, config)}
                paths.setdefault(compile_path(route.path)[1], {})[route.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Lorikeet", "version": VERSION, "description": _ABOUT},
        "tags": [{"name": heading} for heading in sections_of(config)],
        "paths": paths,
        "components": {"schemas": definitions, "securitySchemes": {"bearer": _BEARER}},
    }


def _schemas(config: ServerConfig) -> tuple[Schemas, Json]:
    """Each type's schema, and the definitions that those refer to."""
    wanted: list[tuple[Any, JsonSchemaMode]] = []
    for route in routes_of(config):
        wanted.append((dialect_at(route.path, config).error_schema, "serialization"))
        wanted += [(route.body, "validation"), (route.reply, "serialization"), (route.event, "serialization")]
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in dict.fromkeys(wanted) if kind is not None],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    return schemas, dict(sorted(shared["$defs"].items()))


def _described(route: Route, schemas: Schemas, config: ServerConfig) -> Json:
    path, has_key = compile_path(route.path)[1], config.auth.needs_keys
    described: Json = {
        "operationId": "_".join([route.method.lower(), *(re.findall(r"\w+", path) or ["root"])]),
        "summary": route.summary,
    }
    failures = dict(route.failures)
    if route.needs_key:
        described["security"] = [{"bearer": []}] if has_key else [{}, {"bearer": []}]
        failures |= _STOPPING | (_NO_KEY if has_key else {})
    if names := re.findall(r"\{(\w+)\}", path):
        described["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    if route.body is not None:
        examples = {
            re.sub(r"\W+", "_", caption.lower()): {"summary": caption, "value": body}
            for caption, body in route.examples.items()
        }
        content = {"schema": schemas[route.body, "validation"], "examples": examples}
        described["requestBody"] = {"required": route.needs_body, "content": {route.body_media_type: content}}
        failures = _ON_EVERY_POST | failures
    error = schemas[dialect_at(route.path, config).error_schema, "serialization"]
    described["responses"] = {"200": _success(route, schemas, error)} | {
        str(status): {"description": failures[status], "content": {"application/json": {"schema": error}}}
        for status in sorted(failures)
    }
    return described


def _success(route: Route, schemas: Schemas, error: Json) -> Json:
    description, content = "Success", dict[str, Json]()
    if route.reply is not None:
        example = {} if route.reply_example is None else {"example": route.reply_example}
        content["application/json"] = {"schema": schemas[route.reply, "serialization"], **example}
    if route.event is not None:
        # Before OpenAPI 3.2, a `schema` here would describe the whole stream, and not its events.
        event = schemas[route.event, "serialization"]
        events = event.get("anyOf", [event])
        content["text/event-stream"] = {"x-event-data": {"anyOf": [*events, error]}}
        names = " or ".join(f"`{one['$ref'].rpartition('/')[2]}`" for one in events)
        description += ". " + _ABOUT_STREAMS.format(events=names)
    if route.media_type is not None:
        content[route.media_type] = {"schema": {"type": "string"}}
    return {"description": description, "content": content} if content else {"description": "An empty body"}
