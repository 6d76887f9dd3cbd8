"""The model runner: it executes the router's steps, and keeps each sequence's tokens and block tables.

On a GPU, steps overlap. A step's tokens stay on the device, and the next forward pass is enqueued with
placeholders for them. Only then does the host read them, so the device never waits for Python, and the
sampler still sees whole histories. None of this depends on timing, so all shards run the same batches.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorikeet_kernels.interface import (
    NOT_FINITE,
    Chunk,
    PendingSamples,
    SamplerOutput,
    SamplingMetadata,
)
from lorikeet_proto.shard_pb2 import Outcome, PromptToken, Start, StepRequest, StepResponse, Work
from lorikeet_server.adapters.loader import LoadedAdapter
from lorikeet_server.runner.compiled_model import LoadedModel, Residuals
from lorikeet_server.runner.drafting import Draft, draft_tokens
from lorikeet_server.runner.outcomes import LOST, REASONS, outcome_of, step_failure
from lorikeet_server.runner.pooling import Pooler, pooler_for
from lorikeet_server.runner.sampling import SCORED_AT_ONCE, Sampler, score_with_ranks, within_vocabularies

logger = logging.getLogger(__name__)

_STATE_LOST = "a step that failed may have overwritten the request's state"


@dataclass(slots=True)
class _Sequence:
    tokens: list[int]
    sampler: Sampler
    adapter: object
    adapter_number: int  # the same on every shard, which must all order their rows alike
    adapter_from: int
    rotary_length: int
    vocab_size: int
    pooler: Pooler | None
    readout: range  # the positions that are pooled, or whose logits score the prompt
    block_table: list[int] = field(default_factory=list)
    window_table: list[int] = field(default_factory=list)
    failed: bool = False  # in a step whose successor was enqueued already
    state_lost: bool = False  # until the router starts it again


_Row = tuple[Work, _Sequence]
_Outcomes = Callable[[], list[Outcome]]  # may wait for the device


class ModelRunner:
    def __init__(self, model: LoadedModel, adapters: Mapping[int, LoadedAdapter]) -> None:
        self._model = model
        self._block_size, self._block_count = model.info.block_size, model.info.block_count
        self._window_block_count, self._slot_count = model.info.window_block_count, model.info.slot_count
        self._context_length = model.info.context_length
        self._adapters = adapters
        self._sequences: dict[int, _Sequence] = {}
        self._unread: tuple[list[_Row], PendingSamples] | None = None  # the rows that end in a placeholder

    def step(self, request: StepRequest) -> StepResponse:
        return self.enqueue(request)()

    def enqueue(self, request: StepRequest) -> Callable[[], StepResponse]:
        """Start a step. The result waits for its response; any thread may call it, beside the next step."""
        for number in request.releases:
            self._sequences.pop(number, None)
        refusals = {start.sequence: reason for start in request.starts if (reason := self._start(start))}
        batch, alone, outcomes = [], [], []
        for work in request.work:
            # The step after a sequence's failure may have been on its way already.
            sequence = self._sequences.get(work.sequence)
            if not (sequence and (sequence.state_lost or self._accept(work, sequence))):
                outcomes.append(self._fail(work, refusals.get(work.sequence, LOST)))
            elif work.alone or sequence.state_lost:
                alone.append(work)
            else:
                batch.append(work)
        outcomes += [outcome for work in alone for outcome in self._run_alone(work)]
        rest: _Outcomes = list
        try:
            if batch and batch[0].guess:
                rest = self._guess(batch).copy
            elif batch:
                rest = self._run(batch)
            else:
                self._read_tokens()  # the last step's rows would keep released sequences' adapters in memory
        except Exception:
            # Other shards would wait in an all-reduce that this one has left, so it can't retry.
            if self._model.partition.world_size > 1:
                raise
            self._model.backend.wait()  # raises if a GPU has failed for good
            logger.exception("A step failed; its sequences now run one by one")
            batch = [work for work in batch if not work.guess]  # the model can do without drafts
            for work in filter(_overwrites_its_start, batch):
                if sequence := self._sequences.get(work.sequence):
                    sequence.state_lost = True
            outcomes += [outcome for work in batch for outcome in self._run_alone(work)]
        fallbacks = self._model.backend.eager_fallbacks
        return lambda: StepResponse(outcomes=outcomes + rest(), eager_fallbacks=fallbacks)

    def _accept(self, work: Work, sequence: _Sequence) -> bool:
        """Add the work's blocks, and check that it fits the sequence. GPU kernels trust every index."""
        if blocks := work.new_blocks:  # protobuf's lists are slow to iterate over, even when empty
            sequence.block_table += blocks
        position, drafts = work.position, work.drafts
        end, known = position + work.count, len(sequence.tokens)
        capacity = min(len(sequence.block_table) * self._block_size, self._context_length)
        if (
            position < end <= min(known, capacity - len(drafts) - work.guess)
            and (not drafts or (work.sample and max(drafts) < sequence.vocab_size))
            and not position < sequence.adapter_from < end
            and (end == known or not work.sample)
            and (not blocks or max(blocks) < self._block_count)
            and (not self._window_block_count or self._accept_window(work, sequence))
            and (not self._slot_count or self._has_valid_slots(work))
        ):
            return True
        logger.error(
            "Sequence %d has %d tokens, and can't take work that ends at %d", work.sequence, known, end
        )
        return False

    def _accept_window(self, work: Work, sequence: _Sequence) -> bool:
        sequence.window_table += work.new_window_blocks
        if not sequence.window_table:  # the layers with a window use the other table
            return max(work.new_blocks, default=0) < self._window_block_count
        return (
            work.position + work.count + len(work.drafts) + work.guess
            <= len(sequence.window_table) * self._block_size
            and max(work.new_window_blocks, default=0) < self._window_block_count
        )

    def _has_valid_slots(self, work: Work) -> bool:
        written = 0
        for write in work.state_writes:
            if write.count <= written or write.slot >= self._slot_count:
                return False
            written = write.count
        return written == work.count + len(work.drafts) and work.slot < self._slot_count

    def _run_alone(self, work: Work) -> list[Outcome]:
        """Retry one sequence of a failed step. That step sampled nothing, and its KV writes are repeated.

        State that was updated in place can't be replayed. The router recomputes it, and sends the work again.
        """
        if (sequence := self._sequences.get(work.sequence)) and sequence.state_lost:
            return [Outcome(sequence=work.sequence, error=_STATE_LOST, state_lost=True)]
        try:
            return self._run([work])()
        except Exception as error:
            return [self._fail(work, step_failure(error))]

    def _start(self, start: Start) -> str | None:
        """Register a sequence, or return the reason why it can't start."""
        adapter = None
        if start.HasField("adapter") and (adapter := self._adapters.get(start.adapter)) is None:
            logger.error("Sequence %d needs adapter %d, which isn't loaded", start.sequence, start.adapter)
            return LOST
        vocab_size = adapter.vocab_size if adapter else self._model.info.vocab_size
        if max((*start.tokens, *start.sampling.biased_ids), default=0) >= vocab_size:
            return f"a token's id is outside the vocabulary; use ids below {vocab_size}"
        classifier = adapter.classifier if adapter else None
        if classifier and not start.pooling:
            return "the adapter is a classifier, and generates nothing; send it to /classify"
        if start.pooling == "classify" and not classifier:
            return "classifying needs an adapter with a classification head (SEQ_CLS); name one"
        pooler = pooler_for(start.pooling, start.tokens, classifier) if start.pooling else None
        scored = (
            range(start.score_from, start.prompt_length - 1) if start.HasField("score_from") else range(0)
        )
        self._sequences[start.sequence] = _Sequence(
            tokens=list(start.tokens),
            sampler=Sampler(start.sampling, start.prompt_length, vocab_size),
            adapter=adapter.packed if adapter else None,
            adapter_number=start.adapter if adapter else -1,
            adapter_from=start.adapter_from,
            rotary_length=start.rotary_length,
            vocab_size=vocab_size,
            pooler=pooler,
            readout=pooler.positions if pooler else scored,
        )
        return None

    def _run(self, batch: list[Work]) -> _Outcomes:
        rows = [(work, self._sequences[work.sequence]) for work in batch]
        rows.sort(key=lambda row: row[1].adapter_number)  # neighbours under one adapter are one segment
        if any(
            sequence.pooler or (sequence.readout and _readout_in(work, sequence)) for work, sequence in rows
        ):
            self._read_tokens()
            return self._run_in_halves(rows).copy
        if has_drafts := any(work.drafts for work in batch):
            self._read_tokens()  # drafts follow a token that the router has seen, so this doesn't wait
        chunks = [_chunk(work, sequence, _sampled_rows(work)) for work, sequence in rows]
        logits = self._model.compiled.forward(chunks, self._unread[1].tokens if self._unread else None)
        self._read_tokens()

        sampling = [(work, sequence) for work, sequence in rows if work.sample]
        logits, metadata = _sampling_inputs(logits, sampling)
        # Drafts leave open how many tokens a row gets.
        pending = None if has_drafts else self._model.backend.enqueue_sampling(logits, metadata)
        if pending is None:
            return self._append(sampling, self._model.backend.sample(logits, metadata)).copy
        for row, (_, sequence) in enumerate(sampling):
            sequence.tokens.append(~row)
        self._unread = sampling, pending
        works, lost = [work for work, _ in sampling], [sequence.failed for _, sequence in sampling]
        return lambda: list(map(outcome_of, works, pending.read(), lost))

    def _guess(self, batch: list[Work]) -> list[Outcome]:
        """Run a draft step."""
        assert self._model.compiled.draft is not None
        self._read_tokens()
        drafts = {}
        for work in sorted(batch, key=lambda work: self._sequences[work.sequence].adapter_number):
            each, mask = self._sequences[work.sequence], work.masks[0] if work.masks else None
            drafts[work.sequence] = Draft(
                _chunk(work, each, 1), each.tokens, each.sampler, each.vocab_size, work.guess, mask
            )
        draft_tokens(self._model.compiled.draft, self._model.backend, list(drafts.values()))
        return [Outcome(sequence=at, token=token) for at, each in drafts.items() for token in each.guesses]

    def _read_tokens(self) -> None:
        """Wait for the last step, and put its tokens in place of their placeholders."""
        if self._unread is None:
            return
        rows, pending = self._unread
        for (work, sequence), output in zip(rows, pending.read(), strict=True):
            sequence.tokens[-1] = max(output.token, 0)
            sequence.failed |= output.token < 0
            if sequence.failed and self._sequences.get(work.sequence) is sequence:  # it may have restarted
                del self._sequences[work.sequence]
        self._unread = None

    def _run_in_halves(self, rows: list[_Row]) -> list[Outcome]:
        """Run a step that also scores or pools a prompt; see CompiledModel."""
        chunks = []
        for work, sequence in rows:
            readout = _readout_in(work, sequence)
            outputs = work.position + work.count - readout.start if readout else _sampled_rows(work)
            chunks.append(_chunk(work, sequence, outputs))
        residuals = torch.split(self._model.compiled.body(chunks), [chunk.outputs for chunk in chunks])

        sampling, to_sample, scores, poolers = [], [], {}, {}
        for (work, sequence), chunk, residual in zip(rows, chunks, residuals, strict=True):
            readout = _readout_in(work, sequence)
            own = residual[: len(readout)], chunk.adapter
            if readout and sequence.pooler:
                poolers[work.sequence] = sequence.pooler.added(self._model.compiled.hidden_states(own))
            elif readout:
                scores[work.sequence] = self._score(sequence, readout, own)
            if work.sample and not sequence.pooler:
                sampling.append((work, sequence))
                to_sample.append((residual[-_sampled_rows(work) :], chunk.adapter))
        results = []
        if to_sample:
            inputs = _sampling_inputs(self._model.compiled.logits(to_sample), sampling)
            results = self._model.backend.sample(*inputs)
        self._model.backend.wait()  # an answered step is a finished one, whose blocks may be reused

        # No sequence changes before here, since a step that fails is run again.
        sampled, outcomes = self._append(sampling, results), []
        for work, sequence in rows:
            sequence.pooler = poolers.get(work.sequence, sequence.pooler)
            if sequence.pooler and work.sample:
                outcomes.append(self._pooled(work, sequence.pooler))
            elif any(each.token < 0 for each, _ in scores.get(work.sequence, ())):
                outcomes.append(self._fail(work, REASONS[NOT_FINITE]))
                sampled = [each for each in sampled if each.sequence != work.sequence]
            elif work.sequence in scores:
                scored = [PromptToken(**each._asdict(), rank=rank) for each, rank in scores[work.sequence]]
                outcomes.append(Outcome(sequence=work.sequence, scored=scored))
        return outcomes + sampled

    def _score(
        self, sequence: _Sequence, positions: range, residuals: Residuals
    ) -> list[tuple[SamplerOutput, int]]:
        """The logprobs and the rank of the token that follows each position."""
        (residual, adapter), scores = residuals, []
        following = sequence.tokens[positions.start + 1 : positions.stop + 1]
        for first in range(0, len(positions), SCORED_AT_ONCE):
            some = slice(first, first + SCORED_AT_ONCE)
            logits = self._model.compiled.logits([(residual[some], adapter)])[:, : sequence.vocab_size]
            scores += score_with_ranks(self._model.backend, logits, following[some], sequence.sampler.top_n)
        return scores

    def _append(self, rows: list[_Row], results: list[SamplerOutput]) -> list[Outcome]:
        outcomes, first = [], 0
        for work, sequence in rows:
            drafts = work.drafts
            for at, output in enumerate(results[first : first + 1 + len(drafts)]):
                outcomes.append(outcome_of(work, output, sequence.failed))
                if output.token < 0:
                    self._sequences.pop(work.sequence, None)
                    break
                sequence.tokens.append(output.token)
                if at < len(drafts) and output.token != drafts[at]:
                    break
            first += 1 + len(drafts)
        return outcomes

    def _pooled(self, work: Work, pooler: Pooler) -> Outcome:
        if not (vector := pooler.vector()).isfinite().all():
            return self._fail(work, REASONS[NOT_FINITE])
        return Outcome(sequence=work.sequence, pooled=vector.tolist())

    def _fail(self, work: Work, reason: str) -> Outcome:
        self._sequences.pop(work.sequence, None)
        return Outcome(sequence=work.sequence, error=reason)


