"""The knowledge graph: the store, inference, validation, and typed answers to the queries.

Start at `graph.KnowledgeGraph`. Of warmgraph, this part imports only `ontology` and `queries`,
which are data. Each line below imports only from the lines above it.

    core                   in every process
    history                the journal, in the service; and its index, in a process of its own
    checker, query_worker  each a process of its own: only they read a user's Turtle or SPARQL
    routing, snapshots     in the service, as is all that follows
    changes.py, graph.py, redaction.py
    endpoint
"""

from .changes import Changes, Difference, RouteChange, differences
from .core.advisories import Advisories, Advisory
from .core.code_rules import CodeRule
from .core.errors import (
    GraphError,
    NameTaken,
    OntologyError,
    QueryError,
    SnapshotRefused,
    UnknownName,
)
from .core.formats import FORMAT_OF_SUFFIX, TURTLE, format_of
from .core.library import NamedQuery, Variable
from .core.model import Match, Recipe, Snapshot, State, distribution_name, snapshot_id
from .core.ontology import MAX_ONTOLOGY_BYTES, Ontology, convert, shipped_text
from .core.principals import ADMIN, Permission, Principal
from .core.requirements import banned, is_plain_requirement
from .endpoint.service import Answer, QueryService
from .graph import KnowledgeGraph
from .history.journal import Journal
from .history.records import Ancestry, Decision, Environment, Execution, OpenWorkspace, Source
from .redaction import ontology_for
from .routing.answers import Routing, RungInfo
from .routing.destinations import Destination
from .routing.languages import Language
from .routing.nodes import NodeInfo
from .snapshots.forest import Resolved

__all__ = [
    "ADMIN",
    "FORMAT_OF_SUFFIX",
    "MAX_ONTOLOGY_BYTES",
    "TURTLE",
    "Advisories",
    "Advisory",
    "Ancestry",
    "Answer",
    "Changes",
    "CodeRule",
    "Decision",
    "Destination",
    "Difference",
    "Environment",
    "Execution",
    "GraphError",
    "Journal",
    "KnowledgeGraph",
    "Language",
    "Match",
    "NameTaken",
    "NamedQuery",
    "NodeInfo",
    "Ontology",
    "OntologyError",
    "OpenWorkspace",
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
    "Source",
    "State",
    "UnknownName",
    "Variable",
    "banned",
    "convert",
    "differences",
    "distribution_name",
    "format_of",
    "is_plain_requirement",
    "ontology_for",
    "shipped_text",
    "snapshot_id",
]
