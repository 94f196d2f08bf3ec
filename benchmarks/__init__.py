"""Measurements of warmgraph. Run each from the root of a checkout, as `python -m benchmarks.NAME`.

    compare   latency and throughput beside a bare fork and other peers (`make bench`)
    costs     where a call's CPU time and page faults go (`make bench-costs`)
    targets   HumanEval, memory, the command line and idle CPU (`make bench-targets`)
    model     an embedding from a snapshot that holds the model (`make bench-model`)
    graph     planning and start-up at scale, and the self-growing tree (`make bench-graph`)
    agents    workspace calls, callbacks and branches (`make bench-agents`)
    rungs     the light rungs beside their bare engines (`make bench-rungs`)
    container the container rung beside docker exec and docker run (`make bench-container`)
    qemu      restored children beside booted guests (`make bench-qemu`)
    teams     one principal while another fills the queue (`make bench-teams`)
    cluster   the hop through Ray, and the front's ceiling (`make bench-cluster`)
    soak      many runs amid faults, then a search for leaks (`make soak`)

They share `launch` (a service of their own), `light_client`, `stats` and `table`. They time
warmgraph as a user meets it, through its command and its HTTP routes.
"""

import sys
from collections.abc import Callable


class BenchmarkError(Exception):
    """Something went wrong that would make the figures meaningless."""


def run_main(main: Callable[[], object]) -> None:
    """A BenchmarkError ends the program with its message, and no traceback."""
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
