"""A rung that pays for start-up once, in a parent, and gives each job a child of it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from time import monotonic, perf_counter
from typing import ClassVar, Generic, TypeVar

from .host.interpreter import inspect
from .protocol import (
    Blueprint,
    Channel,
    Job,
    JobRefused,
    NoSpace,
    NotStarted,
    Sandbox,
    SandboxResult,
)
from .registry import Lease

# Time for a child to be made and a result to come back, on top of a run's own timeout.
_MARGIN_S = 5


@dataclass(frozen=True)
class WarmSpec:
    key: str
    snapshot: Blueprint
    hash_seed: str | None = None  # PYTHONHASHSEED, which only a parent of its own can honour

    @classmethod
    def of(
        cls, snapshot: Blueprint, rung: str, fingerprint: str, hash_seed: str | None
    ) -> WarmSpec:
        return cls(_key(f"{snapshot.id}\0{rung}\0{fingerprint}\0{hash_seed}"), snapshot, hash_seed)


@lru_cache(maxsize=256)
def _key(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()[:24]


class ParentHandle(ABC):
    """A snapshot alive on a rung."""

    def __init__(self, spec: WarmSpec) -> None:
        self.spec = spec
        self.pid: int | None = None
        self.node: str | None = None  # in a cluster
        self.memory_bytes = 0  # what it holds beyond the parent that it was derived from
        self.template_name: str | None = None  # under which a hypervisor keeps it
        self.modules: frozenset[str] = frozenset()
        self.import_ms: Mapping[str, float] = {}
        self.on_death: Callable[[str], None] = lambda _: None
        self.container_started_at: float | None = (
            None  # when what it ends with began, by `monotonic`
        )

    @property
    def age_s(self) -> float:
        return 0.0 if self.container_started_at is None else monotonic() - self.container_started_at

    def suits(self, job: Job) -> bool:
        """False if something that it has imported would have been imported differently."""
        return True

    @abstractmethod
    def close(self, reason: str) -> None:
        """Runs under way, and parents derived from it, go on."""


T = TypeVar("T")
P = TypeVar("P", bound=ParentHandle)


class ForkableSandbox(Sandbox, Generic[P]):
    # How many parents may be derived one from another. Past that, several steps are made at once.
    # With 1, every parent is made from nothing, and so the tree does not grow on this rung.
    max_chain: int = 1_000_000
    # Whether a derived parent ends with what its base lives in. It then needs a young base.
    shares_its_bases_age: ClassVar[bool] = False
    own_release: Sequence[int] = ()  # of its Python, if that is not the guests' interpreter

    @abstractmethod
    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec: ...

    @abstractmethod
    async def warm(self, spec: WarmSpec, base: P | None = None) -> P:
        """Raises WarmFailed if the snapshot is at fault, and NotStarted if the rung is."""

    @abstractmethod
    async def run_forked(self, parent: P, job: Job, channel: Channel) -> SandboxResult: ...

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        result, waited_s = await self.with_parent(job, lambda p: self.run_forked(p, job, channel))
        result.warm_ms = waited_s * 1000
        return result

    async def with_parent(self, job: Job, use: Callable[[P], Awaitable[T]]) -> tuple[T, float]:
        """What `use` gives for a parent that suits the job, and how long it took to get one."""
        snapshot, waited_s, retries = job.snapshot, 0.0, 2
        while True:
            asked = perf_counter()
            lease = await self.borrow(
                self._spec_for(snapshot, job), job.limits.timeout_s + _MARGIN_S
            )
            waited_s += (perf_counter() - asked) * lease.waited
            with lease as parent:
                if not parent.suits(job) and (plainer := _with_fewer_imports(snapshot)):
                    snapshot = plainer
                    continue
                try:
                    return await use(parent), waited_s
                except NotStarted as fault:
                    if not retries or isinstance(fault, NoSpace) or snapshot.captured:
                        raise
                    retries -= 1
                    self.registry.discard(lease.entry, str(fault))

    async def prepare(self, job: Job) -> bool:
        lease = await self.borrow(self._spec_for(job.snapshot, job))
        with lease:
            return lease.waited

    async def sample(self, snapshot: Blueprint) -> P:
        """A parent that is measured and closed. It stays out of the registry, so evicts nothing."""
        assert snapshot.parent
        with await self.borrow(self.warm_spec(snapshot.parent)) as base:
            parent = await self.warm(self.warm_spec(snapshot), base)
        parent.close("it has been measured")
        return parent

    def _spec_for(self, snapshot: Blueprint, job: Job) -> WarmSpec:
        return self.warm_spec(snapshot, None if snapshot.captured else hash_seed_of(job))

    async def borrow(self, spec: WarmSpec, hold_s: float = 0) -> Lease[P]:
        return await self.registry.borrow(self.name, spec.key, lambda: self._build(spec), hold_s)

    async def _build(self, spec: WarmSpec) -> P:
        if spec.snapshot.captured:
            detail = f"The process that held branch point {spec.snapshot.id} has ended."
            raise JobRefused("snapshot_gone", detail, "Branch a workspace again.")
        # A fork cannot widen its view of the files, so a new layer starts from a new process.
        kin = [step for step in spec.snapshot.lineage() if step.layer == spec.snapshot.layer]
        ancestors = kin[max(1, len(kin) - self.max_chain + 1) :]
        if not ancestors:
            return self.watched(await self.warm(spec))
        base_spec = self.warm_spec(ancestors[0], spec.hash_seed)
        hold_s = self.registry.max_age_s / 2 if self.shares_its_bases_age else _MARGIN_S
        for retries in (2, 1, 0):
            lease = await self.borrow(base_spec, hold_s)
            with lease as base:
                try:
                    return self.watched(await self.warm(spec, base))
                except NotStarted as fault:
                    if not retries or isinstance(fault, NoSpace):
                        raise
                    self.registry.discard(lease.entry, str(fault))
        raise AssertionError("the last try returns or raises")

    def importable(self, spec: WarmSpec) -> WarmSpec:
        """Without the imports that this rung lacks, which a child then fails at as Python would."""
        has = self.own_modules

        def trimmed(step: Blueprint) -> Blueprint:
            if has is not None and step.is_pure and not step.layer:
                kept = (module for module in step.imports if module.partition(".")[0] in has)
                step = replace(step, imports=tuple(kept))
            return replace(step, parent=step.parent and trimmed(step.parent))

        return spec if has is None else replace(spec, snapshot=trimmed(spec.snapshot))

    def refuse_foreign_packages(self, spec: WarmSpec) -> None:
        theirs, ours = tuple(self.own_release), tuple(inspect(self.settings.python).release)
        if spec.snapshot.layer and theirs and theirs != ours:
            raise JobRefused(
                "packages_unfit",
                "Packages are installed for Python {}.{}, and the rung {} has {}.{}.".format(
                    *ours, self.name, *theirs
                ),
                "Install them in its image, or start the service with a --python of its version.",
            )

    def watched(self, parent: P) -> P:
        def on_death(reason: str) -> None:
            for entry in self.registry.entries():
                if entry.value is parent:
                    self.registry.discard(entry, reason)

        parent.on_death = on_death
        return parent


def hash_seed_of(job: Job) -> str | None:
    seed = job.env.get("PYTHONHASHSEED", "")
    valid = seed.isascii() and seed.isdigit() and len(seed) <= 10 and int(seed) < 2**32
    return seed if valid else None


def _with_fewer_imports(snapshot: Blueprint) -> Blueprint | None:
    """Its parent, if nothing but time is lost by using that."""
    parent = snapshot.parent
    if (
        parent
        and parent.layer == snapshot.layer
        and not (snapshot.setup or snapshot.files or snapshot.captured)
    ):
        return parent
    return None
