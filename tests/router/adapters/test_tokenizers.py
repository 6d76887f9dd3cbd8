"""An adapter's own tokenizer. The judge is the library, with the whole of the adapter's tokenizer.json."""

import asyncio
import json
import re
import shutil
import subprocess
import sys

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from lorikeet_router.adapters import tokenizers as module
from lorikeet_router.adapters.tokenizers import Tokenizers
from lorikeet_router.errors import AdapterError
from lorikeet_router.text.comparison import compare
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.tiny_tokenizers import END, KINDS, USER, write_tokenizer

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
    assert own.eos_token_ids == pair.base.eos_token_ids | {pair.size}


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


def rename(source, folder, names, **config):
    """Write a tokenizer as Unsloth's chat set-up does: the names change throughout tokenizer.json."""
    pattern = re.compile("|".join(map(re.escape, names)))
    text = pattern.sub(lambda match: names[match[0]], (source / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(text)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("in_vocabulary", [False, True])
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize(
    "names",
    [
        {END: "<|im_end|>"},
        {END: USER, USER: END},
        {END: "<|im_end|>", USER: "<|im_start|>"},
        {USER: "<think>"},
    ],
)
def test_renamed_and_swapped_tokens_are_read_as_transformers_does(tmp_path, in_vocabulary, kind, names):
    pair = Pair(tmp_path, kind)
    folder, end = pair.base.origin.folder, pair.base.id_of(END)
    pair.backend.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, end)])
    document = json.loads(pair.backend.to_str())
    if in_vocabulary:  # as `</s>` and `<eos>` are
        document["model"]["vocab"] |= {token["content"]: token["id"] for token in document["added_tokens"]}
    (folder / "tokenizer.json").write_text(json.dumps(document))
    pair.base = Tokenizer.load(folder)
    text = f"the{END} he{USER}<|im_start|>hello<|im_end|>\n<think>    the"
    before = pair.base.encode(text)

    judge = rename(folder, pair.folder, names, eos_token=names.get(END, END), pad_token="<pad>")
    own, ids = pair.read(), judge.encode(f"{text}<pad>")
    assert own.encode(f"{text}<pad>") == own.encode_with_offsets(f"{text}<pad>", True)[0] == ids
    assert own.encode(text) != before == pair.base.encode(text)
    assert list(map(own.piece_of, ids)) == judge.convert_ids_to_tokens(ids)
    assert "".join(map(Detokenizer(own, []).add, ids)) == judge.decode(ids, skip_special_tokens=True)
    assert own.eos_token_ids == {judge.eos_token_id} and own.label(end) == judge.eos_token
    for name in (*names, *names.values()):
        assert own.id_of(name) == judge.get_vocab().get(name)


@pytest.mark.parametrize(("model", "rows"), [("phi-3-mini-4k-unsloth-adapter", 32064), ("phi-2", 50295)])
def test_chatml_on_published_tokenizers(corpus, tmp_path, model, rows):
    """Phi-2's start token was its end token, so transformers adds the old name again, without a row."""
    source = corpus / "tokenizers" / model
    config = {"eos_token": "<|im_end|>", "chat_template": "{{ eos_token }}<|im_end|>"}
    config["bos_token"] = "<|endoftext|>" if model == "phi-2" else "<s>"
    judge = rename(source, tmp_path, {"<|endoftext|>": "<|im_end|>"}, **config)
    base = Tokenizer.load(source)
    own = base.changed(compare(tmp_path, rows, source, None))
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert own.encode(text) == judge.encode(text)
    assert base.id_of("<|endoftext|>") == judge.eos_token_id in set(own.encode(text)) & own.eos_token_ids
    assert own.chat_template.tokens["eos_token"] == "<|im_end|>"


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"default": "plain"}, ("plain", "tools")),
        ({"default": "own"}, ("own", "own")),
        ({"default": "own", "tool_use": "tools"}, ("own", "tools")),
        ({"default": "plain", "tool_use": "own"}, ("plain", "own")),
    ],
)
def test_the_bases_tool_template_goes_only_with_its_default(pair, own, expected):
    folder = pair.base.origin.folder
    named = {"default": "plain", "tool_use": "tools"}
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": named}))
    pair.base = Tokenizer.load(folder)
    pair.write(tokenizer_config={"chat_template": [{"name": k, "template": v} for k, v in own.items()]})
    tokenizer = pair.read()
    assert (tokenizer.chat_template.source, tokenizer.tool_template.source) == expected


def test_a_tenant_evicts_only_its_own_and_a_rebuild_needs_no_disk(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_TOKENIZERS_BYTES", 50_000)

    async def main():
        tokenizers, found = Tokenizers(pair.base), []
        for at, (tenant, template) in enumerate([("small", "s"), ("big", "a" * 6000), ("big", "b" * 6000)]):
            current_tenant.set(tenant)
            (folder := tmp_path / str(at)).mkdir()
            (folder / "chat_template.jinja").write_text(template)
            files = await tokenizers.files_in(folder, 1000)
            found.append((files, await tokenizers.get(files)))
            shutil.rmtree(folder)
        (small_files, small), (evicted_files, evicted), _ = found
        assert await tokenizers.get(small_files) is small
        rebuilt = await tokenizers.get(evicted_files)
        assert rebuilt is not evicted and rebuilt.chat_template.source == "a" * 6000

    asyncio.run(main())


def test_a_slow_comparison_holds_up_no_other_tenant_and_ends_with_its_request(pair, tmp_path, monkeypatch):
    stuck, popen = [], subprocess.Popen

    def start(command, **options):
        if current_tenant.get() != "slow":
            return popen(command, **options)
        stuck.append(popen([sys.executable, "-c", "import time; time.sleep(600)"], **options))
        return stuck[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(module, "_LINGER_SECONDS", 0)
    pair.write(added_tokens={"<tool>": pair.size})

    async def main():
        tokenizers = Tokenizers(pair.base)
        files, *others = [await tokenizers.files_in(pair.folder, 1000 + at) for at in range(4)]
        current_tenant.set("slow")
        slow = [asyncio.create_task(tokenizers.get(one)) for one in others]
        current_tenant.set("other")
        assert (await tokenizers.get(files)).id_of("<tool>") == pair.size
        for task in slow:
            task.cancel()
        assert [await asyncio.to_thread(one.wait, 60) for one in list(stuck)] == [-9]

    asyncio.run(main())
