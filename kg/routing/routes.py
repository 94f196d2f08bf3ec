"""Writes probes, rewards and nodes into the graph, and asks it where a request may run."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from pyoxigraph import Literal, NamedNode, Quad

from ..core.code_rules import CodeRule, read_code_rules
from ..core.errors import UnknownName
from ..core.library import Value
from ..core.ontology import Ontology
from ..core.principals import ADMIN, Principal
from ..core.store import QuadStore
from ..core.terms import INFERRED, RUNTIME, literal, local_name, minted, term
from .answers import Routing, RungInfo, local_names, read_rungs
from .languages import Languages
from .nodes import NodeInfo, node_quads

_Facts = list[tuple[str, Literal | NamedNode]]

_NEVER_PROBED: _Facts = [
    (":available", literal(False)),
    (":fix", literal("Install the package that provides it, or remove it from the ontology.")),
    (":reason", literal("No probe has found it on this host.")),
]


class Routes:
    """The graph's rungs and policies. Probes and rewards are kept by name, to outlast an edit."""

    def __init__(self, store: QuadStore, ontology: Ontology) -> None:
        self._store = store
        self._ontology = ontology
        self._probed: dict[str, _Facts] = {}
        self._shown: dict[str, frozenset[str]] = {}
        self._rewards: dict[str, float] = {}
        self._nodes: list[NodeInfo] = []
        self._policies: dict[str, tuple[str, ...]] = {}
        self._code_rules: list[CodeRule] = []
        self._policies_ignoring_code: set[str] = set()
        self._routing = store.remembering(self._ask_route)
        self._places = store.remembering(self._ask_place)
        self.languages = Languages(store)
        self.edition = 0
        """Counts the changes of the probes and of the ontology."""

    def route(
        self,
        policy: str,
        requires: Sequence[str] = (),
        pin: str | None = None,
        allow_unconfined: bool = False,
        found: Mapping[str, str] = {},
        modules: Sequence[str] = (),
        asker: Principal = ADMIN,
        shown_before: Collection[str] | None = None,
    ) -> Routing:
        """Ask route.rq which rungs may serve a request. Raise UnknownName for a misspelt name.

        `found` has the capabilities that the code needs, each with the reason. With `shown_before`,
        ask route_workspace.rq, for a workspace on a pinned rung that is set aside.
        """
        return self._routing(
            policy,
            tuple(requires),
            pin,
            allow_unconfined,
            tuple(found.items()),
            tuple(modules),
            asker.team,
            None if shown_before is None else frozenset(shown_before),
        )

    def _ask_route(
        self,
        policy: str,
        requires: tuple[str, ...],
        pin: str | None,
        allow_unconfined: bool,
        found: tuple[tuple[str, str], ...],
        modules: tuple[str, ...],
        team: str,
        shown_before: frozenset[str] | None,
    ) -> Routing:
        ontology = self._ontology
        _check_known("policy", [policy], ontology.policies)
        _check_known("capability", requires, ontology.capabilities)
        _check_known("rung", [] if pin is None else [pin], ontology.rungs)
        asked: dict[str, Value] = {
            "policy": policy,
            "requires": [*requires, *dict(found)],
            "modules": modules,
            "pin": pin or "",
            "allowUnconfined": allow_unconfined,
            "principal": team,
        }
        if shown_before is None:
            rows = self._store.select("route", **asked)
        else:
            rows = self._store.select("route_workspace", **asked, shown=sorted(shown_before))
        chain = [(row["rung"].value, float(row["score"].value)) for row in rows]

        required_by = {name: f"the request requires: {why}" for name, why in found}
        for name in requires:
            required_by[local_name(ontology.capabilities[name])] = "the request requires"
        required_by |= dict.fromkeys(self._policies[policy], f'policy "{policy}" requires')
        return Routing(chain, asked, required_by, self._store)

    def place(self, routing: Routing, rung: str, snapshot_id: str) -> Mapping[str, str | None]:
        """Return the capable nodes, each with the key of its parent of the snapshot, if any."""
        return self._places(routing, rung, snapshot_id)

    def _ask_place(self, routing: Routing, rung: str, snapshot_id: str) -> dict[str, str | None]:
        rows = self._store.select("place", **routing.asked, rung=rung, snapshot=snapshot_id)
        return {row["node"].value: row["parent"] and row["parent"].value for row in rows}

    def rungs(self) -> list[RungInfo]:
        """Return the declared rungs, by rank."""
        return read_rungs(self._store)

    def policies(self) -> Mapping[str, tuple[str, ...]]:
        """Return each policy's name, with the capabilities that it requires."""
        return self._policies

    def capabilities(self) -> list[str]:
        """Return the local names of all capabilities."""
        return sorted({local_name(iri) for iri in self._ontology.capabilities.values()})

    def shown(self, rung: str) -> frozenset[str]:
        """Return the capabilities that a rung's last probe showed, whatever the ontology says."""
        return self._shown.get(rung, frozenset())

    def code_rules(self, policy: str) -> list[CodeRule] | None:
        """Return the rules to read code by, or None if no code can change the policy's route."""
        return None if policy in self._policies_ignoring_code else self._code_rules

    def set_probe(
        self,
        rung: str,
        available: bool,
        shown: frozenset[str],
        fix: str = "",
        detail: str = "",
        modules: frozenset[str] | None = None,
    ) -> None:
        """Record what a rung's probe found. `modules` is None if the rung has them all.

        `shown` must name every built-in capability that should count, implied ones too. The probe
        of a rung that the ontology does not name is kept until an edit names it.
        """
        facts: _Facts = [
            (":available", literal(available)),
            (":fix", literal(fix)),
            (":reason", literal(detail)),
        ]
        if modules is None and available:
            facts.append((":hasEveryModule", literal(True)))
        facts += [(":hasModule", minted("module", module)) for module in sorted(modules or ())]
        if facts != self._probed.get(rung) or shown != self._shown[rung]:
            self._probed[rung] = facts
            self._shown[rung] = frozenset(shown)
            self.languages.forget(rung)
            self._write_probes()

    def set_reward(self, rung: str, value: float) -> None:
        """Record a rung's reward, from 0 to 1. It is rounded, so that few changes are writes."""
        value = round(min(1.0, max(0.0, value)), 2)
        if self._rewards.get(rung, 1.0) != value:
            self._rewards[rung] = value
            self._store.put("rewards", self._reward_quads())

    def set_nodes(self, nodes: Iterable[NodeInfo]) -> None:
        """Replace the cluster's nodes."""
        self._nodes = list(nodes)
        self._store.put("nodes", node_quads(self._nodes, self._ontology))

    def follow(self, ontology: Ontology) -> None:
        """Catch up with an ontology whose statements have just been written to the store."""
        self._ontology = ontology
        self._store.forget_answers()
        rows = self._store.select("policies")
        self._policies = {row["policy"].value: local_names(row["requires"]) for row in rows}
        self._code_rules = read_code_rules(self._store)
        self._policies_ignoring_code = {
            row["policy"].value for row in self._store.select("code_ignored")
        }
        self._store.put("rewards", self._reward_quads())
        self._write_probes()
        self.set_nodes(self._nodes)
        self.languages.follow(ontology)

    def chains_under(
        self, ontology: Ontology, allow_unconfined: bool
    ) -> dict[str, tuple[str, ...]]:
        """Return the rungs that each policy of `ontology` would have, with today's probes."""
        trial = Routes(QuadStore(), ontology)
        trial._probed = self._probed
        trial._shown = self._shown
        trial._rewards = self._rewards
        trial._store.put("ontology", ontology.quads())
        trial.follow(ontology)
        return {
            policy: tuple(dict(trial.route(policy, allow_unconfined=allow_unconfined).chain))
            for policy in ontology.policies
        }

    def _write_probes(self) -> None:
        """Write each rung's probe, and then the :offers that offers.rq infers from it."""
        self.edition += 1
        self._store.put("probes", self._probe_quads())
        rows = self._store.select("offers")
        offers = (Quad(row["rung"], term(":offers"), row["capability"], INFERRED) for row in rows)
        self._store.put("offers", offers)

    def _probe_quads(self) -> Iterator[Quad]:
        capabilities = self._ontology.capabilities
        for name, iri in self._ontology.rungs.items():
            for prop, value in self._probed.get(name, _NEVER_PROBED):
                yield Quad(NamedNode(iri), term(prop), value, RUNTIME)
            for shown in capabilities.keys() & self._shown.get(name, ()):
                yield Quad(NamedNode(iri), term(":shown"), NamedNode(capabilities[shown]), RUNTIME)

    def _reward_quads(self) -> Iterator[Quad]:
        for name, iri in self._ontology.rungs.items():
            # A decimal, so that equal scores are exactly equal and rank breaks the tie.
            reward = Literal(f"{self._rewards.get(name, 1.0):.2f}", datatype=term("xsd:decimal"))
            yield Quad(NamedNode(iri), term(":reward"), reward, RUNTIME)


def _check_known(kind: str, names: Sequence[str], known: Mapping[str, str]) -> None:
    """Raise UnknownName for the first of `names` that is not in `known`."""
    for name in names:
        if name not in known:
            raise UnknownName(kind, name, known)
