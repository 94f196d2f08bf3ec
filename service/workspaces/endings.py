"""Why a workspace cannot run: it has ended, has been stopped, or needs a new process."""

from datetime import UTC, datetime
from typing import NamedTuple

from ..schema.refusals import Refusal

FILES_ARE_KEPT = (
    "Its files are kept: they can be listed and downloaded until it is deleted or expires. "
    "To run it again, have the operator lift the ban or reinstate the snapshot."
)

_LAST_MOMENT = 253_402_300_799  # the end of the year 9999


class NotRun(Refusal):
    """Nothing was run, since the workspace needs a new process. Its next use gives it one."""

    def __init__(self, cause: str) -> None:
        super().__init__("not_started", f"Nothing was run: {cause}.", "Try again.")


class Disallowed(Refusal):
    """A ban or a revocation keeps a workspace from running. Its files can still be read."""


class Ending(NamedTuple):
    """When a workspace ended or was stopped, in Unix time, and why."""

    at: float
    reason: str

    def refusal(self, id: str) -> Refusal:
        """Return the refusal for a use of the workspace that ended so."""
        ended_at = timestamp(self.at)
        detail = f"Workspace {id} ended at {ended_at}: {self.reason}."
        fix = "Open a new one. Its variables and files are gone."
        return Refusal("workspace_ended", detail, fix, ended_at=ended_at, reason=self.reason)

    def stop_refusal(self, id: str) -> Disallowed:
        """Return the refusal for a use of the workspace that was stopped so."""
        ended_at = timestamp(self.at)
        detail = f"Workspace {id} was stopped at {ended_at}: {self.reason}."
        return Disallowed(
            "workspace_ended", detail, FILES_ARE_KEPT, ended_at=ended_at, reason=self.reason
        )


def timestamp(moment: float) -> str:
    """Return a Unix time as the API shows it."""
    moment = min(moment, _LAST_MOMENT)
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
