"""What every client is asked, and how an async one is made to look like its twin."""

import asyncio
import inspect
import json
from typing import Literal

import jsonschema
import pydantic
import torch

from tests.support.shard_rig import FLOAT32_TOLERANCE

KEY = "sesame"
COUNT = 12  # tokens
TEMPLATE = (
    "{{ guideline }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PROMPT = "The keeper rowed to the village"
MESSAGES = [{"role": "user", "content": "Where did the keeper row?"}]
CHAT_PROMPT = "user: Where did the keeper row?\nassistant:"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "pattern": "^[A-Z][a-z]{2,6}$"}, "far": {"type": "boolean"}},
    "required": ["city", "far"],
}
TOOLS = [{"type": "function", "function": {"name": "row_to", "parameters": SCHEMA}}]
THOUGHTFUL_CALL = (
    "<think>\nBy boat.\n</think>\n\n"
    '<tool_call>\n{"name": "row_to", "arguments": {"city": "Oslo", "far": true}}\n</tool_call>'
)


class Place(pydantic.BaseModel):
    """What the clients that take a class are asked for."""

    city: Literal["Oslo", "Rome"]
    far: bool


def settled(result):
    """What a sync or an async call gave. A stream is read to its end, and becomes a list."""

    async def settle():
        value = await result if inspect.isawaitable(result) else result
        return [item async for item in value] if hasattr(value, "__aiter__") else value

    if inspect.isawaitable(result) or hasattr(result, "__aiter__"):
        return asyncio.run(settle())
    return list(result) if hasattr(result, "__next__") else result


def assert_well_typed(*replies):
    """The packages build their objects without checking them."""
    for one in replies:
        type(one).model_validate(one.to_dict())


def assert_valid(text):
    jsonschema.validate(json.loads(text), SCHEMA)


def assert_pefts(judge, prompt, ids, logprobs, adapter="writer"):
    expected = judge.logprobs(prompt, ids, adapter)[range(len(ids)), ids]
    assert (torch.tensor(logprobs) - expected).abs().max() < FLOAT32_TOLERANCE
