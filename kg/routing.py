"""Rungs and their probes in the graph: where a request may run, and why not elsewhere."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pyoxigraph import Literal, NamedNode, Quad, QuerySolution

from .errors import UnknownName
from .library import Value
from .ontology import Ontology
from .store import QuadStore
from .terms import INFERRED, RUNTIME, literal, local_name, minted, term


@dataclass(frozen=True, slots=True)
class RungInfo:
    name: str
    rank: float
    enabled: bool
    available: bool
    reward: float
    capabilities: tuple[str, ...]
    """Those that count."""
    fix: str
    detail: str
    declared_capabilities: tuple[str, ...]
    """Those that the ontology declares or implies, shown by the probe or not."""


@dataclass(frozen=True, slots=True)
class Probe:
    available: bool = False
    shown: frozenset[str] = frozenset()
    fix: str = "Install the package that provides it, or remove it from the ontology."
    detail: str = "No probe has found it on this host."
    modules: frozenset[str] | None = None
    """None for all of them."""


class _Explanation(NamedTuple):
    rejected: list[tuple[str, str]]
    missing: list[str]
    meant: list[RungInfo]
    needs: frozenset[str]


class Routing:
    """`chain` is route.rq's answer. The explanation costs more queries, and is made when read."""

    def __init__(
        self,
        chain: list[tuple[str, float]],
        explain: Callable[[], _Explanation],
        asked: Mapping[str, Value],
    ) -> None:
        self.chain = chain
        self.asked = asked
        """The values that place.rq takes too."""
        self._explain = explain

    @cached_property
    def _explanation(self) -> _Explanation:
        return self._explain()

    @property
    def rejected(self) -> list[tuple[str, str]]:
        """Each other rung, with the reason as a sentence."""
        return self._explanation.rejected

    @property
    def missing(self) -> list[str]:
        """The required capabilities that no enabled, available rung offers."""
        return self._explanation.missing

    @property
    def meant(self) -> list[RungInfo]:
        """The rungs that would be capable if their probes showed all that the ontology says."""
        return self._explanation.meant

    @property
    def needs(self) -> frozenset[str]:
        """The capabilities that the policy, the request and the code require."""
        return self._explanation.needs


