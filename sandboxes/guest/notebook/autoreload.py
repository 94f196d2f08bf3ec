"""`%autoreload`: imports the caller's own modules again when their files have changed."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib import reload
from types import FunctionType, ModuleType
from typing import Any

from ..snippet import interrupts, script


class Reloader:
    """Remembers the state of each file that a module came from, other than installed ones."""

    def __init__(self) -> None:
        self.is_on = False
        self._stamps: dict[str, tuple[int, int]] = {}

    def note_new_modules(self) -> None:
        """Record the files of the modules that were imported since the last look."""
        for name, (_, stamp) in _own_modules().items():
            self._stamps.setdefault(name, stamp)

    @interrupts.interruptible
    def reload_changed(self) -> None:
        """Reload each module whose file has changed. A failure is printed, and fails no call."""
        for name, (module, stamp) in _own_modules().items():
            if self._stamps.setdefault(name, stamp) != stamp:
                self._stamps[name] = stamp
                try:
                    _reload(module)
                except Exception as error:
                    print(f"[autoreload of {name} failed: {error!r}]", file=sys.stderr)


def _own_modules() -> dict[str, tuple[ModuleType, tuple[int, int]]]:
    """Return the modules that are not installed, each with its file's time and size."""
    installed = (sys.prefix, sys.base_prefix, f"{script.home_directory()}/.")
    found = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if path and not path.startswith(installed) and not name.startswith("__"):
            with suppress(OSError):
                status = os.stat(path)
                found[name] = module, (status.st_mtime_ns, status.st_size)
    return found


def _reload(module: ModuleType) -> None:
    """Run a module again, and bring up to date the functions and classes that others hold."""
    before = dict(vars(module))
    with suppress(OSError, AttributeError, TypeError):  # it goes by whole seconds
        os.unlink(module.__spec__.cached)  # pyright: ignore[reportOptionalMemberAccess, reportArgumentType]
    reload(module)
    for name, old in before.items():
        new = vars(module).get(name)
        is_redefined = new is not old and getattr(old, "__module__", None) == module.__name__
        if is_redefined and _update(old, new):
            setattr(module, name, old)  # so that the next reload finds it too


def _update(old: Any, new: Any) -> bool:
    """Make a function or class do what `new` does. Returns whether it can stand in for that."""
    with suppress(AttributeError, TypeError, ValueError):
        if type(old) is type(new) is FunctionType and not (old.__closure__ or new.__closure__):
            for name in ("__code__", "__defaults__", "__kwdefaults__", "__doc__"):
                setattr(old, name, getattr(new, name))
            return True
        if type(old) is type(new) is type:
            for name, member in vars(new).items():
                if name not in ("__dict__", "__weakref__"):
                    _point_super_at(old, member)
                    setattr(old, name, member)
            return True
    namespace = vars(sys.modules["__main__"])
    namespace.update({name: new for name, value in namespace.items() if value is old})
    return False


def _point_super_at(kind: type, method: Any) -> None:
    """Make `super()` in a method stand for `kind`, to which the method is moving."""
    if type(method) is FunctionType and "__class__" in (free := method.__code__.co_freevars):
        assert method.__closure__
        method.__closure__[free.index("__class__")].cell_contents = kind
