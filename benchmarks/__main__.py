"""Runs one benchmark: `python -m benchmarks NAME [OPTIONS]`, from the root of a checkout."""

import argparse
import sys
from importlib import import_module

from . import BenchmarkError

# Each is imported only when it is run, since some need Ray, Docker or an extra.
BENCHMARKS = {
    "summary": ("summary", "the main ratios of speed and memory, as root or another user"),
    "compare": ("latency.compare", "latency and throughput beside a bare fork and other peers"),
    "costs": ("latency.costs", "where a call's CPU time and page faults go"),
    "model": ("latency.model", "an embedding from a snapshot and from cold (--python PATH)"),
    "agents": ("usage.agents", "workspace calls, callbacks and branches"),
    "commands": ("usage.commands", "`true` in a workspace beside docker exec"),
    "e2b": ("usage.e2b_sdk", "a sandbox through E2B's SDK beside a fresh Jupyter kernel"),
    "branching": ("usage.branching", "branching 200 MB beside a fork, and many files beside few"),
    "pausing": ("usage.pausing", "waking beside a new Jupyter kernel, and 1,000 paused workspaces"),
    "humaneval": ("usage.humaneval", "HumanEval as one batch, beside cold interpreters"),
    "languages": ("usage.languages", "100 test cases of a C++ program beside no jail"),
    "memory": ("usage.memory", "many live children beside a few interpreters"),
    "printing": ("usage.printing", "the CPU time of 200,000 prints beside `python`"),
    "network": ("usage.network", "a guest's download through the proxy, beside a direct one"),
    "cli": ("usage.cli", "`warmgraph run` beside `python`"),
    "idle": ("usage.idle", "the CPU time of an idle service"),
    "large": ("usage.large", "the wait of /healthz while a 60 MiB request is served"),
    "teams": ("usage.teams", "one principal while another keeps 500 runs queued"),
    "neighbours": ("usage.neighbours", "a small run beside one that spins in 24 processes"),
    "cluster": ("usage.cluster", "the hop through Ray, and the front's ceiling (as root)"),
    "rungs": ("rungs.light", "the wasm and monty rungs beside their bare engines"),
    "container": ("rungs.container", "the container rung beside docker exec and docker run"),
    "qemu": ("rungs.qemu", "restored QEMU children beside booted guests"),
    "graph": ("graph.main", "planning and start-up at scale, and the self-growing tree"),
    "soak": (
        "soak.main",
        "runs, workspaces, streams and edits amid faults, then a search for leaks",
    ),
}


def main() -> None:
    """Run the benchmark that the first argument names, which parses the other arguments."""
    chooser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"  {name:12}{about}" for name, (_, about) in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="one of those below")
    name = chooser.parse_args(sys.argv[1:2] or ["--help"]).name
    del sys.argv[1]
    module = import_module(f".{BENCHMARKS[name][0]}", __package__)
    try:
        module.main(argparse.ArgumentParser(f"{chooser.prog} {name}", description=module.__doc__))
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
