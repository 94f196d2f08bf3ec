"""The report of an edit of the ontology, as the reply and the logs have it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ...kg import Changes, Difference, Ontology, banned
from .. import audit
from ..access.tokens import Tokens
from ..network.secrets import secret_faults
from ..workspaces.saves.state import WorkspaceState
from ..workspaces.workspace import Workspace

Report = dict[str, Any]


def report(
    changes: Changes,
    before: Ontology,
    after: Ontology,
    workspaces: list[Workspace],
    points: list[WorkspaceState],
    tokens: Tokens,
) -> Report:
    """Return all that an edit changes. Call it before the workspaces and tokens follow.

    `points` are the states of the branch points, which may hold versions that the graph does not.
    """
    ended = {
        each.id: ban
        for each in points
        if each.id not in changes.revoked_ids and not before.ban_on(each.distributions)
        if (ban := after.ban_on(each.distributions))
    }
    return {
        "changes": [asdict(difference) for difference in changes.differences],
        "routes": {policy: asdict(change) for policy, change in changes.routes.items()},
        "snapshots": {
            "added": changes.added,
            "rebuilt": changes.rebuilt,
            "dropped": changes.dropped,
            "revoked": list(changes.revoked),
            "reinstated": changes.reinstated,
            "ended": list(ended),
        },
        "reasons": changes.revoked | ended,
        "principals": {"added": changes.principals_added, "removed": changes.principals_removed},
        "bans": _bans(changes, before, after, workspaces, points),
        "workspaces": _workspaces(changes, before, after, workspaces),
        "tokens": tokens.affected_by(after),
        "imports": {name: audit.digest(text.encode()) for name, text in after.imported.items()},
        "warnings": [*after.warnings, *secret_faults(after)],
    }


def for_the_log(whole: Report, changes: Changes) -> Report:
    """Return a report with no setup code in it."""
    return whole | {"changes": without_code(changes.differences)}


def without_code(differences: Iterable[Difference]) -> list[dict[str, Any]]:
    """Return differences as JSON, with a hash for each setup code, which may hold a secret."""
    found = [asdict(difference) for difference in differences]
    for each in found:
        if each["property"] == ":setup":
            for side in ("before", "after"):
                each[side] = [f"sha256:{audit.digest(code[1:-1].encode())}" for code in each[side]]
    return found


def _bans(
    changes: Changes,
    before: Ontology,
    after: Ontology,
    workspaces: list[Workspace],
    points: list[WorkspaceState],
) -> list[Report]:
    """Return each ban of either ontology, with the snapshots and workspaces that it matches."""
    found = []
    for ban, snapshots in changes.ban_matches.items():
        holding = [each.id for each in points if banned([ban], each.distributions)]
        matches = [f"snapshot {name}" for name in dict.fromkeys([*snapshots, *holding])]
        matches += [
            f"workspace {each.id}" for each in workspaces if banned([ban], each.distributions)
        ]
        change = "removed"
        if ban in after.bans:
            change = "kept" if ban in before.bans else "added"
        found.append({"requirement": ban, "change": change, "matches": matches})
    return found


def _workspaces(
    changes: Changes, before: Ontology, after: Ontology, workspaces: list[Workspace]
) -> dict[str, list[Report]]:
    """Return the workspaces that the edit ends, and those whose principal goes or comes back."""
    found: dict[str, list[Report]] = {"ended": [], "suspended": [], "resumed": []}
    for each in workspaces:
        owner = each.terms.owner
        described = {"id": each.id, "owner": owner}
        ban = after.ban_on(each.distributions)
        if reason := ban or changes.revoked_ids.get(each.snapshot):
            found["ended"].append(described | {"reason": reason})
        elif owner in before.owners and owner not in after.owners:
            found["suspended"].append(described | {"reason": "Its principal is absent."})
        elif owner in after.owners and owner not in before.owners:
            found["resumed"].append(described | {"reason": "Its principal is back."})
    return found
