"""Between the messages of inference.proto and the JSON documents of the native routes."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from lorikeet_proto import inference_pb2 as messages
from lorikeet_router.errors import InvalidRequestError


def body_of(message: Message) -> dict[str, Any]:
    """The fields that are set. Protobuf's own JSON would turn a seed into a string."""
    if unknown := UnknownFieldSet(message):
        raise InvalidRequestError(
            f"{message.DESCRIPTOR.name} has no field {unknown[0].field_number} of that type; "
            "generate the client from this server's inference.proto"
        )
    return {field.name: _json_of(value) for field, value in message.ListFields()}


def _json_of(value: Any) -> object:
    if isinstance(value, Message):
        return body_of(value)
    return value if isinstance(value, str | int | float) else list(value)


def result_message(result: Mapping[str, Any]) -> messages.GenerateResponse:
    if (details := result.get("details")) is not None:
        losers = [_with_wrapped_tops(loser) for loser in details.get("best_of_sequences", [])]
        result = {**result, "details": _with_wrapped_tops(details) | {"best_of_sequences": losers}}
    return messages.GenerateResponse(**result)


def _with_wrapped_tops(details: dict[str, Any]) -> dict[str, Any]:
    """Protobuf has no list of lists."""
    return details | {"top_tokens": [{"tokens": top} for top in details.get("top_tokens", [])]}


def info_message(info: Mapping[str, Any]) -> messages.InfoResponse:
    return messages.InfoResponse(
        **{field.name: info[field.name] for field in messages.InfoResponse.DESCRIPTOR.fields}
    )
