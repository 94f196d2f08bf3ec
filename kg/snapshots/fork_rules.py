"""The ontology's rules for forking libraries, which every warm-up is given."""

from typing import Any

from ..core.store import QuadStore

_TEXTS = ("library", "module", "pools", "before", "after", "threads_in", "remedy")


def fork_rules(store: QuadStore) -> list[dict[str, Any]]:
    """Return the fields of each :ForkRule, by the names that fork_rules.rq gives."""
    return [
        {name: row[name].value for name in _TEXTS}
        | {"survives": row["survives"].value in ("true", "1")}
        for row in store.select("fork_rules")
    ]
