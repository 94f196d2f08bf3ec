"""A real service in the test's own event loop, whose only rungs are scripted ones.

The graph, registry, planner and executor are the product's. The rungs are written against the
public rung API, and start no process.
"""

from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from warmgraph.kg import shipped_text
from warmgraph.sandboxes.forkable import ForkableSandbox, ParentHandle, WarmSpec
from warmgraph.sandboxes.protocol import NATIVE, NotStarted, Probe, SandboxResult, WarmFailed
from warmgraph.sandboxes.workspaces import Resident, WorkspaceSandbox
from warmgraph.service.app import open_service
from warmgraph.service.rungs import local
from warmgraph.service.schema.requests import ExecuteRequest, SnapshotRequest
from warmgraph.service.settings import Settings

SHOWN = NATIVE | {"Confined", "Workspaces", "HostCallbacks", "WarmForkFanoutCapability"}
RANKS = {"first": 1, "second": 14}


class ScriptedParent(ParentHandle):
    is_dead = False
    closed = None

    def close(self, reason):
        self.closed = reason


class IdleResident(Resident):
    connect = imported = add_layer = use_network = None

    async def execute(self, job, channel):
        return SandboxResult("ok", 0)

    def close(self, reason):
        self.ended = reason


class ScriptedRung(ForkableSandbox, WorkspaceSandbox):
    """Answers `ok` to every job, until a test sets one of its attributes."""

    freeze = None

    def __init__(self, name, settings, registry):
        super().__init__(settings, registry)
        self.name = name
        self.parents = []  # every one that it has made
        self.jobs = []  # every one that it has started
        self.shows = Probe(True, SHOWN)
        self.is_wedged = False
        self.bad_imports = set()
        self.building = None  # the status of a long build
        self.builds_started = 0
        self.on_run = None  # called with the job and the channel, in place of a snippet

    async def probe(self):
        return self.shows

    def build_status(self, snapshot):
        return self.building

    def start_build(self, snapshot):
        self.builds_started += 1

    def warm_spec(self, snapshot, hash_seed=None):
        return WarmSpec.of(snapshot, self.name, "", hash_seed)

    async def warm(self, spec, base=None):
        if base:
            self._fork(base)
        error = {"type": "RuntimeError", "message": "no", "traceback": ""}
        for module in self.bad_imports.intersection(spec.snapshot.imports):
            raise WarmFailed(spec.snapshot.id, module, error, "")
        if "raise" in spec.snapshot.setup:
            raise WarmFailed(spec.snapshot.id, None, error, "")
        self.parents.append(ScriptedParent(spec))
        return self.parents[-1]

    async def run_forked(self, parent, job, channel):
        self._fork(parent)
        self.jobs.append(job)
        if self.on_run:
            self.on_run(job, channel)
        return SandboxResult("ok", 0, snapshot=parent.spec.snapshot.id)

    async def open_workspace(self, job, life_s):
        async def fork(parent):
            self._fork(parent)
            return IdleResident()

        return (await self.with_parent(job, fork))[0]

    def _fork(self, parent):
        if self.is_wedged or parent.is_dead:
            raise NotStarted("it cannot fork")


@asynccontextmanager
async def scripted_service(folder):
    """Yield the service with its rungs `first` and `second`, and shorthands for requests."""
    capabilities = ", ".join(f":{name}" for name in sorted(SHOWN))
    rungs = "".join(
        f':{name} a :Rung ; :name "{name}" ; :rank {rank} ; :hasCapability {capabilities} .\n'
        for name, rank in RANKS.items()
    )
    (folder / "ontology.ttl").write_text(f"{shipped_text()}\n{rungs}")
    points = [
        SimpleNamespace(name=name, load=lambda name=name: partial(ScriptedRung, name))
        for name in RANKS
    ]
    settings = Settings(state_dir=folder / "state", ontology=folder / "ontology.ttl", grow=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "entry_points", lambda group: points)
        async with open_service(settings, embedded=True) as service:
            # Or a busy machine that held this process up would keep rungs' failures from counting.
            patch.setattr(service.health, "_stalled_since", lambda _: False)

            async def execute(code="pass", caller=None, **fields):
                request = ExecuteRequest(code=code, **fields)
                return await service.executor.execute(request, caller=caller)

            async def snapshot(**fields):
                return (await service.warmer.create_snapshot(SnapshotRequest(**fields)))[0]

            yield SimpleNamespace(
                service=service,
                first=service.rungs["first"],
                second=service.rungs["second"],
                execute=execute,
                snapshot=snapshot,
                plan=lambda code="pass": service.executor.plan(ExecuteRequest(code=code)),
                state_of=lambda name: next(
                    rung for rung in service.graph.routes.rungs() if rung.name == name
                ),
            )
