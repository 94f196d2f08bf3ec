"""One service, put together and taken apart in order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress

from ..kg import ADMIN, Changes, KnowledgeGraph, Principal, QueryService, Recipe, Snapshot
from ..sandboxes.host.scratch import Scratch
from ..sandboxes.protocol import (
    Job,
    Probe,
    SandboxFatalError,
    Unfit,
    WarmFailed,
)
from . import audit
from .access.in_flight import InFlightRequests
from .access.permissions import allows
from .access.tokens import Tokens
from .callbacks.helpers import Helpers
from .callbacks.skills import Skills
from .execution.executor import Executor
from .execution.metrics import Metrics
from .execution.queue import Queue
from .execution.run import Runs
from .operations.actions import Operations
from .operations.maintenance import Chore, KeepWarm, give_back_memory, repeating
from .operations.ontology_file import OntologyEditor, OntologyFile, resolve_declared
from .operations.sweep import Sweep
from .planning.growth import Growth
from .planning.planner import Planner
from .planning.router import Router
from .rungs import hosting
from .rungs.health import Health
from .rungs.interpreter import Guests
from .rungs.local import Rungs
from .schema.refusals import Refusal
from .schema.requests import SnapshotRequest
from .settings import Settings
from .snapshots.archive import Archive
from .snapshots.layers import Layers
from .snapshots.manager import Snapshots, require_usable
from .snapshots.recipes import Recipes
from .state import State
from .workspaces.branch_points import Points
from .workspaces.branching import Branching
from .workspaces.manager import Workspaces
from .workspaces.packages import Additions

_TICK_S = 1.0


class Service:
    def __init__(
        self,
        settings: Settings,
        state: State,
        graph: KnowledgeGraph,
        file: OntologyFile,
        rungs: Rungs,
        guests: Guests,
        layers: Layers,
        helpers: Helpers,
        scratch: Scratch,
    ) -> None:
        self.settings, self.state, self.graph, self.rungs = settings, state, graph, rungs
        self._guests = guests
        archive = Archive(state, graph)
        archive.load()
        self.snapshots = Snapshots(graph, rungs, layers, archive, guests)
        self._recipes = Recipes(graph, layers, self.snapshots)
        self.health = Health(graph.routes, rungs)
        self.router = Router(graph, self.health, self.snapshots, guests, settings.allow_unconfined)
        self.planner = Planner(graph, self.router, rungs, self.snapshots, self._recipes, guests)
        self.growth = Growth(graph, rungs, self.snapshots)
        self.keep_warm = KeepWarm(graph, rungs, self.snapshots, self.router)
        turns = *hosting.turns(settings)[1:], settings.max_waiting
        self.queue = Queue(*turns, lambda name: graph.principals.get(name, ADMIN))
        self.tokens = Tokens(state)
        self.tokens.keep_only(graph.principals)
        self.in_flight = InFlightRequests()
        self.metrics = Metrics(graph, rungs, self.queue)
        runs = Runs(settings, graph, helpers, self.metrics)
        snapshots, queue = self.snapshots, self.queue
        self.executor = Executor(
            runs, self.planner, rungs, self.health, snapshots, self.growth, queue
        )
        self.workspaces = Workspaces(
            runs, self.router, rungs, snapshots, self.executor, Additions(layers, snapshots), queue
        )
        self.branching = Branching(runs, snapshots, self.workspaces)
        self.points = Points(rungs, snapshots)
        self.skills = Skills(settings.skills, rungs.registry)
        self.editor = OntologyEditor(settings, file, graph, layers, self._after_edit)
        self.queries = QueryService(graph)
        self.sweep = Sweep(scratch, rungs, self.health)
        self.operations = Operations(
            graph, rungs, self.health, snapshots, self.workspaces, queue, self.sweep
        )
        self.health.on_other_modules = snapshots.review
        self._probes_all = False
        self.metrics.count_workspaces = lambda: len(self.workspaces.all())
        rungs.on_changed = self.take_stock
        rungs.report_to(graph, self.metrics.evicted)

    async def create_snapshot(
        self, request: SnapshotRequest, principal: Principal = ADMIN
    ) -> tuple[Snapshot, bool]:
        """The snapshot, warm, and whether it is new."""
        ref = "base" if request.parent is None else request.parent
        parent = require_usable(self.graph.snapshot(ref, principal))
        is_shared = not (request.setup or request.files or parent.owner)
        if request.name and principal.team and is_shared:
            self.snapshots.check_shared_name(request.name, principal)
        # A policy that cannot be is refused before anything is routed or installed.
        self.graph.draft_snapshot(parent.id, Recipe(), policy=request.policy)
        routing = await self.router.route_warm_up(parent, request.policy, principal)
        rung = self.rungs.capable(routing)[0]
        imports, packages = tuple(request.imports), tuple(request.packages)
        wanted = Recipe(imports, packages, setup=request.setup, owner=principal.team)
        with self.queue.join(principal.name) if principal.team else nullcontext() as place:
            if place:  # its setup code counts as a run
                await place.turn()
            return await self.snapshots.create(
                rung,
                *await self._recipes.complete(rung, parent, wanted),
                files={path: file.content for path, file in request.files.items()},
                name=request.name,
                policy=request.policy,
            )

    async def warm_snapshot(self, snapshot: Snapshot, principal: Principal) -> None:
        """Under its owner's policy, which may be stricter than that of whoever asks."""
        owner = self.graph.principals.get(snapshot.owner or principal.name, principal)
        routing = await self.router.route_warm_up(require_usable(snapshot), None, owner)
        await self.snapshots.loaded_by(snapshot, self.rungs.capable(routing)[0])

    def take_stock(self, probes: dict[str, Probe]) -> None:
        self.health.take(probes)
        if turns := self.rungs.turns():  # with no node, a request still has to be told so
            self.queue.resize(*(max(each, 1) for each in turns))
        self.snapshots.review()
        self.keep_warm.review()

    def probe_slow_rungs(self) -> list[asyncio.Task[None]]:
        """A request asks for a first probe only if no other rung can serve it.

        So those that rank ahead of a rung that is up are probed now, and are returned.
        """
        rungs = [rung for rung in self.graph.routes.rungs() if rung.enabled]
        last = max(
            (n for n, rung in enumerate(rungs) if "Confined" in rung.capabilities), default=0
        )
        for rung in rungs if self._probes_all else ():
            self.health.first_probe(rung.name)
        return [task for rung in rungs[:last] if (task := self.health.first_probe(rung.name))]

    async def warm_root(self) -> None:
        """So that the first caller does not wait for it. If it fails, that caller is told why."""
        self._probes_all = self.settings.prebuild
        self.probe_slow_rungs()
        with suppress(Refusal, WarmFailed, SandboxFatalError, Unfit):
            root = require_usable(self.graph.snapshot("base"))
            job = Job(b"", await self.snapshots.blueprint(root))
            for rung in self.graph.routes.rungs() if self.settings.prebuild else ():
                if rung.enabled and rung.available:
                    self.rungs[rung.name].delay(job.snapshot)
            routing = self.router.route_under(ADMIN, root.policy, None, ["FullLanguage"], None)
            sandbox = self.rungs[routing.chain[0][0]]
            if not sandbox.delay(job.snapshot, begin=False):
                await sandbox.prepare(job)

    async def follow_interpreter(self) -> None:
        if self._guests.has_changed():
            probes = await self.rungs.start_afresh()
            self.graph.unpreloadable.clear()
            self.take_stock(probes)

    def _after_edit(self, changes: Changes) -> None:
        known = self.graph.principals
        self.in_flight.cancel(
            lambda name, needs: name not in known or not allows(known[name], needs)
        )
        self.tokens.keep_only(known)
        self.queue.advance()
        self.rungs.retire(changes.removed_ids, "its snapshot was changed or dropped")
        self.snapshots.review()
        self.keep_warm.review()
        self.probe_slow_rungs()


