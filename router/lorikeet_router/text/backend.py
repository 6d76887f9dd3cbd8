"""Builds the `tokenizers` library's tokenizer from a folder, with each added token at its listed id."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from lorikeet_router.text import convert
from lorikeet_router.text.config import (
    AddedToken,
    Changes,
    TokenizerConfig,
    TokenizerError,
    read_json,
    validate,
)
from lorikeet_router.utils.helper_process import HelperError, call_blocking

logger = logging.getLogger(__name__)

Document = dict[str, Any]  # the contents of tokenizer.json

_LEGACY_FILES = (("tokenizer.model",), ("vocab.json", "merges.txt"))
_CONVERSION_SECONDS = 300
_REMEDY = "copy tokenizer.json into the folder from the model, or from the base that it was trained from."


def read_backend(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if config.sanitize_control_tokens or config.split_special_tokens:
        logger.warning(
            "Special tokens in a prompt get their ids, though the config asks to take them as text"
        )
    path = folder / "tokenizer.json"
    if not path.exists():
        return _from_legacy_files(folder, config)
    document = read_json(path)
    try:
        own = own_tokens(document)
        backend = _with_tokens(document, _merged(folder, listed_tokens(folder, config), own))
    except TokenizerError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise TokenizerError(f"{path} can't be read as a tokenizer ({error}); download it again.") from error
    # Trainers leave these settings in the file, where they would cut or pad every prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def changed_backend(
    base: tokenizers.Tokenizer, changes: Changes
) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """Build an adapter's tokenizer. It shares the base's vocabulary and merges, which are most of the memory.

    The library numbers added tokens by that shared vocabulary, so a renamed token can get another id than
    the adapter gives it. The second result maps such ids to the adapter's.
    """
    backend = tokenizers.Tokenizer(base.model)
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    steps = tokenizers.Tokenizer.from_str(json.dumps(empty | changes.steps))
    for name in ("normalizer", "pre_tokenizer", "post_processor"):
        if (step := getattr(steps if name in changes.steps else base, name)) is not None:
            setattr(backend, name, step)
    if changes.start_ids is not None:
        starts = {f"start{place}": at for place, at in enumerate(changes.start_ids)}
        backend.post_processor = TemplateProcessing(single=[*starts, "$A"], special_tokens=[*starts.items()])
    own = {at: tokenizers.AddedToken(**token.model_dump()) for at, token in changes.tokens.items()}
    tokens = base.get_added_tokens_decoder() | own
    backend.add_tokens([tokens[at] for at in sorted(tokens)])
    given = {token.content: at for at, token in backend.get_added_tokens_decoder().items()}
    return backend, {given[tokens[at].content]: at for at in _misplaced(backend, tokens)}


def _from_legacy_files(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    names = next((names for names in _LEGACY_FILES if all((folder / name).exists() for name in names)), None)
    if names is None:
        raise TokenizerError(
            f"{folder} has no tokenizer.json, no tokenizer.model, and no vocab.json and merges.txt; {_REMEDY}"
        )
    listed = listed_tokens(folder, config)
    document = _converted([folder / name for name in names], config)
    pieces = document["model"]["vocab"]
    vocabulary = pieces if isinstance(pieces, dict) else {piece: at for at, (piece, _) in enumerate(pieces)}
    # The converter appends its class's default tokens that the vocabulary lacks, and those have no rows.
    own = {at: token for at, token in own_tokens(document).items() if token.content in vocabulary}
    for content in config.special_tokens(vocabulary) & vocabulary.keys():
        own[vocabulary[content]] = AddedToken(content=content, special=True)
    backend = _with_tokens(document, _merged(folder, listed, own, config.added_tokens_decoder))

    # SentencePiece models are trained with a start token, also those whose config doesn't say so.
    add_bos = names == ("tokenizer.model",) if config.add_bos_token is None else config.add_bos_token
    before, after = ["bos_token"] * add_bos, ["eos_token"] * bool(config.add_eos_token)
    vocabulary = backend.get_vocab()
    named = config.named_tokens(vocabulary)
    for name in before + after:
        if named.get(name) not in vocabulary:
            raise TokenizerError(f"Prompts need a {name}, and the vocabulary has none; {_REMEDY}")
    ids = [(name, vocabulary[named[name]]) for name in before + after]
    backend.post_processor = TemplateProcessing(single=[*before, "$A", *after], special_tokens=ids)
    logger.info("The model has no tokenizer.json, so transformers converted its %s", " and ".join(names))
    return backend


def _converted(paths: list[Path], config: TokenizerConfig) -> Document:
    arguments = (list(map(str, paths)), config.model_dump_json())
    try:
        text = call_blocking(
            f"{convert.__name__}:convert_without_torch", *arguments, timeout=_CONVERSION_SECONDS
        )
    except HelperError as error:
        reason = " ".join(str(error).split())
    else:
        document: Document = json.loads(text)
        if document["decoder"] and document["model"]["vocab"]:
            return document
        reason = "the files don't say how text is split"
    raise TokenizerError(f"transformers can't convert {paths[0]} ({reason}); {_REMEDY}")


def own_tokens(document: Document) -> dict[int, AddedToken]:
    """Return the added tokens of a tokenizer.json, by id."""
    tokens = {token["id"]: token for token in document.get("added_tokens", ())}
    return validate(Path("tokenizer.json"), dict[int, AddedToken], tokens)


def listed_tokens(folder: Path, config: TokenizerConfig) -> dict[int, AddedToken]:
    """Return the added tokens of tokenizer_config.json, and those that only added_tokens.json has."""
    path = folder / "added_tokens.json"
    ids = validate(path, dict[str, int], read_json(path))
    special = config.special_tokens(ids)
    described = {token.content for token in config.added_tokens_decoder.values()}
    older = {
        token_id: AddedToken(content=content, special=content in special)
        for content, token_id in ids.items()
        if content not in described
    }
    return older | config.added_tokens_decoder


def _merged(folder: Path, *sources: dict[int, AddedToken]) -> dict[int, AddedToken]:
    """Merge lists of added tokens. A later list's flags win, but all must agree on each id's text."""
    tokens: dict[int, AddedToken] = {}
    for source in sources:
        for token_id, token in source.items():
            if (other := tokens.get(token_id, token)).content != token.content:
                raise TokenizerError(
                    f"The tokenizer's files in {folder} give the id {token_id} to both {other.content!r} "
                    f"and {token.content!r}; take them all from the same model."
                )
            tokens[token_id] = token
    return tokens


def _with_tokens(document: Document, tokens: dict[int, AddedToken]) -> tokenizers.Tokenizer:
    document["added_tokens"] = [{"id": at, **tokens[at].model_dump()} for at in sorted(tokens)]
    backend = tokenizers.Tokenizer.from_str(json.dumps(document))
    vocabulary = document["model"]["vocab"]
    if _misplaced(backend, tokens) and isinstance(vocabulary, dict):
        # The library closes gaps in the ids of added tokens, unless the tokens are in the vocabulary.
        taken = set(vocabulary.values())
        free = {token.content: at for at, token in tokens.items() if at not in taken}
        document["model"]["vocab"] = free | vocabulary
        backend = tokenizers.Tokenizer.from_str(json.dumps(document))
    if misplaced := _misplaced(backend, tokens):
        raise TokenizerError(
            f"The added token {tokens[misplaced[0]].content!r} is listed with the id {misplaced[0]}, which "
            "contradicts the vocabulary; take all of the tokenizer's files from the same model."
        )
    return backend


def _misplaced(
    backend: tokenizers.Tokenizer, tokens: Mapping[int, AddedToken | tokenizers.AddedToken]
) -> list[int]:
    """Return the ids whose token has another id in `backend`."""
    return [at for at, token in tokens.items() if backend.token_to_id(token.content) != at]
