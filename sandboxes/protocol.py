"""The interface of a rung: jobs, results, failures and `Sandbox`.

A job is plain data, so that it can be sent to another node.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from .registry import WarmParentRegistry

if TYPE_CHECKING:
    from .egress.proxy import Network

MIB = 1 << 20

# The capabilities that follow from running code on the guests' own interpreter.
NATIVE = frozenset(
    {
        *("NativeRuntime", "FullLanguage", "FileSystem", "Threads", "Subprocesses"),
        *("ThirdPartyLibraries", "PurePythonLibraries"),
    }
)

Status = Literal["ok", "error", "timeout", "memory", "killed", "fault"]
JailChoice = Literal["auto", "namespaces", "landlock", "none"]


@dataclass(frozen=True)
class RandomSource:
    """How a child renews one library's random generators. All but `module` is Python."""

    module: str
    generators: str
    system_seeded: str
    state: str
    first_state: str
    reseed: str
    watch: str


@dataclass(frozen=True)
class ForkRule:
    """What a fork needs done about one library's threads or processes. See :ForkRule."""

    library: str
    module: str
    pools: str
    before: str
    after: str
    threads_in: str
    survives: bool
    remedy: str


@dataclass(frozen=True, eq=False)
class Blueprint:
    """The part of a snapshot's description that a rung needs in order to warm it."""

    id: str
    parent: Blueprint | None = field(default=None, repr=False)
    imports: tuple[str, ...] = ()
    setup: str = ""
    files: tuple[tuple[str, str], ...] = ()  # path in the work directory, path on the host
    layer: str | None = None  # a directory of packages, its own or an ancestor's
    captured: bool = False  # a branch point: no recipe can make it again
    # Its owner's quotas, where those are below what the service allows a warm-up.
    most_s: float = inf
    most_bytes: float = inf
    random_sources: tuple[RandomSource, ...] = ()
    fork_rules: tuple[ForkRule, ...] = ()
    network: Network | None = None  # for all the setup code that warming it runs

    def lineage(self) -> Iterator[Blueprint]:
        """Yield this snapshot, then its ancestors."""
        step: Blueprint | None = self
        while step:
            yield step
            step = step.parent

    @property
    def is_pure(self) -> bool:
        """Whether it and its ancestors have only imports and packages."""
        return not any(step.setup or step.files or step.captured for step in self.lineage())


@dataclass(frozen=True)
class Limits:
    """The resources that one run may use."""

    timeout_s: float = 30
    cpu_s: float | None = None
    memory_bytes: int = 1024 * MIB
    processes: int = 256
    output_bytes: int = 4 * MIB
    fetch_bytes: int = 64 * MIB
    calls: int = 100_000
    has_large_stack: bool = False  # whether the stack may grow to `memory_bytes`

    def for_warming(self, snapshot: Blueprint) -> Limits:
        """Return these limits, lowered to the quotas of the snapshot's owner."""
        memory_bytes = int(min(self.memory_bytes, snapshot.most_bytes))
        return replace(
            self, timeout_s=min(self.timeout_s, snapshot.most_s), memory_bytes=memory_bytes
        )


@dataclass
class Job:
    """One snippet to run, with its snapshot, inputs and limits."""

    code: bytes  # the content of main.py
    snapshot: Blueprint
    stdin: bytes = b""
    args: tuple[str, ...] = ()  # for `sys.argv[1:]`
    inputs: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    fetch: tuple[str, ...] = ()
    limits: Limits = Limits()
    callbacks: Mapping[str, bool] = field(default_factory=dict)  # name -> whether it is awaited
    stream: bool = False  # give output to the channel as it is written
    imports: tuple[str, ...] = ()  # of the snapshot that the caller named: done before the code
    is_cold: bool = False  # it runs in a new interpreter, and takes no preloaded module
    # For the budget of the node that runs it: whose it is, and the memory that it may well take.
    principal: str = ""
    expected_bytes: int = 0
    network: Network | None = None  # if its policy grants a destination

    @classmethod
    def for_workspace(
        cls,
        snapshot: Blueprint,
        limits: Limits,
        env: Mapping[str, str] = {},
        imports: tuple[str, ...] = (),
    ) -> Job:
        """Return the argument of `WorkspaceSandbox.open_workspace`, which has no code."""
        return cls(b"", snapshot, env=env, limits=limits, imports=imports)


