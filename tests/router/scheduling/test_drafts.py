import pytest

from lorikeet_router.engine.interface import Job
from lorikeet_router.scheduling.drafts import NgramProposer
from lorikeet_router.scheduling.plan import Work
from lorikeet_router.scheduling.sequence import Sequence
from lorikeet_router.scheduling.speculation import DraftDepth, Speculation
from tests.support.simulation import Simulation, limits

DENSE = (1,) * 16
EXPERTS = tuple(1 + 0.6 * row for row in range(16))  # each row reads other experts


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
    assert proposer.propose(tokens, 5) == [3, 4]
    assert proposer.propose(tokens := [*tokens, 6, 3, 4], 5) == []
    assert proposer.propose(tokens := [*tokens, 5], 5) == [1, 2, 6, 3]
    assert proposer.propose([*tokens, 1, 7, 2, 6], 5) == [3, 4]


def steps_for(streams, speculate):
    simulation = Simulation(limits(block_count=1000, speculate=speculate, step_costs=DENSE))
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


def lookups_after(text, step_costs):
    """The drafts that one stream has after each token of a text that begins with 0 to 19."""
    speculation, drafts = Speculation(limits(speculate=8, step_costs=step_costs)), []
    sequence = Sequence(0, Job(tuple(range(20)), 1000), list(range(20)), 1000, blocks=[0])
    for token in text:
        sequence.tokens.append(token)
        speculation.propose(sequence, 0, 1)
        drafts.append(len(sequence.drafts))
    return drafts


def test_lookups_that_read_more_experts_go_on_only_while_they_are_right():
    wrong = [token for run in range(8) for token in (1, 2, 3, 100 + run)]
    assert sum(lookups_after(wrong, DENSE)) > 2 * sum(lookups_after(wrong, EXPERTS)) > 0
    recovered = lookups_after([*wrong, *3 * list(range(20))], EXPERTS)
    assert recovered[-1] >= 4


def depth_after(drafted, accepted, cost, step_costs=DENSE):
    """`cost` is that of a drafted token, over that of a step without drafts."""
    depth, work = DraftDepth(step_costs), Work(0, 0, 1, [], True, drafts=[0] * drafted)
    for cycle in range(60):
        now = cycle * (step_costs[drafted] + drafted * cost)
        depth.step_planned([Work(0, 0, 1, [], False, guess=drafted)], now, 0)
        depth.step_planned([work], now + drafted * cost, drafted)
        depth.acceptance.record(drafted, accepted)
    return depth


def test_self_drafting_goes_deeper_the_surer_and_the_cheaper_it_is():
    assert depth_after(4, 4, 0.3).choose(DENSE[:9]) == 8
    assert depth_after(4, 3, 0.1).choose(DENSE) > depth_after(4, 3, 0.4).choose(DENSE) > 0
    assert depth_after(4, 4, 1).choose(DENSE) == depth_after(4, 0, 0.1).choose(DENSE) == 0


def test_self_drafting_pays_for_the_experts_that_its_rows_read():
    assert depth_after(4, 3, 0.3).choose(DENSE) > depth_after(4, 3, 0.3, EXPERTS).choose(EXPERTS) == 0
    # A slow verifying step must not make the drafts look cheap.
    assert (
        depth_after(4, 4, 0.2, EXPERTS).choose(EXPERTS) > depth_after(4, 4, 0.5, EXPERTS).choose(EXPERTS) == 0
    )


def test_self_drafting_that_has_stopped_is_tried_again():
    depth, chosen = depth_after(4, 0, 0.3), []
    for _ in range(70):
        chosen.append(depth.choose(DENSE))
        depth.step_planned([Work(0, 0, 1, [], True)], 1000, 0)
    assert not any(chosen[:60]) and chosen[-1]


def test_a_large_batch_gets_no_draft_steps():
    for streams, drafts in ((2, True), (9, False)):
        simulation = Simulation(limits(block_count=1000, speculate=4, step_costs=DENSE, self_drafts=True))
        for number in range(streams):
            simulation.submit(Job((number, 1, 2), 30))
        simulation.run_until(lambda simulation=simulation: simulation.endings)
        assert any(work.guess for step in simulation.steps for work in step.work) == drafts
        simulation.finish()
