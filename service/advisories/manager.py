"""Saves advisories, ends what holds a banned version, and reports what they hit."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import TypeAdapter

from ...kg import Advisories, Advisory, KnowledgeGraph, QueryService, Snapshot
from ...sandboxes.protocol import SetupError
from .. import audit
from ..schema.refusals import Refusal
from ..state import State
from ..workspaces.manager import Workspaces
from ..workspaces.saves.points import BranchPoints
from .bans import Reading, read_record
from .exposure import exposure_to
from .osv import OsvRecord, moment

_FILE = "advisories.json"

Outcome = Literal["added", "updated", "withdrawn", "unchanged", "outdated", "ignored"]
_CHANGES: tuple[Outcome, ...] = ("added", "updated", "withdrawn")


class AdvisoryManager:
    """Keeps the advisories in `advisories.json`, where no edit of the ontology can lift them."""

    def __init__(
        self,
        state: State,
        graph: KnowledgeGraph,
        queries: QueryService,
        workspaces: Workspaces,
        points: BranchPoints,
        on_changed: Callable[[], None],
    ) -> None:
        self._state = state
        self._tree = graph.tree
        self._queries = queries
        self._workspaces = workspaces
        self._points = points
        self._on_changed = on_changed
        self._tree.set_advisories(_load(state))

    def listing(self) -> list[dict[str, Any]]:
        """Describe each advisory that has been applied."""
        return [_describe(each) for each in self._tree.advisories.by_id.values()]

    async def apply(self, records: Sequence[OsvRecord], dry_run: bool) -> dict[str, Any]:
        """Apply OSV records, all or none, and report what they ban and hit."""
        readings = await asyncio.to_thread(_read_oldest_first, records)
        by_id = dict(self._tree.advisories.by_id)
        described: list[dict[str, Any]] = []
        for reading in readings:
            advisory = reading.advisory
            outcome = _outcome(reading, by_id.get(advisory.id))
            if outcome in _CHANGES:
                by_id[advisory.id] = advisory
            standing = _describe(by_id.get(advisory.id, advisory))
            described.append(standing | {"outcome": outcome, "warnings": reading.warnings})

        advisories = Advisories(by_id.values())
        effects = self._effects(advisories)
        changed = [each["id"] for each in described if each["outcome"] in _CHANGES]
        if changed and not dry_run:
            self._adopt(advisories, "advisories_applied", changed, effects)
        given = Advisories(by_id[each.id] for each in records if each.id in by_id)
        report: dict[str, Any] = {
            "applied": not dry_run,
            "advisories": described,
            "bans": [ban for each in given.by_id.values() for ban in each.bans],
            **effects,
            **await exposure_to(given, self._queries),
        }
        if ban := given.ban_on(self._tree.holds("base").items()):
            report["warnings"].append(
                f"{ban} The guests' interpreter has it, so nothing can run until you upgrade it "
                "there, or delete the advisory."
            )
        return report

    def delete(self, id: str) -> dict[str, Any]:
        """Forget an advisory, which lifts its bans, and report what comes back."""
        by_id = dict(self._tree.advisories.by_id)
        if by_id.pop(id, None) is None:
            detail = f"There is no advisory {id[:200]!r}."
            raise Refusal("unknown_advisory", detail, "`warmgraph advisory list` gives the ids.")
        advisories = Advisories(by_id.values())
        effects = self._effects(advisories)
        self._adopt(advisories, "advisory_deleted", [id], effects)
        return effects

    def _adopt(
        self, advisories: Advisories, event: str, ids: list[str], effects: dict[str, Any]
    ) -> None:
        """Save a new set of advisories, and then enforce it."""
        stored = [asdict(each) for each in advisories.by_id.values()]
        self._state.write(_FILE, json.dumps(stored).encode())
        self._tree.set_advisories(advisories)
        hit = {key: [each["id"] for each in listed] for key, listed in effects.items()}
        audit.record(event, ids=ids, **hit)
        self._on_changed()

    def _effects(self, advisories: Advisories) -> dict[str, Any]:
        """Return the snapshots and workspaces whose fate a new set of advisories would change."""
        before = {id: view for id, view in self._tree.views.items() if view.state == "revoked"}
        after = self._tree.revoked_under(advisories)
        ended = [
            each
            for each in self._workspaces.running()
            if each.snapshot in after or advisories.ban_on(each.distributions)
        ]
        return {
            "revoked": [_named(after[id]) for id in after if id not in before],
            "reinstated": [_named(before[id]) for id in before if id not in after],
            "ended": [each for each in self._points_ended(advisories) if each["id"] not in after],
            "workspaces": [{"id": each.id, "owner": each.terms.owner} for each in ended],
        }

    def _points_ended(self, advisories: Advisories) -> list[dict[str, Any]]:
        """Return the branch points that hold a version which only the new advisories ban."""
        return [
            {"id": state.id, "name": None, "owner": state.terms.owner, "reason": ban}
            for state in (point.state for point in self._points.all())
            if not self._tree.advisories.ban_on(state.distributions)
            if (ban := advisories.ban_on(state.distributions))
        ]


def _read_oldest_first(records: Sequence[OsvRecord]) -> list[Reading]:
    now = datetime.now(UTC)
    in_order = sorted(records, key=lambda record: moment(record.modified))
    return [read_record(record, now) for record in in_order]


def _outcome(reading: Reading, known: Advisory | None) -> Outcome:
    """Return what a record does, given the advisory of its id. The later `modified` wins."""
    advisory = reading.advisory
    if known is None and not (reading.is_about_python or advisory.withdrawn):
        return "ignored"
    if known and moment(advisory.modified) < moment(known.modified):
        return "outdated"
    if advisory == known:
        return "unchanged"
    if advisory.withdrawn:
        return "withdrawn"
    return "updated" if known else "added"


def _describe(advisory: Advisory) -> dict[str, Any]:
    return {
        "id": advisory.id,
        "modified": advisory.modified,
        "summary": advisory.summary,
        "withdrawn": advisory.withdrawn,
        "bans": advisory.bans,
    }


def _named(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "id": snapshot.id,
        "name": snapshot.name,
        "owner": snapshot.owner,
        "reason": snapshot.reason,
    }


def _load(state: State) -> Advisories:
    """Return the stored advisories, or raise SetupError: to start without them would lift bans."""
    if not (path := state.find(_FILE)):
        return Advisories()
    try:
        return Advisories(TypeAdapter(list[Advisory]).validate_json(path.read_bytes()))
    except (OSError, ValueError) as cause:
        raise SetupError(
            f"Cannot read the advisories in {path}: {' '.join(str(cause).split())[:200]}.",
            "Restore the file, or delete it and apply them again.",
        ) from None
