"""The life of one instance: it runs a snippet the way `python -u main.py` would."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from os import _exit
from types import TracebackType
from typing import Any, NoReturn

from ...guest.snippet import builtin_functions, finalisers, script, shutdown
from ...guest.snippet.compiling import Program, compile_script
from ...guest.snippet.frameless import Steps
from ...guest.snippet.statements import DEFAULT_HOOK, Ending
from ...guest.system.frames import Message, encode, from_json
from . import baking, blame, calls, heap, host, library, streams

_WORK = "/work"
_ABORTED = -6
_AT_START_UP = (
    *("__main__", "abc", "codecs", "encodings", "genericpath", "io", "os", "posixpath", "site"),
    *("stat", "zipimport", "_frozen_importlib", "_frozen_importlib_external", "_collections_abc"),
)
# Made ahead, since by then nothing can be.
_OUT_OF_MEMORY = encode({"op": "exit", "code": 1, "memory": True}).decode("latin-1")
_finalised: dict[int, object] = {}


class _Bridge(builtin_functions.Bridge):
    def send_encoded(self, frame: bytes) -> bool:
        host.tell(frame.decode("latin-1"))
        return True


class Life:
    """`arrive`, `run` and `describe` are the component's exports."""

    def __init__(self, consulted: set[str]) -> None:
        no_wire: Any = None
        self._consulted = consulted
        self._path = [_WORK, library.FOLDER, *({baking.SITE} & {*sys.path})]
        self._bridge = _Bridge(no_wire)
        self._ending = Ending(self._bridge)
        self._unseen: list[str] = []
        self._doubt: Message = {}
        self.run = _driver(self._run())
        self.describe = _driver(self._ending.describe())

    def arrive(self) -> None:
        """Before there is a job. The compilation only copies the pages that the real one needs."""
        os.chdir(_WORK)
        sys.path[:] = self._path
        script.new_main()
        script.take_name(_WORK)
        compile_script(b"print(1)", "", False)

    def _run(self) -> Steps[None]:
        ending = self._ending
        try:
            job = from_json(host.job())
            self._prepare(job)
            yield from ending.reach(*self._compile(job), self._print)
            error = getattr(sys, "last_exc", None)
            if ending.exit_code and isinstance(error, BaseException) and not self._doubt:
                self._judge(error)  # the snippet has an excepthook of its own
            yield from shutdown.join_threads_and_run_handlers()
            if not shutdown.flush_standard_streams():
                ending.exit_code = shutdown.FLUSH_FAILED
            with suppress(Exception):
                shutdown.release_objects([], False, finalisers.FrozenObjects())
            self._bridge.send({"op": "exit", "code": ending.exit_code, **self._doubt})
        except MemoryError:
            _run_out()

    def _prepare(self, job: Message) -> None:
        if late := self._consulted.intersection(job["env"]):
            _leave(1, unfit=f"a baked import has already looked for {min(late)}")
        self._unseen = job["unseen"]
        self._bridge.begin(job["callbacks"], 0 if job["callbacks"] else None)
        os.environ.update(job["env"])
        if job["inputs"]:
            vars(sys.modules["__main__"]).update(from_json(job["inputs"]))
        if shadowed := [name for name in job["modules"] if name in sys.modules]:
            script.forget_modules(shadowed, all_others=True)

    def _compile(self, job: Message) -> tuple[Program | None, BaseException | None]:
        try:
            source = job["code"].encode("latin-1")
            return compile_script(source, script.path(), bool(job["callbacks"])), None
        except Exception as error:
            if not isinstance(error, SyntaxError):
                self._doubt = {"unfit": "its compiler has less room"}
            return None, error.with_traceback(None)

    def _print(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        """Output that has been streamed would keep the job from moving on to another rung."""
        self._judge(error)
        if self._doubt:
            self._doubt["withheld"] = True
        else:
            DEFAULT_HOOK(kind, error, traceback)

    def _judge(self, error: BaseException) -> None:
        if blame.is_out_of_memory(error):
            _run_out()
        with suppress(Exception):
            self._doubt = self._doubt or blame.doubt(error, self._unseen)


def bake() -> Life:
    library.keep()
    baking.import_common()
    calls.install_loop()
    builtin_functions.__dict__["Callbacks"] = calls.Calls
    shutdown.__dict__["finalise"] = _finalise
    # WASI can say only whether an exit was a success, and it has no clock for CPU time.
    os.__dict__.update(_exit=lambda code: _leave(code & 0xFF), abort=lambda: _leave(_ABORTED))
    time.__dict__.update(process_time=host.cpu, process_time_ns=lambda: int(host.cpu() * 1e9))
    script.AT_START_UP.update(_AT_START_UP, sys.builtin_module_names)
    life = Life(baking.import_packages())
    streams.write_whole()
    library.adopt_imported()
    heap.rehearse()
    heap.settle()
    return life


def _driver(steps: Steps[None]) -> Callable[[], None]:
    """All in C, so that no frame lies beneath the snippet. `guest.frameless` says how."""
    return partial(deque(maxlen=0).extend, map(methodcaller("close"), steps))


def _finalise(value: Any) -> None:
    if id(value) not in _finalised:
        _finalised[id(value)] = value
        with suppress(Exception):
            value.__del__()


def _leave(code: int, **more: object) -> NoReturn:
    host.tell(encode({"op": "exit", "code": code, **more}).decode("latin-1"))
    _exit(0)


def _run_out() -> NoReturn:
    host.tell(_OUT_OF_MEMORY)
    _exit(0)
