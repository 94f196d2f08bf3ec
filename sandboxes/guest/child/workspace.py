"""A guest that stays: one call after another in the same `__main__`, until it ends or branches."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from os import _exit, close, dup2, getpid
from signal import ITIMER_REAL, setitimer
from traceback import print_exception

from ..forking import warmup
from ..forking.inherited_state import InheritedState, Unforkable
from ..snippet import interrupts, rich_output, script, shutdown
from ..snippet.builtin_functions import Bridge
from ..snippet.compiling import compile_script
from ..snippet.frameless import Steps
from ..snippet.statements import Ending
from ..system import folders
from ..system.frames import Frame, Message, from_json
from ..warden.child_process import nameless_file
from . import runner
from .event_loop import Loop

# Only such a call can appear in the traceback of a later one, so only its source is kept.
_DEFINES = re.compile(rb"\b(def|class|lambda|for)\b").search


class Workspace:
    def __init__(
        self, bridge: Bridge, heritage: InheritedState, next_job: Callable[[], Frame]
    ) -> None:
        self._bridge, self._heritage, self._next_job = bridge, heritage, next_job
        self._calls = 0
        self._loop = Loop()
        self._has_input = False

    def serve(self, opening: Message) -> Steps[None]:
        """Returns once this process is fit to be the parent of branches."""
        self._heritage.has_setup = True
        self._bridge.begin({}, None)
        script.set_environment(opening["env"])
        interrupts.listen()
        while True:
            job, blob = self._next_job()
            rich_output.begin_call()
            interrupts.heed_one()
            if job["op"] == "call":
                yield from self._call(job, blob)
            elif job["op"] == "use_layer":
                self._use_layer(job)
            elif job["op"] == "freeze" and self._freeze():
                return

    def _call(self, job: Message, blob: bytes) -> Steps[None]:
        pid, source = getpid(), blob[: job["code_bytes"]]
        self._set_input(blob[job["code_bytes"] :])
        # Python goes by the directory's time, which may not have moved since the last call.
        sys.path_importer_cache.pop(script.work(), None)
        runner.prepare(job, source, self._bridge)
        self._calls += 1
        name = f"<call {self._calls}>"
        lines = [f"{line}\n" for line in source.decode(errors="replace").split("\n")]
        linecache.cache[name] = (len(source), None, lines, name)
        try:
            program, error = compile_script(source, name, may_await=True), None
        except Exception as fault:
            program, error = None, fault.with_traceback(None)
        ending = Ending(self._bridge, self._loop.run)
        with self._heritage.randomness.watching():
            yield from ending.reach(program, error, print_exception)
        setitimer(ITIMER_REAL, 0)  # an alarm that went off between calls would end the process
        shutdown.flush_standard_streams()
        if getpid() != pid:  # a copy that the code forked has run to the end
            _exit(ending.exit_code)
        self._bridge.end()
        if not _DEFINES(source):
            linecache.cache.pop(name, None)
        if not ending.announce_exit():
            _exit(ending.exit_code)
        if ending.has_more:
            self._next_job()
            interrupts.heed_one()
            yield from ending.describe()
        rich_output.close_shown()

    def _set_input(self, data: bytes) -> None:
        is_closed = getattr(vars(sys).get("stdin"), "closed", False)  # as `exit()` leaves it
        if data or self._has_input or is_closed:
            folders.fill(fd := nameless_file(), data)
            dup2(fd, 0)
            close(fd)
            sys.stdin = open(0, errors="surrogateescape", closefd=False)  # noqa: SIM115
        self._has_input = bool(data)

    def _use_layer(self, job: Message) -> None:
        loaded = sorted(set(from_json(job["modules"])) & sys.modules.keys())
        if loaded:
            self._bridge.send({"op": "refused", "message": ", ".join(loaded), "modules": loaded})
            return
        if job["name"]:
            with suppress(Exception):  # from a .pth file
                warmup.add_layer(os.path.join(os.path.dirname(script.work()), "home", job["name"]))
        self._bridge.send({"op": "exit", "code": 0})

    def _freeze(self) -> bool:
        try:
            self._set_input(b"")
            self._loop.rest()
            self._heritage.legacy.agents_own = self._loop.parts()
            self._heritage.refuse_databases()
            warmup.become_parent(self._bridge.channel, self._heritage, {})
        except Exception as cause:
            obstacle = (
                cause if isinstance(cause, Unforkable) else Unforkable(f"it raised {cause!r}")
            )
            self._bridge.send({"op": "refused", "message": str(obstacle), "fix": obstacle.fix})
            return False
        return True
