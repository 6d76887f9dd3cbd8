"""The tokenizer that tokenizer.json would describe, from the older files that a folder has in its place.

Those leave some of it unsaid. Where the rest doesn't follow from them, the folder is refused: ids that are
nearly right make a model answer worse, and nothing else would show it.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lorikeet_router.text.config import TokenizerConfig, TokenizerError, checked, read_json, read_text
from lorikeet_router.text.spelling import SPACE_MARK

REMEDY = "copy tokenizer.json into the folder from the model, or from the base that it was trained from."

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MANY_TOKENS = 10_000  # a vocabulary of this size has learnt some numbers, if it was allowed to
_LLAMA2_VOCABULARY = "spm_model_32k_200M_charcov099995_allowWSO__v2"  # its name in the file; Phi-3 has it too


def from_merges(folder: Path, config: TokenizerConfig, added: Sequence[str]) -> Tokenizer:
    """Byte-level BPE from vocab.json and merges.txt, which don't say how text is cut into words."""
    path = folder / "vocab.json"
    vocabulary = checked(path, dict[str, int], read_json(path))
    lines = read_text(folder / "merges.txt").split("\n")
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    try:
        backend = Tokenizer(models.BPE(vocabulary, pairs))
    except Exception as error:  # the library raises nothing narrower
        _refuse(path, f"it doesn't fit merges.txt: {error}")
    if config.kind not in ("GPT2", "CodeGen", "Qwen2", None):
        _refuse(path, f"the rules of {config.tokenizer_class} aren't known")
    if config.kind == "CodeGen" and not any(token.isspace() for token in added):
        _refuse(path, "added_tokens.json, with the tokens for runs of spaces, is missing")

    is_qwen2 = config.kind == "Qwen2"
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.add_prefix_space), use_regex=not is_qwen2
    )
    if is_qwen2:
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif _has_gpt2_words([left + right for left, right in pairs]):
        backend.pre_tokenizer = to_bytes
    else:
        _refuse(path, "its words were cut by other rules than GPT-2's")
    backend.decoder = decoders.ByteLevel()
    return backend


def _has_gpt2_words(learnt: list[str]) -> bool:
    """Phi-4 and SmolLM2 name GPT-2's class too. But one has tokens like ".com", and the other no numbers."""
    text = " ".join(learnt)
    has_numbers = re.search("[0-9]{2}", text) is not None
    return not re.search("[.(_][a-z]", text) and (has_numbers or len(learnt) < _MANY_TOKENS)


def from_sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    model = _read_sentencepiece(path)
    training, cleaning, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    obstacles = {
        f"the rules of {config.tokenizer_class} aren't known": config.kind not in ("Llama", "Gemma", None),
        "it is not a BPE model": training.model_type != training.BPE,
        "it rewrites text before splitting it": (
            cleaning.precompiled_charsmap or cleaning.remove_extra_whitespaces
        ),
        "it marks spaces in its own way": training.treat_whitespace_as_suffix
        or not cleaning.escape_whitespaces,
        "it has pieces that are switched off": any(piece.type == kinds.UNUSED for piece in model.pieces),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            _refuse(path, obstacle)

    ids = {piece.piece: at for at, piece in enumerate(model.pieces)}
    merges, unknown = _merges(model, ids), training.unk_piece
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
    )
    backend.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for piece in model.pieces
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    _mark_spaces(backend, model, config)
    return backend


def _read_sentencepiece(path: Path) -> Any:
    try:
        # It demands a newer protobuf than the rest does, which must not stop models that don't need it.
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(path.read_bytes())
    except Exception as error:  # the disk, protobuf's version, or its parser
        _refuse(path, f"it can't be read as a SentencePiece model, or is a Git LFS pointer: {error}")
    if not model.pieces:
        _refuse(path, "it holds no SentencePiece vocabulary")
    return model


def _merges(model: Any, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, the best-scored piece first."""
    kinds = model.SentencePiece
    # A user's piece, such as one of Gemma's runs of spaces, comes before those, and is as long as can be.
    own = sorted((p for p in model.pieces if p.type == kinds.USER_DEFINED), key=lambda p: -len(p.piece))
    learnt = sorted((p for p in model.pieces if p.type == kinds.NORMAL), key=lambda p: -p.score)
    merges = []
    for text in (piece.piece for piece in own + learnt):
        halves = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
        pairs = [(left, right) for left, right in halves if left in ids and right in ids]
        merges += sorted(pairs, key=lambda pair: ids[pair[0]])
    return merges


def _mark_spaces(backend: Tokenizer, model: Any, config: TokenizerConfig) -> None:
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE_MARK)]
    decoding = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix and config.add_prefix_space is not False:
        decoding.append(decoders.Strip(" ", left=1))
        # `legacy` asks for a space after each added token too. Llama 2 and Phi-3 say false, and yet have it.
        if config.legacy is False and model.trainer_spec.model_prefix != _LLAMA2_VOCABULARY:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, "first", split=False)
        else:
            encoding.insert(0, normalizers.Prepend(SPACE_MARK))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)


def _refuse(path: Path, reason: str) -> NoReturn:
    raise TokenizerError(f"The tokenizer can't be rebuilt exactly from {path} ({reason}); {REMEDY}")
