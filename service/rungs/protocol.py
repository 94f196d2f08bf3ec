"""What the service needs of a rung and of the set of rungs, on one machine or on a cluster."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeGuard

from ...kg import Routing, Source
from ...sandboxes.egress.access import Gatekeeper
from ...sandboxes.forkable import ParentHandle
from ...sandboxes.protocol import Blueprint, Channel, Check, Job, Probe, SandboxResult
from ...sandboxes.registry import Lease, WarmParentRegistry
from ...sandboxes.workspaces import WorkspaceSandbox
from .parents import LiveParents


class Rung(Protocol):
    """The methods of `Sandbox` that requests use, described there. `RemoteRung` has them too."""

    name: str
    max_chain: int

    async def execute(self, job: Job, channel: Channel) -> SandboxResult: ...

    async def prepare(self, job: Job) -> bool: ...

    async def warm_up(self, snapshot: Blueprint) -> bool: ...

    def build_status(self, snapshot: Blueprint) -> str | None: ...

    def start_build(self, snapshot: Blueprint) -> None: ...


class ForkingRung(Rung, Protocol):
    """The further part of `ForkableSandbox` that the service uses."""

    async def borrow_parent(self, snapshot: Blueprint) -> Lease[ParentHandle]: ...

    async def sample(self, snapshot: Blueprint) -> ParentHandle: ...


class Installed(NamedTuple):
    """The names and versions of the distributions of an image, or of a node's interpreter."""

    source: Source
    pins: frozenset[tuple[str, str]]


class Turns(NamedTuple):
    """How many runs may keep a core busy at once, and how many may be under way."""

    most_busy: int
    most_running: int


class Rungs(Protocol):
    """All the rungs: `LocalRungs` on one machine, or `ClusterRungs`."""

    registry: WarmParentRegistry
    parents: LiveParents
    # Whether a failure to start a run counts against the whole rung, and not against one node.
    counts_failures: bool
    # Each is called with new probes that no one asked for, as when a node joins.
    listeners: list[Callable[[dict[str, Probe]], None]]

    @property
    def names(self) -> list[str]:
        """The names of the installed rungs."""
        ...

    def __getitem__(self, name: str) -> Rung:
        """Return a rung for the operator's own warm-ups. A caller's code goes through `capable`."""
        ...

    def capable(self, routing: Routing) -> list[Rung]:
        """Return a route's rungs, in order, for use by that one request."""
        ...

    def check_node(self, routing: Routing, rung: str, node: str | None) -> None:
        """Raise Unfit if the rung lacks on this node what the route requires."""

    def use_gatekeeper(self, gatekeeper: Gatekeeper) -> list[Callable[[], None]]:
        """Have other machines' proxies ask `gatekeeper`. Return what to call after each edit."""
        return []

    def glances(self) -> dict[str, Probe]:
        """Return `Sandbox.glance` of each rung with a slow probe: the most that it could show."""
        ...

    async def probe(self) -> dict[str, Probe]:
        """Probe every rung that has no entry in `glances`."""
        ...

    async def probe_one(self, name: str) -> Probe:
        """Probe one rung. If the probe raises or hangs, the rung is unavailable."""
        ...

    async def start_afresh(self) -> dict[str, Probe]:
        """Probe again and retire the parents, after a change to the guests' interpreter."""
        ...

    def may_import(self, module: str, rung: str | None = None) -> bool | None:
        """Return whether a rung's own interpreter has a module, or with no `rung` whether any has.

        None if there is no interpreter but the guests'.
        """

    def own_distributions(self, rung: str, node: str | None) -> Installed | None:
        """Return what a rung's interpreter has on a node, unless it is this machine's guests'."""

    def turns(self) -> Turns:
        """Return the size for the queue."""
        ...

    def chores(self) -> list[Callable[[], Awaitable[None]]]:
        """Return the functions to call every second."""
        ...

    def sweeps(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        """Return the functions that remove orphans, by the name of their rung or node."""
        ...

    def checks(self) -> list[Check]:
        """Return the rungs' lines for `warmgraph doctor`."""
        ...

    def nodes(self) -> dict[str, dict[str, Any]] | None:
        """Return each node's status, or None if this is no cluster."""

    async def close(self) -> None:
        """End all parents, and wait until nothing of any rung's is left."""


def keeps_parents(rung: Rung) -> TypeGuard[ForkingRung]:
    """Return whether a rung has warm parents."""
    return rung.max_chain > 0


def derives(rung: Rung) -> bool:
    """Return whether a rung makes a parent cheaply from another, so imports merit a snapshot."""
    return rung.max_chain > 1


def with_workspaces(rung: Rung) -> WorkspaceSandbox:
    """Return a rung whose probe showed Workspaces, as that interface."""
    assert isinstance(rung, WorkspaceSandbox), "its probe showed Workspaces"
    return rung


def start_any_build(rung: Rung, snapshot: Blueprint) -> str | None:
    """Start the long build that a job on this snapshot needs, if any, and return its status."""
    if not rung.build_status(snapshot):
        return None
    rung.start_build(snapshot)
    return rung.build_status(snapshot)
