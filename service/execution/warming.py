"""Making and warming snapshots, on the rung where a run on them would go."""

from contextlib import ExitStack, suppress

from ...kg import ADMIN, KnowledgeGraph, Principal, Recipe, Snapshot
from ...sandboxes.protocol import SandboxFatalError, Unfit, WarmFailed
from ..access.permissions import hiding_setup
from ..planning.router import Router
from ..rungs.protocol import Rung, Rungs, keeps_parents
from ..schema.refusals import Refusal
from ..schema.requests import SnapshotRequest
from ..snapshots.manager import Snapshots, require_usable
from ..snapshots.recipes import Recipes
from .dispatch import Dispatcher
from .queue import Queue


class Warmer:
    """Routes and dispatches the requests that warm a snapshot and run no snippet."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        router: Router,
        rungs: Rungs,
        dispatcher: Dispatcher,
        snapshots: Snapshots,
        recipes: Recipes,
        queue: Queue,
    ) -> None:
        self._graph, self._router, self._rungs, self._dispatcher = graph, router, rungs, dispatcher
        self._snapshots, self._recipes, self._queue = snapshots, recipes, queue

    async def create_snapshot(
        self, request: SnapshotRequest, principal: Principal = ADMIN
    ) -> tuple[Snapshot, bool]:
        """Make and warm a snapshot. Return it, and whether it is new."""
        ref = "base" if request.parent is None else request.parent
        parent = require_usable(self._graph.snapshot(ref, principal))
        # A policy that cannot apply is refused before anything is routed or installed.
        self._graph.draft_snapshot(parent.id, Recipe(), policy=request.policy)
        rungs = await self._route(parent, request.policy, principal)
        imports, packages = tuple(request.imports), tuple(request.packages)
        maker = principal.key if principal.team else ""
        wanted = Recipe(imports, packages, setup=request.setup, owner=maker)
        files = {path: file.content for path, file in request.files.items()}

        async def create(rung: Rung) -> tuple[Snapshot, bool]:
            base, recipe = await self._recipes.complete(rung, parent, wanted)
            return await self._snapshots.create(
                rung,
                base,
                recipe,
                files=files,
                name=request.name,
                policy=request.policy,
                must_save=True,
            )

        with ExitStack() as stack, hiding_setup(self._graph, principal):
            if principal.team:  # its setup code counts as a run
                await stack.enter_context(self._queue.join(principal.name)).turn()
            return await self._dispatcher.dispatch(rungs, create)

    async def warm_snapshot(self, snapshot: Snapshot, principal: Principal) -> None:
        """Give a snapshot a parent, under its owner's policy, which may be the stricter one."""
        owner = self._graph.owners.get(snapshot.owner or principal.key, principal)
        rungs = await self._route(require_usable(snapshot), None, owner)
        blueprint = await self._snapshots.blueprint(snapshot)
        await self._dispatcher.dispatch(rungs, lambda rung: rung.warm_up(blueprint))

    async def keep_warm(self, snapshot: Snapshot) -> None:
        """Give a snapshot a parent that is exempt from eviction, if a rung of its route has any."""

        async def keep(rung: Rung) -> None:
            assert keeps_parents(rung)
            lease = await rung.borrow_parent(await self._snapshots.blueprint(snapshot))
            with lease:
                now = self._snapshots.find(snapshot.id)  # an edit may have come meanwhile
                self._rungs.registry.keep_warm(lease.entry, bool(now and now.keep_warm))

        route = await self._route(snapshot, None, ADMIN)
        if rungs := [rung for rung in route if keeps_parents(rung)]:
            await self._dispatcher.dispatch(rungs, keep)

    async def warm_root(self, prebuild: bool) -> None:
        """Warm `base` ahead of the first caller, and with `prebuild` start every long build.

        A failure is ignored, since that caller will be told of it.
        """
        with suppress(Refusal, WarmFailed, SandboxFatalError, Unfit):
            root = require_usable(self._graph.snapshot("base"))
            blueprint = await self._snapshots.blueprint(root)
            for each in self._graph.routes.rungs():
                if prebuild and each.enabled and each.available:
                    self._rungs[each.name].start_build(blueprint)
            routing = self._router.route_under(ADMIN, root.policy, None, ["FullLanguage"], None)
            rung = self._rungs[routing.chain[0][0]]
            if not rung.build_status(blueprint):
                await rung.warm_up(blueprint)

    async def _route(self, snapshot: Snapshot, policy: str | None, asker: Principal) -> list[Rung]:
        return self._rungs.capable(await self._router.route_warm_up(snapshot, policy, asker))
