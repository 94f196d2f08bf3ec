"""The fields of a request, and how Python values become its JSON."""

import json
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

File = str | bytes | Mapping[str, str]
"""Text, bytes, or the wire form: `{"text": ...}` or `{"base64": ...}`."""

Callbacks = Sequence[str] | Mapping[str, Callable[..., Any] | None]
"""Names of the operator's helpers; or names with functions of your own, where None is a helper."""

_BINARY = (bytes, bytearray, memoryview)


class _Placement(TypedDict, total=False):
    snapshot: str | None
    policy: str | None
    requires: Sequence[str] | None
    rung: str | None


class _Resources(TypedDict, total=False):
    env: Mapping[str, str] | None
    imports: Sequence[str] | None
    packages: Sequence[str] | None
    memory_mb: int | None


class CallFields(_Resources, total=False):
    """The fields of a workspace's call. One that is absent or None takes the service's default."""

    language: str | None
    compile_timeout_s: float | None
    stdin: str | bytes | None
    inputs: Mapping[str, Any] | None
    files: Mapping[str, File] | None
    fetch: Sequence[str] | None
    timeout_s: float | None
    cpu_limit_s: float | None
    callbacks: Callbacks | None
    labels: Mapping[str, str] | None


class RunFields(CallFields, _Placement, total=False):
    """The fields of `POST /execute`."""

    args: Sequence[str] | None


class WorkspaceFields(_Resources, _Placement, total=False):
    """The fields of `POST /workspaces`."""

    idle_timeout_s: float | None
    retention_s: float | None


class SnapshotFields(TypedDict, total=False):
    """The fields of `POST /snapshots`, but for the name."""

    parent: str | None
    imports: Sequence[str] | None
    packages: Sequence[str] | None
    setup: str | None
    files: Mapping[str, File] | None
    policy: str | None


def encode(fields: Mapping[str, Any]) -> bytes:
    """Return the JSON body for these fields. Unknown names are left for the service to refuse."""
    body = {name: value for name, value in fields.items() if value is not None}
    if isinstance(body.get("stdin"), _BINARY):
        body["stdin_base64"] = b64encode(body.pop("stdin")).decode()
    if isinstance(callbacks := body.get("callbacks"), Mapping):
        if own_functions(callbacks):
            raise TypeError("Functions of your own are served only by `execute` and `stream`.")
        body["callbacks"] = list(callbacks)
    if isinstance(body.get("files"), Mapping):
        body["files"] = {path: _wire_file(file) for path, file in body["files"].items()}
    return to_json(body)


def to_json(value: object) -> bytes:
    """Return a value as compact JSON."""
    # ASCII escapes carry lone surrogates, which UTF-8 cannot.
    return _to_text(value).encode("ascii")


def own_functions(callbacks: Callbacks | None) -> dict[str, Callable[..., Any]]:
    """Return those of the callbacks that are the caller's functions, and not helpers."""
    named = callbacks if isinstance(callbacks, Mapping) else {}
    for name, function in named.items():
        if function is not None and not callable(function):
            raise TypeError(f"The callback {name} is not a function, or None for a helper.")
    return {name: function for name, function in named.items() if function is not None}


def _wire_file(file: File) -> Mapping[str, str]:
    """Return a file's content as the service takes it."""
    if isinstance(file, str):
        return {"text": file}
    if isinstance(file, _BINARY):
        return {"base64": b64encode(file).decode()}
    return file


def _as_builtin(value: object) -> object:
    """Return any mapping or sequence as a dict or a list, which is all that `json` knows."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, _BINARY):
        return list(value)
    raise TypeError(f"A value of type {type(value).__name__} is not JSON. Convert it first.")


_to_text = json.JSONEncoder(allow_nan=False, default=_as_builtin, separators=(",", ":")).encode
