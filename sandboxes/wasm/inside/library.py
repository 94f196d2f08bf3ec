"""Keeps the standard library in the heap, compiled, since it has files only during the build."""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

FOLDER = "/python"
# Large, and of no use without a screen, a process or native code.
_LEFT_OUT = {
    *("idlelib", "tkinter", "turtle", "turtledemo", "curses", "ctypes", "ensurepip", "venv"),
    *("antigravity", "test", "site-packages", "__pycache__"),
}
_modules: dict[str, tuple[str, bytes, bytes]] = {}  # name -> path, code, compressed source


class Library:
    """Finds and loads the stored modules. It comes last, so a snippet's own files shadow it."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of a stored module, or None."""
        if name not in _modules or not (path is None or any(p.startswith(FOLDER) for p in path)):
            return None
        loader: Any = cls
        origin = _modules[name][0]
        spec = ModuleSpec(name, loader, origin=origin)
        spec.has_location = True
        if origin.endswith("/__init__.py"):
            spec.submodule_search_locations = [origin.rpartition("/")[0]]
        return spec

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Return None, which asks for an ordinary module object."""
        return None

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        """Run a stored module's code."""
        exec(cls.get_code(vars(module)["__spec__"].name), vars(module))

    @staticmethod
    def get_code(name: str) -> CodeType:
        """Return a stored module's code object."""
        return marshal.loads(_modules[name][1])

    @staticmethod
    def get_source(name: str) -> str:
        """Return a stored module's source, for tracebacks and `inspect`."""
        return zlib.decompress(_modules[name][2]).decode(errors="replace")


def store_all() -> None:
    """Compile and store the standard library, and install `Library` as an importer."""
    for folder, folders, files in os.walk(FOLDER):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        for file in files:
            if file.endswith(".py") and file[:-3] not in _LEFT_OUT:
                _store(f"{folder}/{file}")
    finder: Any = Library
    sys.meta_path.append(finder)


def take_over_imported() -> None:
    """Make `Library` the loader of the modules imported from files, so their source is found."""
    for module in [*sys.modules.values()]:
        spec = getattr(module, "__spec__", None)
        if spec and spec.name in _modules and spec.origin == _modules[spec.name][0]:
            spec.loader = vars(module)["__loader__"] = Library
    sys.path_importer_cache.clear()  # or each instance would free its listings
    for path, _, _ in _modules.values():
        sys.path_importer_cache[path.rpartition("/")[0]] = None


def _store(path: str) -> None:
    """Store one file's code and its compressed source."""
    with open(path, "rb") as file:
        source = file.read()
    name = path[len(FOLDER) + 1 : -3].removesuffix("/__init__").replace("/", ".")
    code = compile(source, path, "exec", dont_inherit=True)
    _modules[name] = path, marshal.dumps(code), zlib.compress(source, 1)
