"""Names of `messages.sessions`."""

from .messages.sessions import (
    EnterCellFrame,
    EntryFields,
    FileOrder,
    FromSession,
    SessionFrame,
    SessionKind,
)

__all__ = [
    "EnterCellFrame",
    "EntryFields",
    "FileOrder",
    "FromSession",
    "SessionFrame",
    "SessionKind",
]
