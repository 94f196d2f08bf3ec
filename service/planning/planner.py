"""Asks the graph where a request runs and what it is forked from.

Every request has a *start*: the snapshot that it names, or else `base`, with its packages on top.
A named start is used as it is. From any other, the graph picks the descendant that suits best.
"""

from dataclasses import dataclass

from ...kg import KnowledgeGraph, Principal, Recipe, Routing, Snapshot
from ...sandboxes.protocol import Sandbox, WarmFailed
from ..rungs.interpreter import Guests
from ..rungs.local import Rungs, derives
from ..schema.requests import ExecuteRequest
from ..snapshots.manager import Snapshots, require_usable
from ..snapshots.recipes import Recipes
from .matching import base_for, best_match, on_top_of
from .router import Router
from .scan_imports import Needs


@dataclass
class Choice:
    snapshot: Snapshot
    needs: list[str]
    missing: tuple[str, ...] = ()  # left for the child to import, and so a reason to grow
    waited: bool = False  # for packages to be installed, or a new snapshot to warm


class Planner:
    def __init__(
        self,
        graph: KnowledgeGraph,
        router: Router,
        rungs: Rungs,
        snapshots: Snapshots,
        recipes: Recipes,
        guests: Guests,
    ) -> None:
        self._graph, self._router, self._snapshots = graph, router, snapshots
        self._rungs, self._recipes, self._guests = rungs, recipes, guests

    async def route(self, request: ExecuteRequest, principal: Principal) -> Routing:
        """route.rq."""
        named = None if request.snapshot is None else self._named(request)
        return await self._router.route_run(named, request, principal)

    def foresee(self, request: ExecuteRequest, found: Needs, rung: Sandbox) -> Choice | None:
        """superset.rq: the best that exists. None if packages have to be installed first."""
        start = self._start(request)
        layer = start and self._snapshots.layer_directory(start)
        if start is None or (request.packages and layer is None):
            return None
        if start.recipe.captured:  # nothing can be imported ahead on top of it
            return Choice(start, [])
        refused = self._graph.unpreloadable.of(_scope(start))
        needs = [
            module
            for module in dict.fromkeys([*request.imports, *found.imports])
            if module not in refused and self._has(module, layer, rung.name)
        ]
        if not derives(rung):  # no snapshot is warmed or made there for its imports
            live = request.snapshot is None and self._graph.parents.superset(
                needs, rung.name, start.layer
            )
            return Choice(self._graph.snapshot(live.snapshot_id) if live else start, needs)
        if request.snapshot is not None:
            return Choice(start, needs, on_top_of(start, needs).missing)
        match = best_match(self._graph, needs, rung.name, start)
        return Choice(self._graph.snapshot(match.snapshot_id), needs, match.missing)

    async def choose(self, request: ExecuteRequest, found: Needs, rung: Sandbox) -> Choice:
        """As `foresee`, but what the request names in `packages` and `imports` is made."""
        installed = False
        while (choice := self.foresee(request, found, rung)) is None:
            wanted = Recipe(packages=tuple(request.packages))
            layer = await self._recipes.complete(rung, self._named(request), wanted)
            await self._snapshots.create(rung, *layer)
            installed = True
        if any(module in request.imports for module in choice.missing):
            choice = await self._with_imports(request, choice, rung)
        if request.snapshot is not None:
            choice.missing = ()  # nothing grows by itself on a named snapshot
        choice.waited |= installed
        return choice

    def learn(self, failure: WarmFailed, request: ExecuteRequest) -> bool:
        """Record an import that cannot be done ahead. True if the request can run without it."""
        start, module = self._start(request), failure.module
        failed = self._snapshots.find(failure.snapshot)
        if module and failed and not failed.parent:
            self._graph.unpreloadable.mark(module, str(failure))
            self._snapshots.forget_blueprints()
            return True
        if start is None or module in start.provides:
            return False
        if module:
            self._graph.unpreloadable.mark(module, str(failure), _scope(start))
        elif not failed or failed.depth <= start.depth:  # not one that was picked for its imports
            return False
        if failed:
            reason = f"Importing {module or ', '.join(failed.recipe.imports)}: {failure}"
            self._graph.tree.set_state(failed.id, "unavailable", reason)
        return True

    def _has(self, module: str, layer: str | None, rung: str) -> bool:
        own = self._rungs.may_import(module, rung)
        if own is None or (layer and not own):
            return self._guests.has_module(module, layer)
        return own

    def _named(self, request: ExecuteRequest) -> Snapshot:
        ref = "base" if request.snapshot is None else request.snapshot
        return require_usable(self._graph.snapshot(ref))

    def _start(self, request: ExecuteRequest) -> Snapshot | None:
        """None if its packages have not been made into a snapshot yet."""
        named = self._named(request)
        if not request.packages:
            return named
        self._graph.draft_snapshot(named.id, Recipe())  # refused before anything is installed
        if known := self._recipes.known(named, Recipe(packages=tuple(request.packages))):
            draft = self._graph.draft_snapshot(known[0].id, known[1])
            return self._snapshots.find(require_usable(draft).id)
        return None

    async def _with_imports(self, request: ExecuteRequest, choice: Choice, rung: Sandbox) -> Choice:
        if request.snapshot is None:
            # With those that the code names, or they would be left to every child.
            root = self._graph.snapshot(choice.snapshot.layer or "base")
            base = base_for(self._graph, choice.needs, rung.name, root)
            parent, imports = self._graph.snapshot(base.snapshot_id), base.missing
        else:
            parent = choice.snapshot
            imports = tuple(module for module in choice.missing if module in request.imports)
        recipe = Recipe(imports)
        made = self._snapshots.find(self._graph.draft_snapshot(parent.id, recipe).id)
        if made is None:
            made, _ = await self._snapshots.create(rung, parent, recipe)
            return Choice(made, choice.needs, waited=True)
        return Choice(made, choice.needs) if made.state == "ready" else choice


def _scope(start: Snapshot) -> str | None:
    """Setup code can break any import, which must not count against that import elsewhere."""
    return start.layer if start.pure else start.id
