"""An execution's record and the parts that runs share, as values and as lines of the journal."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

Source = Literal["interpreter", "image", "layer", "workspace", "directory"]
Outcome = Literal["chosen", "failed", "rejected", "unused"]

RUNNING = "running"
INTERRUPTED = "interrupted"


@dataclass(frozen=True, eq=False)
class SharedPart:
    """A part of a record that many runs have in common. It is named by its content."""

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def key(self) -> str:
        """A hash of its content."""
        return hashlib.sha256(json.dumps(self._fields).encode()).hexdigest()[:16]

    def line(self) -> list[Any]:
        """Return the journal's line that defines it."""
        return [type(self).__name__, self.key, self._fields]


@dataclass(frozen=True, eq=False)
class Environment(SharedPart):
    """Every distribution that a run could import."""

    held: Sequence[tuple[str, str, Source]]
    """Each one's normalised name, version and source, sorted."""


@dataclass(frozen=True, eq=False)
class Ancestry(SharedPart):
    """A run's snapshot and its ancestors, as they were then. Empty if no snapshot was forked."""

    id: str = ""
    name: str = ""
    includes: Sequence[str] = ()
    """Their ids and names. A name is written `owner/name`, or `/name` if it is shared."""


@dataclass(frozen=True, eq=False)
class Decision(SharedPart):
    """Who asked for a run, under which policy, and why it went to its rung."""

    principal: str
    principal_iri: str
    policy: str
    policy_iri: str
    rung: str
    rung_iri: str
    needs: Sequence[str] = ()
    verdicts: Sequence[tuple[str, Outcome, str]] = ()
    """Each rung's name, outcome and reason, by rank."""
    passed_over: Sequence[str] = ()
    """The IRIs of the rungs that failed, or that were rejected and outrank the chosen one."""


PARTS = {part.__name__: part for part in (Environment, Ancestry, Decision)}


@dataclass(slots=True)
class Execution:
    """The record of one run. Times are Unix times."""

    id: str
    started_at: float
    environment: Environment
    ancestry: Ancestry
    decision: Decision
    labels: Mapping[str, str]
    workspace: str | None = None
    status: str = RUNNING
    ended_at: float | None = None
    node: str | None = None
    cpu_ms: float | None = None
    peak_memory_bytes: int | None = None
    reached: Mapping[str, str] | None = None
    """The IRI of each destination, by name."""
    refused: Sequence[str] | None = None
    """Hosts, each with its port."""

    @property
    def parts(self) -> tuple[Environment, Ancestry, Decision]:
        """What it shares with other runs."""
        return self.environment, self.ancestry, self.decision

    def line(self) -> list[Any]:
        """Return its line of the journal, which has the fields in order and the parts by key."""
        return [
            "run",
            self.id,
            self.started_at,
            self.environment.key,
            self.ancestry.key,
            self.decision.key,
            self.labels,
            self.workspace,
            self.status,
            self.ended_at,
            self.node,
            self.cpu_ms,
            self.peak_memory_bytes,
            *((self.reached, self.refused) if self.reached or self.refused else ()),
        ]

    @classmethod
    def from_line(cls, line: Sequence[Any], parts: Mapping[str, Any]) -> "Execution":
        """Read a line of the journal, given the parts that came before it, by key."""
        _, id, started_at, environment, ancestry, decision, *rest = line
        return cls(id, started_at, parts[environment], parts[ancestry], parts[decision], *rest)


@dataclass(frozen=True, slots=True)
class Gap:
    """A span of Unix time from which runs may be missing."""

    start: float
    end: float
    reason: str


@dataclass(frozen=True, slots=True)
class OpenWorkspace:
    """What the graph says of a workspace."""

    id: str
    owner: str
    """Its principal's key."""
    snapshot_id: str
    rung: str
    state: str
    memory_bytes: int
    environment: Environment
