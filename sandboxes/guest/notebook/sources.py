"""Source files for setup code and a workspace's calls, which `inspect`, numba and pytest read."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

from ..preloading.handover import Preloads
from ..snippet import script

_MOST_RECENT = 50
_LONGEST_RECENT = 20_000
_CALL = re.compile(r"call_(\d+)\.py")
_defines_code = re.compile(r"\b(def|class|lambda)\b").search
# A generator expression can appear in the traceback of a later call, but no tool wants its file.
_may_run_later = re.compile(r"\b(def|class|lambda|for)\b").search


def _folder() -> str:
    return f"{script.home_directory()}/.sources"


class SourceFiles:
    """The code that has run in this `__main__`, other than main.py.

    `linecache` has the text of each. Code that defines something is also a file in the home
    directory, so that the work directory holds only what the caller has put there.
    """

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}  # oldest first
        self.call_count = 0
        self._recent: deque[str] = deque()  # calls that define nothing, and are soon forgotten

    def _continue_saved_calls(self) -> None:
        """Go on from the calls that an earlier interpreter made on these files, if any did."""
        with suppress(OSError):
            found = filter(None, map(_CALL.fullmatch, os.listdir(_folder())))
            for number in sorted(int(each[1]) for each in found):
                self.paths[f"{_folder()}/call_{number}.py"] = None
                self.call_count = number
            if self.call_count:  # which is left over if that call ended its interpreter
                os.unlink(f"{script.work_directory()}/_call_{self.call_count}.py")

    def add_call(self, text: str) -> str:
        """Record the code of the next call, and return its path."""
        if not self.call_count:
            self._continue_saved_calls()
        self.call_count += 1
        path = self.add(f"call_{self.call_count}", text)
        if not _may_run_later(text):
            self._recent.append(path)
        return path

    def add(self, name: str, text: str) -> str:
        """Record code under a module's name, and return its path."""
        while self._recent and (
            len(self._recent) > _MOST_RECENT or len(self.text(self._recent[-1])) > _LONGEST_RECENT
        ):
            is_full = len(self._recent) > _MOST_RECENT
            forgotten = self._recent.popleft() if is_full else self._recent.pop()
            del self.paths[forgotten]
            linecache.cache.pop(forgotten, None)
        path = f"{_folder()}/{name}.py"
        self.add_unsaved(path, text)
        if _defines_code(text) or "__file__" in text:
            with suppress(OSError):  # on a full disk, the code must still run and free some
                os.makedirs(_folder(), exist_ok=True)
                _write(path, text, "w")
        return path

    def add_unsaved(self, path: str, text: str) -> None:
        """Record code that is compiled under this name, and has no file."""
        self.paths[path] = None
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
        linecache.cache[path] = (len(text), None, lines, path)

    def text(self, path: str) -> str:
        """Return the code at one of `paths`."""
        return "".join(linecache.getlines(path))

    def patch_inspect(self, preloads: Preloads, inspect: Any) -> None:
        """Have `inspect` find a class of `__main__`, which it would look for in `__file__`."""
        original = inspect.getfile

        def getfile(object: Any) -> str:
            if object is sys.modules.get("__main__") and not script.is_running_main:
                return next(reversed(self.paths))
            is_ours = isinstance(object, type) and object.__module__ == "__main__"
            return (is_ours and self._file_of_class(object)) or original(object)

        preloads.set_own_attribute(vars(inspect), "getfile", getfile)

    def _file_of_class(self, kind: type) -> str | None:
        """Return the file of a class's methods, or else the newest with a class of that name."""
        for method in (each for each in vars(kind).values() if type(each) is FunctionType):
            path = method.__code__.co_filename
            if method.__qualname__.startswith(kind.__qualname__) and path in self.paths:
                return path
        defines_it = re.compile(rf"^\s*class\s+{re.escape(kind.__name__)}\b", re.MULTILINE).search
        return next((at for at in reversed(self.newest_last()) if defines_it(self.text(at))), None)

    def newest_last(self) -> list[str]:
        """Return `paths`, followed by main.py if this process is a one-shot run."""
        return [*self.paths, *([script.main_path()] if script.is_running_main else [])]


@contextmanager
def as_main_file(path: str, text: str) -> Iterator[None]:
    """Point `__file__` into the work directory, where code expects to find its neighbours.

    That file exists only during the block, and only if the code mentions `__file__`.
    """
    shown = f"{script.work_directory()}/_{os.path.basename(path)}"
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = shown
    pid = None
    if "__file__" in text:
        with suppress(OSError):
            _write(shown, text, "x")
            pid = os.getpid()
    try:
        yield
    finally:
        namespace["__file__"] = script.main_path()
        if pid and pid == os.getpid():
            with suppress(OSError):
                os.unlink(shown)


def _write(path: str, text: str, mode: str) -> None:
    with open(path, f"{mode}b") as file:
        file.write(text.encode(errors="surrogateescape"))
