"""The fields of a request, and how Python values become its JSON."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

File = str | bytes | Mapping[str, str]
"""Text, bytes, or the wire form: `{"text": ...}` or `{"base64": ...}`."""

_BINARY = (bytes, bytearray, memoryview)


class RunFields(TypedDict, total=False):
    """The fields of `POST /execute`. One that is absent or None takes the service's default."""

    stdin: str | bytes | None
    inputs: Mapping[str, Any] | None
    env: Mapping[str, str] | None
    files: Mapping[str, File] | None
    fetch: Sequence[str] | None
    imports: Sequence[str] | None
    packages: Sequence[str] | None
    snapshot: str | None
    policy: str | None
    requires: Sequence[str] | None
    rung: str | None
    timeout_s: float | None
    cpu_limit_s: float | None
    memory_mb: int | None
    labels: Mapping[str, str] | None


class SnapshotFields(TypedDict, total=False):
    """The fields of `POST /snapshots`, but for the name."""

    parent: str | None
    imports: Sequence[str] | None
    packages: Sequence[str] | None
    setup: str | None
    files: Mapping[str, File] | None
    policy: str | None


def encode(fields: Mapping[str, Any]) -> bytes:
    """A request's body. Names are left to the service, which refuses an unknown one by name."""
    body = {name: value for name, value in fields.items() if value is not None}
    if isinstance(body.get("stdin"), _BINARY):
        body["stdin_base64"] = b64encode(body.pop("stdin")).decode()
    if "files" in body:
        body["files"] = {path: _wire_file(file) for path, file in body["files"].items()}
    # ASCII escapes carry lone surrogates, which UTF-8 cannot.
    text = json.dumps(body, ensure_ascii=True, allow_nan=False, default=_plain)
    return text.encode("ascii")


def _wire_file(file: File) -> Mapping[str, str]:
    if isinstance(file, str):
        return {"text": file}
    if isinstance(file, _BINARY):
        return {"base64": b64encode(file).decode()}
    return file


def _plain(value: object) -> object:
    """The fields take any mapping or sequence, and `json` knows only the built-in ones."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, _BINARY):
        return list(value)
    raise TypeError(
        f"A value of type {type(value).__name__} is not JSON. Convert it, or send it in `files`."
    )
