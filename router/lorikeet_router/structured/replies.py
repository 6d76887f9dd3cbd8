"""The forms of a reply: only an answer, thoughts between tags and then the answer, or Harmony's messages."""

from dataclasses import dataclass

from lorikeet_router.engine.interface import Constraint, Job
from lorikeet_router.pipeline.request import Chat, Grammar, Prompt, Tools, callable_tools
from lorikeet_router.structured.harmony import HarmonyBudget, HarmonyReader, reply_grammar
from lorikeet_router.structured.reasoning import (
    Phase,
    Reader,
    Tags,
    ThoughtConstraint,
    ThoughtReader,
    first_phase,
    parser_tags,
)
from lorikeet_router.structured.tools.grammar import calls_grammar
from lorikeet_router.structured.tools.syntax import CallSyntax, speaks_harmony
from lorikeet_router.text.tokenizer import Tokenizer


class ReplyFormat:
    """A reply that is all answer. The methods that take a job get it with the constraint of `grammar`."""

    def grammar(
        self, wanted: Grammar | None, tools: Tools | None, syntax: CallSyntax | None
    ) -> Grammar | None:
        return calls_grammar(tools, syntax) if tools and syntax else wanted

    def reader(self, job: Job) -> Reader | None:
        return None

    def constraint(self, job: Job, vocab_size: int) -> Constraint | None:
        return job.constraint


@dataclass(frozen=True)
class _Tagged(ReplyFormat):
    tokenizer: Tokenizer
    tags: Tags
    phase: Phase
    budget: int | None

    def reader(self, job: Job) -> Reader:
        return ThoughtReader(self.tokenizer, self.tags, self.phase, job.constraint is not None)

    def constraint(self, job: Job, vocab_size: int) -> Constraint | None:
        if job.constraint is None and (self.budget is None or self.budget >= job.max_new_tokens):
            return None
        return ThoughtConstraint(job, self.tokenizer, vocab_size, self.tags, self.phase, self.budget)


@dataclass(frozen=True)
class _Harmony(ReplyFormat):
    tokenizer: Tokenizer
    phase: Phase
    budget: int | None
    has_tools: bool

    def grammar(
        self, wanted: Grammar | None, tools: Tools | None, syntax: CallSyntax | None
    ) -> Grammar | None:
        return reply_grammar(self.tokenizer, self.phase, tools, wanted)

    def reader(self, job: Job) -> Reader:
        return HarmonyReader(self.tokenizer, self.phase, self.has_tools)

    def constraint(self, job: Job, vocab_size: int) -> Constraint | None:
        if self.budget is None or self.budget >= job.max_new_tokens or self.phase is Phase.ANSWER:
            return job.constraint
        return HarmonyBudget(job.constraint, self.tokenizer, vocab_size, self.budget)


def reply_format(
    prompt: Prompt, rendered: str | tuple[int, ...], tokenizer: Tokenizer, parser: str | None
) -> ReplyFormat:
    """`parser` is the value of --reasoning-parser."""
    if not isinstance(prompt, Chat):
        return ReplyFormat()
    has_tools = callable_tools(prompt) is not None
    if (prompt.split_thoughts or has_tools) and speaks_harmony(tokenizer):
        phase = Phase.ANSWER if prompt.continue_final_message else Phase.START
        return _Harmony(tokenizer, phase, prompt.thinking_budget, has_tools)
    if prompt.split_thoughts and (tags := parser_tags(tokenizer, parser)) is not None:
        assert isinstance(rendered, str)
        if (phase := first_phase(prompt, rendered, tags)) is not Phase.ANSWER:
            return _Tagged(tokenizer, tags, phase, prompt.thinking_budget)
    return ReplyFormat()
