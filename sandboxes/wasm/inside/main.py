"""Runs one snippet in a wasm instance, the way `python -u main.py` would."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from os import _exit
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from ...guest import cpython
from ...guest.snippet import finalisers, frameless, script, shutdown, warden_client
from ...guest.snippet.compiling import CompiledScript, compile_script
from ...guest.snippet.frameless import Steps
from ...guest.snippet.statements import DEFAULT_HOOK, CodeRun
from ...guest.system.frames import Message, encode, from_json
from . import baking, blame, calls, generators, heap, host, library, streams

if TYPE_CHECKING:
    from ...guest.system.messages.answers import WasmDoubt
    from ...guest.system.messages.child import ExitFrame

_WORK = "/work"
_ABORTED = -6
_AT_START_UP = (
    *("__main__", "abc", "codecs", "encodings", "genericpath", "io", "os", "posixpath", "site"),
    *("stat", "zipimport", "_frozen_importlib", "_frozen_importlib_external", "_collections_abc"),
)
# Made ahead, since by then nothing can be.
_OUT_OF_MEMORY = encode({"op": "exit", "code": 1, "memory": True}).decode("latin-1")
_finalised: dict[int, object] = {}


class _WasmWardenClient(warden_client.WardenClient):
    """Sends frames through the worker's `tell`, since there is no socket."""

    def send_encoded(self, frame: bytes) -> bool:
        """Hand an encoded frame to the worker."""
        host.tell(frame.decode("latin-1"))
        return True


class WasmInstance:
    """One instance of the component. `arrive`, `run` and `describe` are its exports."""

    def __init__(self, consulted: set[str]) -> None:
        no_wire: Any = None
        self._consulted = consulted
        self._path = [_WORK, library.FOLDER]
        if baking.SITE in sys.path:
            self._path.append(baking.SITE)
        self._warden = _WasmWardenClient(no_wire)
        self._code_run = CodeRun(self._warden)
        self._unseen: list[str] = []
        self._doubt: WasmDoubt = {}
        self.run = frameless.driver(self._run())
        self.describe = frameless.driver(self._code_run.describe())

    def arrive(self) -> None:
        """Set up `__main__` before there is a job, and copy the pages that compiling needs."""
        generators.reseed()
        os.chdir(_WORK)
        sys.path[:] = self._path
        script.new_main()
        script.set_work_directory(_WORK)
        compile_script(b"print(1)", "", False)

    def _run(self) -> Steps[None]:
        """Fetch the job, run it, shut down as an interpreter does, and send `exit`."""
        code_run = self._code_run
        try:
            job = from_json(host.job())
            self._prepare(job)
            compiled, error = self._compile(job)
            yield from code_run.execute(compiled, error, self._print_uncaught)
            error = getattr(sys, "last_exc", None)
            if code_run.exit_code and isinstance(error, BaseException) and not self._doubt:
                self._judge(error)  # the snippet has an excepthook of its own
            yield from shutdown.join_threads_and_run_handlers()
            if not shutdown.flush_standard_streams():
                code_run.exit_code = shutdown.FLUSH_FAILED
            with suppress(Exception):
                shutdown.release_objects([], False, finalisers.FrozenObjects())
            self._warden.send({"op": "exit", "code": code_run.exit_code, **self._doubt})
        except MemoryError:
            _exit_out_of_memory()

    def _prepare(self, job: Message) -> None:
        """Install the job's builtins, environment variables and inputs."""
        if late := self._consulted.intersection(job["env"]):
            reason = f"a baked import has already looked for {min(late)}"
            _exit_with({"op": "exit", "code": 1, "unfit": reason})
        self._unseen = job["unseen"]
        self._warden.begin_job(job["callbacks"], 0 if job["callbacks"] else None)
        os.environ.update(job["env"])
        if job["inputs"]:
            vars(sys.modules["__main__"]).update(from_json(job["inputs"]))
        if shadowed := [name for name in job["modules"] if name in sys.modules]:
            script.forget_modules(shadowed, all_others=True)

    def _compile(self, job: Message) -> tuple[CompiledScript | None, BaseException | None]:
        """Return the compiled snippet, or the error from compiling it."""
        try:
            source = job["code"].encode("latin-1")
            return compile_script(source, script.main_path(), bool(job["callbacks"])), None
        except Exception as error:
            if not isinstance(error, SyntaxError):
                self._doubt = {"unfit": "its compiler has less room"}
            return None, error.with_traceback(None)

    def _print_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        """Print a traceback, unless wasm may be its cause.

        Output that has been streamed would keep the job from moving on to another rung.
        """
        self._judge(error)
        if self._doubt:
            self._doubt["withheld"] = True
        else:
            DEFAULT_HOOK(kind, error, traceback)

    def _judge(self, error: BaseException) -> None:
        """Record whether wasm may have caused `error`. Exits if memory ran out."""
        if blame.is_out_of_memory(error):
            _exit_out_of_memory()
        with suppress(Exception):
            self._doubt = self._doubt or blame.doubt(error, self._unseen)


def bake() -> WasmInstance:
    """Do all that can be done before the heap's snapshot, and return the instance in it."""
    library.store_all()
    baking.import_common()
    calls.install_loop()
    warden_client.__dict__["CallbackClient"] = calls.WasmCallbackClient
    cpython.__dict__["call_finaliser"] = _finalise
    # WASI can say only whether an exit was a success, and it has no clock for CPU time.
    os.__dict__["_exit"] = lambda code: _exit_with({"op": "exit", "code": code & 0xFF})
    os.__dict__["abort"] = lambda: _exit_with({"op": "exit", "code": _ABORTED})
    time.__dict__.update(process_time=host.cpu, process_time_ns=lambda: int(host.cpu() * 1e9))
    script.AT_START_UP.update(_AT_START_UP, sys.builtin_module_names)
    with generators.noting_seeds():
        instance = WasmInstance(baking.import_packages())
    streams.write_whole()
    library.take_over_imported()
    heap.warm_caches()
    heap.fill_holes()
    return instance


def _finalise(value: Any) -> None:
    """Run an object's `__del__` at most once, in place of `cpython.call_finaliser`."""
    if id(value) not in _finalised:
        _finalised[id(value)] = value
        with suppress(Exception):
            value.__del__()


def _exit_with(frame: ExitFrame) -> NoReturn:
    """Send an `exit` frame, and end the instance."""
    host.tell(encode(frame).decode("latin-1"))
    _exit(0)


def _exit_out_of_memory() -> NoReturn:
    """Report that memory ran out, without allocating any, and end the instance."""
    host.tell(_OUT_OF_MEMORY)
    _exit(0)
