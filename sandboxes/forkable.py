"""A rung that pays for start-up once, in a parent, and gives each job a child of it."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import monotonic, perf_counter
from typing import ClassVar, Generic, TypeVar

from .guest.system.core_waits import longest_wait_s
from .host.interpreter import inspect
from .protocol import (
    Blueprint,
    Channel,
    Job,
    JobRefused,
    NoSpace,
    NotStarted,
    ParentLost,
    Sandbox,
    SandboxFatalError,
    SandboxResult,
    Unavailable,
    WarmFailed,
)
from .registry import Lease

log = logging.getLogger(__name__)

# Time for a child to be made and a result to come back, on top of the longest that a run lasts.
_MARGIN_S = 5


@dataclass(frozen=True)
class WarmSpec:
    """What a parent is made from, and its key in the registry."""

    key: str
    snapshot: Blueprint
    hash_seed: str | None = None  # PYTHONHASHSEED, which only a parent of its own can honour
    # If its setup cannot be forked, and each child is to do it: the memory that this takes.
    child_setup_bytes: int | None = None

    @classmethod
    def of(
        cls, snapshot: Blueprint, rung: str, fingerprint: str, hash_seed: str | None
    ) -> WarmSpec:
        """Return the spec whose key covers the snapshot, rung, interpreter and hash seed."""
        return cls(_key(f"{snapshot.id}\0{rung}\0{fingerprint}\0{hash_seed}"), snapshot, hash_seed)


@lru_cache(maxsize=256)
def _key(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:24]


class ParentHandle(ABC):
    """A snapshot alive on a rung."""

    def __init__(self, spec: WarmSpec, container_started_at: float | None = None) -> None:
        self.spec = spec
        self.pid: int | None = None
        self.node: str | None = None  # in a cluster
        self.memory_bytes = 0  # what it holds beyond the parent that it was derived from
        self.template_name: str | None = None  # under which a hypervisor keeps it
        self.modules: frozenset[str] = frozenset()
        self.import_ms: Mapping[str, float] = {}
        self.sets_up_each_child = False
        self.on_death: Callable[[str], None] = lambda _: None
        # By `monotonic`, if it ends with a container or machine.
        self.container_started_at = container_started_at

    @property
    def age_s(self) -> float:
        """The age of the container or machine that the parent ends with, or 0."""
        return 0.0 if self.container_started_at is None else monotonic() - self.container_started_at

    def suits(self, job: Job) -> bool:
        """Return False if the job would have imported a preloaded module differently."""
        return True

    @abstractmethod
    def close(self, reason: str) -> None:
        """End the parent. Runs under way, and parents derived from it, go on."""


T = TypeVar("T")
P = TypeVar("P", bound=ParentHandle)


class ForkableSandbox(Sandbox, Generic[P]):
    """A rung with warm parents. A subclass writes `warm_spec`, `warm` and `run_forked`."""

    max_chain = 1_000_000
    # Whether a derived parent ends with what its base lives in. It then needs a young base.
    shares_its_bases_age: ClassVar[bool] = False
    own_release: Sequence[int] = ()  # of its Python, if that is not the guests' interpreter

    @abstractmethod
    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """Return the spec of the parent that serves this snapshot."""
        ...

    @abstractmethod
    async def warm(self, spec: WarmSpec, base: P | None = None) -> P:
        """Make a parent, from `base` if that is given.

        Raises WarmFailed if the snapshot is at fault, and NotStarted if the rung is.
        """

    @abstractmethod
    async def run_forked(self, parent: P, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a fresh child of the parent."""
        ...

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a child of its snapshot's parent, which is warmed if need be.

        A job that has made a preloaded extension module stale starts again, in a new interpreter.
        """
        result, waited_s = await self.with_parent(job, lambda p: self.run_forked(p, job, channel))
        if result.is_stale:
            channel.did_not_start()
            cold = replace(job, is_cold=True)
            result, _ = await self.with_parent(cold, lambda p: self.run_forked(p, cold, channel))
        result.warm_ms = waited_s * 1000
        return result

    async def with_parent(self, job: Job, use: Callable[[P], Awaitable[T]]) -> tuple[T, float]:
        """Call `use` with a parent that suits the job. Return its result and the seconds waited.

        If the snapshot's parent does not suit, the nearest ancestor that does is used.
        """
        waited_s = 0.0
        hold_s = job.limits.timeout_s + longest_wait_s(job.limits.timeout_s) + _MARGIN_S
        for snapshot in job.snapshot.lineage():
            asked = perf_counter()
            lease = await self.borrow(self._spec_for(snapshot, job), hold_s)
            if lease.waited:
                waited_s += perf_counter() - asked
            with lease as parent:
                if parent.suits(job) or not _adds_only_imports(snapshot):
                    return await self._use_or_discard(lease, use), waited_s
        raise AssertionError("the root is used whether or not it suits")

    async def _use_or_discard(self, lease: Lease[P], use: Callable[[P], Awaitable[T]]) -> T:
        """Call `use` with a leased parent. One that cannot fork is discarded, as ParentLost."""
        parent = lease.entry.value
        try:
            return await use(parent)
        except NotStarted as fault:
            if isinstance(fault, NoSpace) or parent.spec.snapshot.captured:
                raise
            self.registry.discard(lease.entry, str(fault))
            raise ParentLost(str(fault), parent.spec.snapshot.id) from fault

    async def warm_up(self, snapshot: Blueprint) -> bool:
        lease = await self.borrow_parent(snapshot)
        with lease:
            return lease.waited

    async def borrow_parent(self, snapshot: Blueprint) -> Lease[P]:
        """Lend the snapshot's ordinary parent, which has no hash seed of its own."""
        return await self.borrow(self.warm_spec(snapshot))

    async def prepare(self, job: Job) -> bool:
        lease = await self.borrow(self._spec_for(job.snapshot, job))
        with lease:
            return lease.waited

    async def sample(self, snapshot: Blueprint) -> P:
        """Warm a parent, close it, and return it for its measurements. It evicts nothing."""
        assert snapshot.parent
        with await self.borrow_parent(snapshot.parent) as base:
            parent = await self.warm(self.warm_spec(snapshot), base)
        parent.close("it has been measured")
        return parent

    def _spec_for(self, snapshot: Blueprint, job: Job) -> WarmSpec:
        return self.warm_spec(snapshot, None if snapshot.captured else hash_seed_of(job))

    async def borrow(self, spec: WarmSpec, hold_s: float = 0) -> Lease[P]:
        """Lend the parent of a spec, warming it and its ancestors if need be."""
        return await self.registry.borrow(self.name, spec.key, lambda: self._build(spec), hold_s)

    async def _build(self, spec: WarmSpec) -> P:
        """Warm a parent. If its setup cannot be forked, warm one whose children each do it."""
        try:
            return await self._derive(spec)
        except WarmFailed as failure:
            is_unforkable = failure.error["type"] == "Unforkable" and not failure.module
            # A waiting child has no network, and repeating setup there could repeat its effects.
            if not is_unforkable or spec.snapshot.is_pure or spec.snapshot.network:
                raise
            log.info("each child of %s does its setup, because %s", spec.snapshot.id, failure)
            return await self._derive(replace(spec, child_setup_bytes=failure.peak_bytes))

    async def _derive(self, spec: WarmSpec) -> P:
        """Warm a parent, from its nearest usable ancestor if it has one."""
        if spec.snapshot.captured:
            detail = f"The process that held branch point {spec.snapshot.id} has ended."
            raise JobRefused("snapshot_gone", detail, "Branch a workspace again.")
        # A fork cannot widen its view of the files, so a new layer starts from a new process.
        same_layer = [step for step in spec.snapshot.lineage() if step.layer == spec.snapshot.layer]
        # The base is the nearest ancestor that keeps the chain of parents within `max_chain`.
        steps_at_once = max(1, len(same_layer) - self.max_chain + 1)
        ancestors = same_layer[steps_at_once:]
        if not ancestors:
            return self.watched(await self._warm_afresh(spec))
        base_spec = self.warm_spec(ancestors[0], spec.hash_seed)
        hold_s = self.registry.max_age_s / 2 if self.shares_its_bases_age else _MARGIN_S
        lease = await self.borrow(base_spec, hold_s)
        with lease:
            return self.watched(await self._use_or_discard(lease, partial(self.warm, spec)))

    async def _warm_afresh(self, spec: WarmSpec) -> P:
        """Warm a parent in a new process. Its loss is raised as ParentLost, which is retried."""
        try:
            return await self.warm(spec)
        except (NoSpace, Unavailable):
            raise
        except SandboxFatalError as fault:
            raise ParentLost(str(fault), spec.snapshot.id) from fault

    def importable(self, spec: WarmSpec) -> WarmSpec:
        """Return the spec without the imports that this rung lacks.

        A child then fails at those imports as Python would.
        """
        has = self.own_modules

        def trimmed(step: Blueprint) -> Blueprint:
            if has is not None and step.is_pure and not step.layer:
                kept = (module for module in step.imports if module.partition(".")[0] in has)
                step = replace(step, imports=tuple(kept))
            return replace(step, parent=step.parent and trimmed(step.parent))

        return spec if has is None else replace(spec, snapshot=trimmed(spec.snapshot))

    def refuse_foreign_packages(self, spec: WarmSpec) -> None:
        """Raise JobRefused if the snapshot's packages are for another Python than this rung's."""
        theirs, ours = tuple(self.own_release), tuple(inspect(self.settings.python).release)
        if spec.snapshot.layer and theirs and theirs != ours:
            raise JobRefused(
                "packages_unfit",
                f"Packages are installed for Python {ours[0]}.{ours[1]}, "
                f"and the rung {self.name} has {theirs[0]}.{theirs[1]}.",
                "Install them in its image, or start the service with a --python of its version.",
            )

    def watched(self, parent: P) -> P:
        """Return the parent, set to leave the registry when its process dies."""

        def on_death(reason: str) -> None:
            for entry in self.registry.entries():
                if entry.value is parent:
                    self.registry.discard(entry, reason)

        parent.on_death = on_death
        return parent


def hash_seed_of(job: Job) -> str | None:
    """Return the job's PYTHONHASHSEED, or None if it gives no valid number."""
    seed = job.env.get("PYTHONHASHSEED", "")
    valid = seed.isascii() and seed.isdigit() and len(seed) <= 10 and int(seed) < 2**32
    return seed if valid else None


def _adds_only_imports(snapshot: Blueprint) -> bool:
    """Return whether a job loses nothing but time by running on the snapshot's parent."""
    if snapshot.setup or snapshot.files or snapshot.captured:
        return False
    return snapshot.parent is not None and snapshot.parent.layer == snapshot.layer
