"""Imported once, by componentize-py, which then takes a snapshot of the heap."""

from __future__ import annotations

import builtins
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_PACKAGE = "_agent"
# What `guest` imports for its native life, and never reaches in this one.
_NATIVE = (
    "ctypes",
    f"{_PACKAGE}.jail",
    f"{_PACKAGE}.jail.kernel",
    f"{_PACKAGE}.guest.system.sockets",
)
_OWN_BUILTINS = dict(vars(builtins))


class _Absent:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent()

    def __getitem__(self, _: str) -> Any:
        return _Absent()

    def __call__(self, *_: object) -> None:
        pass


class _Agent:
    """Gives our modules builtins of their own, since a snippet may replace the real ones."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{_PACKAGE}.") or not (spec := PathFinder.find_spec(name, path)):
            return None

        def create(_: ModuleSpec) -> ModuleType:
            module = ModuleType(name)
            vars(module)["__builtins__"] = _OWN_BUILTINS
            return module

        vars(spec.loader)["create_module"] = create
        return spec


def _load() -> Any:
    finder: Any = _Agent
    absent: dict[str, Any] = {name: _Absent() for name in _NATIVE}
    sys.meta_path.insert(0, finder)
    sys.modules.update(absent)
    life = import_module(f"{_PACKAGE}.wasm.inside.main")
    sys.meta_path.remove(finder)
    for name in [*sys.modules]:
        if name in absent or name.startswith(_PACKAGE):
            del sys.modules[name]
    return life.bake()


_life = _load()


class WitWorld(import_module("wit_world").WitWorld):
    arrive = staticmethod(_life.arrive)
    run = staticmethod(_life.run)
    describe = staticmethod(_life.describe)
