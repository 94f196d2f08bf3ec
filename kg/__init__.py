"""The knowledge graph: the store, inference, validation, and typed answers to the queries.

It knows no sandbox and no web framework. Of warmgraph it imports only `ontology` and `queries`,
which are data.

    graph          KnowledgeGraph, the one object that the service talks to
    routing        probes, rewards and route.rq
    parents        live parents and superset.rq
    nodes          a cluster's nodes, for place.rq
    principals     who may call, from principals.rq
    unpreloadable  imports that cannot be done ahead of a fork
    history        recent executions
    model          recipes, snapshots and their ids
    forest, tree   all snapshots as values; and kept in step with the store, as `describe` says
    requirements   plain requirements, and bans
    changes        what an edit does; `persistence` is snapshots as Turtle
    store, terms   the quads, and their terms; `library` puts values into the files of `queries/`
    ontology       checked Turtle as plain data
    query_service  a user's SPARQL; `mirror` keeps its worker's copy current, in `wire`'s frames
    errors         what this part raises

A user's Turtle and SPARQL are read only in other processes, which `workers` starts and limits:
`checker` (with `document`, `rules`, `declarations` and `reasoning`, the only users of rdflib, owlrl
and pyshacl) and `query_worker` (with `evaluation` and `negotiation`).
"""

from .changes import Changes, RouteChange
from .endpoint.service import QueryService
from .errors import GraphError, NameTaken, OntologyError, QueryError, SnapshotRefused, UnknownName
from .graph import KnowledgeGraph
from .library import NamedQuery, Variable
from .model import Match, Recipe, Snapshot, State, snapshot_id
from .nodes import NodeInfo
from .ontology import Ontology, shipped_text
from .principals import ADMIN, Permission, Principal
from .requirements import is_plain_requirement
from .routing import Routing, RungInfo
from .snapshots.forest import Resolved

__all__ = [
    "ADMIN",
    "Changes",
    "GraphError",
    "KnowledgeGraph",
    "Match",
    "NameTaken",
    "NamedQuery",
    "NodeInfo",
    "Ontology",
    "OntologyError",
    "Permission",
    "Principal",
    "QueryError",
    "QueryService",
    "Recipe",
    "Resolved",
    "RouteChange",
    "Routing",
    "RungInfo",
    "Snapshot",
    "SnapshotRefused",
    "State",
    "UnknownName",
    "Variable",
    "is_plain_requirement",
    "shipped_text",
    "snapshot_id",
]
