"""Asks the graph where a policy may connect."""

from collections import defaultdict
from typing import NamedTuple

from pyoxigraph import QuerySolution

from ..core.principals import Principal
from ..core.store import QuadStore


class Destination(NamedTuple):
    """A place that guests may reach. `secret` is the name of one, and never its value."""

    name: str
    origin: str
    connect_to: str
    header: str
    secret: str

    @property
    def is_wildcard(self) -> bool:
        """Whether its origin stands for many hosts."""
        return "*" in self.origin


class Destinations:
    """The graph's destinations, by the policies that grant them."""

    def __init__(self, store: QuadStore) -> None:
        self._store = store
        self.by_policy: dict[str, list[Destination]] = {}
        """It has only the policies that grant any."""

    def follow(self) -> None:
        """Catch up with an ontology whose statements have just been written to the store."""
        found: defaultdict[str, list[Destination]] = defaultdict(list)
        for row in self._store.select("destinations"):
            found[row["policy"].value].append(_destination(row, "origin"))
        self.by_policy = dict(found)

    def open_to(self, policy: str, snapshot_policy: str | None) -> list[Destination]:
        """Return a policy's destinations, less any that its snapshot's policy does not grant."""
        granted = self.by_policy.get(policy, [])
        return [
            each for each in granted if each in self.by_policy.get(snapshot_policy or policy, ())
        ]

    def granting(
        self,
        policy: str,
        asker: Principal,
        snapshot_policy: str | None = None,
        *,
        origin: str = "",
        name: str = "",
    ) -> Destination | None:
        """Ask may_reach.rq for the destination that grants an origin, or that has a name."""
        values = {"policy": policy, "principal": asker.team, "origin": origin, "name": name}
        rows = self._store.select("may_reach", snapshotPolicy=snapshot_policy or "", **values)
        return _destination(rows[0], "granted") if rows else None


def _destination(row: QuerySolution, origin_column: str) -> Destination:
    columns = ("destination", origin_column, "connectTo", "header", "secret")
    return Destination(*(row[column].value if row[column] else "" for column in columns))
