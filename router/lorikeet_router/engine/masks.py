"""Awaits the masks of constrained sequences, beside the steps."""

import asyncio
import logging
from collections.abc import Callable

from lorikeet_router.errors import GenerationError, RequestError
from lorikeet_router.scheduling.plan import MaskRequest

logger = logging.getLogger(__name__)


def patience(step_seconds: float) -> float:
    """How long the next step waits for a mask. Missing it would cost the sequence a whole step."""
    return min(max(step_seconds / 4, 0.003), 0.02)


async def fetch_mask(
    wanted: MaskRequest, seconds: float, on_overdue: Callable[[], None]
) -> tuple[list[bytes] | RequestError, bool]:
    """The masks or the reason why there are none, and whether they came within the `seconds`."""
    in_time = True

    def overdue() -> None:
        nonlocal in_time
        in_time = False
        on_overdue()

    timer = asyncio.get_running_loop().call_later(seconds, overdue)
    try:
        return await wanted.constraint.masks(wanted.taken, wanted.drafts), in_time
    except RequestError as error:
        return error, in_time
    except (Exception, asyncio.CancelledError) as error:
        # Something that the grammar awaited may be cancelled while this task isn't. The steps need an answer.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        logger.exception("A grammar failed")
        reason = f"the grammar failed ({type(error).__name__}); the server's log has the cause"
        return GenerationError(reason), in_time
    finally:
        timer.cancel()
