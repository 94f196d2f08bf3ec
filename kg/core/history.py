"""Recent executions. The service only queues them; the query worker makes the triples."""

from collections import deque
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from pyoxigraph import Literal, NamedNode, Quad

from .terms import HISTORY, literal, minted, term

KEPT = 10_000


class Execution(NamedTuple):
    """The record of one run."""

    id: str
    snapshot_id: str | None
    rung: str
    status: str
    started_at: float
    labels: Mapping[str, str]
    principal: str
    node: str | None


class History:
    """The most recent executions, and a count of all of them."""

    def __init__(self) -> None:
        self._recent: deque[Execution] = deque(maxlen=KEPT)
        self.count = 0

    def record(
        self,
        id: str,
        snapshot_id: str | None,
        rung: str,
        status: str,
        started_at: float,
        labels: Mapping[str, str],
        principal: str,
        node: str | None = None,
    ) -> None:
        """Add an execution. `started_at` is Unix time. `labels` is kept, not copied."""
        execution = Execution(id, snapshot_id, rung, status, started_at, labels, principal, node)
        self._recent.append(execution)
        self.count += 1

    def since(self, count: int) -> list[Execution]:
        """Return the executions still kept that came after the first `count`, oldest first."""
        return list(islice(reversed(self._recent), self.count - count))[::-1]


def execution_quads(
    execution: Execution, snapshot: str | None, rung: str, principal: str
) -> Iterator[Quad]:
    """Yield the quads that describe an execution. The last three arguments are IRIs."""
    node = minted("execution", execution.id)
    started = datetime.fromtimestamp(execution.started_at, UTC).isoformat()
    facts: list[tuple[str, NamedNode | Literal]] = [
        ("rdf:type", term(":Execution")),
        ("rdf:type", term("prov:Activity")),
        (":id", literal(execution.id)),
        (":onRung", NamedNode(rung)),
        (":status", literal(execution.status)),
        ("prov:startedAtTime", Literal(started, datatype=term("xsd:dateTime"))),
        ("prov:wasAssociatedWith", NamedNode(principal)),
    ]
    if snapshot and execution.snapshot_id:
        facts.append(("prov:used", NamedNode(snapshot)))
        facts.append((":snapshotId", literal(execution.snapshot_id)))
    if execution.node:
        facts.append((":onNode", literal(execution.node)))
    for key, value in execution.labels.items():
        label = minted("label", execution.id, key)
        facts.append((":label", label))
        yield Quad(label, term(":key"), literal(key), HISTORY)
        yield Quad(label, term(":value"), literal(value), HISTORY)
    for prop, value in facts:
        yield Quad(node, term(prop), value, HISTORY)
