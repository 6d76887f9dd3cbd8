"""Works out how long requests may be, from the flags, the model's context and the KV cache."""

from lorikeet.config.settings import Settings
from lorikeet_router.errors import LaunchError


def token_limits(settings: Settings, context_length: int, cache_tokens: int) -> tuple[int, int]:
    """The most tokens of a prompt, and of a prompt with its answer."""
    total = settings.max_total_tokens or min(context_length, cache_tokens)
    if total > context_length:
        raise LaunchError(f"the model takes {context_length} tokens; lower --max-total-tokens from {total}")
    if total > cache_tokens:
        raise LaunchError(
            f"the KV cache holds {cache_tokens} tokens; lower --max-total-tokens from {total}, "
            "or raise --max-batch-total-tokens"
        )
    if total < 2:
        raise LaunchError("a prompt and its answer take at least 2 tokens; raise --max-total-tokens")
    prompt = settings.max_input_tokens or total - 1
    if prompt >= total:
        raise LaunchError(
            f"a prompt of {prompt} tokens leaves no room for an answer in {total}; lower --max-input-tokens"
        )
    return prompt, total
