"""The fields of a chat body that offer tools, in the spellings of OpenAI, LoRAX and TGI."""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from lorikeet_router.api.fields.base import Fields
from lorikeet_router.errors import InvalidRequestError, ToolError
from lorikeet_router.pipeline.request import Grammar, Tools
from lorikeet_router.structured.grammars.compiler import MOST_CHARACTERS
from lorikeet_router.structured.tools.syntax import NAME

MOST_TOOLS = 512
_NO_ARGUMENTS = ("return", "response", "output_schema", "cache_control")  # objects that describe other things
_EXAMPLE = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


ToolName = Annotated[str, Field(pattern=f"^{NAME.pattern}$")]


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
        description="The JSON schema of the arguments, which are an object.",
    )
    strict: bool = Field(
        False,
        description="Refuse a schema that can't be enforced whole. Otherwise the rest of it is enforced.",
    )


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    strict: bool = Field(False, description="Another place for the function's `strict`.")


class ToolFields(Fields):
    tools: list[Tool] = Field(
        default=[],
        max_length=MOST_TOOLS,
        description="Functions that the model may call. Their arguments are held to their schemas.",
        examples=[[{"type": "function", "function": _EXAMPLE}]],
    )
    tool_choice: str | dict[str, Any] = Field(
        "auto",
        description="`auto`, `required`, `none`, a function's name, or OpenAI's object that names "
        "one function or the `allowed_tools`.",
        examples=["required", {"type": "function", "function": {"name": "get_weather"}}],
    )
    tool_prompt: str = Field("", description="Words in front of the tools, in the first user message.")
    parallel_tool_calls: bool = Field(True, description="Whether an answer may make several calls.")

    def offered_tools(self, text_format: Grammar | None) -> Tools | None:
        if not self.tools:
            if self.tool_choice not in ("auto", "none"):
                raise ToolError("`tool_choice` asks for a call, but there are no `tools`; send some")
            return None
        definitions = tuple(_definition(tool, at) for at, tool in enumerate(self.tools))
        names = tuple(tool.function.name for tool in self.tools)
        for name in names:
            if names.count(name) > 1:
                raise ToolError(f"`tools` has two functions called {name!r}; rename one")
        _check_size(definitions)
        chosen, required, may_repeat = _choice(self.tool_choice, names)
        for name in chosen:
            if name not in names:
                raise ToolError(f"`tool_choice` names {name[:130]!r}, which isn't in `tools`; add it there")
        parallel = may_repeat and self.parallel_tool_calls
        strict = frozenset(tool.function.name for tool in self.tools if tool.strict or tool.function.strict)
        return Tools(definitions, chosen, required, parallel, self.tool_prompt, strict, text_format)


def _definition(tool: Tool, at: int) -> dict[str, Any]:
    """Return a tool in OpenAI's shape. Extra fields, such as transformers' `return`, reach the model."""
    function = tool.function
    if "parameters" not in function.model_fields_set:
        for name, value in (tool.unknown | function.unknown).items():
            if isinstance(value, dict) and name not in _NO_ARGUMENTS:
                raise InvalidRequestError(
                    f"the tool {function.name!r} has {name[:40]!r} but no schema; "
                    f"put its schema in `tools.{at}.function.parameters`"
                )
    if function.parameters.get("type", "object") != "object":
        raise ToolError(
            f"`tools.{at}.function.parameters`, of {function.name!r}, must have the type 'object'"
        )
    described = {"name": function.name, "description": function.description}
    return {
        "type": "function",
        "function": described | {"parameters": function.parameters} | function.unknown,
    }


def _check_size(definitions: tuple[dict[str, Any], ...]) -> None:
    try:
        text = json.dumps(definitions, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"`tools` is not valid JSON ({error}); correct it") from None
    if len(text) > MOST_CHARACTERS:
        raise ToolError(f"`tools` may have at most {MOST_CHARACTERS} characters, and has {len(text)}")


def _choice(given: str | dict[str, Any], names: tuple[str, ...]) -> tuple[tuple[str, ...], bool, bool]:
    """The functions that may be called, whether one has to be, and whether further calls may follow."""
    match given:
        case "none":
            return (), False, False
        case "auto" | "required":
            return names, given == "required", True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            return tuple(dict.fromkeys(map(_name, allowed))), mode == "required", True
    return (_name(given),), True, False


def _name(choice: object) -> str:
    match choice:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ToolError(
        '`tool_choice` must be "auto", "required", "none" or {"type": "function", "function": {"name": ...}}'
    )
