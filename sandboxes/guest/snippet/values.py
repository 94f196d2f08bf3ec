"""Encodes the values that leave the jail, as strict JSON or not at all."""

from __future__ import annotations

import json
from typing import Any

LARGEST_VALUE = 4 << 20


def _plain(value: Any) -> Any:
    """Return a numpy array or scalar as plain data. Raises TypeError for anything else."""
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not")


_encode = json.JSONEncoder(allow_nan=False, default=_plain, separators=(",", ":")).encode


def to_json(value: Any, function: str, limit: int = LARGEST_VALUE) -> bytes:
    """Return a value as JSON. Errors name `function`, the builtin that was given the value."""
    try:
        text = _encode(value).encode("ascii")
    except (TypeError, ValueError) as cause:
        kind = TypeError if isinstance(cause, TypeError) else ValueError
        fix = (
            "Use None for NaN and infinity" if "range" in str(cause) else "Convert it to plain data"
        )
        raise kind(f"{function} takes only JSON values ({cause}). {fix}") from None
    if len(text) > limit:
        raise ValueError(
            f"{function} takes at most {limit} bytes of JSON, and was given {len(text)}"
        )
    return text
