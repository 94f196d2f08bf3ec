"""The guest agent as one self-contained script, for an interpreter that has nothing of ours."""

from __future__ import annotations

import marshal
import pkgutil
import sys
import zlib
from base64 import b64encode
from functools import cache
from importlib.util import find_spec
from typing import Any

from .. import guest, jail
from ..guest import loader, programs, variables
from ..guest.system import messages

_SANDBOXES = guest.__name__.rpartition(".")[0]
_PORTABLE_FORMAT = 2  # of `marshal`, which every guest's interpreter reads


@cache
def script() -> bytes:
    """Return the loader, followed by the source and bytecode of `guest` and `jail`.

    They are compressed, since every parent keeps the script, and each page of it slows a fork.
    """
    sources = {loader.PACKAGE: ""}
    compiled = {}
    for package in (guest, jail):
        modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name in (package.__name__, *(module.name for module in modules)):
            if name.startswith(messages.__name__):  # types only
                continue
            if name.startswith(variables.__name__):  # sent when it is needed
                continue
            bundled = loader.PACKAGE + name.removeprefix(_SANDBOXES)
            sources[bundled], compiled[bundled] = read(name)
    texts = {
        module.name: read(f"{programs.__name__}.{module.name}")[0]
        for module in pkgutil.iter_modules(programs.__path__)
    }
    holder = loader.PACKAGE + programs.__name__.removeprefix(_SANDBOXES)
    sources[holder] += f"TEXTS.update({texts!r})\n"
    del compiled[holder]
    version = (sys.implementation.cache_tag, sys.hexversion)
    head, _ = read(loader.__name__)
    packed = zlib.compress(marshal.dumps((sources, version, compiled), _PORTABLE_FORMAT), level=1)
    return f"{head}\nPACKED = {b64encode(packed)!r}\n".encode()


def read(name: str) -> tuple[str, bytes]:
    """Return a module's source and its marshalled bytecode."""
    spec: Any = find_spec(name)
    return spec.loader.get_source(name), marshal.dumps(spec.loader.get_code(name))
