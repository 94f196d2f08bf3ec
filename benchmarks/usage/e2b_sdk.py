"""A sandbox made, used and killed through E2B's SDK, beside a fresh Jupyter kernel."""

import argparse

from e2b_code_interpreter import Sandbox

from ..harness.launch import fair_environment, running_service
from ..harness.report import print_ratios
from ..harness.snippets import SNIPPETS
from ..harness.turns import checked, in_turns, timed
from ..peers.jupyter import kernel

LEGEND = """\
Medians, in turns, of starting, running the pandas snippet and ending. The service is up and its
snapshot is warm. The kernel is driven by jupyter_client over Unix sockets, with no jail, and is
killed without a wait for it to shut down."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time both in turns, and print the table."""
    parser.add_argument("--rounds", type=int, default=10)
    rounds, snippet = parser.parse_args().rounds, SNIPPETS["pandas"]
    with running_service() as service:
        url = f"{service.url}/e2b"

        def in_sandbox() -> str:
            with Sandbox.create(
                api_url=url, sandbox_url=url, domain="localhost", api_key=service.token
            ) as sandbox:
                return "".join(sandbox.run_code(snippet.code).logs.stdout)

        def in_kernel() -> str:
            with kernel(fair_environment()) as run:
                return run(snippet.code)

        ways = {"warmgraph, through E2B's SDK": in_sandbox, "a fresh Jupyter kernel": in_kernel}
        timers = {name: timed(checked(name, way, snippet.output)) for name, way in ways.items()}
        print_ratios(in_turns(rounds, timers), "ms", LEGEND)
