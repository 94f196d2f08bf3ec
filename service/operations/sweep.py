"""The orphan sweep. It keeps no state, so it finds what any service has left behind."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ...sandboxes.host import orphans
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import SandboxFatalError
from ..rungs.health import Health
from ..rungs.protocol import Rungs

log = logging.getLogger(__name__)


@dataclass
class Swept:
    """What a sweep removed, and the error of each part of it that failed."""

    removed: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


class Sweep:
    """Removes the processes, containers and directories that no live service owns."""

    def __init__(
        self,
        scratch: Scratch,
        rungs: Rungs,
        health: Health,
        disabled_rungs: Callable[[], set[str]] = lambda: set(),
    ) -> None:
        self._disabled_rungs = disabled_rungs
        self._scratch = scratch
        self._rungs = rungs
        self._health = health
        self._failing: dict[str, str] = {}

    async def everything(self) -> Swept:
        """Sweep the host and every enabled rung at once, so that none can delay another."""
        disabled = self._disabled_rungs()
        parts = {name: part for name, part in self._rungs.sweeps().items() if name not in disabled}
        parts["host"] = self.host
        swept = Swept()
        await asyncio.gather(*(self._guarded(name, part, swept) for name, part in parts.items()))
        self._failing = swept.failures
        return swept

    async def host(self) -> list[str]:
        """Remove orphaned processes, then directories: a control group must be empty to go."""
        ended = await asyncio.to_thread(orphans.sweep)
        return ended + await self.directories()

    async def directories(self) -> list[str]:
        """Remove orphaned run-time directories, and return a description of each."""
        return [f"directory {path}" for path in await asyncio.to_thread(self._scratch.sweep)]

    async def _guarded(
        self, name: str, part: Callable[[], Awaitable[list[str]]], swept: Swept
    ) -> None:
        """Run one part of the sweep, and add its outcome or its failure to `swept`."""
        try:
            removed = await part()
        except Exception as cause:
            swept.failures[name] = str(cause)
            is_expected = isinstance(cause, SandboxFatalError)
            if name not in self._failing:
                log.error("the sweep of %s failed: %s", name, cause, exc_info=not is_expected)
            if is_expected and name in self._rungs.names:
                self._health.suspect(name, str(cause))
            return
        for each in removed:
            log.info("swept up %s", each)
        swept.removed += removed
