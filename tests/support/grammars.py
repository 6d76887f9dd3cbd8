"""Walks compiled grammars with a tiny tokenizer."""

from contextlib import ExitStack

from lorikeet_router.structured.grammars.compiler import Compiler
from lorikeet_router.text.detokenizer import Detokenizer
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.tiny_tokenizers import write_tokenizer

SIZE = 1003  # more than the tokenizer has, and no whole number of bytes
SPARE_END = 999


def ids_in(mask):
    bits = int.from_bytes(mask, "little")
    return {at for at in range(8 * len(mask)) if bits >> at & 1}


def load(folder, kind):
    write_tokenizer(folder, kind)
    return Tokenizer.load(folder)


class Rig:
    def __init__(self, tokenizer, **options):
        self.tokenizer = tokenizer
        self.ends = tokenizer.eos_token_ids | {SPARE_END}
        self.compiler = Compiler(**options)
        self.held = ExitStack()

    def constrain(self, grammar, tokenizer=None, opens_text=True):
        tokenizer = tokenizer or self.tokenizer
        return self.compiler.constrain(grammar, tokenizer, SIZE, self.ends, opens_text, self.held)

    async def accepts(self, grammar, text):
        constraint, taken = await self.constrain(grammar), []
        for token in [*self.tokenizer.encode(text), SPARE_END]:
            if token not in ids_in((await constraint.masks(taken))[0]):
                return False
            taken = [token]
        return True

    async def draw(self, grammar, rng):
        constraint, taken, text = await self.constrain(grammar), [], ""
        detokenizer = Detokenizer(self.tokenizer, ())
        while (token := rng.choice(sorted(ids_in((await constraint.masks(taken))[0])))) not in self.ends:
            taken, text = [token], text + detokenizer.add(token)
        return text + detokenizer.flush()
