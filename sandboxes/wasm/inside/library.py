"""The standard library has files only during the build, so it is kept in the heap, compiled."""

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
    """A finder and a loader. It comes last, so that a snippet's own files shadow it."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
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
        return None

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        exec(cls.get_code(vars(module)["__spec__"].name), vars(module))

    @staticmethod
    def get_code(name: str) -> CodeType:
        return marshal.loads(_modules[name][1])

    @staticmethod
    def get_source(name: str) -> str:
        return zlib.decompress(_modules[name][2]).decode(errors="replace")


def keep() -> None:
    for folder, folders, files in os.walk(FOLDER):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        for file in files:
            if file.endswith(".py") and file[:-3] not in _LEFT_OUT:
                _keep(f"{folder}/{file}")
    finder: Any = Library
    sys.meta_path.append(finder)


def adopt_imported() -> None:
    """Those that came from files, so that tracebacks and `inspect` still find their source."""
    for module in [*sys.modules.values()]:
        spec = getattr(module, "__spec__", None)
        if spec and spec.name in _modules and spec.origin == _modules[spec.name][0]:
            spec.loader = vars(module)["__loader__"] = Library
    sys.path_importer_cache.clear()  # or each instance would free its listings
    for path, _, _ in _modules.values():
        sys.path_importer_cache[path.rpartition("/")[0]] = None


def _keep(path: str) -> None:
    with open(path, "rb") as file:
        source = file.read()
    name = path[len(FOLDER) + 1 : -3].removesuffix("/__init__").replace("/", ".")
    code = compile(source, path, "exec", dont_inherit=True)
    _modules[name] = path, marshal.dumps(code), zlib.compress(source, 1)
