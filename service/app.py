"""The wiring: builds one service's parts in order, and closes them in reverse."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager

from ..kg import ADMIN, Journal, KnowledgeGraph, OpenWorkspace, QueryService
from ..sandboxes.host.scratch import Scratch
from ..sandboxes.tasks import unattended
from . import audit
from .access.buffers import Buffers
from .access.in_flight import InFlightRequests
from .access.tokens import Tokens
from .advisories.manager import AdvisoryManager
from .callbacks.helpers import Helpers
from .callbacks.skills import Skills
from .execution.context import RunContext
from .execution.dispatch import Dispatcher
from .execution.environments import Environments
from .execution.executor import Executor
from .execution.metrics import Metrics
from .execution.queue import Queue
from .execution.recorder import Recorder
from .execution.reports import Reports
from .execution.warming import Warmer
from .execution.wheel_builder import WheelBuilder
from .network.gate import NetworkGate
from .network.metrics import NetworkMetrics
from .operations.actions import Operations
from .operations.maintenance import Chore, KeepWarm, give_back_memory, repeating
from .operations.ontology_editor import OntologyEditor, resolve_declared
from .operations.ontology_file import OntologyFile
from .operations.reconcile import Reconciler
from .operations.sweep import Sweep
from .planning.growth import Growth
from .planning.planner import Planner
from .planning.router import Router
from .rungs import hosting
from .rungs.health import Health
from .rungs.interpreter import GuestPython
from .rungs.parents import ParentRecorder
from .rungs.protocol import Rungs
from .schema.parsing import Parser
from .settings import Settings
from .snapshots.archive import Archive
from .snapshots.layers import Layers
from .snapshots.manager import Snapshots
from .snapshots.recipes import Recipes
from .state import HISTORY_FOLDER, State
from .workspaces.branches.branching import Branching
from .workspaces.branches.revival import Revival
from .workspaces.branches.rollback import Rollback
from .workspaces.commands import CommandRunner
from .workspaces.executor import WorkspaceExecutor
from .workspaces.manager import Workspaces
from .workspaces.packages import PackageAdder
from .workspaces.pausing import Pausing
from .workspaces.pip_requests import PipRequests
from .workspaces.saves.points import BranchPoints
from .workspaces.saves.saving import Saver
from .workspaces.saves.store import SaveStore
from .workspaces.stopping import Stopping
from .workspaces.waking import Waking
from .workspaces.workspace import WorkspaceHooks


class Service:
    """Every part of one service. The ways in, such as REST, reach the parts through this."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        graph: KnowledgeGraph,
        file: OntologyFile,
        rungs: Rungs,
        guests: GuestPython,
        layers: Layers,
        helpers: Helpers,
        scratch: Scratch,
        journal: Journal,
    ) -> None:
        self.settings, self.state, self.graph, self.rungs = settings, state, graph, rungs
        self.in_flight = InFlightRequests()
        self.tokens = Tokens(state, graph.ontology, self.in_flight)
        self.buffers = Buffers(settings.max_buffered_bytes)
        self.parser = Parser(settings.max_code_bytes)
        self.journal = journal
        self.queries = QueryService(graph, journal, self._open_workspaces)
        self.skills = Skills(settings.skills, rungs.registry)
        self.gate = gate = NetworkGate(settings, graph, journal)
        gate.edit_listeners.extend(rungs.use_gatekeeper(gate))

        # What exists.
        archive = Archive(state, graph)
        archive.load()
        saves = SaveStore(state)
        self.workspaces = workspaces = Workspaces(graph, rungs, saves, settings.max_workspaces)
        self.snapshots = snapshots = Snapshots(
            graph, rungs, layers, archive, guests, workspaces, gate
        )
        recipes = Recipes(graph, layers, snapshots)
        self.health = health = Health(graph.routes, rungs, on_modules_changed=snapshots.review)

        # Planning.
        router = Router(graph, health, snapshots, guests, settings.allow_unconfined)
        planner = Planner(graph, router, rungs, snapshots, recipes, guests)
        self.growth = growth = Growth(graph, rungs, snapshots)

        # Running.
        self.queue = queue = Queue(
            *rungs.turns(), settings.max_waiting, lambda name: graph.principals.get(name, ADMIN)
        )
        self.metrics = Metrics(graph, rungs, queue, journal, self._open_workspaces)
        gate.listeners.append(NetworkMetrics(self.metrics.registry).count)
        self.reports = Reports(self.metrics)
        recorder = Recorder(graph, journal, Environments(graph, rungs, guests))
        context = RunContext(
            settings,
            graph,
            helpers,
            self.reports,
            workspaces.memory_quotas,
            recorder,
            gate,
            self.parser,
        )
        dispatcher = Dispatcher(planner, health)
        self.executor = Executor(context, planner, dispatcher, health, snapshots, growth, queue)
        self.warmer = Warmer(graph, router, rungs, dispatcher, snapshots, recipes, queue)
        packages = PackageAdder(layers, snapshots)
        saver = Saver(context, saves)
        points = BranchPoints(graph, saver)
        waking = Waking(context, router, rungs, snapshots, saver, points)
        self.pausing = pausing = Pausing(context, rungs, workspaces, saver, waking, points)
        self.workspace_executor = executor = WorkspaceExecutor(
            context,
            planner,
            dispatcher,
            rungs,
            health,
            workspaces,
            packages,
            queue,
            saver,
            waking,
            pausing,
            points,
        )
        stopping = Stopping(rungs.registry, workspaces, saver, waking, pausing)
        on_pip = PipRequests(packages, recorder).notice
        hooks = WorkspaceHooks(pausing.prepare, pausing.require_room, stopping.open_reader, on_pip)
        workspaces.connect(hooks, stopping)
        pausing.load()
        self.commands = CommandRunner(context, workspaces, self.workspace_executor, queue, pausing)
        self.branching = Branching(
            context, snapshots, workspaces, executor, saver, waking, pausing, points
        )
        self.rollback = Rollback(context, snapshots, workspaces, executor, saver, points)

        # Operating.
        self.keep_warm = KeepWarm(graph, rungs, snapshots, self.warmer)
        self.reconciler = Reconciler(
            graph,
            rungs,
            health,
            guests,
            snapshots,
            self.keep_warm,
            queue,
            self.tokens,
            self.in_flight,
            gate,
            probes_all=settings.prebuild and not state.is_read_only,
        )
        self.advisories = AdvisoryManager(
            state, graph, self.queries, workspaces, points, self.reconciler.after_bans
        )
        self.editor = OntologyEditor(
            settings,
            file,
            graph,
            layers,
            workspaces,
            points,
            self.tokens,
            self.reconciler.after_edit,
        )
        self.sweep = Sweep(
            scratch,
            rungs,
            health,
            lambda: {rung.name for rung in graph.routes.rungs() if not rung.enabled},
        )
        self.operations = Operations(
            graph, rungs, health, snapshots, workspaces, pausing, queue, self.sweep, state
        )

        self.metrics.add_gauge(
            "ontology_refused",
            "Whether the saved ontology is refused, and an earlier version is serving.",
            lambda: file.fault is not None,
        )

        # Besides the workspaces' hooks, the only calls from a part to one that is made after it.
        rungs.registry.listeners.append(ParentRecorder(graph, self.metrics.evicted))
        planner.use_reviver(Revival(context, snapshots, executor, points).revive)
        rungs.listeners.append(self.reconciler.after_probes)
        layers.resolver.use_builder(WheelBuilder(graph, router, rungs, layers, snapshots).build)

    def _open_workspaces(self) -> list[OpenWorkspace]:
        return self.workspace_executor.for_the_graph()


