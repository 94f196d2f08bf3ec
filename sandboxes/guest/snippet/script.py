"""Makes this process look as it would if `python main.py` had just been started in a cell."""

from __future__ import annotations

import builtins
import os
import sys
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

from .. import cpython
from ..system.frames import MAIN

# What an interpreter has before it runs anything. A file of the same name cannot shadow these.
AT_START_UP: set[str] = set()
_CACHED = {"__cached__": None} if sys.version_info < (3, 15) else {}
_work = ""
is_running_main = False  # and not setup code or a workspace's calls


def work_directory() -> str:
    """Return the path of the directory in which the snippet starts."""
    return _work


def home_directory() -> str:
    """Return the path of the cell's home directory, whatever the code has made of HOME."""
    return f"{os.path.dirname(_work)}/home"


def main_path() -> str:
    """Return the path of the snippet's main.py."""
    return f"{_work}/{MAIN}"


def move_to(home: str, own_tmp: bool) -> None:
    """Change to a cell's work directory, and point HOME and TMPDIR into the cell."""
    work = f"{home}/work"
    os.chdir(work)
    if work != _work:
        os.environ.update(HOME=f"{home}/home", TMPDIR="/tmp" if own_tmp else f"{home}/tmp")
        set_work_directory(work)


def set_work_directory(work: str) -> None:
    """Make `sys.path`, `sys.argv` and `__main__` those of a main.py in `work`."""
    global _work
    sys.path[:] = [work if entry == _work else entry for entry in sys.path]
    _work = work
    sys.argv[:] = [MAIN]
    sys.orig_argv[:] = [sys.executable, MAIN]
    _set_main_file()
    cpython.set_multiprocessing_directory(work)


def new_main() -> None:
    """Replace `__main__` with an empty module, as a script finds it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    vars(main)["__builtins__"] = builtins
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    _set_main_file()


def _set_main_file() -> None:
    """Point `__file__` and `__loader__` of `__main__` at main.py."""
    loader = SourceFileLoader("__main__", main_path())
    vars(sys.modules["__main__"]).update(__loader__=loader, __file__=main_path(), **_CACHED)


def forget_scratch() -> None:
    """Drop what a parent has cached about its own directories, since children have others."""
    own = (os.path.dirname(_work), os.environ.get("TMPDIR", _work))
    for key in list(sys.path_importer_cache):
        if not key.startswith("/") or key.startswith(own):
            del sys.path_importer_cache[key]


def set_environment(env: dict[str, str]) -> None:
    """Set environment variables, and apply TZ if it is among them."""
    for name, value in env.items():
        os.environ[name] = value
    if "TZ" in env:
        time.tzset()


def forget_modules(shadowed: list[str], all_others: bool) -> None:
    """Unload the `shadowed` modules, so that the request's own files are imported instead.

    With `all_others`, unload every module that a new interpreter would not have.
    """
    for name in list(sys.modules):
        top = name.partition(".")[0]
        if top not in AT_START_UP and (all_others or top in shadowed):
            del sys.modules[name]
