import logging
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from transformers import AutoTokenizer

from lorikeet_router.text.comparison import compare
from lorikeet_router.text.config import TokenizerConfig
from lorikeet_router.text.convert import convert
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError
from tests.support.older_tokenizers import (
    FORMS,
    without_tokenizer_json,
    write_json,
    write_merges,
    write_older,
    write_sentencepiece,
)
from tests.support.texts import texts
from tests.support.tiny_tokenizers import USER


def load_in_process(folder):
    """Load a tokenizer without the helper process, which takes seconds to import transformers."""

    def call(function, paths, config, timeout):
        return convert(list(map(Path, paths)), TokenizerConfig.model_validate_json(config))

    with mock.patch("lorikeet_router.text.backend.call_blocking", call):
        return Tokenizer.load(folder)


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
def loaded(request, tmp_path_factory):
    """Our tokenizer, and an independent way to encode and to decode."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in FORMS:
        write_older(folder, request.param)
        judge = own_library if request.param in ("llama", "gemma") else converted
        return load_in_process(folder), *judge(folder)
    source = request.getfixturevalue("corpus") / "tokenizers" / request.param
    published = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    ours = Tokenizer.load(without_tokenizer_json(source, folder))
    return ours, lambda text: published.encode(text).ids, published.decode


@settings(max_examples=150)
@given(text=texts)
def test_ids_are_the_judges_and_their_pieces_join_to_its_text(loaded, text):
    tokenizer, encode, decode = loaded
    ids = tokenizer.encode(text)
    assert ids == encode(text)
    detokenizer = Detokenizer(tokenizer, [])
    assert "".join([*map(detokenizer.add, ids), detokenizer.flush()]) == decode(ids)


@pytest.mark.parametrize(
    ("write", "config", "tokens"),
    [
        (write_sentencepiece, {}, ["<s>", "▁the"]),
        (
            write_sentencepiece,
            {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}
            | {"add_bos_token": False, "add_eos_token": True},
            ["t", "he", "</s>"],
        ),
        (write_merges, {"add_bos_token": True}, ["<|endoftext|>", "the"]),
    ],
)
def test_the_config_says_what_goes_around_a_prompt(tmp_path, caplog, write, config, tokens):
    write(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    with caplog.at_level(logging.INFO):
        tokenizer = load_in_process(tmp_path)
    assert "transformers converted" in caplog.text
    assert list(map(tokenizer.piece_of, tokenizer.encode("the"))) == tokens
    end = "</s>" if write is write_sentencepiece else "<|endoftext|>"
    assert (
        tokenizer.eos_token_ids
        == {tokenizer.id_of(end)}
        == set(tokenizer.encode(end, add_special_tokens=False))
    )


@pytest.mark.parametrize(
    ("form", "name", "content", "reason"),
    [
        ("llama", "tokenizer.model", "version https://git-lfs", "can't convert .*tokenizer.model"),
        ("qwen2", "special_tokens_map.json", '{"add_bos_token": true}', "need a bos_token"),
    ],
)
def test_what_cant_be_converted_is_refused(tmp_path, form, name, content, reason):
    (write_older(tmp_path, form) / name).write_text(content)
    with pytest.raises(TokenizerError, match=f"{reason}.*copy tokenizer.json"):
        Tokenizer.load(tmp_path)


def test_the_models_type_gives_the_rules_if_no_class_is_named(tmp_path):
    judge = AutoTokenizer.from_pretrained(write_older(tmp_path, "qwen2"))
    (tmp_path / "tokenizer_config.json").unlink()
    text = "(x 2024 e\u0301"
    assert load_in_process(tmp_path).encode(text) != judge.encode(text)
    write_json(tmp_path / "config.json", {"model_type": "qwen2"})
    assert Tokenizer.load(tmp_path).encode(text) == judge.encode(text)


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ({}, {"model_type": "gpt2"}),
        ({}, {"model_type": "phi"}),
        ({}, {"model_type": "qwen3"}),
        ({}, {"model_type": "gpt2", "tokenizer_class": "Qwen2Tokenizer"}),
        ({"tokenizer_class": "GPT2Tokenizer"}, {"model_type": "qwen2"}),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {"model_type": "llama"}),
        ({"tokenizer_class": "CodeGenTokenizer"}, {"model_type": "phi"}),
    ],
)
def test_a_bare_vocabulary_is_split_as_autotokenizer_splits_it(tmp_path, config, model):
    write_merges(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    write_json(tmp_path / "config.json", model)
    text = "the (x 2024 e\u0301  hello's\n\n"
    judge = AutoTokenizer.from_pretrained(tmp_path)
    assert load_in_process(tmp_path).encode(text, False) == judge.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "PreTrainedTokenizerFast"}])
def test_a_bare_vocabulary_that_autotokenizer_refuses_is_refused(tmp_path, config):
    write_merges(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", config)
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    for load in (AutoTokenizer.from_pretrained, load_in_process):
        with pytest.raises(ValueError, match="Couldn't instantiate"):
            load(tmp_path)


def test_a_checkpoints_code_is_never_run(tmp_path):
    write_older(tmp_path, "llama")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    write_json(tmp_path / "tokenizer_config.json", config)
    with pytest.raises(TokenizerError, match="doesn't know the rules of OwnTokenizer"):
        Tokenizer.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_adapter_with_the_published_file_fits_a_converted_base(corpus, tmp_path):
    adapter = corpus / "tokenizers" / "phi-3.5-mini"
    base = load_in_process(without_tokenizer_json(adapter, tmp_path))
    own = base.changed(compare(adapter, 32064, tmp_path, None, base.origin.converted.decode()))
    text = " <|user|>\n  Hi</s> there<|end|>"
    assert own.encode(text) == Tokenizer.load(adapter).encode(text)
