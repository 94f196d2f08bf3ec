"""The service's log: one line for each event, with named fields. None holds code or a token."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, Literal

Format = Literal["text", "json"]
Level = Literal["debug", "info", "warning", "error"]

CHANGES = "warmgraph.changes"
"""The logger for changes to the ontology, tokens and snapshots, which no level turns off."""


def fields(**named: Any) -> dict[str, Any]:
    """Return the `extra` argument that adds named fields to a log line."""
    return {"fields": named}


def timestamp(moment: float) -> str:
    """Format a Unix time as RFC 3339, in UTC, to the millisecond."""
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        named = "".join(
            f" {k}={_quoted_if_needed(v)}" for k, v in getattr(record, "fields", {}).items()
        )
        message = record.getMessage()
        if not message.isprintable():  # so that a caller's name for something forges no line
            message = "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)
        line = f"{timestamp(record.created)} {record.levelname} {message}{named}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _quoted_if_needed(value: Any) -> str:
    is_plain = isinstance(value, str) and value.replace("_", "").isalnum()
    return value if is_plain else json.dumps(value)


def configure(format: Format, level: Level) -> None:
    """Send the log to standard error, in this format and from this level up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Not the libraries' own, which at lower levels would print URLs and headers.
    logging.getLogger(__name__.partition(".")[0]).setLevel(level.upper())
    logging.getLogger(CHANGES).setLevel(logging.INFO)
    logging.captureWarnings(True)
