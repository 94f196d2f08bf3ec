"""What was settled when a workspace was opened."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Terms:
    """The owner, route and limits under which a workspace was opened. Its branches inherit them."""

    principal: str
    owner: str  # that principal's key
    token: str  # the id of the one that opened it
    rung: str
    shown: frozenset[str]  # the rung's capabilities as it was opened
    policy: str | None  # as it was asked for
    snapshot_policy: str | None
    requires: tuple[str, ...]
    memory_mb: int
    idle_timeout_s: float
    retention_s: float
    env: dict[str, str]
    imports: tuple[str, ...]  # those of the snapshot that it named
