"""The wasm rung: loads each snapshot's component, and passes on the jobs that it cannot run."""

from __future__ import annotations

import asyncio
import sys
from importlib.util import find_spec

from ..agent.environment import needs_new_interpreter
from ..forkable import ForkableSandbox, ParentHandle, WarmSpec, hash_seed_of
from ..host.interpreter import inspect
from ..protocol import (
    MIB,
    Blueprint,
    Channel,
    Job,
    NoSpace,
    NotStarted,
    Probe,
    RungSettings,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from ..registry import WarmParentRegistry
from . import recipe, trial
from .builds import Builds, Component
from .cache import Damaged
from .modules import WORKING
from .packages import BakedImports
from .workers import WasmWorkers

_SHOWN = frozenset(
    {
        *("Confined", "FullLanguage", "FileSystem", "PurePythonLibraries", "HostCallbacks"),
        "WarmForkFanoutCapability",
    }
)
_INSTALL = "pip install '.[wasm]' in the checkout"
_REPAIR = f"Check that the cache and TMPDIR have room, or reinstall: {_INSTALL}"
# What the spawner and the waiting workers hold, besides the heap that they share.
_OVERHEAD_BYTES = 48 * MIB


class _Rebuilding(Unfit):
    """The cached component turned out to be damaged."""


class WasmParent(ParentHandle):
    """A loaded component, as the registry holds it."""

    def __init__(self, spec: WarmSpec, workers: WasmWorkers, modules: frozenset[str]) -> None:
        super().__init__(spec, workers.started_at)
        self.workers = workers
        self.modules = modules
        self.pid = workers.pid
        self.memory_bytes = workers.heap_bytes + _OVERHEAD_BYTES
        workers.on_death = lambda reason: self.on_death(reason)

    def close(self, reason: str) -> None:
        """End the component's workers."""
        self.workers.close(reason)


class WasmSandbox(ForkableSandbox[WasmParent]):
    """The rung that runs each job in a fresh WebAssembly instance."""

    name = "wasm"
    max_chain = 1

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._builds = Builds(settings)
        self._living: set[WasmWorkers] = set()
        self._damaged: set[BakedImports] = set()
        self._is_probed = False

    async def probe(self) -> Probe:
        """Report whether wasm works. The first probe runs nothing: each load has its own trial."""
        if missing := [name for name in ("wasmtime", "componentize_py") if not find_spec(name)]:
            return Probe(False, detail=f"{missing[0]} is not installed", fix=_INSTALL)
        is_first = not self._is_probed
        self._is_probed = True
        if not is_first and (component := self._builds.built(BakedImports())):
            try:
                workers, _ = await self._load(component)
                workers.close("the probe is over")
            except Damaged as damage:
                self._builds.discard(BakedImports(), component, str(damage))
            except (SandboxFatalError, trial.TrialFailed) as fault:
                return Probe(False, detail=str(fault), fix=_REPAIR)
        if failure := self._builds.failure(BakedImports()):
            return Probe(False, detail=failure, fix=_REPAIR)
        detail = "CPython 3.14 on wasmtime, in a component that is built once and kept"
        return Probe(True, _SHOWN, detail, modules=WORKING)

    def build_status(self, snapshot: Blueprint) -> str | None:
        """Describe the wait for the snapshot's component, or return None if there is none."""
        if not snapshot.is_pure:
            return None
        return self._builds.progress(BakedImports.of(snapshot), begin=False)

    def start_build(self, snapshot: Blueprint) -> None:
        """Begin to build the snapshot's component in the background, if it is missing."""
        if snapshot.is_pure:
            self._builds.progress(BakedImports.of(snapshot), begin=True)

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """Return the spec of the oldest ancestor with the same component, to share its workers."""
        baked = BakedImports.of(snapshot)
        while snapshot.is_pure and snapshot.parent and BakedImports.of(snapshot.parent) == baked:
            snapshot = snapshot.parent
        return WarmSpec.of(snapshot, self.name, recipe.root().key, None)

    async def warm(self, spec: WarmSpec, base: WasmParent | None = None) -> WasmParent:
        """Load the snapshot's component, after waiting for it to be built."""
        _refuse_state(spec.snapshot)
        baked = BakedImports.of(spec.snapshot)
        component = await self._builds.wait_for(baked)
        try:
            parent = WasmParent(spec, *await self._load(component))
        except Damaged as damage:
            self._builds.discard(baked, component, str(damage))
            if baked in self._damaged:
                raise NotStarted(str(damage)) from None
            self._damaged.add(baked)
            raise _Rebuilding(self._builds.progress(baked, begin=True) or str(damage)) from None
        except trial.TrialFailed as fault:
            if not baked.imports:
                raise NotStarted(f"the wasm component failed its trial run: {fault}") from None
            self._builds.mark_failed(baked, reason := f"with its packages built in, {fault}")
            raise Unfit(reason) from None
        self._damaged.discard(baked)
        return parent

    async def prepare(self, job: Job) -> bool:
        """Load the job's component, unless wasm cannot take the job. True if that took a load."""
        _refuse_unfit(job)
        return await super().prepare(job)

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job, trying once more if its component had to be built again."""
        _refuse_unfit(job)
        try:
            return await super().execute(job, channel)
        except _Rebuilding:  # which `prepare` leaves to its caller, who may have another rung
            return await super().execute(job, channel)

    async def run_forked(self, parent: WasmParent, job: Job, channel: Channel) -> SandboxResult:
        """Run a job. Raises Unfit, with the result, if native CPython might give another.

        Whether the job may then run elsewhere is for the caller, who knows if it had an effect.
        """
        result, last = await parent.workers.run(job, channel)
        reason = last.get("unfit") or await self._native_only_module(last.get("missing", ""), job)
        if last.get("withheld") and result.error:
            text = result.error["traceback"].encode()
            kept = text[: max(job.limits.output_bytes - len(result.stderr), 0)]
            result.stderr += kept
            result.truncated |= kept != text
            if job.stream and not reason:
                channel.output("stderr", kept)
        if reason:
            raise Unfit(f"wasm cannot run it: {reason}", result)
        return result

    async def close(self) -> None:
        """Stop the builds and the workers, and wait until nothing of them is left."""
        await self._builds.close()
        for workers in (living := [*self._living]):
            workers.close("the service is stopping")
        if living:
            await asyncio.wait([workers.gone for workers in living])

    async def _load(self, component: Component) -> tuple[WasmWorkers, frozenset[str]]:
        """Start workers for a component and run its trial. Returns them, and its modules."""
        try:
            workers = WasmWorkers(component, self.settings, self.registry.max_age_s)
        except OSError as cause:
            raise NotStarted(f"the wasm engine could not be started: {cause}") from None
        self._living.add(workers)
        workers.gone.add_done_callback(lambda _: self._living.discard(workers))
        try:
            await workers.load()
            return workers, await trial.run(workers, self.settings.scratch)
        except BaseException as fault:
            workers.close("it could not be loaded")
            if isinstance(fault, (OSError, SandboxFatalError)) and not isinstance(fault, NoSpace):
                raise NotStarted(str(fault)) from None
            raise

    async def _native_only_module(self, name: str, job: Job) -> str | None:
        """Return a reason to move on, if the run missed a module that native CPython has."""
        if not all(part.isidentifier() for part in name.split(".")):
            return None
        is_there = name.partition(".")[0] in sys.stdlib_module_names or await asyncio.to_thread(
            lambda: inspect(self.settings.python).has_module(name, job.snapshot.layer)
        )
        return f"it has no module {name}" if is_there else None


def _refuse_state(snapshot: Blueprint) -> None:
    """Raise Unfit for a snapshot that holds more than imports."""
    if not snapshot.is_pure:
        raise Unfit("wasm takes no snapshot with setup code, files or captured state")


def _refuse_unfit(job: Job) -> None:
    """Raise Unfit for a job whose snapshot or variables wasm cannot honour."""
    _refuse_state(job.snapshot)
    if job.env:
        names = needs_new_interpreter(job)
        if "TZ" in job.env:
            names.append("TZ")
        if hash_seed_of(job):
            names.append("PYTHONHASHSEED")
        if names:
            raise Unfit(f"wasm cannot honour {names[0]}, since its interpreter has already started")
