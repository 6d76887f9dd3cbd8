"""Where a later request is likely to resume from a sequence's prefix.

Attention over all keys can resume after any cached block. A recurrent layer needs a snapshot of its state
there, and a layer with a window needs the blocks just before. Those can't be kept for every block, so they
are kept at these points, which are counts of blocks.
"""

import itertools

from lorikeet_router.scheduling.sequence import Sequence

# Chat templates end a prompt with a few tokens that the next turn's prompt lacks, such as an empty thought.
_REWRITTEN_TOKENS = 8


def prompt_point(sequence: Sequence, block_size: int) -> int:
    """The point for the next turn of a chat, and for other samples of the same prompt."""
    return max(0, len(sequence.job.prompt) - _REWRITTEN_TOKENS) // block_size


def resume_points(sequence: Sequence, cached: int, matched: int, block_size: int) -> set[int]:
    """The points of a sequence that resumes after `cached` blocks, though `matched` were in the KV cache."""
    # Other aLoRAs and the base model share all that comes before the invocation.
    points = {prompt_point(sequence, block_size), sequence.adapter_from // block_size}
    if matched > cached + 1:  # Two prompts have parted here, so a third may.
        points.add(matched)
    # A chat's messages end with a stop token. If there are several, the first is usually the system prompt.
    is_stop = map(sequence.job.stop_token_ids.__contains__, sequence.job.prompt[1:])
    ends = list(itertools.islice(itertools.compress(itertools.count(2), is_stop), 2))
    if len(ends) == 2:
        points.add(ends[0] // block_size)
    return points


def point_interval(block_count: int, capacity: int) -> int:
    """The distance of further, regular points. In a full KV cache they are half of the `capacity` points."""
    return -(-2 * block_count // max(1, capacity))
