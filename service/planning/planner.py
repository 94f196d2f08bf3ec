"""Asks the graph where a request runs and what it is forked from.

Every request has a *start*: the snapshot that it names, or else `base`, with its packages on top.
A named start is used as it is. From any other, the graph picks the descendant that suits best.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...kg import KnowledgeGraph, Language, Principal, Recipe, Routing, Snapshot
from ...sandboxes.protocol import Blueprint, Unfit, WarmFailed
from ..languages.routing import LanguageRouter
from ..rungs.interpreter import GuestPython
from ..rungs.protocol import Rung, Rungs, derives, start_any_build
from ..schema.replies import PlanReply
from ..schema.requests import ExecuteRequest, WorkspaceRequest
from ..snapshots.manager import Snapshots, require_usable
from ..snapshots.recipes import Recipes
from .matching import base_for, best_match, on_top_of
from .router import Router
from .scan_imports import scan_imports

Revive = Callable[[Rung, Blueprint], Awaitable[None]]


class SnapshotWithdrawn(Exception):
    """The chosen snapshot was revoked or dropped while the request waited."""


@dataclass
class RunPlan:
    """A request with its route. The snapshot is chosen later, since it depends on the rung."""

    request: ExecuteRequest | WorkspaceRequest
    scanned: list[str]  # the modules that the code seems to import
    routing: Routing
    rungs: list[Rung]
    language: Language | None = None  # unless it is Python

    @property
    def is_plain(self) -> bool:
        """Whether nothing of the caller's, such as setup code or files, could stop a start."""
        request = self.request
        # A program in another language has files: its source, and what was compiled.
        has_files = self.language or (isinstance(request, ExecuteRequest) and request.files)
        return not (request.snapshot or request.packages or request.env or has_files)

    def is_last(self, rung: Rung) -> bool:
        """Return whether no rung follows this one, so that a long build is worth waiting for."""
        return rung is self.rungs[-1]


@dataclass
class Choice:
    """The snapshot that a request is forked from on one rung."""

    snapshot: Snapshot
    needs: list[str]  # the modules that are worth preloading
    missing: tuple[str, ...] = ()  # left for the child to import, and so a reason to grow
    waited: bool = False  # for packages to be installed, or a new snapshot to warm


