"""The guest agent as one self-contained script, for an interpreter that has nothing of ours."""

from __future__ import annotations

import marshal
import pkgutil
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from .. import guest, jail
from ..guest import loader


@cache
def script() -> bytes:
    sources, compiled = {loader.PACKAGE: ""}, {}
    for package in (guest, jail):
        part = f"{loader.PACKAGE}.{package.__name__.rpartition('.')[2]}"
        sources[part] = ""
        for module in pkgutil.iter_modules(package.__path__):
            source, code = _read(f"{package.__name__}.{module.name}")
            sources[f"{part}.{module.name}"] = source
            compiled[f"{part}.{module.name}"] = code
    version = (sys.implementation.cache_tag, sys.hexversion)
    head, _ = _read(loader.__name__)
    return f"{head}\nSOURCES.update({sources!r})\nCOMPILED[{version!r}] = {compiled!r}\n".encode()


def _read(name: str) -> tuple[str, bytes]:
    spec: Any = find_spec(name)
    return spec.loader.get_source(name), marshal.dumps(spec.loader.get_code(name))
