"""Imported once, by componentize-py, which then takes a snapshot of the heap."""

from __future__ import annotations

import builtins
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_PACKAGE = "_agent"
# What `guest` imports for native runs, and never uses here.
_NATIVE = (
    "ctypes",
    f"{_PACKAGE}.jail",
    f"{_PACKAGE}.jail.kernel",
    f"{_PACKAGE}.guest.system.sockets",
)
_OWN_BUILTINS = dict(vars(builtins))


class _Absent:
    """Stands in for a module that WASI lacks. Any attribute, item or call of it succeeds."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent()

    def __getitem__(self, _: str) -> Any:
        return _Absent()

    def __call__(self, *_: object) -> None:
        pass


class _AgentFinder:
    """Gives our modules builtins of their own, since a snippet may replace the real ones."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return the spec of one of the agent's modules, or None for any other module."""
        if not name.startswith(f"{_PACKAGE}.") or not (spec := PathFinder.find_spec(name, path)):
            return None

        def create(_: ModuleSpec) -> ModuleType:
            module = ModuleType(name)
            vars(module)["__builtins__"] = _OWN_BUILTINS
            return module

        vars(spec.loader)["create_module"] = create
        return spec


def _load() -> Any:
    """Import the agent, hide its modules, and return the instance that the snapshot will hold."""
    finder: Any = _AgentFinder
    absent: dict[str, Any] = {name: _Absent() for name in _NATIVE}
    sys.meta_path.insert(0, finder)
    sys.modules.update(absent)
    main = import_module(f"{_PACKAGE}.wasm.inside.main")
    sys.meta_path.remove(finder)
    for name in [*sys.modules]:
        if name in absent or name.startswith(_PACKAGE):
            del sys.modules[name]
    return main.bake()


_instance = _load()


class WitWorld(import_module("wit_world").WitWorld):
    """The component's exports, under the name that componentize-py looks for."""

    arrive = staticmethod(_instance.arrive)
    run = staticmethod(_instance.run)
    describe = staticmethod(_instance.describe)
