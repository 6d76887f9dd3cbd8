"""A folder's files to the library's tokenizer, with every added token at the id that they give it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.processors import TemplateProcessing

from lorikeet_router.text.changes import Changes
from lorikeet_router.text.config import AddedToken, TokenizerConfig, TokenizerError, checked, read_json
from lorikeet_router.text.rebuild import REMEDY, from_merges, from_sentencepiece

logger = logging.getLogger(__name__)

Document = dict[str, Any]  # what tokenizer.json holds


def read_backend(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if config.sanitize_control_tokens or config.split_special_tokens:
        logger.warning(
            "Special tokens in a prompt get their ids, though the config asks to take them as text"
        )
    path = folder / "tokenizer.json"
    if not path.exists():
        return _rebuild(folder, config)
    document = read_json(path)
    try:
        own = own_tokens(document)
        backend = _with_tokens(document, _merged(folder, listed_tokens(folder, config), own))
    except TokenizerError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise TokenizerError(f"{path} can't be read as a tokenizer ({error}); download it again.") from error
    # Training leaves these in the file, where they would cut or pad every prompt unasked.
    backend.no_truncation()
    backend.no_padding()
    return backend


def changed_backend(base: tokenizers.Tokenizer, changes: Changes) -> tokenizers.Tokenizer:
    """The vocabulary and the merges, which are nearly all of a tokenizer's memory, stay shared."""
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
    if misplaced := _misplaced(backend, tokens):
        raise TokenizerError(
            f"its added token {tokens[misplaced[0]].content[:40]!r} has the id {misplaced[0]}, which doesn't "
            "follow on from the base's tokens; add its tokens to the base's tokenizer, and save that"
        )
    return backend


def _rebuild(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    listed = listed_tokens(folder, config)
    is_sentencepiece = (folder / "tokenizer.model").exists()
    if is_sentencepiece:
        plain = from_sentencepiece(folder / "tokenizer.model", config)
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        plain = from_merges(folder, config, [token.content for token in listed.values()])
    else:
        raise TokenizerError(
            f"{folder} has no tokenizer.json, no tokenizer.model, and no vocab.json and merges.txt; {REMEDY}"
        )
    vocabulary = plain.get_vocab()
    plain.add_special_tokens(sorted(config.special_tokens(vocabulary) & vocabulary.keys()))
    document = json.loads(plain.to_str())
    tokens = _merged(folder, listed, own_tokens(document), config.added_tokens_decoder)
    backend = _with_tokens(document, tokens)
    starts = is_sentencepiece if config.add_bos_token is None else config.add_bos_token
    _frame(backend, config, ["bos_token"] * starts, ["eos_token"] * bool(config.add_eos_token))
    source = "tokenizer.model" if is_sentencepiece else "vocab.json and merges.txt"
    logger.info("The model has no tokenizer.json, so its tokenizer was rebuilt from %s", source)
    return backend


def _frame(
    backend: tokenizers.Tokenizer, config: TokenizerConfig, before: list[str], after: list[str]
) -> None:
    """Have every prompt start and end with the tokens of these names."""
    vocabulary = backend.get_vocab()
    named = config.named_tokens(vocabulary)
    for name in before + after:
        if named.get(name) not in vocabulary:
            raise TokenizerError(f"Prompts need a {name}, and the vocabulary has none; {REMEDY}")
    ids = [(name, vocabulary[named[name]]) for name in before + after]
    backend.post_processor = TemplateProcessing(single=[*before, "$A", *after], special_tokens=ids)


def own_tokens(document: Document) -> dict[int, AddedToken]:
    return {token["id"]: AddedToken(**token) for token in document.get("added_tokens", ())}


def listed_tokens(folder: Path, config: TokenizerConfig) -> dict[int, AddedToken]:
    """The config's added tokens, and those that only the older added_tokens.json has."""
    path = folder / "added_tokens.json"
    ids = checked(path, dict[str, int], read_json(path))
    special = config.special_tokens(ids)
    described = {token.content for token in config.added_tokens_decoder.values()}
    older = {
        token_id: AddedToken(content=content, special=content in special)
        for content, token_id in ids.items()
        if content not in described
    }
    return older | config.added_tokens_decoder


def _merged(folder: Path, *sources: dict[int, AddedToken]) -> dict[int, AddedToken]:
    """Later sources decide how a token is matched, but all must agree on what it is."""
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
        # The library numbers new tokens itself, and so closes gaps. Those in the vocabulary keep their ids.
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
    return [at for at, token in tokens.items() if backend.token_to_id(token.content) != at]
