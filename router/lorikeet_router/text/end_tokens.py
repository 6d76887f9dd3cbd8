"""The ids that end an answer, by a model's or an adapter's files."""

from collections.abc import Callable
from pathlib import Path

from lorikeet_router.text.config import TokenizerError, read_json

# Chat models end their turns with these, which some of them list nowhere but in their templates.
_TURN_ENDS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>")


def end_ids_of(
    folder: Path, id_of: Callable[[str], int | None], end: str | None, template: str | None
) -> frozenset[int]:
    if end is not None and id_of(end) is None:
        raise TokenizerError(
            f"The tokenizer's config names the end token {end!r}, which its vocabulary lacks; "
            "take all of the tokenizer's files from the same model."
        )
    ends = [token for token in _TURN_ENDS if token in (template or "")]
    ids = map(id_of, ends if end is None else [end, *ends])
    return _generation_end_ids(folder) | {token_id for token_id in ids if token_id is not None}


def _generation_end_ids(folder: Path) -> frozenset[int]:
    path = folder / "generation_config.json"
    value = read_json(path).get("eos_token_id")
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise TokenizerError(f"{path} has eos_token_id {value!r}; make it a token id or a list of them.")
    return frozenset(ids)
