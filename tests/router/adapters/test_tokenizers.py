"""An adapter's own tokenizer. The judge is the library, with the whole of the adapter's tokenizer.json."""

import asyncio
import json
import shutil

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from lorikeet_router.adapters.tokenizers import Tokenizers
from lorikeet_router.errors import AdapterError
from lorikeet_router.text.comparison import compare
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError
from tests.router.tiny_tokenizers import END, KINDS, USER, write_tokenizer

TEXT = f"the <tool> he{USER}<call>hello <call> 世界<tool>the 123{END}"


class Pair:
    """A base, and the tokenizer that a trainer is about to change and save."""

    def __init__(self, root, kind="byte-level"):
        self.backend = write_tokenizer(root / "base", kind)
        self.base = Tokenizer.load(root / "base")
        self.size = self.backend.get_vocab_size()
        self.folder = root / "adapter"
        self.folder.mkdir()

    def save(self, **files):
        self.backend.save(str(self.folder / "tokenizer.json"))
        self.write(**files)

    def write(self, **files):
        for name, content in files.items():
            (self.folder / f"{name}.json").write_text(json.dumps(content))

    def read(self, added=8):
        return self.base.changed(compare(self.folder, self.size + added, self.base.origin.folder, None))


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_are_encoded_and_spelt_as_the_library_does(tmp_path, kind):
    pair = Pair(tmp_path, kind)
    before = pair.base.encode(TEXT)
    pair.backend.add_tokens(["<tool>"])
    pair.backend.add_special_tokens([AddedToken("<call>", rstrip=True)])
    pair.save()
    own, tool, call = pair.read(), pair.size, pair.size + 1
    assert own.encode(TEXT) == pair.backend.encode(TEXT).ids
    assert {tool, call} <= set(own.encode(TEXT))
    assert (own.bytes_of(tool), own.bytes_of(call), own.label(call)) == (b"<tool>", b"", "<call>")
    assert (pair.base.encode(TEXT), pair.base.label(tool)) == (before, "")


def test_tokens_that_only_the_older_files_list(pair):
    pair.write(added_tokens={"<stop>": pair.size}, special_tokens_map={"eos_token": "<stop>"})
    own = pair.read()
    assert (own.encode("<stop>"), own.is_special(pair.size)) == ([pair.size], True)
    assert own.end_ids == pair.base.end_ids | {pair.size}


def test_a_copy_that_training_has_touched_is_the_base_itself(pair):
    end = pair.base.id_of(END)
    pair.backend.enable_truncation(4)
    pair.backend.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, end)])
    pair.save(tokenizer_config={"eos_token": END}, generation_config={"eos_token_id": end})
    assert pair.read() is pair.base


def test_its_own_start_token_and_plain_steps_are_used(pair):
    start = [(USER, pair.base.id_of(USER))]
    pair.backend.post_processor = processors.TemplateProcessing(f"{USER} $A", special_tokens=start)
    pair.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    pair.save()
    assert pair.read().encode(TEXT) == pair.backend.encode(TEXT).ids != pair.base.encode(TEXT)


def test_the_operators_template_gives_way_only_to_one_that_is_the_adapters_own(pair):
    for folder in (pair.base.origin.folder, pair.folder):
        (folder / "chat_template.jinja").write_text("{{ 'published' }}")
    pair.base = Tokenizer.load(pair.base.origin.folder, chat_template="{{ 'operator' }}")
    assert "operator" in pair.read().chat_template.source
    (pair.folder / "chat_template.jinja").write_text("{{ 'own' }}")
    assert "own" in pair.read().chat_template.source


def test_a_token_without_a_row_is_refused_unless_it_only_pads(pair):
    pair.backend.add_special_tokens(["[PAD]"])
    pair.save(tokenizer_config={"pad_token": "[PAD]"})
    assert pair.read(added=0).encode("[PAD]") == pair.base.encode("[PAD]")
    for config in ({}, {"pad_token": "[PAD]", "eos_token": "[PAD]"}):
        pair.write(tokenizer_config=config)
        with pytest.raises(TokenizerError, match=r"adds '\[PAD\]'.*save_embedding_layers=True"):
            pair.read(added=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pair: pair.write(added_tokens={"<tool>": 5}), "gives '<tool>' the id 5, and the base's"),
        (lambda pair: pair.write(added_tokens={END: pair.size}), "the base's gives it the id"),
        (lambda pair: pair.write(added_tokens={"<tool>": pair.size + 3}), "doesn't follow on"),
        (lambda pair: pair.write(added_tokens={"<tool>": -1}), "the id -1"),
        (lambda pair: pair.write(added_tokens=[1]), "doesn't hold a JSON object"),
        (lambda pair: pair.write(tokenizer_config={"eos_token": "<no>"}), "end token '<no>'"),
        (lambda pair: write_tokenizer(pair.folder, "metaspace"), "another vocabulary"),
    ],
)
def test_contradictions_are_refused(pair, change, reason):
    change(pair)
    with pytest.raises(TokenizerError, match=reason):
        pair.read()


def test_a_strangers_regular_expression_is_refused(pair):
    pair.backend.normalizer = normalizers.Replace(Regex("(a+)+$"), "")
    pair.save()
    with pytest.raises(TokenizerError, match=r"`normalizer` .* other rules"):
        pair.read()


def test_equal_files_are_compared_once_and_refusals_hide_the_path(pair, tmp_path):
    async def read_all(*folders):
        tokenizers = Tokenizers(pair.base)
        return [await tokenizers.get(await tokenizers.files_in(folder, 1000)) for folder in folders]

    pair.write(added_tokens={"<tool>": pair.size})
    twin = shutil.copytree(pair.folder, tmp_path / "twin")
    first, second, copy = asyncio.run(read_all(pair.folder, twin, pair.base.origin.folder))
    assert first is second is not copy is pair.base
    (twin / "tokenizer.json").write_text("{")
    with pytest.raises(AdapterError, match=r"^tokenizer\.json can't be read as JSON"):
        asyncio.run(read_all(twin))


def test_a_blend_gets_the_first_tokenizer_that_differs_if_that_has_all_tokens(pair):
    pair.write(chat_template={"chat_template": "{{ 'own' }}"})
    templated = pair.read()
    pair.write(added_tokens={"<tool>": pair.size})
    grown, tokenizers = pair.read(), Tokenizers(pair.base)
    assert tokenizers.of_blend([pair.base, grown, templated]) is grown
    with pytest.raises(AdapterError, match=r"adds the token '<tool>'.*name it first"):
        tokenizers.of_blend([templated, grown])
