"""What a step reports of one sequence: its token, or why it has failed."""

from lorikeet_kernels.interface import NONE_ALLOWED, NOT_FINITE, SamplerOutput
from lorikeet_proto.shard_pb2 import Outcome, Work

LOST = "the shard has lost the request; try again"
REASONS = {
    NOT_FINITE: "the model's output is NaN or infinite; check the adapter's weights and `lora_alpha`",
    NONE_ALLOWED: "the grammar, `allowed_token_ids`, `bad_words` and `min_tokens` together allow none of the "
    "model's tokens here; loosen one",
}


def outcome_of(work: Work, output: SamplerOutput, lost: bool = False) -> Outcome:
    token, logprob, ids, logprobs = output
    if lost or token < 0:
        return Outcome(sequence=work.sequence, error=LOST if lost else REASONS[token])
    if not ids:  # empty lists would more than double the cost
        return Outcome(sequence=work.sequence, token=token, logprob=logprob)
    return Outcome(sequence=work.sequence, token=token, logprob=logprob, top_ids=ids, top_logprobs=logprobs)


def step_failure(error: Exception) -> str:
    return f"the model's step failed ({type(error).__name__}); the server's log has the cause"
