"""A workspace's interpreter: one call after another in the same `__main__`."""

from __future__ import annotations

import sys
from os import _exit, close, dup2, getpid
from signal import ITIMER_REAL, setitimer
from traceback import print_exception
from typing import TYPE_CHECKING

from ..forking import fork_safety, warmup
from ..forking.inherited_state import InheritedState
from ..snippet import interrupts, rich_output, script, shutdown
from ..snippet.compiling import CompiledScript, compile_script, keep_future_imports
from ..snippet.frameless import Steps
from ..snippet.statements import CodeRun
from ..snippet.warden_client import WardenClient
from ..system import folders
from ..warden.child_process import nameless_file
from . import runner
from .channel import receive_job
from .environment_report import EnvironmentReport
from .event_loop import LastingEventLoop, needs_running_loop
from .saved_state import SavedState

if TYPE_CHECKING:
    from ..system.messages.orders import CallFrame, OpenFrame, UseLayerFrame


class WorkspaceLoop:
    """Serves the jobs of a child that stays as a workspace."""

    def __init__(self, warden: WardenClient, inherited: InheritedState) -> None:
        self._warden = warden
        self._inherited = inherited
        self._notebook = inherited.notebook
        self._event_loop = LastingEventLoop()
        self._saved_state = SavedState(warden, inherited)
        self._has_stdin = False

    def serve(self, opening: OpenFrame) -> Steps[None]:
        """Do one job after another. Returns only once this process is the parent of branches."""
        self._inherited.has_setup = True
        self._saved_state.note_snapshot()
        if opening.get("is_replacement"):
            self._saved_state.start_afresh()
        self._warden.begin_job({}, None)
        script.set_environment(opening["env"])
        self._notebook.open()
        self._environment = EnvironmentReport(self._warden)
        self._environment.send_if_changed()
        self._inherited.preloads.has_run_code = True
        self._inherited.randomness.watch()
        yield from runner.import_first(opening["imports"])
        interrupts.install_handler()
        while True:
            job, blob, callback_fd = receive_job(self._warden.channel)
            rich_output.begin_call()
            interrupts.accept_one()
            if job["op"] == "call":
                yield from self._call(job, blob, callback_fd)
            elif job["op"] == "save_or_load" and callback_fd is not None:
                ending = self._saved_state.serve(job, blob, callback_fd)
                self._environment.send_if_changed()
                self._warden.send(ending)
            elif job["op"] == "use_layer":
                self._use_layer(job)
            elif job["op"] == "freeze" and self._become_parent(job.get("strays", [])):
                return

    def _call(self, job: CallFrame, blob: bytes, callback_fd: int | None) -> Steps[None]:
        """Run one call's code, and report how it ended."""
        pid = getpid()
        source = blob[: job["code_bytes"]]
        self._set_stdin(blob[job["code_bytes"] :])
        # Python goes by the directory's time, which may not have moved since the last call.
        sys.path_importer_cache.pop(script.work_directory(), None)
        runner.prepare(job, source, callback_fd, self._warden, self._inherited.preloads)
        self._event_loop.begin_call(source)
        interrupt = yield from self._event_loop.catch_up()
        interrupt = interrupt or (yield from self._notebook.reload_modules())
        code_run = CodeRun(self._warden, self._event_loop.run, self._notebook.conclude)
        with self._notebook.call(source) as (python, path):
            compiled, error = (None, interrupt) if interrupt else _compile(python, path)
            yield from code_run.execute(compiled, error, print_exception)
        if not code_run.exit_code and getpid() == pid:
            yield from self._event_loop.catch_up()
        setitimer(ITIMER_REAL, 0)  # an alarm that went off between calls would end the process
        shutdown.flush_standard_streams()
        if getpid() != pid:  # a copy that the code forked has run to the end
            _exit(code_run.exit_code)
        self._warden.end_job()
        self._environment.send_if_changed()
        if not code_run.send_exit():
            _exit(code_run.exit_code)
        if code_run.needs_describing:
            receive_job(self._warden.channel)  # "describe"
            interrupts.accept_one()
            yield from code_run.describe()

    def _set_stdin(self, data: bytes) -> None:
        """Make `data` the standard input, in place of what the last call left."""
        is_closed = getattr(vars(sys).get("stdin"), "closed", False)  # as `exit()` leaves it
        if data or self._has_stdin or is_closed:
            fd = nameless_file()
            folders.fill(fd, data)
            dup2(fd, 0)
            close(fd)
            sys.stdin = open(0, errors="surrogateescape", closefd=False)  # noqa: SIM115
        self._has_stdin = bool(data)

    def _use_layer(self, job: UseLayerFrame) -> None:
        """Put a layer of packages on the path, or refuse if one of its modules is imported."""
        loaded = sorted(set(job["modules"]) & sys.modules.keys())
        if loaded:
            self._warden.send({"op": "refused", "message": ", ".join(loaded), "modules": loaded})
            return
        if job["name"]:
            try:
                self._notebook.packages.add(f"{script.home_directory()}/{job['name']}")
            except OSError as cause:
                self._warden.send({"op": "refused", "message": f"packages were not added: {cause}"})
                return
        self._environment.send_if_changed()
        self._warden.send({"op": "exit", "code": 0})

    def _become_parent(self, strays: list[int]) -> bool:
        """Get ready to be forked and return True, or send the reason against and return False."""
        try:
            self._set_stdin(b"")
            self._event_loop.suspend()
            self._inherited.frozen.exempt = self._event_loop.objects()
            self._inherited.stop_pools((0, 1, 2, self._warden.channel.fd))
            fork_safety.refuse_processes(strays)
            channel = self._warden.channel
            channel.socket.sendall(warmup.become_parent(channel, self._inherited, {}))
            return True
        except fork_safety.Unforkable as obstacle:
            cause, fix = obstacle.cause, obstacle.fix
        except Exception as error:
            cause, fix = f"it raised {error!r}", ""
        self._inherited.resume()
        self._warden.send({"op": "refused", "message": cause, "fix": fix})
        return False


def _compile(source: bytes, path: str) -> tuple[CompiledScript | None, BaseException | None]:
    """Return a call's compiled code, or the error from compiling it."""
    try:
        compiled = compile_script(source, path, may_await=True)
        if needs_running_loop(compiled.code):
            compiled = compile_script(source, path, may_await=True, must_await=True)
    except Exception as error:
        return None, error.with_traceback(None)
    keep_future_imports(compiled.code)
    return compiled, None
