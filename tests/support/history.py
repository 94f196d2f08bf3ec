"""Records of runs, made without running anything, and the answers of queries about them."""

import json
import time
from contextlib import asynccontextmanager

from warmgraph.kg import Ancestry, Decision, Environment, Execution, QueryService

from .answers import rows

NS = "urn:warmgraph:"


def execution(id, held=(), at=None, snapshot=None, principal="admin", **fields):
    """A run that has ended. `held` has `name==version` texts, and `snapshot` is a view."""
    at = time.time() if at is None else at
    environment = Environment(tuple(sorted((*pin.split("=="), "layer") for pin in held)))
    ancestry = Ancestry()
    if snapshot:
        ancestry = Ancestry(snapshot.id, snapshot.name, (snapshot.id, f"/{snapshot.name}"))
    decision = Decision(
        principal,
        f"{NS}principal:{principal}",
        "default",
        f"{NS}default",
        "forkserver",
        f"{NS}forkserver",
    )
    fields = {"labels": {}, "status": "ok", "ended_at": at + 1} | fields
    return Execution(str(id), at, environment, ancestry, decision, **fields)


@asynccontextmanager
async def serving(graph, journal):
    queries = QueryService(graph, journal)
    try:
        yield queries
    finally:
        await queries.close()


def rows_of(answer):
    return rows(json.loads(answer.body))


async def exposed(queries, package="six", **values):
    """The ids of the runs that `exposure` lists, and its warnings."""
    answer = await queries.named("exposure", {"package": package, **values})
    return [row["execution"] for row in rows_of(answer)], answer.warnings
