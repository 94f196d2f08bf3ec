"""The `warmgraph` command. Each command imports what it needs when it runs, to start quickly.

Start at `app`, the tree of commands, whose functions are in `commands/`. They reach the service
through the client, as any program does. Nothing imports this package.
"""

import gc
import os
import sys
from io import TextIOWrapper

from ...client.errors import Refused, WarmgraphError
from . import shortcut
from .exits import FAILED


def main() -> None:
    """Run the command line, and turn an expected error into a message and exit code 2."""
    if isinstance(sys.stdout, TextIOWrapper):  # a name, or a tree's lines, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch()
    except WarmgraphError as error:
        print(f"warmgraph: {error}", file=sys.stderr)
        if isinstance(error, Refused):  # setup code that failed has output and a traceback
            sys.stderr.write(error.problem.get("output") or "")
            if isinstance(raised := error.problem.get("error"), dict):
                sys.stderr.write(raised.get("traceback", ""))
        sys.exit(FAILED)
    except OSError as cause:
        if not isinstance(cause, BrokenPipeError):  # as in `warmgraph snapshot list | head`
            print(f"warmgraph: {cause}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing at exit would fail again
        sys.exit(FAILED)


def _dispatch() -> None:
    """Run the command: by the shortcut if that takes it, or else through typer."""
    if (code := shortcut.run(sys.argv[1:])) is not None:
        sys.exit(code)
    # httpx would import its own command line, and rich with it. It does without if that fails.
    sys.modules.setdefault("httpx._main", None)  # pyright: ignore[reportArgumentType]
    gc.disable()  # what the imports make lives as long as the process
    from ...sandboxes.protocol import SetupError
    from .app import app

    gc.freeze()
    gc.enable()
    try:
        app()
    except SetupError as fault:
        raise WarmgraphError(str(fault)) from None
