"""What a parent has imported, and so which jobs it would give another answer than a new Python."""

from __future__ import annotations

import sys

from ..guest.system.frames import Message
from ..protocol import Job
from . import environment, orders


class Preloaded:
    """A parent's own report of its imports. One that has run setup code can say anything."""

    def __init__(self, warmed: Message, is_pure: bool) -> None:
        self.modules = strings(warmed, "modules")
        tops = frozenset(name.partition(".")[0] for name in self.modules)
        self._tops = tops - strings(warmed, "at_start_up")
        self._libraries = self._tops - sys.stdlib_module_names
        self._consulted = strings(warmed, "consulted")
        self.import_ms: dict[str, float] = {}
        if is_pure and isinstance(times := warmed.get("import_ms"), dict):
            self.import_ms = {k: v for k, v in times.items() if isinstance(v, float)}

    def suits(self, job: Job) -> bool:
        """Return whether the job's files and variables leave every preloaded import as it is."""
        if not (job.files or job.env or job.sets_env):
            return True
        names = {*environment.changed_names(job), *job.sets_env}
        configured = names & self._consulted or environment.may_configure(names, self._libraries)
        return not (configured or self.shadowed(job) or environment.needs_new_interpreter(job))

    def shadowed(self, job: Job) -> list[str]:
        """Return the preloaded modules that one of the job's files would replace."""
        return [name for name in orders.module_names(job) if name in self._tops]


def strings(message: Message, key: str) -> frozenset[str]:
    """Return the strings in an unchecked message's list, or none if it has no such list."""
    found = message.get(key)
    if not isinstance(found, list):
        return frozenset()
    return frozenset(each for each in found if isinstance(each, str))
