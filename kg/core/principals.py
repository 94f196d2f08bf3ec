"""Who may call, as principals.rq has it. The admin is built in, so no edit can lock it out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from pyoxigraph import NamedNode, Quad

from .store import QuadStore
from .terms import TYPE, literal, local_name, minted, term

Permission = Literal["Execute", "CreateSnapshot", "Query", "ReadMetrics", "Administer"]


@dataclass(frozen=True, slots=True)
class Principal:
    """A caller, with its rights and quotas. None stands for any policy or callback, or no quota."""

    name: str
    may: frozenset[str]
    policies: frozenset[str] | None = None
    default_policy: str = "default"
    callbacks: frozenset[str] | None = None
    max_concurrent: int | None = None
    max_queued: int | None = None
    max_memory_mb: int | None = None
    max_timeout_s: float | None = None
    max_workspaces: int | None = None
    max_total_memory_mb: int | None = None
    key: str = ""
    """What marks the snapshots and workspaces that it owns. See `Ontology.owner_key`."""
    token: str = ""
    """The id of the token that a request came with. The admin's has none."""

    @property
    def team(self) -> str:
        """Its name, if it is a declared one. The admin's snapshots and names bear none."""
        return "" if self is ADMIN else self.name

    def sees(self, owner: str | None) -> bool:
        """Return whether it may see something that belongs to `owner`. None means shared."""
        return owner in (None, self.key) or "Administer" in self.may

    def reads_setup(self, owner: str | None) -> bool:
        """Return whether it may read a snapshot's setup code. A shared one's is the operator's."""
        return "Administer" in self.may if owner is None else self.sees(owner)

    def lists(self, token: str) -> bool:
        """Return whether its listings show a workspace or branch point that `token` opened."""
        return token == self.token or "Administer" in self.may


ADMIN = Principal("admin", frozenset(get_args(Permission)), key="admin")


def read_principals(store: QuadStore, key_of: Callable[[str], str]) -> dict[str, Principal]:
    """Return the declared principals, by name."""
    facts: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in store.select("principals"):
        facts[row["principal"].value][local_name(row["property"].value)].append(row["value"].value)
    return {name: _principal(name, key_of(name), own) for name, own in facts.items()}


def principal_node(declared: Mapping[str, str], name: str) -> NamedNode:
    """Return a principal's IRI, or a stand-in for the admin and for one no longer declared."""
    return NamedNode(declared[name]) if name in declared else minted("principal", name)


def stand_in_quads(name: str, graph: NamedNode) -> Iterable[Quad]:
    """Yield the quads that describe the stand-in for a principal that is not declared."""
    node = minted("principal", name)
    yield Quad(node, TYPE, term("prov:Agent"), graph)
    yield Quad(node, term(":name"), literal(name), graph)


def _principal(name: str, key: str, facts: defaultdict[str, list[str]]) -> Principal:
    """Build a Principal from its values in principals.rq, by property."""

    def count(prop: str) -> int | None:
        return next(map(int, facts[prop]), None)

    return Principal(
        name,
        frozenset(facts["may"]),
        frozenset(facts["allowedPolicy"]),
        facts["defaultPolicy"][0],
        frozenset(facts["allowedCallback"]),
        count("maxConcurrent"),
        count("maxQueued"),
        count("maxMemoryMb"),
        next(map(float, facts["maxTimeoutS"]), None),
        count("maxWorkspaces"),
        count("maxTotalMemoryMb"),
        key=key,
    )
