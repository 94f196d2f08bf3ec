"""`warmgraph run` with a service up, against `python` of the same environment."""

import argparse
import subprocess
import sys
from pathlib import Path

from ..harness.launch import fair_environment, running_service
from ..harness.report import print_ratios
from ..harness.snippets import SNIPPETS
from ..harness.turns import Timer, checked, in_turns, timed

_SNIPPET = SNIPPETS["print"]

LEGEND = """\
The median from start to exit, in turns. Both load the environment's site packages."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time both commands in turns, and print the table."""
    parser.add_argument("--quick", action="store_true", help="a few rounds, to see that it works")
    rounds = 3 if parser.parse_args().quick else 50
    code = _SNIPPET.code.strip()
    with running_service() as service:
        env = fair_environment() | {"WARMGRAPH_URL": service.url, "WARMGRAPH_TOKEN": service.token}

        def timer(*command: str) -> Timer:
            def run() -> str:
                return subprocess.check_output(
                    [*command, "-c", code], env=env, stdin=subprocess.DEVNULL, text=True
                )

            return timed(checked(command[0], run, _SNIPPET.output))

        warmgraph = str(Path(sys.executable).with_name("warmgraph"))
        timers = {
            f"python -c '{code}'": timer(sys.executable),
            f"warmgraph run -c '{code}'": timer(warmgraph, "run"),
        }
        print_ratios(in_turns(rounds, timers), "ms", LEGEND)
