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
from .logs import timestamp

log = logging.getLogger(__name__)

# The principal whose request is being served. Tasks that the request starts inherit it.
actor: ContextVar[str | None] = ContextVar("actor", default=None)
_files: list["_File"] = []


class _File(WatchedFileHandler):
    """It appends, and follows a rename, so logrotate needs no signal in either of its modes."""

    _is_failing = False

    def write(self, line: str) -> None:
        try:
            self.reopenIfNeeded()
            self.stream = self.stream or self._open()
            os.write(self.stream.fileno(), f"{line}\n".encode())
            self._is_failing = False
        except OSError as cause:
            # The service goes on, and what the file would have had is kept in its own log.
            if not self._is_failing:
                log.error("the audit log %s cannot be written: %s", self.baseFilename, cause)
            self._is_failing = True
            log.warning("audit: %s", line)

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", opener=lambda path, flags: os.open(path, flags, 0o600))


@contextmanager
def writing_to(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    try:
        _files.append(file := _File(path))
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
    before = actor.set(principal)
    try:
        yield
    finally:
        actor.reset(before)


def is_on() -> bool:
    return bool(_files)


def record(event: str, **facts: Any) -> None:
    for file in _files:
        head = {"time": timestamp(time.time()), "event": event, "principal": actor.get()}
        file.write(json.dumps(head | facts))


def digest(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()
