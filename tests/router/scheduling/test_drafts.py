import pytest

from lorikeet_router.engine.interface import Job
from lorikeet_router.scheduling.drafts import NgramProposer
from tests.support.simulation import Simulation, limits


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4]),
        ([9, 1, 2, 7, 7, 7, 7, 1, 2, 3, 9, 1, 2], [7, 7, 7, 7]),  # the longer match, not the later
        ([200_000, 55_296] * 3, [200_000, 55_296] * 2),
    ],
)
def test_drafts_are_what_followed_before(tokens, drafts):
    assert NgramProposer().propose(tokens, 5) == drafts


def test_a_wrong_guess_calls_for_a_longer_match_until_one_is_right():
    proposer, tokens = NgramProposer(), [1, 2, 3, 4, 5, 1, 2]
    proposer.learn(accepted=0)
    assert proposer.propose(tokens, 5) == []
    proposer.learn(accepted=1)
    assert proposer.propose(tokens, 5) == [3, 4]


def steps_for(streams, speculate):
    simulation = Simulation(limits(block_count=1000, speculate=speculate, draft_rows=16))
    for number in range(streams):
        simulation.submit(Job((number, *range(20, 30), 20), 100))
    simulation.finish()
    return simulation.steps


def test_one_stream_takes_fewer_steps():
    assert len(steps_for(1, speculate=4)) < 0.7 * len(steps_for(1, speculate=0))


def test_drafts_never_make_a_step_larger_than_is_nearly_free():
    for streams in (2, 5, 12):
        drafting = [step for step in steps_for(streams, 8) if any(work.drafts for work in step.work)]
        assert drafting
        assert all(sum(1 + len(work.drafts) for work in step.work) <= 16 for step in drafting)
