import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError
from tests.support.older_tokenizers import write_json
from tests.support.tiny_tokenizers import END, USER, write_tokenizer


def test_truncation_and_padding_in_the_file_are_switched_off(tmp_path):
    backend = write_tokenizer(tmp_path)
    texts = ["hello", "the quick brown fox jumps"]
    expected = [backend.encode(text).ids for text in texts]
    backend.enable_truncation(3)
    backend.enable_padding(length=3)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert [Tokenizer.load(tmp_path).encode(text) for text in texts] == expected


def test_the_files_own_start_token_is_added(tmp_path):
    backend = write_tokenizer(tmp_path)
    start = backend.token_to_id(USER)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{USER} $A", special_tokens=[(USER, start)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.load(tmp_path).encode("hello")[0] == start


@pytest.mark.parametrize(
    ("listed", "expected"), [(7, {7}), (7.0, {7}), ([7, 8.0, "9"], {7, 8, 9}), (None, set())]
)
@pytest.mark.parametrize("eos_token", [END, {"content": END}])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_eos_token_ids_come_from_both_configs(tmp_path, listed, expected, eos_token, name):
    backend = write_tokenizer(tmp_path, "metaspace")
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / name).write_text(json.dumps({"eos_token": eos_token}), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    assert Tokenizer.load(tmp_path).eos_token_ids == expected | {backend.token_to_id(END)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json, .* copy tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("tokenizer.json", "{}", "can't be read as a tokenizer"),
        (
            "tokenizer_config.json",
            '{"added_tokens_decoder": {"9": {}}}',
            "bad 'added_tokens_decoder.9.content'",
        ),
        ("added_tokens.json", '{"<new>": 0}', "contradicts the vocabulary"),
        ("added_tokens.json", '{"<|end|>": 900}', "contradicts the vocabulary"),
        ("generation_config.json", "{", "can't be read as JSON"),
        ("generation_config.json", "[]", "JSON object"),
        ("generation_config.json", '{"eos_token_id": 2.5}', "make it a token id"),
        ("generation_config.json", '{"eos_token_id": [true]}', "make it a token id"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "make it a token id"),
        ("tokenizer_config.json", '{"chat_template": [{"name": "a"}]}', "bad 'chat_template.0.template'"),
        ("tokenizer_config.json", '{"eos_token": 2}', "make it one token's text"),
        ("tokenizer_config.json", '{"eos_token": "</s>"}', "which its vocabulary lacks"),
    ],
)
def test_broken_files_are_explained(tmp_path, name, content, message):
    write_tokenizer(tmp_path, "metaspace")
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(TokenizerError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("gap", [0, 7])
def test_added_tokens_get_their_ids_whichever_file_lists_them(tmp_path, kind, gap):
    backend = write_tokenizer(tmp_path, kind)
    first = backend.get_vocab_size() + gap
    described = {first: {"content": "<a>", "special": True, "rstrip": True}}
    write_json(tmp_path / "tokenizer_config.json", {"added_tokens_decoder": described})
    write_json(tmp_path / "added_tokens.json", {"<a>": first, "<b>": first + 1})
    tokenizer, the = Tokenizer.load(tmp_path), backend.encode(f"the{END}").ids
    assert tokenizer.encode(f"<a>\n the{END}<b>") == [first, *the, first + 1]
    assert [tokenizer.bytes_of(at) for at in (first, first + 1, first + 2)] == [b"", b"<b>", b""]


def test_two_tokens_with_one_id_are_refused(tmp_path):
    write_json(tmp_path / "added_tokens.json", {"<new>": write_tokenizer(tmp_path).token_to_id(END)})
    with pytest.raises(TokenizerError, match="to both '<new>' and"):
        Tokenizer.load(tmp_path)


def test_the_token_that_ends_the_templates_turns_ends_an_answer(tmp_path):
    turn_end = write_tokenizer(tmp_path).get_vocab_size()
    write_json(tmp_path / "added_tokens.json", {"<end_of_turn>": turn_end})
    listed = Tokenizer.load(tmp_path).eos_token_ids
    assert turn_end not in listed
    assert Tokenizer.load(tmp_path, chat_template="<end_of_turn><|im_end|>").eos_token_ids == listed | {
        turn_end
    }


def test_another_config_replaces_the_folders(tmp_path):
    backend = write_tokenizer(tmp_path)
    other = tmp_path / "other.json"
    with pytest.raises(TokenizerError, match="check --tokenizer-config-path"):
        Tokenizer.load(tmp_path, other)
    other.write_text(json.dumps({"eos_token": USER}))
    assert Tokenizer.load(tmp_path, other).eos_token_ids == {backend.token_to_id(USER)}


def test_an_unknown_decoder_is_refused(tmp_path):
    backend = write_tokenizer(tmp_path)
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(TokenizerError, match="neither byte-level nor SentencePiece"):
        Tokenizer.load(tmp_path)


def test_labels(tmp_path):
    backend = write_tokenizer(tmp_path, "sentencepiece")
    ids = [*map(backend.token_to_id, ["▁the", "<0xE2>", "<0x0A>", END]), 99_999]
    assert list(map(Tokenizer.load(tmp_path).label, ids)) == [" the", r"bytes:\xe2", "\n", END, ""]


def test_phi3_ids_and_end_tokens(corpus):
    tokenizer = Tokenizer.load(corpus / "tokenizers" / "phi-3.5-mini")
    assert tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n") == [32010, 6324, 32007, 32001]
    assert tokenizer.eos_token_ids == {32000, 32001, 32007}


def test_ids_may_be_written_as_floats(tmp_path):
    backend = write_tokenizer(tmp_path)
    document, size = json.loads(backend.to_str()), backend.get_vocab_size()
    for token in document["added_tokens"]:
        token["id"] = float(token["id"])
    write_json(tmp_path / "tokenizer.json", document)
    write_json(tmp_path / "added_tokens.json", {"<a>": float(size)})
    assert Tokenizer.load(tmp_path).encode(f"{END}<a>") == [backend.token_to_id(END), size]


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_those_that_transformers_picks(tmp_path, as_files):
    turn_end = write_tokenizer(tmp_path).get_vocab_size()
    saved = AutoTokenizer.from_pretrained(tmp_path)
    saved.add_tokens(["<|im_end|>"])
    saved.chat_template = {"rag": "documents", "tool_use": "tools<|im_end|>", "default": "plain"}
    saved.save_pretrained(tmp_path, save_jinja_files=as_files)
    judge, ours = AutoTokenizer.from_pretrained(tmp_path), Tokenizer.load(tmp_path)
    assert ours.chat_template.source == judge.get_chat_template() == "plain"
    assert ours.tool_template.source == judge.get_chat_template(tools=[{}]) == "tools<|im_end|>"
    assert turn_end in ours.eos_token_ids
    assert Tokenizer.load(tmp_path, chat_template="flag").tool_template.source == "flag"