@asynccontextmanager
async def open_service(settings: Settings, embedded: bool = False) -> AsyncIterator[Service]:
    """Start a service, yield it, and stop it. Raises SetupError.

    An embedded service changes no state. The history only notes when it had runs.
    """
    hosting.allow_more_descriptors()
    async with AsyncExitStack() as stack:
        stack.enter_context(audit.writing_to(settings.audit_log))
        helpers = Helpers(settings)
        stack.push_async_callback(helpers.close)
        scratch = Scratch()
        stack.callback(scratch.close)
        state = State(settings.state_dir, scratch.path / "state" if embedded else None)
        stack.callback(state.close)
        journal = _open_journal(settings, state)
        stack.callback(journal.close)
        file = OntologyFile(settings, state)
        guests = GuestPython(settings.python)
        layers = Layers(settings, state, guests)
        stack.push_async_callback(layers.close)
        # The ontology is checked while the rungs are probed.
        loading = unattended(asyncio.create_task(_load_graph(file, layers)))
        stack.callback(loading.cancel)
        rungs = await _open_rungs(settings, scratch, embedded, loading)
        stack.push_async_callback(rungs.close)
        probes = await rungs.probe()
        graph = await loading
        if not embedded:
            await asyncio.to_thread(file.record_start, graph.ontology)
        service = Service(
            settings, state, graph, file, rungs, guests, layers, helpers, scratch, journal
        )
        service.reconciler.after_probes(probes)
        stack.callback(service.reports.flush)
        stack.push_async_callback(service.gate.proxy.close)
        stack.push_async_callback(service.queries.close)
        stack.callback(service.parser.close)
        stack.push_async_callback(service.growth.close)
        stack.push_async_callback(service.health.close)
        stack.push_async_callback(service.commands.close)
        stack.push_async_callback(service.pausing.close, keeps_state=not embedded)
        stack.push_async_callback(service.branching.close)
        if settings.skills:  # so that a malformed one is named as the service starts
            await service.skills.toolset()
        await service.sweep.directories()
        await asyncio.gather(*service.reconciler.probe_slow_rungs())
        await stack.enter_async_context(repeating(_chores(service, embedded)))
        yield service


