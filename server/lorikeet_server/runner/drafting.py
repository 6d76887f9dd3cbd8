"""Self-drafting: a 4-bit copy of the model guesses a sequence's next tokens, under the sequence's adapter.

The copy reads the model's own KV cache and recurrent state. What it adds to the cache is overwritten by the
step that verifies the drafts, and its state goes to a spare slot, so it can't change an answer.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from lorikeet_kernels.interface import Backend, Chunk, CompiledForward
from lorikeet_server.runner.sampling import Sampler, within_vocabularies

# A draft of probability p is taken to be right with a chance of p to this power. A sampled one is less safe,
# since rounding moves the point at which the same draw falls.
_GREEDY_POWER, _SAMPLED_POWER = 0.1, 0.3
_LEAST_CHANCE = 0.6  # that all drafts so far are right; below it, one more gains less than it costs


@dataclass
class Draft:
    """One sequence's part of a draft step."""

    chunk: Chunk  # of its last token
    tokens: list[int]
    sampler: Sampler
    vocab_size: int
    most: int
    mask: bytes | None  # the grammar's, which is known only for the first draft
    guesses: list[int] = field(default_factory=list)
    log_chance: float = 0.0


def draft_tokens(forward: CompiledForward, backend: Backend[Any, Any], drafts: list[Draft]) -> None:
    """Fill in the guesses, with each sequence's own sampling and draws."""
    while drafts:
        logits = forward([each.chunk for each in drafts])
        metadata = [
            each.sampler.metadata(each.tokens + each.guesses, None if each.guesses else each.mask)._replace(
                top_n=0, processed_logprobs=True
            )
            for each in drafts
        ]
        outputs = backend.sample(within_vocabularies(logits, [each.vocab_size for each in drafts]), metadata)
        unfinished = []
        for each, params, output in zip(drafts, metadata, outputs, strict=True):
            if output.token < 0:  # the model itself will report the fault, if it has it too
                continue
            each.guesses.append(output.token)
            each.log_chance += output.logprob * (_SAMPLED_POWER if params.temperature else _GREEDY_POWER)
            if len(each.guesses) < each.most and each.log_chance > math.log(_LEAST_CHANCE):
                chunk = each.chunk
                slot = chunk.state_writes[-1][1] if chunk.state_writes else 0
                each.chunk = chunk._replace(
                    tokens=[output.token], position=chunk.position + 1, state_slot=slot
                )
                unfinished.append(each)
        drafts = unfinished