class Ladder:
    """Probes and rewards are kept by name, so that they outlast an edit of the ontology."""

    def __init__(self, store: QuadStore, ontology: Ontology) -> None:
        self._store = store
        self._ontology = ontology
        self.probes: dict[str, Probe] = {}
        self.rewards: dict[str, float] = {}
        self._policies: dict[str, tuple[str, ...]] = {}

    def publish(self, ontology: Ontology) -> None:
        self._ontology = ontology
        rows = self._store.select("policies")
        self._policies = {row["policy"].value: _names(row["requires"]) for row in rows}
        self._store.put("probes", self._probe_quads())
        self._store.put("rewards", self._reward_quads())
        rows = self._store.select("offers")
        offers = (Quad(row["rung"], term(":offers"), row["capability"], INFERRED) for row in rows)
        self._store.put("offers", offers)

    def set_probe(self, rung: str, probe: Probe) -> None:
        if self.probes.get(rung) != probe:
            self.probes[rung] = probe
            self.publish(self._ontology)

    def set_reward(self, rung: str, value: float) -> None:
        value = round(min(1.0, max(0.0, value)), 2)
        if self.rewards.get(rung, 1.0) != value:
            self.rewards[rung] = value
            self._store.put("rewards", self._reward_quads())

    def rungs(self) -> list[RungInfo]:
        return [_rung_info(row) for row in self._store.select("rungs")]

    def policies(self) -> dict[str, tuple[str, ...]]:
        return self._policies

    def route(
        self,
        policy: str,
        requires: Sequence[str],
        pin: str | None,
        allow_unconfined: bool,
        found: Mapping[str, str] = {},
        modules: Sequence[str] = (),
        team: str = "",
    ) -> Routing:
        ontology = self._ontology
        _check_known("policy", [policy], ontology.policies)
        _check_known("capability", requires, ontology.capabilities)
        _check_known("rung", [] if pin is None else [pin], ontology.rungs)
        asked: dict[str, Value] = {"policy": policy, "requires": [*requires, *found]}
        asked["allowUnconfined"] = allow_unconfined
        rows = self._store.select("route", **asked, modules=modules, pin=pin or "", principal=team)
        chain = [(row["rung"].value, float(row["score"].value)) for row in rows]

        def explain() -> _Explanation:
            needs = {name: f"the request requires: {why}" for name, why in found.items()}
            for name in requires:
                needs[local_name(ontology.capabilities[name])] = "the request requires"
            needs |= dict.fromkeys(self.policies().get(policy, ()), f'policy "{policy}" requires')
            rungs = self.rungs()
            rejected = [
                (rung.name, _reason(rung, needs, self._lacks(rung, modules), pin, allow_unconfined))
                for rung in rungs
                if rung.name not in dict(chain)
            ]
            offered = {c for r in rungs if r.enabled and r.available for c in r.capabilities}
            meant = [
                rung
                for rung in rungs
                if rung.enabled and pin in (None, rung.name)
                if needs.keys() <= set(rung.declared_capabilities)
            ]
            return _Explanation(rejected, sorted(needs.keys() - offered), meant, frozenset(needs))

        return Routing(chain, explain, asked)

    def _lacks(self, rung: RungInfo, modules: Sequence[str]) -> list[str]:
        has = self.probes.get(rung.name, Probe()).modules
        return [] if has is None else [module for module in modules if module not in has]

    def _probe_quads(self) -> Iterator[Quad]:
        capabilities = self._ontology.capabilities
        for name, iri in self._ontology.rungs.items():
            rung, probe = NamedNode(iri), self.probes.get(name, Probe())
            yield Quad(rung, term(":available"), literal(probe.available), RUNTIME)
            yield Quad(rung, term(":fix"), literal(probe.fix), RUNTIME)
            yield Quad(rung, term(":reason"), literal(probe.detail), RUNTIME)
            if probe.modules is None and probe.available:
                yield Quad(rung, term(":hasEveryModule"), literal(True), RUNTIME)
            for module in probe.modules or ():
                yield Quad(rung, term(":hasModule"), minted("module", module), RUNTIME)
            for shown in probe.shown & capabilities.keys():
                yield Quad(rung, term(":shown"), NamedNode(capabilities[shown]), RUNTIME)

    def _reward_quads(self) -> Iterator[Quad]:
        for name, iri in self._ontology.rungs.items():
            # A decimal, so that equal scores are exactly equal and rank breaks the tie.
            reward = Literal(f"{self.rewards.get(name, 1.0):.2f}", datatype=term("xsd:decimal"))
            yield Quad(NamedNode(iri), term(":reward"), reward, RUNTIME)


def _check_known(kind: str, names: Sequence[str], known: Mapping[str, str]) -> None:
    for name in names:
        if name not in known:
            raise UnknownName(kind, name, known)


def _names(iris: Literal | None) -> tuple[str, ...]:
    return tuple(sorted(map(local_name, iris.value.split()))) if iris else ()


def _rung_info(row: QuerySolution) -> RungInfo:
    rank = float(row["rank"].value)
    return RungInfo(
        name=row["rung"].value,
        rank=int(rank) if rank.is_integer() else rank,
        enabled=row["enabled"].value == "true",
        available=row["available"].value == "true",
        reward=float(row["reward"].value),
        capabilities=_names(row["offers"]),
        fix=row["fix"].value,
        detail=row["reason"].value,
        declared_capabilities=_names(row["has"]),
    )


def _reason(
    rung: RungInfo,
    needs: Mapping[str, str],
    absent: Sequence[str],
    pin: str | None,
    allow_unconfined: bool,
) -> str:
    """Why route.rq passed over a rung. `needs` says who requires each capability."""
    if not rung.enabled:
        return "It is disabled in the ontology."
    if not rung.available:
        return f"It is unavailable. {rung.detail}".strip()
    lacking = [
        f"Its probe did not show {name}, which {asker}."
        if name in rung.declared_capabilities
        else f"It lacks {name}, which {asker}."
        for name, asker in sorted(needs.items())
        if name not in rung.capabilities
    ]
    if absent:
        lacking.append(f"It has no module {', '.join(absent)}, which the code imports.")
    if lacking:
        unshown = (needs.keys() & rung.declared_capabilities) - set(rung.capabilities)
        return " ".join([*lacking, rung.detail if unshown else ""]).strip()
    if not allow_unconfined and "Confined" not in rung.capabilities:
        return "It is not Confined, and the service was not started with --allow-unconfined."
    if pin is not None and pin != rung.name:
        return f'The request is pinned to "{pin}".'
    return "The routing query left it out."
