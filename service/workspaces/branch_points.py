"""How long branch points live. A search leaves one at each step, and needs few of them again."""

from collections import Counter
from time import monotonic

from ..rungs.local import Rungs
from ..snapshots.manager import Snapshots

_SPARE_LIFE_S = 300
MOST_SPARE = 16


class Points:
    def __init__(self, rungs: Rungs, snapshots: Snapshots) -> None:
        self._rungs, self._snapshots = rungs, snapshots

    async def reap(self) -> None:
        """One is spare when no open workspace descends from it."""
        registry, now = self._rungs.registry, monotonic()
        needed = self._snapshots.needed_by_workspaces()
        points = [entry for entry in self._rungs.parents() if entry.value.spec.snapshot.captured]
        for entry in points:
            entry.is_spare = entry.value.spec.snapshot.id not in needed
            if not entry.is_spare:
                entry.used = now
        spare = [entry for entry in points if entry.is_spare and not entry.users]
        newer: Counter[str | None] = Counter()  # by owner, so that none can push out another's
        for entry in sorted(spare, key=lambda each: -each.used):
            snapshot = self._snapshots.find(entry.value.spec.snapshot.id)
            newer[owner := snapshot and snapshot.owner] += 1
            if now - entry.used > _SPARE_LIFE_S:
                registry.discard(entry, f"it had no workspace and no use for {_SPARE_LIFE_S} s")
            elif newer[owner] > MOST_SPARE:
                registry.discard(entry, f"{MOST_SPARE} newer ones have no open workspace either")
            elif registry.held_bytes() > registry.memory_bytes:
                registry.discard(entry, "its memory was needed (parents_memory_mb)")
        registry.make_room(0)  # since workspaces grow
