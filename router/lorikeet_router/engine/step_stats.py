"""Times the steps, and tells the observer what they did."""

import time
from collections import Counter, deque

from lorikeet_router.engine.interface import Observer, SampledToken, StepReport
from lorikeet_router.scheduling.plan import Outcome, SchedulerOutput


class StepStats:
    def __init__(self) -> None:
        self.last_seconds = 0.0
        self._sent: deque[tuple[SchedulerOutput, float]] = deque()
        self._answered_at = 0.0

    def sent(self, step: SchedulerOutput) -> None:
        self._sent.append((step, time.monotonic()))

    def answered(self, outcomes: list[Outcome], observer: Observer) -> None:
        (step, sent_at), now = self._sent.popleft(), time.monotonic()
        # A step that was sent ahead began when the one before it ended.
        self.last_seconds, self._answered_at = now - max(sent_at, self._answered_at), now
        if step.preemptions:
            observer.preempted(step.preemptions)
        if not step.work or step.work[0].guess:  # drafts count in the step that verifies them
            return
        prefill = decodes = drafted = 0
        for work in step.work:
            if work.count == 1 and work.sample:
                decodes += 1
            else:
                prefill += work.count
            drafted += len(work.drafts)
        observer.step_done(StepReport(len(step.work), prefill, decodes + drafted, self.last_seconds))
        if drafted:
            drafting = [work for work in step.work if work.drafts]
            tokens = Counter(number for number, result in outcomes if isinstance(result, SampledToken))
            observer.drafts_checked(drafted, sum(max(0, tokens[work.sequence] - 1) for work in drafting))