@asynccontextmanager
async def open_service(settings: Settings, embedded: bool = False) -> AsyncIterator[Service]:
    """Raises SetupError. An embedded service only reads the state directory."""
    hosting.allow_more_descriptors()
    async with AsyncExitStack() as stack:
        stack.enter_context(audit.writing_to(settings.audit_log))
        helpers = Helpers(settings)
        stack.push_async_callback(helpers.close)
        scratch = Scratch()
        stack.callback(scratch.close)
        state = State(settings.state_dir, scratch.path / "state" if embedded else None)
        stack.callback(state.close)
        file = OntologyFile(settings, state)
        guests = Guests(settings.python)
        layers = Layers(settings, state, guests)
        stack.push_async_callback(layers.close)
        rungs = await _rungs(settings, scratch, embedded)
        stack.push_async_callback(rungs.close)
        reading = asyncio.create_task(asyncio.to_thread(file.read_at_start))
        probes = await rungs.probe()
        ontology = await reading
        graph = KnowledgeGraph(ontology, await resolve_declared(ontology, layers, strict=False))
        service = Service(settings, state, graph, file, rungs, guests, layers, helpers, scratch)
        service.take_stock(probes if rungs.nodes() is None else await rungs.probe())
        stack.push_async_callback(service.queries.close)
        stack.push_async_callback(service.growth.close)
        stack.push_async_callback(service.health.close)
        stack.callback(service.workspaces.close)
        stack.push_async_callback(service.branching.close)
        if settings.skills:  # so that a malformed one is named as the service starts
            await service.skills.toolset()
        await service.sweep.directories()
        await asyncio.gather(*service.probe_slow_rungs())
        await stack.enter_async_context(repeating(_chores(service, embedded)))
        yield service


async def _rungs(settings: Settings, scratch: Scratch, embedded: bool) -> Rungs:
    if settings.ray is None or embedded:
        return hosting.own_rungs(settings, scratch, owns_state=not embedded)
    from .cluster.rungs import ClusterRungs

    return await ClusterRungs.open(settings, scratch.path)


def _chores(service: Service, embedded: bool) -> dict[Chore, float]:
    """The maintenance tick."""
    reapers = service.rungs.reap, service.workspaces.reap, service.points.reap
    chores: dict[Chore, float] = {
        **dict.fromkeys((*reapers, service.rungs.tend), _TICK_S),
        service.health.tend: _TICK_S / 4,
        service.snapshots.prune: 60 * _TICK_S,
    }
    if not embedded:
        chores[service.sweep.everything] = max(service.rungs.registry.max_age_s / 60, _TICK_S)
        chores[give_back_memory] = 5 * _TICK_S
        watches = (service.editor.reload_if_changed, service.follow_interpreter)
        chores |= dict.fromkeys((*watches, service.keep_warm.top_up), _TICK_S / 2)
    return chores
