"""The `warmgraph` command. Each command imports what it needs when it runs, to start quickly.

app         the tree of commands
shortcut    a plain `run`, tried before typer is imported
serve, runs, batch, graph, snapshots, tokens, operations, mcp   the commands
common      finding a service, and printing
flags       those that mirror the fields of `/execute`
inputs      reading a script and its input; `lines` reads a batch
saving      fetched files and pictures
exits       the command's own exit codes
"""

import os
import sys
from io import TextIOWrapper

from ...client.errors import WarmgraphError
from . import shortcut
from .exits import FAILED


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a name, or a tree's lines, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch()
    except WarmgraphError as problem:
        print(f"warmgraph: {problem}", file=sys.stderr)
        for key in ("output", "error"):  # of setup code that failed
            said = getattr(problem, "problem", {}).get(key)
            print(
                said.get("traceback", "") if isinstance(said, dict) else said or "",
                end="",
                file=sys.stderr,
            )
        sys.exit(FAILED)
    except OSError as cause:
        if not isinstance(cause, BrokenPipeError):  # as in `warmgraph snapshot list | head`
            print(f"warmgraph: {cause}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing at exit would fail again
        sys.exit(FAILED)


def _dispatch() -> None:
    if (code := shortcut.run(sys.argv[1:])) is not None:
        sys.exit(code)
    from ...sandboxes.protocol import SetupError
    from .app import app

    try:
        app()
    except SetupError as fault:
        raise WarmgraphError(str(fault)) from None
