"""Compares an adapter's tokenizer with the base's, and returns the `Changes` or refuses them.

It runs in a helper process, because parsing a vocabulary holds the GIL for up to a second.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers

from lorikeet_router.text.backend import Document, listed_tokens, own_tokens, read_backend
from lorikeet_router.text.config import (
    AddedToken,
    Changes,
    TokenizerConfig,
    TokenizerError,
    read_eos_token_ids,
    read_templates,
)
from lorikeet_router.text.token_bytes import SPACE_MARK

_MAX_ANSWER_BYTES = 1 << 20  # bounds what the router keeps for one adapter
_MAX_TOKEN_CHARACTERS = 1000  # an added token must fit into the overlap of two windows
_OTHER_BASE = "serve the model that it was trained on, or delete its tokenizer's files if it didn't use them"
# transformers swaps these steps for each other when it saves a tokenizer again. All take linear time.
_PLAIN_KINDS = ("ByteLevel", "Digits", "Metaspace", "NFC", "NFKC")
_PLAIN_STEPS = (
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
    {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE_MARK}"}, "content": 2 * SPACE_MARK},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)
_MAX_NEW_STEPS = 2


def compare(
    folder: Path, vocab_size: int, base_folder: Path, base_config_path: Path | None, converted: str = ""
) -> Changes:
    """Compare the tokenizer files in `folder` with the base's.

    `vocab_size` is the number of embedding rows with the adapter applied. `converted` stands in for the
    base's tokenizer.json if it has none.
    """
    config = TokenizerConfig.read(folder, None)
    base_config = TokenizerConfig.read(base_folder, base_config_path)
    base = tokenizers.Tokenizer.from_str(converted) if converted else read_backend(base_folder, base_config)
    base_document = json.loads(base.to_str())
    changes, vocabulary, known = Changes(), base.get_vocab(), own_tokens(base_document)
    if (folder / "tokenizer.json").exists():
        own = read_backend(folder, config)
        document = json.loads(own.to_str())
        tokens = own_tokens(document)
        _require_same_vocabulary(document, base_document, [*tokens.items(), *known.items()])
        changes.steps = _other_steps(document, base_document)
        if (start_ids := _start_ids(own)) != _start_ids(base):
            changes.start_ids = start_ids
    else:
        # As for a model, these files don't override the flags that a tokenizer.json gives a token.
        listed = listed_tokens(folder, config).items()
        tokens = {at: one for at, one in listed if at not in known or known[at].content != one.content}
    changes.tokens = {at: token for at, token in sorted(tokens.items()) if token != known.get(at)}
    # Unsloth's chat set-up renames added tokens, such as the end token, or swaps two, and trains no new rows.
    renamed = {
        known[at].content: token.content
        for at, token in changes.tokens.items()
        if at in known and known[at].content != token.content
    }
    _refuse_contradictions(changes.tokens, base, renamed)

    templates, base_templates = read_templates(folder, config), read_templates(base_folder, base_config)
    if templates.default not in (None, base_templates.default):
        changes.template, changes.tool_template = templates
    elif templates.tool_use != base_templates.tool_use:
        changes.tool_template = templates.tool_use
    base_named, named = base_config.named_tokens(vocabulary), config.named_tokens(())
    inherited = {name: renamed.get(content, content) for name, content in base_named.items()}
    changes.named = dict(sorted((inherited | named).items() - base_named.items()))

    next_id = max(vocabulary.values()) + 1
    for at, token in list(changes.tokens.items()):
        if base.id_to_token(at) is not None:
            continue
        if at >= vocab_size:
            is_start = at in (changes.start_ids or ())
            _require_unused(at, token, named, "".join(filter(None, templates)), is_start, vocab_size)
            del changes.tokens[at]
        elif at > next_id:
            raise TokenizerError(
                f"its added token {token.content[:40]!r} has the id {at}, which doesn't follow on from the "
                "base's tokens; add its tokens to the base's tokenizer, and save that"
            )
        next_id = max(next_id, at + 1)
    vocabulary = {content: at for content, at in vocabulary.items() if content not in renamed}
    vocabulary |= {token.content: at for at, token in changes.tokens.items()}
    own_templates = templates if renamed else (changes.template, changes.tool_template)
    changes.eos_token_ids = set(
        read_eos_token_ids(folder, vocabulary.get, named.get("eos_token"), own_templates)
    )
    return changes


def _require_same_vocabulary(own: Document, base: Document, added: list[tuple[int, AddedToken]]) -> None:
    """Compare the pieces and merges. Added tokens are left out, because only some files repeat them there."""
    added_ids, added_texts = {at for at, _ in added}, {token.content for _, token in added}

    def learned(model: Document) -> tuple[object, ...]:
        pieces = model["vocab"]
        by_id = {at: piece for piece, at in pieces.items()} if isinstance(pieces, dict) else enumerate(pieces)
        # Converters differ on the order of the merges that make one piece.
        made = dict.fromkeys("".join(pair) for pair in model.get("merges", ()))
        kept = {at: piece for at, piece in dict(by_id).items() if at not in added_ids}
        return model["type"], kept, [piece for piece in made if piece not in added_texts]

    if learned(own["model"]) != learned(base["model"]):
        raise TokenizerError(f"its tokenizer.json has another vocabulary than the base's; {_OTHER_BASE}")


def _other_steps(own: Document, base: Document) -> dict[str, object]:
    """Return the steps that differ. Unknown ones are refused: a regular expression can take any time."""
    others = {name: own[name] for name in ("normalizer", "pre_tokenizer") if own[name] != base[name]}
    for name, step in others.items():
        new = _flattened(step)
        for usual in _flattened(base[name]):
            if usual in new:
                new.remove(usual)
        plain = all(one["type"] in _PLAIN_KINDS or one in _PLAIN_STEPS for one in new)
        if not plain or len(new) > _MAX_NEW_STEPS:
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
    """Return the ids in front of a prompt. An end token after it, left over from training, is ignored."""
    encoding = backend.encode("a")
    ids: list[int] = encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]
    return ids


def _refuse_contradictions(
    tokens: dict[int, AddedToken], base: tokenizers.Tokenizer, renamed: dict[str, str]
) -> None:
    """Refuse a token that takes an id or a text from one of the base's, unless that one was renamed."""
    for at, token in tokens.items():
        if not 0 <= at < 2**32:
            raise TokenizerError(f"its tokenizer has the id {at}, which can't be; save it again")
        if not 0 < len(token.content) <= _MAX_TOKEN_CHARACTERS:
            raise TokenizerError(
                f"its added token {at} must have 1 to {_MAX_TOKEN_CHARACTERS} characters; correct it"
            )
        base_token, base_id = base.id_to_token(at), base.token_to_id(token.content)
        if base_id not in (None, at) and token.content not in renamed:
            theirs = f"it the id {base_id}"
        elif base_token not in (None, token.content) and base_token not in renamed:
            theirs = f"that id to {base_token!r}"
        else:
            continue
        raise TokenizerError(
            f"its tokenizer gives {token.content[:40]!r} the id {at}, and the base's gives {theirs}; "
            + _OTHER_BASE
        )
    if len({token.content for token in tokens.values()}) < len(tokens):
        raise TokenizerError("its tokenizer gives one added token two ids; save it again")


def _require_unused(
    at: int, token: AddedToken, named: dict[str, str], templates: str, is_start: bool, vocab_size: int
) -> None:
    """Refuse a token without an embedding row, unless no prompt or answer needs it.

    Trainers often add such a pad token. Renaming GPT-2's end token also leaves one, as `bos_token`.
    """
    roles = {name for name, content in named.items() if content == token.content}
    is_used = is_start or any(text in templates for text in (token.content, *roles))
    if is_used or not roles or not roles <= {"pad_token", "unk_token", "bos_token"}:
        raise TokenizerError(
            f"its tokenizer adds {token.content[:40]!r} with the id {at}, and its weights have only the ids "
            f"below {vocab_size}; save it again with save_embedding_layers=True"
        )


def compare_as_json(
    folder: str, vocab_size: int, base_folder: str, base_config: str, converted: bytes
) -> bytes:
    """The helper's entry point: `compare`, with built-in types."""
    config_path = Path(base_config) if base_config else None
    changes = compare(Path(folder), vocab_size, Path(base_folder), config_path, converted.decode())
    if len(answer := changes.model_dump_json().encode()) > _MAX_ANSWER_BYTES:
        raise TokenizerError("its added tokens and chat template take over 1 MiB; shorten them")
    return answer