class Planner:
    """Asks the graph for a request's rungs, and for its snapshot on each rung."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        router: Router,
        rungs: Rungs,
        snapshots: Snapshots,
        recipes: Recipes,
        guests: GuestPython,
    ) -> None:
        self._graph, self._router, self._snapshots = graph, router, snapshots
        self._rungs, self._recipes, self._guests = rungs, recipes, guests
        self._revive: Revive | None = None
        self.languages = LanguageRouter(graph, rungs, snapshots)

    def use_reviver(self, revive: Revive) -> None:
        """Set the function that gives a saved branch point a parent. It is made after this."""
        self._revive = revive

    async def plan(self, request: ExecuteRequest, principal: Principal) -> RunPlan:
        """Route a run. `/execute` and `/plan` both start here."""
        named = None if request.snapshot is None else self._named(request)
        language = self.languages.language_of(request)
        routing = await self._router.route_run(named, request, principal)
        if language:
            routing = await self.languages.narrow(routing, language)
            return RunPlan(request, [], routing, self._rungs.capable(routing), language)
        return RunPlan(request, scan_imports(request.code), routing, self._rungs.capable(routing))

    async def plan_workspace(self, request: WorkspaceRequest, principal: Principal) -> RunPlan:
        """Route the opening of a workspace."""
        named = None if request.snapshot is None else self._named(request)
        policy = request.policy if "policy" in request.model_fields_set else None
        requires = [*request.requires, "Workspaces"]
        routing = await self._router.route(principal, named, policy, requires, request.rung)
        return RunPlan(request, [], routing, self._rungs.capable(routing))

    async def explain(self, plan: RunPlan) -> PlanReply:
        """Return where a plan would run just now, with nothing installed, built or warmed."""
        chain, rejected = list(plan.routing.chain), list(plan.routing.rejected)
        choice = None
        for rung in plan.rungs:
            choice = self.best_existing(plan, rung)
            if not choice or plan.is_last(rung):
                break
            if choice.snapshot.layer and not self._snapshots.layer_directory(choice.snapshot):
                break  # its blueprint would install the packages
            if not (status := rung.build_status(await self._snapshots.blueprint(choice.snapshot))):
                break
            del chain[0]
            rejected.append((rung.name, status))
        return {
            "rung": chain[0][0],
            "snapshot": choice.snapshot.id if choice else None,
            "imports": choice.needs if choice else plan.request.imports,
            "chain": [{"rung": name, "score": score} for name, score in chain],
            "rejected": [{"rung": name, "reason": reason} for name, reason in rejected],
        }

    def best_existing(self, plan: RunPlan, rung: Rung) -> Choice | None:
        """Return the best snapshot that exists, or None if packages must be installed first."""
        request = plan.request
        start = self._start(request)
        layer = start and self._snapshots.layer_directory(start)
        if start is None or (request.packages and layer is None):
            return None
        if start.recipe.captured:  # nothing can be imported ahead on top of it
            return Choice(start, [])
        unpreloadable, scope = self._graph.unpreloadable, _failure_scope(start)
        if unpreloadable.lapse():
            self._snapshots.forget_blueprints()
        needs = [
            module
            for module in dict.fromkeys([*request.imports, *plan.scanned])
            if not unpreloadable.has(module, rung.name, scope)
            and self._can_import(module, layer, rung.name)
        ]
        if not derives(rung):  # no snapshot is warmed or made there for its imports
            if request.snapshot is not None:
                return Choice(start, needs)
            live = self._graph.parents.superset(needs, rung.name, start.layer)
            return Choice(self._graph.snapshot(live.snapshot_id) if live else start, needs)
        if request.snapshot is not None:
            return Choice(start, needs, on_top_of(start, needs).missing)
        match = best_match(self._graph, needs, rung.name, start)
        return Choice(self._graph.snapshot(match.snapshot_id), needs, match.missing)

    async def choose(self, plan: RunPlan, rung: Rung) -> Choice:
        """Return the snapshot to fork, after making one for the request's packages and imports."""
        request = plan.request
        choice = self.best_existing(plan, rung)
        installs = choice is None
        if choice is None:
            wanted = Recipe(packages=tuple(request.packages))
            parent, recipe = await self._recipes.complete(rung, self._named(request), wanted)
            await self._snapshots.create(rung, parent, recipe)
            if (choice := self.best_existing(plan, rung)) is None:
                raise SnapshotWithdrawn
        if any(module in request.imports for module in choice.missing):
            choice = await self._with_imports(request, choice, rung)
        if request.snapshot is not None:
            choice.missing = ()  # nothing grows by itself on a named snapshot
        choice.waited |= installs
        return choice

    async def blueprint(self, plan: RunPlan, rung: Rung, choice: Choice) -> Blueprint:
        """Return the chosen snapshot's blueprint, or raise Unfit to spare the request a long build.

        The build is started for later requests. The last rung of a route is waited for.
        """
        blueprint = await self._snapshots.blueprint(choice.snapshot)
        if not plan.is_last(rung) and (status := start_any_build(rung, blueprint)):
            raise Unfit(status)
        if blueprint.captured and self._revive and isinstance(plan.request, ExecuteRequest):
            await self._revive(rung, blueprint)
        return blueprint

    def named_imports(self, plan: RunPlan) -> tuple[str, ...]:
        """Return the imports of the snapshot that the request names, which count as its own.

        Those of the root are left out, since the service chose them.
        """
        if plan.request.snapshot is None:
            return ()
        imports: tuple[str, ...] = ()
        step = self._named(plan.request)
        while step.parent and not (step.recipe.setup or step.recipe.captured):  # those have run
            imports = step.recipe.imports + imports
            step = self._graph.snapshot(step.parent)
        return imports

    def mark_unpreloadable(self, plan: RunPlan, rung: Rung, failure: WarmFailed) -> bool:
        """Record an import that cannot be preloaded. Return whether the request can go without."""
        start = self._start(plan.request)
        module = failure.module
        failed = self._snapshots.find(failure.snapshot)
        if module and failed and not failed.parent:
            self._graph.unpreloadable.mark(module, str(failure), rung.name)
            self._snapshots.forget_blueprints()
            return True
        if start is None or module in start.provides:
            return False
        if module:
            at_fault = (module,)
        elif failed and failed.depth > start.depth:  # it was picked for its imports
            at_fault = failed.recipe.imports
        else:
            return False
        needing = [failed, *self._graph.descendants(failed.id)] if failed else []
        skipped = [snapshot.id for snapshot in needing]
        for each in at_fault:
            scope = _failure_scope(start)
            self._graph.unpreloadable.mark(each, str(failure), rung.name, scope, skipped)
        return True

    def _can_import(self, module: str, layer: str | None, rung: str) -> bool:
        """Return whether code on this rung, with this layer of packages, could find a module."""
        own = self._rungs.may_import(module, rung)
        if own is None or (layer and not own):
            return self._guests.has_module(module, layer)
        return own

    def _named(self, request: ExecuteRequest | WorkspaceRequest) -> Snapshot:
        """Return the snapshot that the request names, or else `base`."""
        ref = "base" if request.snapshot is None else request.snapshot
        return require_usable(self._graph.snapshot(ref))

    def _start(self, request: ExecuteRequest | WorkspaceRequest) -> Snapshot | None:
        """Return the request's start, or None if its packages have no snapshot yet."""
        named = self._named(request)
        if not request.packages:
            return named
        self._graph.draft_snapshot(named.id, Recipe())  # refused before anything is installed
        if known := self._recipes.known(named, Recipe(packages=tuple(request.packages))):
            draft = self._graph.draft_snapshot(known[0].id, known[1])
            return self._snapshots.find(require_usable(draft).id)
        return None

    async def _with_imports(
        self, request: ExecuteRequest | WorkspaceRequest, choice: Choice, rung: Rung
    ) -> Choice:
        """Return a choice that has the request's `imports`, making the snapshot if need be."""
        if request.snapshot is None:
            # Add the modules that the code imports too, so that no child has to import them.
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


def _failure_scope(start: Snapshot) -> str | None:
    """Return the layer or snapshot under which a failed import is recorded.

    Setup code can break any import, which must not count against that import elsewhere.
    """
    return start.layer if start.pure else start.id
