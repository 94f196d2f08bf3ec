"""The rung itself: which component a snapshot needs, and what is left to the next rung."""

from __future__ import annotations

import asyncio
import sys
from importlib.util import find_spec

from ..agent.environment import needs_new_interpreter
from ..forkable import ForkableSandbox, ParentHandle, WarmSpec, hash_seed_of
from ..guest.system.frames import Message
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
from .packages import Need
from .workers import Witness, Workers

_SHOWN = frozenset(
    {
        *("Confined", "FullLanguage", "FileSystem", "PurePythonLibraries", "HostCallbacks"),
        "WarmForkFanoutCapability",
    }
)
_INSTALL = "pip install 'warmgraph[wasm]'"
_REPAIR = f"Check that the cache and TMPDIR have room, or reinstall: {_INSTALL}"
# What the nursery and the waiting workers hold, besides the heap that they share.
_OVERHEAD_BYTES = 48 * MIB


class _Rebuilding(Unfit):
    """The cached component turned out to be damaged."""


class WasmParent(ParentHandle):
    def __init__(self, spec: WarmSpec, workers: Workers, modules: frozenset[str]) -> None:
        super().__init__(spec)
        self.workers, self.modules, self.pid = workers, modules, workers.pid
        self.container_started_at = workers.born
        self.memory_bytes = workers.heap_bytes + _OVERHEAD_BYTES
        workers.on_death = lambda reason: self.on_death(reason)

    def close(self, reason: str) -> None:
        self.workers.close(reason)


class WasmSandbox(ForkableSandbox[WasmParent]):
    name = "wasm"
    max_chain = 1

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._builds = Builds(settings)
        self._living: set[Workers] = set()
        self._damaged: set[Need] = set()
        self._is_probed = False

    async def probe(self) -> Probe:
        """The first runs nothing. Each component has its trial as it is loaded, before any job."""
        if missing := [name for name in ("wasmtime", "componentize_py") if not find_spec(name)]:
            return Probe(False, detail=f"{missing[0]} is not installed", fix=_INSTALL)
        is_first, self._is_probed = not self._is_probed, True
        if not is_first and (component := self._builds.built(Need())):
            try:
                workers, _ = await self._load(component)
                workers.close("the probe is over")
            except Damaged as damage:
                self._builds.discard(Need(), component, str(damage))
            except (SandboxFatalError, trial.Unshown) as fault:
                return Probe(False, detail=str(fault), fix=_REPAIR)
        if failure := self._builds.failure(Need()):
            return Probe(False, detail=failure, fix=_REPAIR)
        detail = "CPython 3.14 on wasmtime, in a component that is built once and kept"
        return Probe(True, _SHOWN, detail, modules=WORKING)

    def build_status(self, snapshot: Blueprint) -> str | None:
        return self._builds.progress(Need.of(snapshot), begin=False) if snapshot.is_pure else None

    def start_build(self, snapshot: Blueprint) -> None:
        if snapshot.is_pure:
            self._builds.progress(Need.of(snapshot), begin=True)

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """That of its eldest ancestor with the same component, so that they share the workers."""
        need = Need.of(snapshot)
        while snapshot.is_pure and snapshot.parent and Need.of(snapshot.parent) == need:
            snapshot = snapshot.parent
        return WarmSpec.of(snapshot, self.name, recipe.root().key, None)

    async def warm(self, spec: WarmSpec, base: WasmParent | None = None) -> WasmParent:
        _refuse_state(spec.snapshot)
        need = Need.of(spec.snapshot)
        component = await self._builds.wait_for(need)
        try:
            parent = WasmParent(spec, *await self._load(component))
        except Damaged as damage:
            self._builds.discard(need, component, str(damage))
            if need in self._damaged:
                raise NotStarted(str(damage)) from None
            self._damaged.add(need)
            raise _Rebuilding(self._builds.progress(need, begin=True) or str(damage)) from None
        except trial.Unshown as fault:
            if not need.imports:
                raise NotStarted(f"wasm is not as it should be: {fault}") from None
            self._builds.condemn(need, reason := f"with its packages baked in, {fault}")
            raise Unfit(reason) from None
        self._damaged.discard(need)
        return parent

    async def prepare(self, job: Job) -> bool:
        _refuse_unfit(job)
        return await super().prepare(job)

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        _refuse_unfit(job)
        try:
            return await super().execute(job, channel)
        except _Rebuilding:  # which `prepare` leaves to its caller, who may have another rung
            return await super().execute(job, channel)

    async def run_forked(self, parent: WasmParent, job: Job, channel: Channel) -> SandboxResult:
        witness = Witness(channel)
        result, last = await parent.workers.run(job, witness)
        reason = last.get("unfit") or await self._lack(last, job)
        moves_on = reason and not witness.had_effect
        if last.get("withheld") and result.error:
            text = result.error["traceback"].encode()
            kept = text[: max(job.limits.output_bytes - len(result.stderr), 0)]
            result.stderr += kept
            result.truncated |= kept != text
            if job.stream and not moves_on:
                channel.output("stderr", kept)
        if moves_on:
            raise Unfit(f"wasm cannot run it: {reason}", result)
        return result

    async def close(self) -> None:
        await self._builds.close()
        for workers in (living := [*self._living]):
            workers.close("the service is stopping")
        if living:
            await asyncio.wait([workers.gone for workers in living])

    async def _load(self, component: Component) -> tuple[Workers, frozenset[str]]:
        try:
            workers = Workers(component, self.settings, self.registry.max_age_s)
        except OSError as cause:
            raise NotStarted(f"the wasm engine could not be started: {cause}") from None
        self._living.add(workers)
        workers.gone.add_done_callback(lambda _: self._living.discard(workers))
        try:
            await workers.load()
            return workers, await trial.show(workers, self.settings.scratch)
        except BaseException as fault:
            workers.close("it could not be loaded")
            if isinstance(fault, (OSError, SandboxFatalError)) and not isinstance(fault, NoSpace):
                raise NotStarted(str(fault)) from None
            raise

    async def _lack(self, last: Message, job: Job) -> str | None:
        """A module that the run did not find, and that native CPython would."""
        name = last.get("missing", "")
        if not all(part.isidentifier() for part in name.split(".")):
            return None
        is_there = name.partition(".")[0] in sys.stdlib_module_names or await asyncio.to_thread(
            lambda: inspect(self.settings.python).has_module(name, job.snapshot.layer)
        )
        return f"it has no module {name}" if is_there else None


def _refuse_state(snapshot: Blueprint) -> None:
    if not snapshot.is_pure:
        raise Unfit("wasm takes no snapshot with setup code, files or captured state")


def _refuse_unfit(job: Job) -> None:
    _refuse_state(job.snapshot)
    if job.env:
        names = [*needs_new_interpreter(job), *({"TZ"} & {*job.env})]
        if names := names + ["PYTHONHASHSEED"] * bool(hash_seed_of(job)):
            raise Unfit(f"wasm cannot honour {names[0]}, since its interpreter has already started")
