"""What the proxy asks of its gatekeeper, and what it tells it. All of it is plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from .origins import Origin


@dataclass(frozen=True)
class NetworkLimits:
    """What one run, or a workspace from one call to the next, may do through the proxy."""

    connections: int = 64  # at once
    requests: int = 10_000  # tunnels included
    bytes: int = 1 << 30  # both ways together
    idle_s: float = 120


@dataclass(frozen=True)
class Access:
    """The principal and policy by which a cell's connections are judged. It grants nothing."""

    principal: str
    policy: str | None  # None for the principal's default one, whichever that is at the time
    kind: Literal["run", "workspace", "setup"]
    id: str  # of the run, the workspace or the snapshot
    destinations: tuple[str, ...]  # the names of those that get a base URL in the guest
    limits: NetworkLimits = NetworkLimits()
    owner: str = ""  # the principal's key, which a later holder of its name does not have
    snapshot_policy: str | None = None  # if its snapshot has one, that must grant a destination too


@dataclass(frozen=True)
class Grant:
    """Permission to reach one origin, with the header to add if it has a secret."""

    destination: str
    origin: Origin
    connect_to: Origin | None = None
    header: str = ""
    secret: bytes = field(default=b"", repr=False)


class ProxyRefusal(Exception):
    """A request that the proxy does not carry. The guest gets `status` and the reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason


class Reached(NamedTuple):
    """A guest is about to send something to a destination."""

    destination: str


class TurnedAway(NamedTuple):
    """A guest was kept from a host, by a rule or a limit. `host` is empty if it named none."""

    host: str
    reason: str


class Carried(NamedTuple):
    """The bytes of a connection that has ended."""

    destination: str
    sent: int
    received: int


NetworkEvent = Reached | TurnedAway | Carried


class Gatekeeper(Protocol):
    """Decides and records for a proxy. Its methods are called on the loop that made the proxy."""

    async def judge(self, access: Access, target: Origin | str) -> Grant:
        """Return the grant for an origin, or for a destination's name. Raises ProxyRefusal.

        Only a grant that is asked for by name has a secret.
        """
        ...

    async def note(self, access: Access, event: NetworkEvent) -> None:
        """Put an event on record."""
