"""Brings a guest to a snapshot's state: its packages on the path, its imports, its setup code."""

from __future__ import annotations

import gc
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, NoReturn

from .. import cpython
from ..snippet import compiling, frameless, outcome, script, shutdown
from ..snippet.frameless import Steps
from ..system import arenas, procfs, proxy_variables
from ..system.frames import encode
from ..system.sockets import Wire
from . import huge_pages
from .fork_safety import Unforkable
from .inherited_state import InheritedState

if TYPE_CHECKING:
    from ..system.messages.orders import SetUpFrame, WarmFrame

_layers: list[str] = []
_ARENA_BYTES = 20 << 20  # about what the objects of a large library take
# A timer prints it, so it is no part of what the import does.
_FONT_CACHE_NOTICE = b"Matplotlib is building the font cache; this may take a moment.\n"


def warm(job: WarmFrame, channel: Wire, inherited: InheritedState) -> Steps[bytes]:
    """Do a snapshot's imports and setup, and end as `become_parent` does. On failure, exit."""
    own_fds = (0, 1, 2, channel.fd)
    import_ms: dict[str, float] = {}
    preloads, randomness = inherited.preloads, inherited.randomness
    randomness.sources = job["random_sources"]
    for source in randomness.sources:
        if source["watch"]:
            preloads.on_load[source["module"]] = partial(randomness.watch_library, source)
    inherited.libraries.rules = job["fork_rules"]
    try:
        if job["layer"]:
            add_layer(job["layer"])
        randomness.watch()
        for step in job["steps"]:
            if step["is_hidden"]:
                if inherited.has_setup:  # or its pools would be blamed on these imports
                    inherited.stop_pools(own_fds)
                # They count as its memory, used or not, so they get only a small part of the limit.
                arenas.reserve(min(_ARENA_BYTES, job["limits"]["memory_bytes"] // 16))
                yield from _preload(step["imports"], channel, inherited, import_ms)
                continue
            arenas.release()  # setup code may need all of the limit
            preloads.has_run_code = True
            inherited.resume()
            for module in step["imports"]:
                yield from _import(module, channel)
            channel.send({"op": "importing", "module": None})
            if step["setup"]:
                if not inherited.has_setup:  # so that setup's objects can be told from the rest
                    gc.collect()
                    inherited.file_objects += shutdown.flush_files(gc.get_objects())
                    randomness.find_generators()
                    gc.freeze()
                inherited.has_setup = True
                with (
                    inherited.notebook.setup(step["id"], step["setup"]) as path,
                    randomness.watching_setup(),
                ):
                    if error := (yield from _run_setup(step["setup"], path)):
                        _fail(channel, error)
        randomness.refuse_own_seeds()
        if inherited.has_setup or not all(step["is_hidden"] for step in job["steps"]):
            inherited.stop_pools(own_fds)
        gc.collect()
        arenas.release()
        huge_pages.gather()
        return become_parent(channel, inherited, import_ms)
    except Unforkable as obstacle:
        _fail(channel, obstacle.with_traceback(None))
    except Exception as error:  # a module has broken something that the agent relies on
        _fail(channel, error)


def set_up(job: SetUpFrame, channel: Wire, inherited: InheritedState) -> Steps[None]:
    """Do imports and setup for this child alone, and say so. On failure, say why and exit."""
    inherited.preloads.has_run_code = True
    inherited.randomness.watch()  # since a workspace may yet be branched
    for step in job["steps"]:
        imports = "\n".join(f"__import__({module!r})" for module in step["imports"])
        error = yield from frameless.call(exec, imports, {"__name__": "__main__"})
        with inherited.notebook.setup(step["id"], step["setup"]) as path:
            error = error or (yield from _run_setup(step["setup"], path))
        if error:
            _fail(channel, error)
    inherited.randomness.stop_watching()
    shutdown.flush_standard_streams()
    channel.send({"op": "exit", "code": 0})


def _preload(
    modules: list[str], channel: Wire, inherited: InheritedState, import_ms: dict[str, float]
) -> Steps[None]:
    """Import each module on record, as if it were the only one, and put it out of sight."""
    catalogue, randomness = inherited.preloads.catalogue, inherited.randomness
    with inherited.preloads.recording(randomness) as recorder:
        for module in modules:
            state = catalogue.state()
            with randomness.one_import():
                own_ms = yield from _import(module, channel, recorder.one_import())
            if not catalogue.given & ~state[0] & catalogue.spoiled:  # or it would save less
                import_ms[module] = own_ms
            inherited.capture((0, 1, 2, channel.fd))
            catalogue.hide_since(state)
    channel.send({"op": "importing", "module": None})


def _import(
    module: str, channel: Wire, recording: AbstractContextManager[None] | None = None
) -> Steps[float]:
    """Import a module, and return the milliseconds that it took. On failure, say why and exit."""
    channel.send({"op": "importing", "module": module})
    with _refusing_output(), recording or nullcontext():
        started = _own_time_s()
        # As from a script, since some warnings show only there.
        error = yield from frameless.call(exec, f"__import__({module!r})", {"__name__": "__main__"})
        if error:
            _fail(channel, error)
        return (_own_time_s() - started) * 1000


def become_parent(channel: Wire, inherited: InheritedState, import_ms: dict[str, float]) -> bytes:
    """Get ready to fork, and return the `warmed` frame. Raises Unforkable, changing nothing."""
    _freeze(inherited, (0, 1, 2, channel.fd))
    if not inherited.has_setup:
        script.new_main()  # after the freeze, so that a child can collect it as it ends
    script.forget_scratch()
    proxy_variables.forget(os.environ)
    inherited.allow_for_overlay()
    inherited.randomness.prepare()
    preloads = inherited.preloads
    cpython.forget_temporary_names(preloads.catalogue.find)
    preloads.settle()
    return encode(
        {
            "op": "warmed",
            "modules": [name for name in sys.modules if isinstance(name, str)],
            "hidden": preloads.hidden_names(),
            "consulted": preloads.consulted(),
            "import_ms": import_ms,
        }
    )


def _freeze(inherited: InheritedState, own_fds: tuple[int, ...]) -> None:
    """Record the open files and freeze all objects, whose pages a child's collector then skips."""
    if inherited.capture(own_fds):
        inherited.file_objects = shutdown.flush_files(gc.get_objects() + inherited.file_objects)
        inherited.capture(own_fds)
    inherited.randomness.find_generators()
    if inherited.has_setup:
        inherited.frozen.add(gc.get_objects())
    gc.freeze()


def add_layer(directory: str) -> None:
    """Put a directory of packages on the path, ahead of the other packages.

    This is done only inside the jail, since its .pth files and sitecustomize are a caller's code.
    """
    packages = [entry for entry in sys.path if entry.endswith("-packages") or entry in _layers]
    sys.path.insert(sys.path.index(packages[0]) if packages else len(sys.path), directory)
    _layers.insert(0, directory)
    os.environ["PYTHONPATH"] = os.pathsep.join(_layers)
    os.environ["PATH"] = f"{directory}/bin:{os.environ['PATH']}"
    site.addsitedir(directory)


def _own_time_s() -> float:
    """Return a clock that leaves out waits for a core, so a busy host slows no import's time."""
    waited_ns = procfs.read("/proc/self/schedstat").split()[1:2]
    return perf_counter() - sum(map(int, waited_ns)) / 1e9


def _run_setup(source: str, path: str) -> Steps[BaseException | None]:
    """Run setup code in `__main__`. Returns the exception that it raised, or None."""
    try:
        code = compile(source, path, "exec", compiling.future_flags, dont_inherit=True)
    except Exception as error:
        return error.with_traceback(None)
    compiling.keep_future_imports(code)
    return (yield from frameless.call(exec, code, vars(sys.modules["__main__"])))


def _fail(channel: Wire, error: BaseException) -> NoReturn:
    """Report `error` as the end of the warm-up, and exit."""
    channel.send({"op": "ended", "error": outcome.describe_error(error)})
    channel.send({"op": "exit", "code": 1})
    os._exit(1)


@contextmanager
def _refusing_output() -> Iterator[None]:
    """Raise Unforkable if the block prints, since each run would have to print that too."""
    saved = os.dup(1), os.dup(2)
    with tempfile.TemporaryFile() as capture:
        os.dup2(capture.fileno(), 1)
        os.dup2(capture.fileno(), 2)
        yield
        shutdown.flush_standard_streams()
        for fd, original in enumerate(saved, start=1):
            os.dup2(original, fd)
            os.close(original)
        if printed := os.pread(capture.fileno(), 200, 0).replace(_FONT_CACHE_NOTICE, b""):
            raise Unforkable(f"it prints or warns: {printed.decode(errors='replace').strip()!r}")
