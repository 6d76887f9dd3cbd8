import json
import logging

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from transformers import AutoTokenizer

from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError
from tests.router.older_tokenizers import (
    FORMS,
    without_tokenizer_json,
    write_json,
    write_merges,
    write_older,
    write_sentencepiece,
)
from tests.router.text.texts import texts
from tests.router.tiny_tokenizers import USER


def own_library(folder):
    """SentencePiece itself, run between the added tokens."""
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    user = model.piece_to_id(USER) or len(model)

    def encode(text):
        ids = [token for part in text.split(USER) for token in (user, *model.encode(part))]
        return [model.bos_id(), *ids[1:]]

    return encode, lambda ids: model.decode([token for token in ids if token < len(model)])


def converted(folder):
    judge = AutoTokenizer.from_pretrained(folder)
    start = [judge.bos_token_id] * (folder / "tokenizer.model").exists()
    backend = judge.backend_tokenizer
    return lambda text: start + backend.encode(text, add_special_tokens=False).ids, backend.decode


@pytest.fixture(scope="module", params=[*FORMS, "phi-2", "phi-3.5-mini"])
def rebuilt(request, tmp_path_factory):
    """Our tokenizer, and an independent way to encode and to decode."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in FORMS:
        write_older(folder, request.param)
        return Tokenizer.load(folder), *(own_library if request.param in ("llama", "gemma") else converted)(
            folder
        )
    source = request.getfixturevalue("corpus") / "tokenizers" / request.param
    published = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    ours = Tokenizer.load(without_tokenizer_json(source, folder))
    return ours, lambda text: published.encode(text).ids, published.decode


@settings(max_examples=150)
@given(text=texts)
def test_ids_are_the_judges_and_their_pieces_join_to_its_text(rebuilt, text):
    tokenizer, encode, decode = rebuilt
    ids = tokenizer.encode(text)
    assert ids == encode(text)
    detokenizer = Detokenizer(tokenizer, [])
    assert "".join([*map(detokenizer.add, ids), detokenizer.flush()]) == decode(ids)


def test_a_rebuild_is_announced(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        Tokenizer.load(write_older(tmp_path, "llama"))
    assert "rebuilt from tokenizer.model" in caplog.text


@pytest.mark.parametrize(
    ("write", "config", "before", "after"),
    [
        (write_sentencepiece, {}, ["<s>"], []),
        (write_sentencepiece, {"add_bos_token": False, "add_eos_token": True}, [], ["</s>"]),
        (write_merges, {}, [], []),
        (write_merges, {"add_bos_token": True}, ["<|endoftext|>"], []),
    ],
)
def test_the_config_says_what_goes_around_a_prompt(tmp_path, write, config, before, after):
    write(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    tokenizer = Tokenizer.load(tmp_path)
    bare = tokenizer.encode("the fox", framed=False)
    assert tokenizer.encode("the fox") == [*map(tokenizer.id_of, before), *bare, *map(tokenizer.id_of, after)]


@pytest.mark.parametrize(("write", "end"), [(write_sentencepiece, "</s>"), (write_merges, "<|endoftext|>")])
def test_a_vocabulary_with_no_config_has_its_end_token(tmp_path, write, end):
    write(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.end_ids == {tokenizer.id_of(end)} == set(tokenizer.encode(end, framed=False))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "unigram"}, "not a BPE model"),
        ({"normalization_rule_name": "nmt_nfkc"}, "rewrites text"),
        ({"remove_extra_whitespaces": True}, "rewrites text"),
        ({"treat_whitespace_as_suffix": True}, "marks spaces"),
    ],
)
def test_other_sentencepiece_models_are_refused(tmp_path, changes, reason):
    write_sentencepiece(tmp_path, **changes)
    with pytest.raises(TokenizerError, match=f"{reason}.*copy tokenizer.json"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("form", "name", "content", "reason"),
    [
        ("llama", "tokenizer.model", "version https://git-lfs", "Git LFS pointer"),
        ("llama", "tokenizer.model", "IQ== 0\nIg== 1\n", "no SentencePiece vocabulary"),  # as Llama 3's
        ("llama", "tokenizer_config.json", '{"tokenizer_class": "OwnTokenizer"}', "rules of OwnTokenizer"),
        ("gpt2", "tokenizer_config.json", '{"tokenizer_class": "OwnTokenizer"}', "rules of OwnTokenizer"),
        ("gpt2", "merges.txt", "no such\n", "doesn't fit merges.txt"),
        ("codegen", "added_tokens.json", "{}", "runs of spaces"),
        ("qwen2", "tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}', "other rules"),  # as Phi-4
        ("qwen2", "special_tokens_map.json", '{"add_bos_token": true}', "need a bos_token"),
    ],
)
def test_what_cant_be_rebuilt_is_refused(tmp_path, form, name, content, reason):
    (write_older(tmp_path, form) / name).write_text(content)
    with pytest.raises(TokenizerError, match=f"{reason}.*copy tokenizer.json"):
        Tokenizer.load(tmp_path)


def test_a_large_vocabulary_without_numbers_is_refused(tmp_path):
    """As SmolLM2's, which cuts digits apart before GPT-2's rules apply."""
    write_merges(tmp_path)
    letters = [token for token in json.loads((tmp_path / "vocab.json").read_text()) if len(token) == 1]
    letters = [letter for letter in letters if letter.isalpha()]
    pairs = [(left, right) for left in letters for right in letters][:10_000]
    write_json(tmp_path / "vocab.json", {t: at for at, t in enumerate(letters + list(map("".join, pairs)))})
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, pairs)))
    with pytest.raises(TokenizerError, match="other rules"):
        Tokenizer.load(tmp_path)