def _chunk(work: Work, sequence: _Sequence, outputs: int) -> Chunk:
    position = work.position
    tokens = sequence.tokens[position : position + work.count]
    if drafts := work.drafts:
        tokens += drafts
    adapter = sequence.adapter if position >= sequence.adapter_from else None
    writes = [(write.count, write.slot) for write in work.state_writes] if work.state_writes else ()
    return Chunk(
        tokens,
        position,
        sequence.block_table,
        adapter,
        outputs,
        sequence.rotary_length,
        work.slot,
        writes,
        sequence.window_table,
    )


def _overwrites_its_start(work: Work) -> bool:
    return work.position > 0 and any(write.slot == work.slot for write in work.state_writes)


def _sampling_inputs(logits: Tensor, rows: list[_Row]) -> tuple[Tensor, list[SamplingMetadata]]:
    """What samples every row of logits. A draft's row is sampled as if the drafts up to it were accepted."""
    metadata: list[SamplingMetadata] = []
    sizes = []
    for work, sequence in rows:
        drafts, masks = work.drafts, work.masks
        for count in range(1 + len(drafts)):
            tokens = sequence.tokens + drafts[:count] if count else sequence.tokens
            metadata.append(sequence.sampler.metadata(tokens, masks[count] if masks else None))
            sizes.append(sequence.vocab_size)
    return within_vocabularies(logits, sizes), metadata


def _sampled_rows(work: Work) -> int:
    """How many rows of logits are sampled: the last token's, and each draft's."""
    return work.sample + len(work.drafts)


def _readout_in(work: Work, sequence: _Sequence) -> range:
    return range(
        max(work.position, sequence.readout.start), min(work.position + work.count, sequence.readout.stop)
    )
