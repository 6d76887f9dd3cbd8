"""The pace of constrained sequences and of their neighbours, counted in steps."""

from lorikeet_router.engine.interface import Job
from tests.support.simulation import Simulation, Thirds, limits


def steps_with(simulation, number):
    return [at for at, step in enumerate(simulation.steps) if any(w.sequence == number for w in step.work)]


def test_with_quick_masks_every_sequence_is_in_every_step():
    simulation = Simulation(limits())
    for constraint in (None, Thirds(), Thirds()):
        simulation.submit(Job((1, 2, 3), 20, constraint=constraint))
        simulation.tick()  # so that they start out of step
    simulation.finish()
    for number in range(3):
        steps = steps_with(simulation, number)
        assert steps[-1] - steps[0] == 19


def test_only_the_first_slow_mask_is_waited_for():
    simulation = Simulation(limits())
    simulation.submit(Job((1, 2, 3), 10, constraint=Thirds(ticks=7)))
    simulation.run_until(lambda: len(simulation.answers[0]) == 2)
    start, number = simulation.ticks, simulation.submit(Job((4, 5), 40))
    simulation.run_until(lambda: number in simulation.endings)
    assert simulation.ticks - start <= 41 and len(simulation.answers[0]) > 4
    simulation.finish()


def test_a_grammar_that_is_still_compiling_takes_no_place_in_the_batch():
    simulation = Simulation(limits(batch_size=1))
    simulation.submit(Job((1, 2, 3), 2, constraint=Thirds(ticks=50)))
    number = simulation.submit(Job((4, 5), 10))
    simulation.run_until(lambda: number in simulation.endings, ticks=12)
    simulation.finish()
