"""Executes the router's steps with transformers, one sequence after another.

Each sequence has a transformers cache of its own, so block ids only count its memory. Not every model's cache
can take a prompt in chunks, so a prompt is computed whole, in the step that brings its last chunk.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor

from lorikeet_kernels.interface import NOT_FINITE, Backend
from lorikeet_proto.shard_pb2 import Outcome, PromptToken, Start, StepRequest, StepResponse, Work
from lorikeet_server.adapters.loader import LoadedAdapter
from lorikeet_server.runner.outcomes import LOST, REASONS, outcome_of, step_failure
from lorikeet_server.runner.pooling import pooler_for
from lorikeet_server.runner.sampling import SCORED_AT_ONCE, Sampler, score_with_ranks
from lorikeet_server.transformers_impl.model import Cache, Model

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sequence:
    start: Start
    tokens: list[int]
    sampler: Sampler
    model: Model
    cache: Cache = field(default_factory=dict)  # of all tokens but the last


class TransformersRunner:
    def __init__(
        self, base: Model, vocab_size: int, backend: Backend[Any, Any], adapters: Mapping[int, LoadedAdapter]
    ) -> None:
        self._base, self._vocab_size, self._backend, self._adapters = base, vocab_size, backend, adapters
        self._sequences: dict[int, _Sequence] = {}

    def enqueue(self, request: StepRequest) -> Callable[[], StepResponse]:
        for number in request.releases:
            self._sequences.pop(number, None)
        for start in request.starts:
            self._start(start)
        outcomes = [outcome for work in request.work for outcome in self._run(work)]
        for outcome in outcomes:
            if outcome.error:
                self._sequences.pop(outcome.sequence, None)
        return lambda: StepResponse(outcomes=outcomes)

    def _start(self, start: Start) -> None:
        model = self._base
        if start.HasField("adapter"):
            if (adapter := self._adapters.get(start.adapter)) is None:
                return
            model = cast("Model", adapter.packed)
        sampler = Sampler(start.sampling, start.prompt_length, self._vocab_size)
        self._sequences[start.sequence] = _Sequence(start, list(start.tokens), sampler, model)

    def _run(self, work: Work) -> list[Outcome]:
        if (sequence := self._sequences.get(work.sequence)) is None:
            return [Outcome(sequence=work.sequence, error=LOST)]
        if not work.sample:
            return []
        try:
            return [self._pool(sequence)] if sequence.start.pooling else self._generate(work, sequence)
        except Exception as error:
            self._backend.wait()  # raises if a GPU has failed for good
            logger.exception("Sequence %d failed", work.sequence)
            return [Outcome(sequence=work.sequence, error=step_failure(error))]

    def _generate(self, work: Work, sequence: _Sequence) -> list[Outcome]:
        start, tokens = sequence.start, sequence.tokens
        is_scored = start.HasField("score_from") and len(tokens) == len(start.tokens)
        count = len(tokens) - start.score_from if is_scored else 1
        logits, sequence.cache = sequence.model.logits(tokens, count, sequence.cache)
        logits, outcomes = logits[:, : self._vocab_size], []
        if is_scored:
            scored = self._score(logits, tokens[start.score_from + 1 : start.prompt_length], sequence.sampler)
            if scored is None:
                return [Outcome(sequence=work.sequence, error=REASONS[NOT_FINITE])]
            outcomes.append(Outcome(sequence=work.sequence, scored=scored))
        metadata = sequence.sampler.metadata(tokens, work.masks[0] if work.masks else None)
        (output,) = self._backend.sample(logits[-1:].float(), [metadata])
        tokens.append(output.token)
        return [*outcomes, outcome_of(work, output)]

    def _score(self, logits: Tensor, following: list[int], sampler: Sampler) -> list[PromptToken] | None:
        scored = []
        for first in range(0, len(following), SCORED_AT_ONCE):
            tokens = following[first : first + SCORED_AT_ONCE]
            for output, rank in score_with_ranks(
                self._backend, logits[first : first + len(tokens)].float(), tokens, sampler.top_n
            ):
                if output.token < 0:
                    return None
                scored.append(PromptToken(**output._asdict(), rank=rank))
        return scored

    def _pool(self, sequence: _Sequence) -> Outcome:
        pooler = pooler_for(sequence.start.pooling, sequence.tokens, None)
        states = sequence.model.hidden_states(sequence.tokens)[pooler.positions.start :]
        if not (vector := pooler.added(states).vector()).isfinite().all():
            return Outcome(sequence=sequence.start.sequence, error=REASONS[NOT_FINITE])
        return Outcome(sequence=sequence.start.sequence, pooled=vector.tolist())
