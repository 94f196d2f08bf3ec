"""Gives a workspace a new interpreter, on the same files, when its own has been lost."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import priority
from ..child_process import ChildProcess, NoChild
from ..jobs import Jobs
from ..sessions import Sessions
from .trimming import trim_newest

if TYPE_CHECKING:
    from ...system.messages.answers import RefusedFrame
    from ...system.messages.orders import OpenFrame


class Interpreters:
    """Opens a workspace's interpreter, and replaces it with a child from `fork_child`."""

    def __init__(
        self,
        jobs: Jobs,
        sessions: Sessions,
        opening: OpenFrame,
        fork_child: Callable[[], ChildProcess],
    ) -> None:
        self._jobs = jobs
        self._sessions = sessions
        self._opening = opening
        self._fork_child = fork_child
        self._has_interpreter = True
        self._unreported = ""
        self._open(opening)

    def replace(self, ending: str, unreported: str = "") -> None:
        """End the interpreter, and try to start another. `unreported` is for the next job."""
        jobs = self._jobs
        self._unreported = self._unreported or unreported
        jobs.end_interpreter(self._sessions.pids)
        if ending == "disk" or not self._has_interpreter or not self._sessions.pids():
            jobs.cell.kill()
            jobs.cell.wait_for_strays()
        if ending == "disk":
            trim_newest(jobs.cell)
        if not self._has_interpreter:
            return
        jobs.child.end()
        jobs.child.reap_orphans()
        jobs.child.close()
        # Files that the guest wrote count as its memory, until they are moved to another cell.
        memory_bytes = self._opening["limits"]["memory_bytes"]
        is_full = ending == "memory" and jobs.cell.scratch_bytes() > memory_bytes / 2
        self._has_interpreter = not is_full and self._start_another()

    def refusal(self) -> RefusedFrame | None:
        """Return the answer to a job that must not start before the service knows of a loss."""
        if self._has_interpreter and not self._unreported:
            return None
        reason, self._unreported = self._unreported, ""
        return {"op": "refused", "message": reason, "has_interpreter": self._has_interpreter}

    def _start_another(self) -> bool:
        """Fork a new interpreter. Returns False if the parent has gone, or the child fails."""
        child = None
        try:
            child = self._fork_child()
            child.wait_until_ready()
            child.seal_stdin()
            self._jobs.child, self._jobs.meter = child, child.new_meter()
            self._open({**self._opening, "is_replacement": True})
            self._sessions.meet_interpreter()
        except (NoChild, OSError):
            if child:
                child.end()
                child.close()
            return False
        return True

    def _open(self, opening: OpenFrame) -> None:
        self._jobs.child.set_oom_score(priority.workspace_oom_score())
        self._jobs.meter.start(opening["limits"])
        self._jobs.child.channel.send(opening)
