"""`warmgraph run` with a service up, against `python` of the same environment."""

import subprocess
import sys
from pathlib import Path

from .launch import fair_environment, running_service
from .snippets import SNIPPETS
from .turns import Timer, checked, in_turns, timed

_SNIPPET = SNIPPETS["print"]

LEGEND = """\
Commands: the median from start to exit, in turns. Both load the environment's site packages."""


def milliseconds(rounds: int) -> dict[str, float]:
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
        return in_turns(rounds, timers)
