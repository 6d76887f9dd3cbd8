"""Converts the scheduler's plans to the messages of shard.proto, and the replies back."""

from dataclasses import asdict

from lorikeet_proto import shard_pb2 as messages
from lorikeet_router.engine.interface import Blend, SampledToken, SamplingParams
from lorikeet_router.errors import GenerationError
from lorikeet_router.scheduling.plan import (
    Outcome,
    Output,
    PoolingOutput,
    PromptLogprobs,
    SchedulerLimits,
    SchedulerOutput,
    Start,
    StateLostError,
)
from lorikeet_router.scheduling.rotary import RotaryRule

_CONVERTED = ("logit_bias", "bad_words", "watermark")
_COPIED = [name for name in SamplingParams.__dataclass_fields__ if name not in _CONVERTED]


def limits_of(info: messages.InfoResponse, batch_size: int) -> SchedulerLimits:
    return SchedulerLimits(
        block_size=info.block_size,
        block_count=info.block_count,
        adapter_memory=info.adapter_memory,
        batch_size=batch_size,
        step_tokens=info.step_tokens,
        keys_per_token=info.keys_per_token,
        attention_span=info.attention_span,
        rotary=RotaryRule(info.rotary_switch, info.recomputes_at_switch),
        head_cost=info.head_cost,
        step_costs=tuple(info.step_costs),
        self_drafts=info.self_drafts,
        window=info.window,
        # If the window's pool is as long as the main one, a single block table serves both.
        window_block_count=info.window_block_count if info.window_block_count < info.block_count else 0,
        slot_count=info.slot_count,
    )


def blend_message(blend: Blend | None) -> messages.Blend | None:
    if blend is None:
        return None
    fields = asdict(blend)
    fields["folders"] = map(str, blend.folders)
    return messages.Blend(**fields)


def step_message(step: SchedulerOutput) -> messages.StepRequest:
    request = messages.StepRequest(releases=step.releases, starts=map(_start_message, step.starts))
    add = request.work.add
    for work in step.work:
        # This runs for every token. Keywords cost more than assignments, and a field costs even when empty.
        message = add()
        message.sequence, message.position = work.sequence, work.position
        message.count, message.sample = work.count, work.sample
        if work.new_blocks:
            message.new_blocks.extend(work.new_blocks)
        if work.drafts or work.masks or work.guess:
            message.drafts.extend(work.drafts)
            message.masks.extend(work.masks)
            message.guess = work.guess
        if work.new_window_blocks:
            message.new_window_blocks.extend(work.new_window_blocks)
        if work.state_writes:
            message.slot, message.alone = work.slot, work.alone
            for count, slot in work.state_writes:
                message.state_writes.add(count=count, slot=slot)
    return request


def outcomes_of(response: messages.StepResponse) -> list[Outcome]:
    return [(outcome.sequence, _output(outcome)) for outcome in response.outcomes]


def _start_message(start: Start) -> messages.Start:
    return messages.Start(
        sequence=start.sequence,
        tokens=start.tokens,
        prompt_length=len(start.job.prompt),
        sampling=_sampling_message(start.job.sampling),
        adapter=start.adapter,
        rotary_length=start.rotary_length,
        adapter_from=start.adapter_from,
        score_from=start.score_from,
        pooling=start.pooling or "",
    )


def _sampling_message(sampling: SamplingParams) -> messages.SamplingParams:
    return messages.SamplingParams(
        biased_ids=[token for token, _ in sampling.logit_bias],
        biases=[bias for _, bias in sampling.logit_bias],
        bad_words=[messages.BadWord(tokens=word) for word in sampling.bad_words],
        watermark=messages.Watermark(**asdict(sampling.watermark)) if sampling.watermark else None,
        **{name: getattr(sampling, name) for name in _COPIED},
    )


def _output(outcome: messages.Outcome) -> Output:
    if outcome.HasField("token"):
        return _sampled(outcome)
    if outcome.scored:
        return PromptLogprobs(tuple(_sampled(each)._replace(rank=each.rank) for each in outcome.scored))
    if outcome.pooled:
        return PoolingOutput(list(outcome.pooled))
    return (StateLostError if outcome.state_lost else GenerationError)(outcome.error)


def _sampled(message: messages.Outcome | messages.PromptToken) -> SampledToken:
    top = tuple(zip(message.top_ids, message.top_logprobs, strict=True)) if message.top_ids else ()
    return SampledToken(message.token, message.logprob, top)