def _open_journal(settings: Settings, state: State) -> Journal:
    return Journal(
        state.place_for(HISTORY_FOLDER),
        settings.history_days,
        settings.history_mb << 20,
        inherited=state.path / HISTORY_FOLDER if state.is_read_only else None,
        had_runs=state.predates_history(),
    )


async def _load_graph(file: OntologyFile, layers: Layers) -> KnowledgeGraph:
    ontology = await asyncio.to_thread(file.read_at_start)
    return KnowledgeGraph(ontology, await resolve_declared(ontology, layers, strict=False))


async def _open_rungs(
    settings: Settings, scratch: Scratch, embedded: bool, graph: Awaitable[KnowledgeGraph]
) -> Rungs:
    if settings.ray is None or embedded:
        return hosting.local_rungs(settings, scratch, owns_state=not embedded)
    from .cluster.rungs import ClusterRungs  # only now, since it imports Ray

    return await ClusterRungs.open(settings, scratch.path, await graph)


def _chores(service: Service, embedded: bool) -> dict[Chore, float]:
    """Return the maintenance chores, each with the seconds between its calls."""
    chores: dict[Chore, float] = {
        **dict.fromkeys(service.rungs.chores(), 1),
        service.workspaces.reap: 1,
        service.pausing.save_changes: 0.4,
        service.pausing.pause_due: 0.5,
        service.pausing.keep_branch_points: 1,
        service.pausing.save_branch_points: 1,
        service.workspaces.trim_to_quotas: 1,
        service.health.probe_due: 0.25,
        service.snapshots.prune: 60,
        service.journal.write_queued: 0.25,
        service.journal.sync: 0.5,
        service.queries.history.maintain: 2,
        service.state.save_deferred: 1,
    }
    if not embedded:
        chores |= {
            service.sweep.everything: max(service.rungs.registry.max_age_s / 60, 1),
            give_back_memory: 5,
            service.editor.follow_file: 0.5,
            service.reconciler.follow_interpreter: 0.5,
            service.keep_warm.top_up: 0.5,
        }
    return chores
