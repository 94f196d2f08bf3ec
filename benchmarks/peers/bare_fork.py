"""The yardstick: a preloaded, frozen interpreter that forks, runs and reaps. No jail, no HTTP."""

import gc
import os
import sys
from collections.abc import Sequence

from . import in_rotation, serve


def main(codes: Sequence[str], preload: Sequence[str]) -> None:
    """Preload, and then time `codes` whenever the harness asks."""
    _held = warm(preload)
    serve(in_rotation(fork_run_reap, codes))


def warm(preload: Sequence[str]) -> dict[str, object]:
    """Import the modules or run the statements in `preload`, and return the frozen globals."""
    held: dict[str, object] = {}
    for each in preload:
        exec(f"import {each}" if each.replace(".", "").isidentifier() else each, held)
    gc.freeze()
    return held


def fork_run_reap(code: str) -> str:
    """Run code in a forked child, and return what it printed."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(writer, 1)
            exec(code, {"__name__": "__main__"})
            sys.stdout.flush()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(0)
    os.close(writer)
    output = b""
    while chunk := os.read(reader, 65536):
        output += chunk
    os.close(reader)
    os.waitpid(pid, 0)
    return output.decode()
