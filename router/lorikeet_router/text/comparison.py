"""The process that compares an adapter's tokenizer with the base's. It prints `Changes`, or a refusal.

A thread wouldn't do: parsing a vocabulary holds the GIL against every stream for up to a second.
"""

import json
import sys
from pathlib import Path
from typing import Any

import tokenizers

from lorikeet_router.text.backend import Document, listed_tokens, own_tokens, read_backend
from lorikeet_router.text.changes import Changes
from lorikeet_router.text.chat_template import template_in_config, template_in_folder
from lorikeet_router.text.config import AddedToken, TokenizerConfig, TokenizerError
from lorikeet_router.text.end_tokens import end_ids_of
from lorikeet_router.text.spelling import SPACE_MARK

REFUSED = 3  # the exit status that comes with a refusal
_MAX_ANSWER_BYTES = 1 << 20  # which bounds what the router keeps of an adapter
_OTHER_BASE = "serve the model that it was trained on, or delete its tokenizer's files if it didn't use them"
# Saving a tokenizer again can swap these steps for each other. They take linear time.
_PLAIN_KINDS = ("ByteLevel", "Digits", "Metaspace", "NFC", "NFKC")
_PLAIN_STEPS = (
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)
_MOST_NEW_STEPS = 2


def compare(folder: Path, vocab_size: int, base_folder: Path, base_config_path: Path | None) -> Changes:
    """`vocab_size` counts the ids that the adapter's weights read and write."""
    base_config, config = (
        TokenizerConfig.read(base_folder, base_config_path),
        TokenizerConfig.read(folder, None),
    )
    base = read_backend(base_folder, base_config)
    base_document = json.loads(base.to_str())
    changes, vocabulary, known = Changes(), base.get_vocab(), own_tokens(base_document)
    if (folder / "tokenizer.json").exists():
        own = read_backend(folder, config)
        document = json.loads(own.to_str())
        tokens = own_tokens(document)
        _require_same_vocabulary(document, base_document, {*tokens, *known})
        changes.steps = _other_steps(document, base_document)
        if (start_ids := _start_ids(own)) != _start_ids(base):
            changes.start_ids = start_ids
    else:
        # As for a model, these files don't overrule a tokenizer.json on how a token is matched.
        listed = listed_tokens(folder, config).items()
        tokens = {at: one for at, one in listed if at not in known or known[at].content != one.content}
    changes.tokens = {at: token for at, token in tokens.items() if token != known.get(at)}
    _refuse_contradictions(changes.tokens, base)

    template, named = _template(folder, config), config.named_tokens(())
    changes.template = None if template == _template(base_folder, base_config) else template
    changes.named = dict(named.items() - base_config.named_tokens(vocabulary).items())
    for at, token in sorted(changes.tokens.items()):
        if at >= vocab_size and token.content not in vocabulary:
            _require_unused(at, token, named, template, vocab_size)
            del changes.tokens[at]
    vocabulary |= {token.content: at for at, token in changes.tokens.items()}
    changes.end_ids = set(end_ids_of(folder, vocabulary.get, named.get("eos_token"), changes.template))
    return changes


def _template(folder: Path, config: TokenizerConfig) -> str | None:
    return template_in_folder(folder) or template_in_config(config)


def _require_same_vocabulary(own: Document, base: Document, added: set[int]) -> None:
    def learnt(model: Document) -> tuple[object, ...]:
        pieces = model["vocab"]
        if isinstance(pieces, dict):  # some files repeat their added tokens here
            pieces = {piece: at for piece, at in pieces.items() if at not in added}
        # Converters differ on the order of the merges that make one piece.
        made = dict.fromkeys("".join(pair) for pair in model.get("merges", ()))
        return model["type"], pieces, list(made)

    if learnt(own["model"]) != learnt(base["model"]):
        raise TokenizerError(f"its tokenizer.json has another vocabulary than the base's; {_OTHER_BASE}")


def _other_steps(own: Document, base: Document) -> dict[str, object]:
    """A step that isn't known to be plain may be a stranger's regular expression, which is never run."""
    others = {name: own[name] for name in ("normalizer", "pre_tokenizer") if own[name] != base[name]}
    for name, step in others.items():
        new = _flattened(step)
        for usual in _flattened(base[name]):
            if usual in new:
                new.remove(usual)
        plain = all(one["type"] in _PLAIN_KINDS or one in _PLAIN_STEPS for one in new)
        if not plain or len(new) > _MOST_NEW_STEPS:
            raise TokenizerError(
                f"the `{name}` of its tokenizer.json cuts text by other rules than the base's; {_OTHER_BASE}"
            )
    return others


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    parts = step["normalizers" if "normalizers" in step else "pretokenizers"]
    return [one for part in parts for one in _flattened(part)]


def _start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What follows a prompt is left out: trainers save an end token there, which would end it unanswered."""
    encoding = backend.encode("a")
    ids: list[int] = encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]
    return ids


def _refuse_contradictions(tokens: dict[int, AddedToken], base: tokenizers.Tokenizer) -> None:
    for at, token in tokens.items():
        if not 0 <= at < 2**32:
            raise TokenizerError(f"its tokenizer has the id {at}, which can't be; save it again")
        usual_token, usual_id = base.id_to_token(at), base.token_to_id(token.content)
        if usual_token not in (None, token.content) or usual_id not in (None, at):
            theirs = f"that id to {usual_token!r}" if usual_id is None else f"it the id {usual_id}"
            raise TokenizerError(
                f"its tokenizer gives {token.content[:40]!r} the id {at}, and the base's gives {theirs}; "
                + _OTHER_BASE
            )


def _require_unused(
    at: int, token: AddedToken, named: dict[str, str], template: str | None, vocab_size: int
) -> None:
    """Trainers often add a pad token and save no row for it. No prompt or answer needs that one."""
    roles = {name for name, content in named.items() if content == token.content}
    if roles != {"pad_token"} or token.content in (template or ""):
        raise TokenizerError(
            f"its tokenizer adds {token.content[:40]!r} with the id {at}, and its weights have only the ids "
            f"below {vocab_size}; save it again with save_embedding_layers=True"
        )


def main(folder: str, vocab_size: str, base_folder: str, base_config_path: str) -> int:
    try:
        config_path = Path(base_config_path) if base_config_path else None
        answer = compare(Path(folder), int(vocab_size), Path(base_folder), config_path).model_dump_json()
        if len(answer.encode()) > _MAX_ANSWER_BYTES:
            raise TokenizerError("its added tokens and chat template take over 1 MiB; shorten them")
    except TokenizerError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        return REFUSED
    sys.stdout.buffer.write(answer.encode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
