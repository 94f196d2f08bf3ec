"""Makes this process look as it would if `python main.py` had just been started in a cell."""

from __future__ import annotations

import builtins
import os
import sys
import tempfile
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

from .fetch import MAIN

# What an interpreter has before it runs anything. A file of the same name cannot shadow these.
AT_START_UP: set[str] = set()
_work = ""


def path() -> str:
    return f"{_work}/{MAIN}"


def move_to(home: str, own_tmp: bool) -> None:
    os.chdir(f"{home}/work")
    for name, value in (("HOME", f"{home}/home"), ("TMPDIR", "/tmp" if own_tmp else f"{home}/tmp")):
        if os.environ.get(name) != value:
            os.environ[name] = value
    tempfile.tempdir = None


def become_main(home: str, keep_globals: bool) -> None:
    global _work
    previous, _work = _work, f"{home}/work"
    # The finder for this directory remembers what the parent's held.
    for key in [key for key in sys.path_importer_cache if key.startswith(previous or _work)]:
        del sys.path_importer_cache[key]
    sys.path[:] = [_work if entry == previous else entry for entry in sys.path]
    sys.argv[:] = [MAIN]
    sys.orig_argv[:] = [sys.executable, MAIN]
    if not keep_globals:
        # A new module, because the old one is frozen and so could never be collected.
        main = sys.modules["__main__"] = ModuleType("__main__")
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        vars(main)["__builtins__"] = builtins
        if "__mp_main__" in sys.modules:
            sys.modules["__mp_main__"] = main
    loader = SourceFileLoader("__main__", path())
    vars(sys.modules["__main__"]).update(__loader__=loader, __file__=path(), __cached__=None)
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = _work


def set_environment(env: dict[str, str]) -> None:
    os.environ.update(env)
    if "TZ" in env:
        time.tzset()


def forget_modules(shadowed: list[str], all_others: bool) -> None:
    """Let the request's own files be imported in place of modules that are already loaded."""
    for name in list(sys.modules):
        top = name.partition(".")[0]
        if top not in AT_START_UP and (all_others or top in shadowed):
            del sys.modules[name]


def nameless_copy(data: bytes) -> int:
    """A descriptor that an exec keeps."""
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        fd = os.dup(file.fileno())
    os.set_inheritable(fd, True)
    return fd
