"""Counts the runs on record that could import a version that advisories ban."""

import json
from typing import Any

from ...kg import Advisories, QueryError, QueryService

_KNOWN_VERSIONS = (
    "SELECT DISTINCT ?name ?version { ?d a :Installation ; :name ?name ; :version ?version }"
)


async def exposure_to(advisories: Advisories, queries: QueryService) -> dict[str, Any]:
    """Return `exposed_runs`, its parts by principal as `exposed`, and `warnings` about them.

    A failure is only a warning, since the bans are already in force.
    """
    try:
        known = _rows((await queries.query(_KNOWN_VERSIONS)).body) if advisories else []
        pins = [
            f"{row['name']}=={row['version']}"
            for row in known
            if advisories.ban_on([(row["name"], row["version"])])
        ]
        answer = await queries.named("exposure_to_any", {"pin": " ".join(pins)})
    except QueryError as failure:
        warning = f"The exposed runs could not be counted. {failure.detail} Ask `exposure_summary`."
        return {"exposed_runs": None, "exposed": [], "warnings": [warning]}
    exposed = [row | {"runs": int(row["runs"])} for row in _rows(answer.body)]
    total = sum(row["runs"] for row in exposed)
    return {"exposed_runs": total, "exposed": exposed, "warnings": answer.warnings}


def _rows(table: bytes) -> list[dict[str, Any]]:
    """Return the rows of SPARQL's JSON results, as plain text by column."""
    rows = json.loads(table)["results"]["bindings"]
    return [{column: term["value"] for column, term in row.items()} for row in rows]
