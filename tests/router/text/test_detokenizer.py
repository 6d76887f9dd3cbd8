import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.texts import texts
from tests.support.tiny_tokenizers import KINDS, write_tokenizer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
REAL = ["phi-2", "phi-3.5-mini", "phi-3-mini-4k-unsloth-adapter"]
REAL += ["phi-3-mini-128k-spring-2024", "phi-3-mini-128k-july-2024"]


@pytest.fixture(scope="module", params=[*KINDS, *REAL])
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's reading of the same file."""
    if request.param in KINDS:
        folder = tmp_path_factory.mktemp("model")
        write_tokenizer(folder, request.param)
    else:
        folder = request.getfixturevalue("corpus") / "tokenizers" / request.param
    return Tokenizer.load(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def pieces(tokenizer, prompt, ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


@seeded
@given(prompt=texts, answer=texts)
def test_pieces_continue_the_prompt_as_the_tokenizer_would(pair, prompt, answer):
    tokenizer, reference = pair
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(answer)
    joined = "".join(pieces(tokenizer, prompt_ids, ids))
    assert reference.decode(prompt_ids) + joined == reference.decode(prompt_ids + ids)


@seeded
@given(data=st.data())
def test_any_ids_decode_as_the_tokenizer_would(pair, data):
    tokenizer, reference = pair
    size = reference.get_vocab_size()
    edges = st.integers(0, 260) | st.integers(size - 12, size + 5)  # bytes, added tokens, spare rows
    ids = data.draw(st.lists(edges | st.integers(0, size), max_size=12))
    joined, expected = "".join(pieces(tokenizer, [], ids)), reference.decode(ids)
    if tokenizer.marks_each_bad_byte and "\ufffd" in expected:
        # The tokenizer blanks good bytes next to a bad one too. All that it kept, we must keep, in order.
        ours = iter(joined)
        assert all(character in ours for character in expected.replace("\ufffd", ""))
        assert "\ufffd" in joined
    else:
        assert joined == expected


def test_every_token_has_the_tokenizers_text(pair):
    tokenizer, reference = pair
    lead = tokenizer.encode("the")
    ids = range(reference.get_vocab_size() + 3)
    expected = reference.decode_batch([[*lead, token_id] for token_id in ids])
    assert ["the" + "".join(pieces(tokenizer, lead, [token_id])) for token_id in ids] == expected


@pytest.fixture
def sentencepiece(tmp_path):
    write_tokenizer(tmp_path, "sentencepiece")
    return Tokenizer.load(tmp_path)


def byte_ids(tokenizer, raw):
    return [tokenizer.id_of(f"<0x{byte:02X}>") for byte in raw]


def test_a_character_is_sent_with_its_last_byte(sentencepiece):
    ids = byte_ids(sentencepiece, "\n🦜".encode())
    assert pieces(sentencepiece, [], ids) == ["\n", "", "", "", "🦜", ""]


def test_a_cut_character_is_marked_and_spares_its_neighbours(sentencepiece):
    ids = byte_ids(sentencepiece, "\n🦜".encode()[:-1])
    assert pieces(sentencepiece, [], ids) == ["\n", "", "", "", "\ufffd" * 3]


def test_bad_bytes_are_not_held_back(sentencepiece):
    assert pieces(sentencepiece, [], byte_ids(sentencepiece, b"\x80" * 9)) == ["\ufffd"] * 9 + [""]
