"""Runs the router's steps, and keeps what they say of each sequence."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lorikeet_kernels.interface import Choice, Chunk
from lorikeet_proto.shard_pb2 import Outcome, Start, StepRequest, StepResponse, Work
from lorikeet_server.adapters.loader import LoadedAdapter
from lorikeet_server.loading import Model
from lorikeet_server.sampling import chooser

logger = logging.getLogger(__name__)

_NOT_FINITE = "the model's output is NaN or infinite; check the adapter's weights and `lora_alpha`"


@dataclass(slots=True)
class _Sequence:
    tokens: list[int]
    choose: Callable[[Sequence[int]], Choice]
    adapter: object
    adapter_number: int  # the same on every shard, which must all order their rows alike
    adapter_from: int
    rotary_length: int
    vocab_size: int
    blocks: list[int] = field(default_factory=list)


class Stepper:
    def __init__(self, model: Model, adapters: Mapping[int, LoadedAdapter]) -> None:
        self._model = model
        self._block_size, self._block_count = model.info.block_size, model.info.block_count
        self._context_length = model.info.context_length
        self._adapters = adapters
        self._sequences: dict[int, _Sequence] = {}

    def step(self, request: StepRequest) -> StepResponse:
        for number in request.releases:
            self._sequences.pop(number, None)
        for start in request.starts:
            self._start(start)
        batch, outcomes = [], []
        for work in request.work:
            # The step after a sequence's failure may have been on its way already.
            if (sequence := self._sequences.get(work.sequence)) and self._take(work, sequence):
                batch.append(work)
            else:
                outcomes.append(self._fail(work, "the shard has lost the request; try again"))
        try:
            outcomes += self._run(batch) if batch else []
        except Exception:
            # Other shards would wait in a sum that this one has left, and a GPU's fault is for good.
            if self._model.share.count > 1:
                raise
            self._model.backend.wait()
            logger.exception("A step failed; its sequences now run one by one")
            outcomes += [outcome for work in batch for outcome in self._run_alone(work)]
        return StepResponse(outcomes=outcomes, outgrown_steps=self._model.backend.outgrown_steps)

    def _take(self, work: Work, sequence: _Sequence) -> bool:
        """Whether the work fits the sequence. GPU kernels trust every index that they are given."""
        sequence.blocks += work.new_blocks
        end, known = work.position + work.count, len(sequence.tokens)
        if (
            work.position < end <= min(known, len(sequence.blocks) * self._block_size, self._context_length)
            and not work.position < sequence.adapter_from < end
            and (end == known or not work.sample)
            and max(work.new_blocks, default=0) < self._block_count
        ):
            return True
        logger.error(
            "Sequence %d has %d tokens, and can't take work that ends at %d", work.sequence, known, end
        )
        return False

    def _run_alone(self, work: Work) -> list[Outcome]:
        """A step that failed has sampled nothing, and what it wrote to the cache is written again."""
        try:
            return self._run([work])
        except Exception as error:
            reason = f"the model's step failed ({type(error).__name__}); the server's log has the cause"
            return [self._fail(work, reason)]

    def _start(self, start: Start) -> None:
        adapter = None
        if start.HasField("adapter") and (adapter := self._adapters.get(start.adapter)) is None:
            logger.error("Sequence %d needs adapter %d, which isn't loaded", start.sequence, start.adapter)
            return
        vocab_size = adapter.vocab_size if adapter else self._model.info.vocab_size
        if max(start.tokens, default=0) >= vocab_size:
            logger.error("Sequence %d has a token outside the vocabulary", start.sequence)
            return
        self._sequences[start.sequence] = _Sequence(
            tokens=list(start.tokens),
            choose=chooser(start.sampling, start.prompt_length, vocab_size),
            adapter=adapter.packed if adapter else None,
            adapter_number=start.adapter if adapter else -1,
            adapter_from=start.adapter_from,
            rotary_length=start.rotary_length,
            vocab_size=vocab_size,
        )

    def _run(self, batch: list[Work]) -> list[Outcome]:
        rows = [(work, self._sequences[work.sequence]) for work in batch]
        rows.sort(key=lambda row: row[1].adapter_number)  # neighbours under one adapter are one segment
        chunks = []
        for work, sequence in rows:
            tokens = sequence.tokens[work.position : work.position + work.count]
            adapter = sequence.adapter if work.position >= sequence.adapter_from else None
            chunks.append(
                Chunk(
                    tokens, work.position, sequence.blocks, adapter, int(work.sample), sequence.rotary_length
                )
            )
        logits = self._model.run(chunks)

        sampling = [(work, sequence) for work, sequence in rows if work.sample]
        logits = _within_vocabularies(logits, [sequence.vocab_size for _, sequence in sampling])
        choices = [sequence.choose(sequence.tokens) for _, sequence in sampling]
        outcomes = []
        for (work, sequence), chosen in zip(
            sampling, self._model.backend.sample(logits, choices), strict=True
        ):
            if chosen.token < 0:
                outcomes.append(self._fail(work, _NOT_FINITE))
                continue
            sequence.tokens.append(chosen.token)
            outcomes.append(
                Outcome(
                    sequence=work.sequence,
                    token=chosen.token,
                    logprob=chosen.logprob,
                    top_ids=chosen.top_ids,
                    top_logprobs=chosen.top_logprobs,
                )
            )
        return outcomes

    def _fail(self, work: Work, reason: str) -> Outcome:
        self._sequences.pop(work.sequence, None)
        return Outcome(sequence=work.sequence, error=reason)


def _within_vocabularies(logits: Tensor, sizes: list[int]) -> Tensor:
    """The head has spare columns, and an adapter may have more tokens than the base, or fewer."""
    logits, first = logits[:, : max(sizes, default=None)], 0
    for size, rows in itertools.groupby(sizes):
        end = first + len(list(rows))
        if size < logits.shape[1]:
            logits[first:end, size:] = -math.inf
        first = end
    return logits
