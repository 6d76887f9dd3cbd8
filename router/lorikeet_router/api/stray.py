"""Unknown fields are ignored, as LoRAX and TGI do, unless one seems meant to choose the adapter.

Ignoring such a field would give the base model's answer, and the caller might never notice.
"""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from lorikeet_router.errors import InvalidRequestError

_ADAPTER_WORD = re.compile(r"adapt[eo]r|(?<![a-z])(q?lora|peft)")
_ADAPTER_FIELDS = ("adapter", "adapter_id", "adapter_source", "merged_adapters", "model", "model_name")
_MOST_FIELDS = 128  # comparing spellings takes tens of microseconds a name


def refuse_stray_adapter(unknown: Mapping[str, object], remedy: str) -> None:
    pending = [unknown]
    seen = 0
    while pending:
        for name, value in pending.pop().items():
            seen += 1
            if seen > _MOST_FIELDS:
                raise InvalidRequestError(f"there are over {_MOST_FIELDS} unknown fields; leave them out")
            if value not in (None, "", [], {}) and _suggests_adapter(name[:40].lower()):
                raise InvalidRequestError(f"the field {name[:40]!r} would be ignored here; {remedy}")
            if isinstance(value, dict):  # as under a misspelt `parameters`
                pending.append(value)


def _suggests_adapter(name: str) -> bool:
    if _ADAPTER_WORD.search(name):
        return True
    # "mode" is a word of its own, and `model_id` is too far from either spelling of the model's field.
    return name == "model_id" or (name != "mode" and bool(get_close_matches(name, _ADAPTER_FIELDS, 1, 0.8)))
