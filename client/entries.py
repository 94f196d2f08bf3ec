"""The description of what is at a path in a workspace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class DirectoryEntry:
    """A file, a directory or a link. `mode` has its permission bits, and `target` is a link's."""

    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: datetime
    target: str | None = None
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_reply(cls, reply: Mapping[str, Any]) -> Self:
        """Build one from the service's JSON."""
        return cls(
            path=reply["path"],
            type=reply["type"],
            size=reply["size"],
            mode=reply["mode"],
            modified=datetime.fromisoformat(reply["modified"]),
            target=reply.get("target"),
            raw=reply,
        )
