"""Brings a guest to a snapshot's state: its packages on the path, its imports, its setup code."""

from __future__ import annotations

import gc
import linecache
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NoReturn

from ..snippet import frameless, outcome, script, shutdown
from ..snippet.frameless import Steps
from ..system import procfs
from ..system.frames import Message
from ..system.sockets import Wire
from . import huge_pages
from .inherited_state import InheritedState, Unforkable

_layers: list[str] = []
# A timer prints it, so it is no part of what the import does.
_OF_A_SLOW_MACHINE = b"Matplotlib is building the font cache; this may take a moment.\n"


def warm(job: Message, channel: Wire, heritage: InheritedState) -> Steps[None]:
    """Returns once this process is fit to be a parent. Otherwise it says why, and ends."""
    own_fds = (0, 1, 2, channel.fd)
    consulted: set[str] = set()
    import_ms: dict[str, float] = {}
    try:
        if job["layer"]:
            add_layer(job["layer"])
        for step in job["steps"]:
            for module in step["imports"]:
                channel.send({"op": "importing", "module": module})
                with _noting_variables(consulted), _refusing_output():
                    started = _own_time_s()
                    # As from a script, since some warnings show only there.
                    error = yield from frameless.call(
                        exec, f"__import__({module!r})", {"__name__": "__main__"}
                    )
                    import_ms[module] = (_own_time_s() - started) * 1000
                if error:
                    _fail(channel, error)
                heritage.settle(own_fds)
            channel.send({"op": "importing", "module": None})
            if step["setup"]:
                if not heritage.has_setup:  # so that the legacy is of setup's objects alone
                    gc.collect()
                    _freeze(heritage, own_fds)
                heritage.has_setup = True
                with heritage.randomness.watching():
                    error = yield from _run_setup(step["setup"], f"<setup of {step['id']}>")
                if error:
                    _fail(channel, error)
        gc.collect()
        huge_pages.gather()
        become_parent(channel, heritage, {"consulted": sorted(consulted), "import_ms": import_ms})
    except Unforkable as obstacle:
        _fail(channel, obstacle.with_traceback(None))
    except Exception as error:  # a module has broken something that the agent relies on
        _fail(channel, error)


def become_parent(channel: Wire, heritage: InheritedState, report: Message) -> None:
    """Raises Unforkable, with nothing changed."""
    _freeze(heritage, (0, 1, 2, channel.fd))
    if not heritage.has_setup:
        script.new_main()  # after the freeze, so that a child can collect it as it ends
    script.forget_scratch()
    heritage.randomness.prepare()
    modules = [name for name in sys.modules if isinstance(name, str)]
    channel.send(
        report | {"op": "warmed", "modules": modules, "at_start_up": [*script.AT_START_UP]}
    )


def _freeze(heritage: InheritedState, own_fds: tuple[int, ...]) -> None:
    """Frozen objects are never visited by a child's collector, so their pages stay shared."""
    if heritage.settle(own_fds):
        heritage.file_objects = shutdown.flush_files(gc.get_objects() + heritage.file_objects)
        heritage.settle(own_fds)
    if heritage.has_setup:
        heritage.legacy.add(gc.get_objects())
    gc.freeze()


def add_layer(directory: str) -> None:
    """Only now, inside the jail: a layer's .pth files and sitecustomize are a caller's code."""
    later = [
        n for n, entry in enumerate(sys.path) if entry.endswith("-packages") or entry in _layers
    ]
    sys.path.insert(later[0] if later else len(sys.path), directory)
    _layers.insert(0, directory)
    os.environ["PYTHONPATH"] = os.pathsep.join(_layers)
    os.environ["PATH"] = f"{directory}/bin:{os.environ['PATH']}"
    site.addsitedir(directory)


def _own_time_s() -> float:
    """Without the wait for a core, which on a busy host would make any import look slow."""
    waited_ns = procfs.read("/proc/self/schedstat").split()[1:2]
    return perf_counter() - sum(map(int, waited_ns)) / 1e9


def _run_setup(source: str, name: str) -> Steps[BaseException | None]:
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    except Exception as error:
        return error.with_traceback(None)
    return (yield from frameless.call(exec, code, vars(sys.modules["__main__"])))


def _fail(channel: Wire, error: BaseException) -> NoReturn:
    channel.send({"op": "ended", "error": outcome.describe_error(error)})
    channel.send({"op": "exit", "code": 1})
    os._exit(1)


@contextmanager
def _refusing_output() -> Iterator[None]:
    """What an import prints has to be printed in every run, so it cannot be done ahead."""
    saved = os.dup(1), os.dup(2)
    with tempfile.TemporaryFile() as capture:
        os.dup2(capture.fileno(), 1)
        os.dup2(capture.fileno(), 2)
        yield
        shutdown.flush_standard_streams()
        for fd, original in enumerate(saved, start=1):
            os.dup2(original, fd)
            os.close(original)
        if printed := os.pread(capture.fileno(), 200, 0).replace(_OF_A_SLOW_MACHINE, b""):
            raise Unforkable(f"it prints or warns: {printed.decode(errors='replace').strip()!r}")


@contextmanager
def _noting_variables(consulted: set[str]) -> Iterator[None]:
    """Which variables an import looks up, so that a request that sets one is not ignored."""
    environ: Any = os.environ
    encode = environ.encodekey

    def noting(name: str) -> bytes:
        encoded = encode(name)  # which refuses a name that is not text
        # Going through the whole environment, as a copy does, is not looking anything up.
        if sys._getframe(2).f_code.co_name not in ("__iter__", "copy", "__or__"):
            consulted.add(name)
        return encoded

    environ.encodekey = noting
    try:
        yield
    finally:
        environ.encodekey = encode
