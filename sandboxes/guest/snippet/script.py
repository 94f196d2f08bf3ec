"""Makes this process look as it would if `python main.py` had just been started in a cell."""

from __future__ import annotations

import builtins
import os
import sys
import tempfile
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ..system.frames import MAIN

# What an interpreter has before it runs anything. A file of the same name cannot shadow these.
AT_START_UP: set[str] = set()
_CACHED = {"__cached__": None} if sys.version_info < (3, 15) else {}
_work = ""


def work() -> str:
    return _work


def path() -> str:
    return f"{_work}/{MAIN}"


def move_to(home: str, own_tmp: bool) -> None:
    """In namespaces every cell has the same paths, so a child has next to nothing to do."""
    work = f"{home}/work"
    os.chdir(work)
    if work != _work:
        os.environ.update(HOME=f"{home}/home", TMPDIR="/tmp" if own_tmp else f"{home}/tmp")
        take_name(work)


def take_name(work: str) -> None:
    global _work
    previous, _work = _work, work
    sys.path[:] = [work if entry == previous else entry for entry in sys.path]
    sys.argv[:] = [MAIN]
    sys.orig_argv[:] = [sys.executable, MAIN]
    _name_main()
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = work


def new_main() -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main)["__builtins__"] = builtins
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    _name_main()


def _name_main() -> None:
    loader = SourceFileLoader("__main__", path())
    vars(sys.modules["__main__"]).update(__loader__=loader, __file__=path(), **_CACHED)


def forget_scratch() -> None:
    """In a parent: drop what it remembers of its own directories, since children have others."""
    own = (os.path.dirname(_work), os.environ.get("TMPDIR", _work))
    for key in list(sys.path_importer_cache):
        if not key.startswith("/") or key.startswith(own):
            del sys.path_importer_cache[key]
    tempfile.tempdir = None


def set_environment(env: dict[str, str]) -> None:
    for name, value in env.items():
        os.environ[name] = value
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
