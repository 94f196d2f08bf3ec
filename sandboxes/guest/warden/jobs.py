"""The steps of one job in a cell: receive it, run it under a watch, and send its result."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from signal import SIGKILL
from time import monotonic, sleep
from typing import TYPE_CHECKING

from ..system import folders, procfs
from ..system.frames import MAIN
from ..system.sockets import Wire
from . import fetch, proxy_port
from .child_process import PEER_TIMEOUT_S, ChildProcess
from .watch import Watch

if TYPE_CHECKING:
    from ..system.messages.answers import ErrorText, ResultFrame
    from ..system.messages.orders import JobFrame, OrderFrame, ToWarden

# In a workspace these endings first interrupt the code, and kill it only if it does not stop.
_INTERRUPTING = ("time", "cpu", "cancelled")
_SPARING_S = 5


class Jobs:
    """Serves the jobs of one child: a snippet's only one, or a workspace's many."""

    def __init__(self, link: Wire, child: ChildProcess) -> None:
        self.link = link
        self.child = child
        self.cell = child.cell
        self.meter = child.new_meter()
        # Descriptors that a workspace's warden serves both during calls and between them.
        self.side: dict[int, Callable[[], None]] = {}
        self._is_stdin_sealed = False

    def receive(self) -> tuple[OrderFrame, bytes]:
        """Return the next order, after putting in place the files and input sent ahead of it."""
        failure = None
        message: ToWarden
        while True:
            message, blob = self.link.receive(take_fds=True)
            try:
                if message["op"] == "stdin":
                    self.child.write_stdin(blob)
                elif message["op"] == "file":
                    self._write_file(message["path"], blob)
                elif message["op"] == "port":
                    proxy_port.open_port(self.cell, self.link.fds.pop(0), blob)
                elif message["op"] != "cancel":  # which came too late for the job before
                    break
            except OSError as cause:  # read on, or what is left would be taken for the next job's
                failure = failure or cause
        if not self._is_stdin_sealed:
            self._is_stdin_sealed = True
            self.child.seal_stdin()
        if failure:
            self.link.close_fds()
            raise failure
        return message, blob

    def start(self, job: JobFrame, blob: bytes) -> Watch:
        """Apply the job's limits and hand it to the child. Returns a watch that has yet to run."""
        try:
            if job["op"] == "run":
                self._write_main(blob)
            self.meter.start(job["limits"])
            watch = Watch(self.link, self.child, self.meter, job, self.side)
            if job.get("stream"):  # a slow reader may hold the last of the output for that long
                self.link.set_send_timeout(PEER_TIMEOUT_S + int(job["limits"]["timeout_s"]))
            self.child.start_job(job, blob, self.link)
        finally:
            self.link.close_fds()
        return watch

    def run(self, job: JobFrame, blob: bytes) -> Watch:
        """Start a job and watch it until it ends. If the watch fails, its output is still sent."""
        watch = self.start(job, blob)
        try:
            watch.run()
        except OSError:
            watch.collect_output()
            watch.relay.send_all()
            raise
        return watch

    def has_strays(self) -> bool:
        """Return whether any process other than the child is running in the cell."""
        self.child.reap_orphans()
        return bool(self.cell.strays())

    def end_interpreter(self, spared: Callable[[], set[int]]) -> None:
        """Kill all in the cell but the `spared` pids. If that cannot be done, kill those too."""
        deadline = monotonic() + _SPARING_S
        while spared() and monotonic() < deadline:
            running = set(filter(procfs.is_running, self.cell.members()))
            if not (others := running - spared()):
                return
            for pid in others:
                with suppress(OSError):
                    os.kill(pid, SIGKILL)
            sleep(0.001)
        self.cell.kill()

    def died_for_host_memory(self) -> bool:
        """Return whether the child, which has died, seems to have gone for the host's memory."""
        return self.child.end() in (-SIGKILL, None) and self.meter.host_has_just_killed()

    def conclude(
        self, job: JobFrame, watch: Watch, session_pids: Callable[[], set[int]] | None = None
    ) -> bool:
        """Send the fetched files and the result. True if the child is alive and waiting.

        Only a workspace has `session_pids`, which returns the members that outlive its interpreter.
        """
        is_workspace = session_pids is not None
        ending = watch.ending
        is_waiting = ending == "exit"
        if is_workspace and ending in _INTERRUPTING:
            is_waiting = watch.interrupt() == "exit"
        # The child is still there unless it died, so its figures can be read before it goes.
        has_forked = self.cell.has_forked()
        cpu_s = self.meter.cpu_s()
        peak_bytes = self.meter.peak_bytes()
        if peak_bytes is not None:
            peak_bytes += self.cell.touched_bytes
        if memory_ending := self.meter.memory_ending():
            ending = memory_ending
            is_waiting = False
        exit_code = watch.said.get("exit", {}).get("code")
        if not is_waiting:
            self.end_interpreter(session_pids or set)
            exit_code = self.child.end()
        if ending == "died" and self.died_for_host_memory():
            ending = "host_memory"
        watch.collect_output()
        omitted = self._send_fetched(job, watch)
        ended = watch.said.get("ended", {})
        if is_waiting and ended.get("describe"):
            is_waiting = watch.describe() == "rested"
            if is_workspace and not is_waiting:
                is_waiting = watch.interrupt() == "rested"
            watch.collect_output()
        stays = is_workspace and is_waiting
        if has_forked and not is_workspace:
            self.cell.kill()
            self.cell.wait_for_strays()
        value = watch.said.get("described", ended).get("result")
        lacks_files = any(reason != fetch.NOT_A_FILE for reason in omitted.values())
        result: ResultFrame = {
            "op": "result",
            "ending": ending,
            "exit_code": exit_code if type(exit_code) is int else None,
            "completed": ended.get("completed") is True,
            "result": value if isinstance(value, str) else None,
            "error": _error_text(ended.get("error")),
            "importing": str(watch.said.get("importing", {}).get("module") or ""),
            "truncated": watch.relay.truncated or lacks_files,
            "omitted": omitted,
            "cpu_ms": round(cpu_s * 1000, 3),
            "peak_memory_bytes": peak_bytes,
            "held_bytes": self.meter.held_bytes() if stays else None,
            "file_bytes": self.cell.scratch_bytes() if stays else 0,
        }
        if watch.said.get("exit", {}).get("stale") is True:
            result["stale"] = True
        self.child.amend_result(result, watch.said.get("exit"), job["limits"])
        watch.relay.queue(result)
        watch.relay.send_all()
        return is_waiting

    def _send_fetched(self, job: JobFrame, watch: Watch) -> dict[str, str]:
        """Send the files that the job asked for. Returns those left out, each with the reason."""
        if not (globs := job.get("fetch")):
            return {}
        watch.relay.send_all()
        try:
            work = folders.enter("work", self.cell.folder)
        except OSError:  # the snippet has removed it
            return {}
        try:
            return fetch.send_files(work, globs, job["limits"]["fetch_bytes"], self.link)
        finally:
            os.close(work)

    def _write_main(self, code: bytes) -> None:
        """Write main.py, in five system calls if nothing is in the way."""
        try:
            work = os.open("work", folders.DIRECTORY, dir_fd=self.cell.folder)
            try:
                fd = os.open(MAIN, folders.NEW_FILE, 0o666, dir_fd=work)
            finally:
                os.close(work)
        except OSError:
            return self._write_file(MAIN, code)
        self._fill(fd, code)

    def _fill(self, fd: int, data: bytes) -> None:
        """Write a new file's content, and close it."""
        try:
            folders.fill(fd, data)
        finally:
            os.close(fd)
        self.meter.add_given_file(len(data))

    def _write_file(self, path: str, data: bytes) -> None:
        """Write a file in the work directory, and remove any bytecode of the one that it replaces.

        Old bytecode would pass for the new file's, if that has the old one's size and second.
        """
        parts = ["work", *path.split("/")]
        try:
            fd = folders.create(parts, self.cell.folder)
        except OSError as cause:
            if cause.errno in folders.PathInTheWay.ERRNOS:
                raise folders.PathInTheWay(cause.errno, cause.strerror, path) from None
            raise
        self._fill(fd, data)
        if path.endswith(".py") and path != MAIN:
            with suppress(OSError), folders.opened(parts[:-1], self.cell.folder) as folder:
                folders.remove("__pycache__", folder)


def _error_text(error: object) -> ErrorText | None:
    """Return what a child sent as its error, with only the expected fields, each as text."""
    if not isinstance(error, dict):
        return None
    return {
        "type": str(error.get("type", "")),
        "message": str(error.get("message", "")),
        "traceback": str(error.get("traceback", "")),
    }
