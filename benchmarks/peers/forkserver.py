"""`multiprocessing`'s forkserver with the imports preloaded, and a new process for each call."""

import io
import multiprocessing
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from . import in_rotation, serve

_CONTEXT = multiprocessing.get_context("forkserver")


def main(codes: Sequence[str], preload: Sequence[str]) -> None:
    """Preload, and then time `codes` whenever the harness asks."""
    # The first two are what each child would otherwise import just to unpickle its task.
    _CONTEXT.set_forkserver_preload([__name__, "multiprocessing.popen_forkserver", *preload])
    serve(in_rotation(_start_run_join, codes))


def _start_run_join(code: str) -> str:
    reader, writer = _CONTEXT.Pipe(duplex=False)
    with reader:
        with writer:
            process = _CONTEXT.Process(target=_run, args=(code, writer))
            process.start()
        output = reader.recv_bytes()
    process.join()
    process.close()
    return output.decode()


def _run(code: str, writer: Connection) -> None:
    sys.stdout = captured = io.StringIO()
    exec(code, {"__name__": "__main__"})
    writer.send_bytes(captured.getvalue().encode())
