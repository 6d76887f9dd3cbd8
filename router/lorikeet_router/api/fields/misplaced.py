"""Refuses unknown fields that look like a misspelt or misplaced parameter.

Ignoring such a field would give another answer, or the base model's, and the caller might never notice.
Other unknown fields are ignored, as in LoRAX and TGI.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from lorikeet_router.api.fields.unsupported import FOREIGN
from lorikeet_router.errors import InvalidRequestError

_ADAPTER_WORD = re.compile(r"adapt[eo]r|(?<![a-z])(q?lora|peft)")
_ADAPTER_FIELDS = ("adapter", "adapter_id", "adapter_source", "merged_adapters", "model", "model_name")
# Objects that OpenAI's clients, gateways and tracing tools fill with the caller's own notes.
_NOTES = ("metadata", "litellm_metadata", "client_metadata", "tags", "labels", "trace")
_MOST_FIELDS = 128  # comparing spellings takes about a hundred microseconds a name


def refuse_stray_adapter(unknown: Mapping[str, object], remedy: str) -> None:
    for name in _names(unknown):
        if _suggests_adapter(name.lower()):
            raise InvalidRequestError(f"the field {name!r} would be ignored here; {remedy}")


def refuse_stray_parameter(unknown: Mapping[str, object], fields: Iterable[str], place: str) -> None:
    """Refuse a field that resembles a parameter. `refuse_foreign` handles the exact names in `FOREIGN`."""
    rest = {name: value for name, value in unknown.items() if name not in FOREIGN}
    if rest and (found := find_misspelt(rest, {field: field for field in (*FOREIGN, *fields)})):
        raise InvalidRequestError(
            f"the field {found[0]!r} would be ignored here; send it as `{found[1]}` {place}"
        )


def find_misspelt(unknown: Mapping[str, object], spellings: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the first unknown field, at any depth, that resembles a spelling, and that spelling's field."""
    fields = {_letters(spelling): field for spelling, field in spellings.items()}
    for name in _names(unknown):
        for close in get_close_matches(_letters(name), fields, 1, 0.9):
            return name, fields[close]
    return None


def _names(unknown: Mapping[str, object]) -> Iterator[str]:
    """Yield the names of the fields that have a value, at any depth."""
    pending = [{name: value for name, value in unknown.items() if name not in _NOTES}]
    seen = 0
    while pending:
        for name, value in pending.pop().items():
            seen += 1
            if seen > _MOST_FIELDS:
                raise InvalidRequestError(f"there are over {_MOST_FIELDS} unknown fields; leave them out")
            if value not in (None, "", [], {}):
                yield name[:40]
            if isinstance(value, dict):  # as under a misspelt `parameters`
                pending.append(value)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _suggests_adapter(name: str) -> bool:
    if _ADAPTER_WORD.search(name):
        return True
    # "mode" is a word of its own, and `model_id` is too far from either spelling of the model's field.
    return name == "model_id" or (name != "mode" and bool(get_close_matches(name, _ADAPTER_FIELDS, 1, 0.8)))
