"""The notations in which models write a call's arguments. Replies always give them as JSON.

| Notation | Models | `{"city": "Oslo", "days": [1]}` |
|---|---|---|
| json | Most | `{"city": "Oslo", "days": [1]}` |
| xml | Qwen3.5, Nemotron 3 | `<parameter=city>`, `Oslo`, `</parameter>` and so on, a line each |
| gemma | Gemma 4 | `city:<|"|>Oslo<|"|>,days:[1]` |
| python | LFM2, Olmo 3 | `city="Oslo", days=[1]` |
"""

import json
from collections.abc import Mapping

from lorikeet_router.pipeline.request import Notation

GEMMA_QUOTE = '<|"|>'
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
# Templates write these with Jinja's `string`, so models have learnt Python's spelling too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_WORDS = {
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "boolean": "[tT]rue|[fF]alse",
    "null": "null|None",
}
_BRACKETS = {"object": r"\{", "array": r"\["}


def non_strings(types: frozenset[str]) -> tuple[str, str]:
    """Return patterns for an xml parameter of these types: its values that are one word, and its brackets.

    Strings have no quotes there. So that each text has one meaning, a string can't look like either.
    """
    words, brackets = ([kind[name] for name in kind if name in types] for kind in (_WORDS, _BRACKETS))
    return "|".join(words) or r"[^\s\S]", "|".join(brackets) or r"[^\s\S]"


def write_arguments(arguments: Mapping[str, object], notation: Notation) -> str:
    match notation:
        case "json":
            return to_json(arguments)
        case "gemma":
            return _gemma(arguments)[1:-1]
        case "python":
            return ", ".join(
                f"{key}={to_json(value) if isinstance(value, str | dict | list) else value}"
                for key, value in arguments.items()
            )
    return "".join(
        f"{PARAMETER}{key}>\n{value if isinstance(value, str) else to_json(value)}\n{PARAMETER_END}\n"
        for key, value in arguments.items()
    )


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)
