"""The service's log: one line for each event, with named fields. None holds code or a token."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

Format = Literal["text", "json"]
Level = Literal["debug", "info", "warning", "error"]
Event = tuple[float, Mapping[str, Any]]
"""A Unix time, and named fields."""

CHANGES = "warmgraph.changes"
"""The logger for changes to the ontology, tokens and snapshots, which no level turns off."""


def fields(**named: Any) -> dict[str, Any]:
    """Return the `extra` argument that adds named fields to a log line."""
    return {"fields": named}


def several(events: Sequence[Event]) -> dict[str, Any]:
    """Return the `extra` argument that makes one message a line for each of these events."""
    return {"events": events}


def timestamp(moment: float) -> str:
    """Format a Unix time as RFC 3339, in UTC, to the millisecond."""
    seconds, milliseconds = divmod(int(moment * 1000), 1000)
    return f"{_to_the_second(seconds)}.{milliseconds:03}Z"


@lru_cache(maxsize=2)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _events_of(record: logging.LogRecord) -> Sequence[Event]:
    return getattr(record, "events", None) or [(record.created, getattr(record, "fields", {}))]


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if not message.isprintable():  # so that a caller's name for something forges no line
            message = "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)
        lines = []
        for moment, named in _events_of(record):
            pairs = "".join([f" {name}={_quoted_if_needed(each)}" for name, each in named.items()])
            lines.append(f"{timestamp(moment)} {record.levelname} {message}{pairs}")
        if record.exc_info:
            lines.append(self.formatException(record.exc_info))
        return "\n".join(lines)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        common = {"level": record.levelname.lower(), "message": record.getMessage()}
        failure = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return "\n".join(
            json.dumps({"time": timestamp(moment), **common, **named, **failure})
            for moment, named in _events_of(record)
        )


def _quoted_if_needed(value: Any) -> str:
    if isinstance(value, str) and value.replace("_", "").isalnum():
        return value
    return repr(value) if type(value) is float else json.dumps(value)


def configure(format: Format, level: Level) -> None:
    """Send the log to standard error, in this format and from this level up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Not the libraries' own, which at lower levels would print URLs and headers.
    logging.getLogger(__name__.partition(".")[0]).setLevel(level.upper())
    logging.getLogger(CHANGES).setLevel(logging.INFO)
    logging.captureWarnings(True)
