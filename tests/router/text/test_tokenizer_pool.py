"""Tokenizing in windows. The judge is one call of the library on the whole text."""

import asyncio
import random
import threading
import tracemalloc

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors, trainers

from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.text.tokenizer_pool import TokenizerPool
from lorikeet_router.text.windows import WINDOW
from lorikeet_router.utils.fair_share import current_tenant
from tests.support.tiny_tokenizers import END, KINDS, USER, write_tokenizer

_WORDS = ["the", " fox", "  ", "\n", "1234567", "世界", "🦜", "e\u0301", "hello", "'s", ".", END, USER]
_LENGTH = 2 * WINDOW + 777


def drawn(parts, length=_LENGTH):
    return "".join(random.Random(0).choices(parts, k=length))[:length]


TEXTS = {
    "words": drawn(_WORDS),
    "digits": "x" + drawn("0123456789"),
    "one word": drawn("thel"),
    "one letter": "x" + "l" * _LENGTH,
    "spaces": "the" + " " * _LENGTH + "the",
    "blanks": drawn(" \n\t"),
    "a far line break": "the\n" + " " * _LENGTH + "\nthe",
    "emoji": "🦜" * (WINDOW + 99),
    "special tokens": USER * 4000,
    "blanks that a token swallows": f"the{' ' * 20_000}<left>the<right>{' ' * 20_000}the{END}",
    "huge swallowed runs": "<right>{0}the <right>{1}x{0}<left>".format(" " * 140_000, "\n" * 140_000),
    "a token on the cut": "the " * (WINDOW // 4 - 1) + f"a{USER} the" * 999,
}


def grouping_digits():
    """A tokenizer that groups digits in threes and blanks up to a line break, as Llama 3's does."""
    backend = tokenizers.Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([drawn("0123456789", 900), *["the\n        \n" + "l" * 16] * 50], trainer)
    backend.add_special_tokens([END, USER])
    return backend


@pytest.fixture(scope="module", params=[*KINDS, "grouping", "phi-2", "phi-3.5-mini"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param.startswith("phi"):
        path = request.getfixturevalue("corpus") / "tokenizers" / request.param / "tokenizer.json"
        backend = tokenizers.Tokenizer.from_file(str(path))
    else:
        backend = grouping_digits() if request.param == "grouping" else write_tokenizer(folder, request.param)
        ends = [(name, backend.token_to_id(name)) for name in (USER, END)]
        framing = processors.TemplateProcessing(f"{USER} $A {END}", special_tokens=ends)
        backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), framing])
    backend.add_special_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder), backend


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    return Tokenizer.load(tmp_path)


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_and_offsets_of_the_whole_text(pair, name):
    tokenizer, backend = pair
    whole = backend.encode(TEXTS[name])
    spans = asyncio.run(TokenizerPool().spans(tokenizer, TEXTS[name], True, None))
    assert [(at, offsets) for at, _, offsets in spans] == list(zip(whole.ids, whole.offsets, strict=True))


@pytest.mark.parametrize("length", [0, 500, 5000, _LENGTH])
@pytest.mark.parametrize("last", [None, 3, 12_000, 10**6])
def test_only_the_last_tokens_are_kept(tokenizer, length, last):
    text = TEXTS["words"][:length]
    expected = tokenizer.encode(text)[-(last or 0) :]
    assert asyncio.run(TokenizerPool().encode(tokenizer, text, True, None, last)) == expected
    assert [span[0] for span in asyncio.run(TokenizerPool().spans(tokenizer, text, True, last))] == expected


def spy_on(tokenizer, before):
    encode = tokenizer.encode_with_offsets
    tokenizer.encode_with_offsets = lambda text, add_special_tokens: (
        before(text),
        encode(text, add_special_tokens),
    )[1]


def test_the_library_sees_only_windows_and_unread_tokens_are_compact(tokenizer):
    lengths, text = [], drawn("0123456789", 8 * WINDOW)
    spy_on(tokenizer, lambda window: lengths.append(len(window)))
    tracemalloc.start()
    spans = asyncio.run(TokenizerPool().spans(tokenizer, text, True, None))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(lengths) < 1.1 * WINDOW and held < 4 * len(text)
    assert sum(1 for _ in spans) == len(text)


def test_huge_prompts_hold_up_nobody_else_and_stop_when_cancelled(tokenizer):
    held, go_on = [], threading.Event()
    spy_on(tokenizer, lambda window: window.startswith("7") and (held.append(window), go_on.wait(60)))

    async def main():
        lanes = TokenizerPool()
        current_tenant.set("greedy")
        huge = [asyncio.create_task(lanes.encode(tokenizer, "7" * 10**6, True, None)) for _ in range(3)]
        await asyncio.sleep(0)
        assert await lanes.encode(tokenizer, "the " * 500, True, None)
        current_tenant.set("other")
        assert await lanes.encode(tokenizer, "the " * WINDOW, True, None)
        assert len(held) == 1
        for task in huge:
            task.cancel()
        await asyncio.wait(huge)
        go_on.set()
        await asyncio.to_thread(lanes._threads.shutdown)
        assert sum(map(len, held)) < 2 * WINDOW

    asyncio.run(main())