@dataclass
class SandboxResult:
    """How a run ended, and all that it produced."""

    status: Status = "fault"
    exit_code: int | None = None
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    truncated: bool = False
    result: str | None = None
    error: dict[str, str] | None = None
    vars: dict[str, Any] = field(default_factory=dict)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    # JSON, not yet checked, that belongs in `vars` by name or in `outputs` by index. Each has a
    # placeholder there. Past a certain amount a rung leaves the parsing to the service.
    unparsed: dict[str | int, bytes] = field(default_factory=dict)
    files: dict[str, bytearray] = field(default_factory=dict)
    files_omitted: dict[str, str] = field(default_factory=dict)
    completed: bool = False
    cpu_ms: float | None = None
    peak_memory_bytes: int | None = None
    snapshot: str | None = None  # the one that was forked
    node: str | None = None  # in a cluster
    warm_ms: float = 0.0  # spent waiting for a parent; 0 if there was one
    run_ms: float = 0.0
    is_stale: bool = False  # it stopped at an import, and has to be run again cold


class Controls(Protocol):
    """The means by which a caller pauses, resumes or cancels a run under way."""

    def pause(self) -> None:
        """Take no more output for now. The snippet waits once the pipes are full."""

    def resume(self) -> None:
        """Take output again."""
        ...

    def cancel(self) -> None:
        """End the run, with a result that has its output so far."""


class HostError(Exception):
    """A callback's failure, to be raised in the guest as the built-in exception `kind`, if any."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Channel:
    """What a rung tells its caller while a job runs. Cancelling `execute` ends the run."""

    def sleeping(self, asleep: bool) -> None:
        """Report that the run has stopped using a core, or has started again."""

    def started(self, controls: Controls) -> None:
        """Report that the snippet has started, after which it is never run again."""

    def did_not_start(self) -> None:
        """Take back a start that was only presumed, of a job sent to another machine."""

    def output(self, stream: str, data: bytes) -> None:
        """Report output of a job that streams. The result has the whole of it too."""

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call one of the job's callbacks. What it raises is raised in the guest."""
        raise HostError("", f"nothing serves {name}")


class Echo(Channel):
    """A channel for probes, on which every callback returns its first argument."""

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return args[0]


@dataclass(frozen=True)
class Probe:
    """What a rung has shown that it can do on this host, or why it is unavailable."""

    available: bool
    shown: frozenset[str] = frozenset()  # capabilities, by local name
    detail: str = ""
    fix: str = ""
    # The top-level modules that code can use. None for all that the guests' interpreter has.
    modules: frozenset[str] | None = None


@dataclass(frozen=True)
class Check:
    """One line of `warmgraph doctor`."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


class SandboxFatalError(Exception):
    """The rung failed, not the snippet. `partial` is what a started snippet had produced."""

    def __init__(self, message: str, partial: SandboxResult | None = None) -> None:
        super().__init__(message)
        self.partial = partial


class NotStarted(SandboxFatalError):
    """None of the snippet has run, so it may be tried again."""


class ParentLost(NotStarted):
    """A parent could not fork, and has been discarded. A new one may work on the same rung."""

    RETRIES = 2  # for each snapshot, in one request

    def __init__(self, message: str, snapshot: str) -> None:
        super().__init__(message)
        self.snapshot = snapshot


class Unavailable(NotStarted):
    """Something that the rung depends on is amiss, and the operator can mend it."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix

    def as_probe(self) -> Probe:
        """Return the failed probe that reports this cause and its fix."""
        return Probe(False, detail=str(self), fix=self.fix)


class NoSpace(NotStarted):
    """A disk is full."""


class NoRoom(NoSpace):
    """The rung is healthy, and has as many sandboxes as it can. `fix` is the remedy."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


class Unfit(Exception):
    """The rung is healthy, but may not give this job Python's answer. The next one should try.

    `result` is what the job came to here, if it ran at all. That is the reply if no other rung is
    left, or if the job has had an effect: a callback, or streamed output.
    """

    def __init__(self, message: str, result: SandboxResult | None = None) -> None:
        super().__init__(message)
        self.result = result


class JobRefused(Exception):
    """The job itself cannot run as asked, on this rung or any other like it."""

    def __init__(self, code: str, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.code, self.detail, self.fix = code, detail, fix


class WarmFailed(Exception):
    """A snapshot's own imports or setup code failed. `module` names the import, if it was one."""

    peak_bytes = 0  # the most memory that the warm-up held

    def __init__(
        self, snapshot: str, module: str | None, error: dict[str, str], output: str
    ) -> None:
        super().__init__(f"{error['type']}: {error['message']}")
        self.snapshot, self.module, self.error, self.output = snapshot, module, error, output


