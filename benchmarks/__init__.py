"""Measurements of warmgraph. Run each from the root of a checkout, as `python -m benchmarks.NAME`.

    compare   latency and throughput beside a bare fork and other peers (`make bench`)
    targets   HumanEval, memory, the command line and idle CPU (`make bench-targets`)
    model     an embedding from a snapshot that holds the model (`make bench-model`)
    graph     planning and start-up at scale, and the self-growing tree (`make bench-graph`)
    agents    workspace calls, callbacks and branches (`make bench-agents`)
    rungs     the light rungs beside their bare engines (`make bench-rungs`)
    soak      many runs amid faults, then a search for leaks (`make soak`)

They share `launch` (a service of their own), `light_client`, `stats` and `table`. They time
warmgraph as a user meets it, through its command and its HTTP routes.
"""


class BenchmarkError(Exception):
    """Something went wrong that would make the figures meaningless."""
