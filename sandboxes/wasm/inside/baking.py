"""Imports that are done once, in the build, so that every instance starts with them."""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module
from typing import Any

# The first directory that componentize-py is given, which the builder has filled.
_STAGE = "/0"
SITE = f"{_STAGE}/site-packages"
_COMMON = (
    *("array", "asyncio", "base64", "bisect", "cmath", "collections", "contextlib", "copy", "csv"),
    *("dataclasses", "datetime", "decimal", "enum", "fractions", "functools", "hashlib", "heapq"),
    *("io", "itertools", "json", "math", "operator", "pathlib", "pprint", "random", "re"),
    *("statistics", "string", "struct", "textwrap", "time", "traceback", "typing", "unicodedata"),
    *("_strptime", "encodings.ascii", "encodings.latin_1"),
)


def import_common() -> None:
    """Import the modules of the standard library that snippets use most."""
    for name in _COMMON:
        import_module(name)


def import_packages() -> set[str]:
    """Import the snapshot's packages, and return the environment variables that they read.

    An import that fails or prints ends the build.
    """
    if not os.path.exists(f"{_STAGE}/imports.json"):
        return set()
    with open(f"{_STAGE}/imports.json") as file:
        imports = json.load(file)
    with import_module("zipfile").ZipFile(f"{_STAGE}/site.zip") as archive:
        archive.extractall(SITE)
    sys.path.append(SITE)
    os.mkdir(f"{_STAGE}/importing")  # from here on, the builder blames the packages
    consulted: set[str] = set()
    printed: list[bytes] = []
    environ: Any = type(os.environ)
    look_up = environ.__getitem__

    def record_and_look_up(self: object, name: str) -> str:
        consulted.add(name)
        return look_up(self, name)

    def capture(data: bytes) -> int:
        printed.append(bytes(data))
        return len(data)

    environ.__getitem__ = record_and_look_up
    streams: list[Any] = [sys.stdout.buffer, sys.stderr.buffer]
    for stream in streams:
        stream.write = capture
    for name in imports:
        try:
            import_module(name)
            fault = f"printed {b''.join(printed)[:200]!r}" if any(printed) else None
        except BaseException as error:
            fault = f"raised {error!r}"
        if fault:
            os.write(2, f"\nunfit: importing {name} {fault[:500]}\n".encode(errors="replace"))
            raise SystemError(name)
    for stream in streams:
        del stream.write
    environ.__getitem__ = look_up
    return consulted
