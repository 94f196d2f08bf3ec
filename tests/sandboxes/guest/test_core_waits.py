"""Which part of a run's time is put down to waiting for a core."""

import pytest
from warmgraph.sandboxes.guest.system.core_waits import CoreWaits


@pytest.mark.parametrize(
    ("seconds", "waited_s"),
    [
        pytest.param([(1, 1)] * 4, 0, id="a spinner alone"),
        pytest.param([(0, 0)] * 4, 0, id="a sleeper"),
        pytest.param([(0.25, 1)] * 4, 3, id="a spinner with a quarter of a core"),
        pytest.param([(2, 2)] * 4, 0, id="many spinners that have every core"),
        pytest.param([(1, 2)] * 4, 2, id="two spinners with half of two cores"),
        pytest.param([(0.5, 1), (0.5, 0)] * 2, 0, id="one that sleeps half the time"),
        pytest.param([(0.5, 0)] * 4, 0, id="one that is always caught asleep"),
        pytest.param([(0, 1)] * 100, 40, id="one that never gets a core"),
    ],
)
def test_only_time_that_others_took_is_excused(seconds, waited_s):
    """Each second is given as the CPU time used in it, and the cores wanted at its end."""
    waits, cpu_s = CoreWaits(timeout_s=10, now=0), 0
    for now, (used_s, wanted) in enumerate(seconds, start=1):
        cpu_s += used_s
        waits.sample(now, cpu_s, wanted)
    assert waits.waited_s == waited_s