class SetupError(Exception):
    """The operator's settings cannot work. `detail` is the cause and `fix` the remedy."""

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail, fix)
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.detail} {self.fix}"


@dataclass(frozen=True)
class RungSettings:
    """The operator's settings, as far as rungs need them."""

    python: str
    scratch: Path  # this service's own run-time directory
    mounts: tuple[Path, ...] = ()
    private: tuple[Path, ...] = ()  # must stay out of every guest's sight
    cache: Path | None = None  # shared with other services, for what only saves time
    jail: JailChoice = "auto"
    landlock_abi: int | None = None  # use no newer version than this
    cgroups: bool = True
    disk_bytes: int = 512 * MIB
    share_directories: bool = False
    warming: Limits = Limits(timeout_s=120, memory_bytes=4096 * MIB)
    container_image: str | None = None
    container_memory_bytes: int | None = None
    container_cpus: float | None = None
    container_processes: int = 4096
    qemu: str = "qemu-system-x86_64"
    qemu_kernel: Path | None = None
    qemu_cpus: int = 1
    qemu_memory_mb: int = 1536
    kvm: bool = False
    vm_ahead: int = 2
    # For what has to outlast a crash. The first is written to, and all are read.
    journals: tuple[Path, ...] = ()


class Sandbox(ABC):
    """One rung. It is found through the entry-point group `warmgraph.rungs`."""

    name: str
    # How many parents may be derived one from another; past that, several steps are made at once.
    # 0: the rung keeps no parents. 1: each is made from nothing, so the tree does not grow here.
    max_chain: int = 0
    probe_s: ClassVar[float] = 60  # the longest that a probe may take
    probe_builds: ClassVar[bool] = False  # if so, `status` and `doctor` do not start its probe
    # The top-level modules that it has, if its interpreter is a native one other than the guests'.
    own_modules: frozenset[str] | None = None
    # The names and versions of the distributions that such an interpreter has.
    own_distributions: frozenset[tuple[str, str]] | None = None

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        self.settings = settings
        self.registry = registry

    @abstractmethod
    async def probe(self) -> Probe:
        """Show what this rung can do on this host. Called before any job, and after faults."""

    def glance(self) -> Probe | None:
        """Return the most that a slow probe could show, or None if the probe is quick.

        This runs nothing and proves nothing. The probe is made in the background, or at first need.
        """
        return None

    @staticmethod
    def misfit(tree: ast.Module, inputs: Collection[str], callbacks: Collection[str]) -> str | None:
        """For a rung that runs a subset of Python: return what in the code is outside it, or None.

        The request then requires `FullLanguage`. It is static, so that a cluster's front can ask.
        """
        return None

    @abstractmethod
    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a fresh child, and return its result."""
        ...

    def build_status(self, snapshot: Blueprint) -> str | None:
        """Return why a job on this snapshot would wait for a long build, or None if it would not.

        Such a job goes to another rung if it can.
        """
        return None

    def start_build(self, snapshot: Blueprint) -> None:  # noqa: B027
        """Start the snapshot's long build in the background, unless it is under way or done."""

    async def warm_up(self, snapshot: Blueprint) -> bool:
        """Warm a snapshot ahead of any job. Return whether it was cold."""
        return False

    async def prepare(self, job: Job) -> bool:
        """Do any warm-up that the job needs before its turn. Return whether there was one."""
        return False

    async def sweep(self) -> list[str]:
        """Remove, and name, what any service has left behind. It must work with no probe."""
        return []

    def checks(self) -> list[Check]:
        """Return the rung's lines for `warmgraph doctor`, besides its probe."""
        return []

    async def close(self) -> None:  # noqa: B027
        """Wait until nothing of this rung's is left. Called after the registry has drained."""
