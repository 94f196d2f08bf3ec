"""Asks the graph where a request runs and what it is forked from."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..kg import KnowledgeGraph, Match, Recipe, Routing, Snapshot
from ..sandboxes.protocol import WarmFailed
from .analysis import Needs
from .guests import Guests
from .messages import ExecuteRequest
from .problems import Refusal
from .recipes import Recipes
from .snapshots import Snapshots, require_usable


@dataclass
class Choice:
    snapshot: Snapshot
    needs: list[str] = field(default_factory=list)
    missing: tuple[str, ...] = ()  # left for the child to import
    waited: bool = False  # for packages to be installed, or a new snapshot to warm


class Planner:
    def __init__(
        self,
        graph: KnowledgeGraph,
        snapshots: Snapshots,
        recipes: Recipes,
        guests: Guests,
        allow_unconfined: bool,
    ) -> None:
        self._graph, self._snapshots, self._recipes, self._guests = (
            graph,
            snapshots,
            recipes,
            guests,
        )
        self._allow_unconfined = allow_unconfined

    def route(self, request: ExecuteRequest) -> Routing:
        named = None
        if request.snapshot is not None:
            named = require_usable(self._graph.snapshot(request.snapshot))
        policy = request.policy if "policy" in request.model_fields_set else None
        return self.route_for(named, policy, request.requires, request.rung)

    def route_for(
        self,
        snapshot: Snapshot | None,
        policy: str | None,
        requires: Sequence[str] = (),
        pin: str | None = None,
    ) -> Routing:
        """route.rq. A request may add to what its snapshot's policy requires, but not take away."""
        inherited = snapshot.policy if snapshot else None
        if policy is not None and inherited and policy != inherited:
            self._graph.route(inherited)  # refuses a policy that is no longer there
            requires = [*requires, *self._graph.policies()[inherited]]
        if policy is None:
            policy = inherited or "default"
        routing = self._graph.route(policy, requires, pin, self._allow_unconfined)
        if not routing.chain:
            raise self._no_rung(routing, policy)
        return routing

    async def choose(self, request: ExecuteRequest, found: Needs, rung: str) -> Choice:
        """superset.rq. What the request names in `packages` and `imports` is made if need be."""
        waited = False
        while (choice := self.foresee(request, found, rung)) is None:
            parent, wanted = self._layer_wanted(request)
            await self._snapshots.create(rung, *await self._recipes.complete(parent, wanted))
            waited = True
        if asked := tuple(module for module in choice.missing if module in request.imports):
            parent = choice.snapshot
            if request.snapshot is None:
                base = self.base_for(choice.needs, rung, parent)
                parent = self._graph.snapshot(base.snapshot_id)
                # All at once, or the modules that the code names would be left to every child.
                asked = base.missing
            made = self._snapshots.find(self._graph.draft_snapshot(parent.id, Recipe(asked)).id)
            if made is None:
                made, waited = (await self._snapshots.create(rung, parent, Recipe(asked)))[0], True
            if made.state == "ready":
                choice = Choice(made, choice.needs)
        elif request.snapshot is not None:
            choice.missing = ()  # nothing grows by itself on a named snapshot
        choice.waited = waited
        return choice

    def foresee(self, request: ExecuteRequest, found: Needs, rung: str) -> Choice | None:
        """The best that exists already. None if packages have to be installed first."""
        start = self._start(request)
        layer = self._snapshots.layer_directory(start) if start else None
        if request.packages and layer is None:
            return None
        refused = self._graph.unpreloadable(start.layer if start else None)
        needs = [
            module
            for module in dict.fromkeys([*request.imports, *found.imports])
            if module not in refused and self._guests.has_module(module, layer)
        ]
        if start and request.snapshot is not None:
            return Choice(start, needs, tuple(m for m in needs if m not in start.provides))
        return self._best(needs, rung, start)

    def base_for(self, wanted: Sequence[str], rung: str, near: Snapshot) -> Match:
        """Where a new snapshot for these imports belongs in the tree."""
        live = self._graph.derivation_base(wanted, rung, near.layer)
        declared = self._graph.declared_cover(wanted, near.layer)
        root = self._graph.snapshot(near.layer or "base")
        bare = Match(root.id, tuple(module for module in wanted if module not in root.provides))
        if declared:
            imports = self._graph.snapshot(declared.snapshot_id).recipe.imports
            tops = {module.partition(".")[0] for module in wanted}
            if not all(module.partition(".")[0] in tops for module in imports):
                declared = None
        return min(filter(None, (live, declared, bare)), key=lambda match: len(match.missing))

    def learn(self, failure: WarmFailed, request: ExecuteRequest) -> bool:
        """Record an import that cannot be done ahead. True if the request can run without it."""
        start, module = self._start(request), failure.module
        required = start or self._graph.snapshot("base")
        if module is None or module in required.provides or (request.packages and not start):
            return False
        if module in self._graph.unpreloadable(required.layer) and not self._snapshots.is_usable(
            failure.snapshot
        ):
            return False
        self._graph.mark_unpreloadable(module, str(failure), required.layer)
        if self._snapshots.find(failure.snapshot):
            self._graph.set_state(failure.snapshot, "unavailable", f"Importing {module}: {failure}")
        return True

    def _layer_wanted(self, request: ExecuteRequest) -> tuple[Snapshot, Recipe]:
        parent = self._graph.snapshot("base" if request.snapshot is None else request.snapshot)
        return require_usable(parent), Recipe(packages=tuple(request.packages))

    def _start(self, request: ExecuteRequest) -> Snapshot | None:
        """The snapshot that the request names, with its packages on top, if there is one."""
        if not request.packages:
            named = request.snapshot
            return None if named is None else require_usable(self._graph.snapshot(named))
        if known := self._recipes.known(*self._layer_wanted(request)):
            draft = self._graph.draft_snapshot(known[0].id, known[1])
            return self._snapshots.find(require_usable(draft).id)
        return None

    def _best(self, needs: list[str], rung: str, layer: Snapshot | None) -> Choice:
        key = layer.id if layer else None
        match = self._graph.superset(needs, rung, key)
        if match is None or match.missing:
            # The queries count modules, but one library outweighs many of the standard ones.
            heavy = [m for m in needs if m.partition(".")[0] not in sys.stdlib_module_names]
            candidates = [match, self._graph.declared_cover(needs, key)]
            if match and heavy != needs and set(match.missing) & set(heavy):
                light = tuple(module for module in needs if module not in heavy)
                others = (
                    self._graph.superset(heavy, rung, key),
                    self._graph.declared_cover(heavy, key),
                )
                candidates += [Match(m.snapshot_id, m.missing + light) for m in others if m]
            match = min(
                filter(None, candidates),
                key=lambda each: (len(set(each.missing) & set(heavy)), len(each.missing)),
                default=None,
            )
        if match is None:
            root = require_usable(layer or self._graph.snapshot("base"))
            match = Match(root.id, tuple(m for m in needs if m not in root.provides))
        return Choice(self._graph.snapshot(match.snapshot_id), needs, match.missing)

    def _no_rung(self, routing: Routing, policy: str) -> Refusal:
        if missing := routing.missing:
            by_policy = set(missing) <= set(self._graph.policies()[policy])
            asker = f'policy "{policy}"' if by_policy else "the request"
            cause = f"No rung offers {' and '.join(missing)}, which {asker} requires."
        else:
            cause = f'No rung can serve this request under policy "{policy}".'
        reasons = [f"{rung}: {reason}" for rung, reason in routing.rejected]
        fixes = [rung.fix for rung in self._graph.rungs() if rung.fix and rung.enabled]
        general = (
            "Ask for less, choose another policy, or give a rung what it lacks in the ontology. "
            "An unconfined rung runs code only under --allow-unconfined."
        )
        rejected = [{"rung": rung, "reason": reason} for rung, reason in routing.rejected]
        detail = "\n".join([cause, *reasons])
        return Refusal(422, "no_rung", detail, " ".join(fixes) or general, rejected=rejected)
