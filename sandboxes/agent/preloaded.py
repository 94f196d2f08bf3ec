"""What a parent has imported, and so which jobs it would give another answer than a new Python."""

from __future__ import annotations

import sys

from ..guest.system.frames import Message
from ..protocol import Job
from . import environment


class Preloaded:
    """From the parent's own report. One that has run setup code can say anything in that."""

    def __init__(self, warmed: Message, is_pure: bool) -> None:
        self.modules = strings(warmed, "modules")
        tops, at_start_up = (
            {n.partition(".")[0] for n in self.modules},
            strings(warmed, "at_start_up"),
        )
        self._tops = frozenset(tops - at_start_up)
        self._libraries = self._tops - sys.stdlib_module_names
        self._consulted = strings(warmed, "consulted")
        self.import_ms: dict[str, float] = {}
        if is_pure and isinstance(times := warmed.get("import_ms"), dict):
            self.import_ms = {k: v for k, v in times.items() if isinstance(v, float)}

    def suits(self, job: Job) -> bool:
        if not (job.files or job.env or job.sets_env):
            return True
        names = {*environment.changed_names(job), *job.sets_env}
        configured = names & self._consulted or environment.may_configure(names, self._libraries)
        return not (configured or self.shadowed(job) or environment.needs_new_interpreter(job))

    def shadowed(self, job: Job) -> list[str]:
        """In any folder that is no package, since the code may put that on its path."""
        modules = (p.removesuffix("/__init__.py").removesuffix(".py") for p in job.files)
        places = (each.rpartition("/") for each in modules if each not in job.files)
        return [
            name
            for folder, _, name in places
            if name in self._tops and not (folder and f"{folder}/__init__.py" in job.files)
        ]


def strings(message: Message, key: str) -> frozenset[str]:
    found = message.get(key)
    return (
        frozenset(s for s in found if isinstance(s, str))
        if isinstance(found, list)
        else frozenset()
    )
