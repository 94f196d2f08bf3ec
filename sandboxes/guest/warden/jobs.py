"""One job in a cell, as its warden sees it through: received, started, watched, reported."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress

from ..system import folders
from ..system.frames import MAIN, Frame, Message
from ..system.sockets import Wire
from . import fetch
from .child_process import PATIENCE_S, ChildProcess
from .meter import meter_for
from .watch import Watch

# In a workspace these first interrupt the code, and kill it only if it does not stop.
_INTERRUPTING = ("time", "cpu", "cancelled")


class Jobs:
    """For one guest: a snippet's only job, or a workspace's many."""

    def __init__(self, link: Wire, inmate: ChildProcess) -> None:
        self.link, self.inmate, self.cell = link, inmate, inmate.cell
        self.meter = meter_for(self.cell)
        self._has_begun = False

    def receive(self) -> Frame:
        """The next order, with the files and the input that were sent ahead of it put in place."""
        failure = None
        while True:
            message, blob = self.link.receive(take_fds=True)
            try:
                if message["op"] == "stdin":
                    self.inmate.give_stdin(blob)
                elif message["op"] == "file":
                    self._write(message["path"], blob)
                elif message["op"] != "cancel":  # too late for the job before
                    break
            except OSError as cause:  # read on, or what is left would be taken for the next job's
                failure = failure or cause
        if not self._has_begun:
            self._has_begun = True
            self.inmate.seal_stdin()
        if failure:
            self._drop_fds()
            raise failure
        return message, blob

    def start(self, job: Message, code: bytes) -> Watch:
        try:
            if job["op"] == "run":
                self._write(MAIN, code)
            self.meter.start(job["limits"])
            watch = Watch(self.link, self.inmate, self.meter, job)
            if job.get("stream"):  # a slow reader may hold the last of the output for that long
                self.link.limit_waiting(PATIENCE_S + int(job["limits"]["timeout_s"]))
            # From here on the job may have had an effect, so the service must not send it again.
            self.link.send({"op": "start"})
            with suppress(OSError):  # the watch will find out why
                self.inmate.channel.send(job, code, self.link.fds)
        finally:
            self._drop_fds()
        return watch

    def has_strays(self) -> bool:
        self.inmate.reap_orphans()
        return bool(self.cell.strays())

    def conclude(self, job: Message, watch: Watch, stays: bool = False) -> bool:
        """Send the result. True if the guest is a workspace, and has kept its state."""
        cell, ending = self.cell, watch.ending
        is_waiting = ending == "exit"
        if stays and ending in _INTERRUPTING:
            is_waiting = watch.interrupt() == "exit"
        # The guest is still there unless it died, so its figures can be read before it goes.
        has_forked = cell.has_forked()
        cpu_ms, peak = round(self.meter.cpu_s() * 1000, 3), self.meter.peak_bytes()
        peak = None if peak is None else peak + cell.touched_bytes
        if self.meter.out_of_memory():
            ending, is_waiting = "memory", False
        exit_code = watch.said.get("exit", {}).get("code")
        if not is_waiting:
            cell.kill()
            exit_code = self.inmate.exit_code()
        watch.collect()
        omitted = send_fetched(job, watch, self.cell.folder, self.link)
        ended = watch.said.get("ended", {})
        if is_waiting and ended.get("describe"):
            is_waiting = watch.describe() == "rested" or (stays and watch.interrupt() == "rested")
            watch.collect()
        stays = stays and is_waiting
        if has_forked and not stays:
            cell.kill()
            cell.wait_for_strays()
        result, error = watch.said.get("described", ended).get("result"), ended.get("error")
        watch.relay.say(
            {
                "op": "result",
                "ending": ending,
                "exit_code": exit_code if type(exit_code) is int else None,
                "completed": ended.get("completed") is True,
                "result": result if isinstance(result, str) else None,
                "error": _texts(error) if isinstance(error, dict) else None,
                "importing": str(watch.said.get("importing", {}).get("module") or ""),
                "truncated": watch.relay.truncated
                or bool({*omitted.values()} - {fetch.NOT_A_FILE}),
                "omitted": omitted,
                "usage": {"cpu_ms": cpu_ms, "peak_memory_bytes": peak},
                "held_bytes": self.meter.held_bytes() if stays else None,
                "file_bytes": cell.scratch_bytes() if stays else None,
            }
        )
        watch.relay.send_all()
        return stays

    def _write(self, path: str, data: bytes) -> None:
        fd = folders.create(["work", *path.split("/")], self.cell.folder)
        try:
            folders.fill(fd, data)
        finally:
            os.close(fd)
        if path.endswith(".py") and path != MAIN:
            self._forget_bytecode(path)

    def _forget_bytecode(self, path: str) -> None:
        """It would pass for the new file's, if that has the old one's size and second."""
        with ExitStack() as stack, suppress(OSError):
            folder = self.cell.folder
            for name in ["work", *path.split("/")[:-1]]:
                stack.callback(os.close, folder := folders.enter(name, folder))
            folders.remove("__pycache__", folder)

    def _drop_fds(self) -> None:
        for fd in self.link.take_fds():
            os.close(fd)


def send_fetched(job: Message, watch: Watch, folder: int, link: Wire) -> dict[str, str]:
    """Send the files that the job asked for. Returns those left out, each with the reason."""
    if not job.get("fetch"):
        return {}
    watch.relay.send_all()
    try:
        work = folders.enter("work", folder)
    except OSError:  # the snippet has removed it
        return {}
    try:
        return fetch.send_files(work, job["fetch"], job["limits"]["fetch_bytes"], link)
    finally:
        os.close(work)


def _texts(error: Message) -> dict[str, str]:
    return {key: str(error.get(key, "")) for key in ("type", "message", "traceback")}
