"""The audit log: a line of JSON for each run, change and refusal. None holds code or a token."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import TextIOWrapper
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from ..sandboxes.protocol import SetupError
from .logs import CHANGES, fields, timestamp

log = logging.getLogger(__name__)

# The principal whose request is being served. Tasks that the request starts inherit it.
actor: ContextVar[str | None] = ContextVar("actor", default=None)
_files: list["_AuditFile"] = []


class _AuditFile(WatchedFileHandler):
    """An audit log. It appends and follows a rename, so logrotate needs to send no signal."""

    _is_failing = False

    def write(self, line: str) -> None:
        """Append a line. If that fails, put it in the service's own log and go on."""
        try:
            self.reopenIfNeeded()
            self.stream = self.stream or self._open()
            os.write(self.stream.fileno(), f"{line}\n".encode())
            self._is_failing = False
        except OSError as cause:
            if not self._is_failing:
                log.error("the audit log %s cannot be written: %s", self.baseFilename, cause)
            self._is_failing = True
            log.warning("audit: %s", line)

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", opener=lambda path, flags: os.open(path, flags, 0o600))


@contextmanager
def writing_to(path: Path | None) -> Iterator[None]:
    """Append audit records to `path`, if one is given, until the block ends."""
    if path is None:
        yield
        return
    try:
        _files.append(file := _AuditFile(path))
    except OSError as cause:
        raise SetupError(
            f"Cannot append to the audit log {path}: {cause.strerror}.", "Correct --audit-log."
        ) from None
    try:
        yield
    finally:
        _files.remove(file)
        file.close()


@contextmanager
def acting_as(principal: str | None) -> Iterator[None]:
    """Attribute the block's audit records to this principal."""
    before = actor.set(principal)
    try:
        yield
    finally:
        actor.reset(before)


def is_on() -> bool:
    """Return whether an audit log is open."""
    return bool(_files)


def record(event: str, **facts: Any) -> None:
    """Write one event, with the time and the acting principal.

    A change goes to the service's own log as well, so that it is on record with no audit log.
    """
    if event not in ("run", "refused"):
        named = fields(**{"principal": actor.get()} | facts)
        logging.getLogger(CHANGES).info(event.replace("_", " "), extra=named)
    for file in _files:
        head = {"time": timestamp(time.time()), "event": event, "principal": actor.get()}
        file.write(json.dumps(head | facts))


def digest(code: bytes) -> str:
    """Return the hash that stands for code in the audit log."""
    return hashlib.sha256(code).hexdigest()
