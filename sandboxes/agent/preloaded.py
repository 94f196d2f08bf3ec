"""What a parent has preloaded, and so which jobs are better started on one of its ancestors.

A child checks each import for itself. This only spares it a false start that can be foreseen.
"""

from __future__ import annotations

from ..guest.system.frames import Message
from ..protocol import Job
from . import environment, orders


class Preloaded:
    """A parent's own report of its imports. One that has run setup code can say anything."""

    def __init__(self, warmed: Message, is_pure: bool) -> None:
        hidden = _strings(warmed, "hidden")
        self.modules = _strings(warmed, "modules") | hidden
        self._hidden_tops = frozenset(name.partition(".")[0] for name in hidden)
        self._consulted = _strings(warmed, "consulted")
        self.import_ms: dict[str, float] = {}
        if is_pure and isinstance(times := warmed.get("import_ms"), dict):
            self.import_ms = {k: v for k, v in times.items() if isinstance(v, float)}

    def suits(self, job: Job) -> bool:
        """Return whether the job's files and variables leave every preloaded import as it is."""
        if job.network and self._consulted.intersection(job.network.variables()):
            return False
        if not (job.files or job.env):
            return True
        return not (
            self._consulted.intersection(environment.changed_names(job))
            or self._hidden_tops.intersection(orders.module_names(job))
            or environment.needs_new_interpreter(job)
        )


def _strings(message: Message, key: str) -> frozenset[str]:
    """Return the strings in an unchecked message's list, or none if it has no such list."""
    found = message.get(key)
    if not isinstance(found, list):
        return frozenset()
    return frozenset(each for each in found if isinstance(each, str))
