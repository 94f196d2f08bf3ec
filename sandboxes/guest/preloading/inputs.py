"""Notes what an import consults: variables, arguments, files, the clock, its pid and entropy."""

from __future__ import annotations

import builtins
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from ..snippet import script
from . import arguments, internals, masks, native
from .catalogue import Catalogue
from .effects import ClockReading, current_list
from .spies import Listener

_CLOCKS = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")
_now = time.time
_getpid = os.getpid
_access = os.access
# Each reads the clock if it is given no more than this many arguments.
_DATES = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_PATH_FUNCTIONS = ("stat", "lstat", "access", "open")
_FINDS_DISTRIBUTIONS = ("importlib.metadata", "importlib_metadata", "pkg_resources")


class EntropyWatch(Protocol):
    """Tells an import that has made random values from one that has only seeded a generator."""

    def note_entropy(self, data: bytes) -> None: ...

    def has_drawn(self, number: int) -> bool: ...


class InputRecorder:
    """Charges each look at the surroundings to the module that is on top of `stack`."""

    def __init__(self, catalogue: Catalogue, stack: list[int], entropy: EntropyWatch) -> None:
        self._catalogue = catalogue
        self._stack = stack
        self._entropy = entropy
        self._libraries = native.loaded_libraries()
        # For each module: the values that it has read, how, and whether it depends on them.
        self._readings: dict[int, list[tuple[object, Callable[[], object], bool]]] = {}
        self._began = 0.0
        self._has_own_tmp = os.environ.get("TMPDIR") == "/tmp"
        self.filters = current_list("warnings", "filters")

    @property
    def _reader(self) -> int:
        """The mask of the module that is being imported, or 0."""
        return 1 << self._stack[-1] if self._stack else 0

    def listeners(self) -> list[tuple[Any, str, Listener]]:
        """Return the functions to spy on, each with its listener."""
        return [
            *((os, name, self._on_path) for name in _PATH_FUNCTIONS),
            *((module, "open", self._on_path) for module in (builtins, io)),
            *((os, name, self._on_listing) for name in ("listdir", "scandir")),
            *((time, name, self._on_reading) for name in _CLOCKS),
            *((time, name, partial(self._on_date, count)) for name, count in _DATES.items()),
            (os, "getpid", self._on_reading),
            (os, "getcwd", self._on_getcwd),
            (os, "urandom", self._on_urandom),
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the variables and arguments that the block uses, and the warnings that it issues."""
        self._began = _now()
        # It matches no warning, but sees each that the import does not itself ignore.
        witness: Any = ("ignore", _Witness(self._on_warning), Warning, None, 0)
        self.filters.insert(0, witness)
        internals.note_new_filters()
        try:
            with (
                internals.recording_environment_reads(self._on_variable),
                arguments.reporting_uses(self._on_arguments),
            ):
                yield
        finally:
            with suppress(ValueError):
                self.filters.remove(witness)

    def note_libraries(self) -> None:
        """Charge the running module with what newly loaded C code may read."""
        for library in native.loaded_libraries() - self._libraries:
            self._libraries.add(library)
            if words := native.variable_names(library):
                self._catalogue.native_words.append((self._reader, words))
            if native.may_read_arguments(library):
                self._on_arguments()

    def charge_entropy(self) -> None:
        """Leave the running module to each child if it has made random values."""
        if self._entropy.has_drawn(self._stack[-1]):
            self._catalogue.spoiled |= self._reader

    def end(self, number: int) -> None:
        """Arrange for a module's readings of the clock and process id to be taken again."""
        catalogue = self._catalogue
        module = catalogue.modules[number]
        name = catalogue.names[number]
        readings = self._readings.pop(number, [])
        if len(self._stack) == 1:  # for those that were loaded through ctypes
            self.note_libraries()
        if type(module) is not ModuleType or not catalogue.own_tables[number]:
            return
        table = next(masks.members(catalogue.own_tables[number]))
        values = vars(module)
        readings += self._present_moments(values)
        for value, read, must_be_kept in readings:
            keys = [key for key, each in values.items() if _holds(key, each, value)]
            for key in keys:
                again = partial(_whole, read) if type(values[key]) is int else read
                catalogue.add_effect(number, ClockReading(catalogue.tables, table, key, again))
            if must_be_kept and not keys and name.partition(".")[0] not in sys.stdlib_module_names:
                catalogue.spoiled |= 1 << number  # it has computed something from the time

    def _present_moments(self, values: dict[str, Any]) -> list[Any]:
        """Return readings for the values from `datetime.now`, which cannot be spied on."""
        kind = getattr(sys.modules.get("datetime"), "datetime", None)
        found = []
        for value in [each for each in values.values() if type(each) is kind]:
            with suppress(ValueError, OverflowError, OSError):
                if self._began <= value.timestamp() <= _now():
                    found.append((value, partial(value.now, value.tzinfo), False))
        return found

    def _on_variable(self, name: bytes | None) -> None:
        if name is None:
            self._catalogue.all_variables |= self._reader
        else:
            self._catalogue.variables[name] |= self._reader

    def _on_arguments(self) -> None:
        self._catalogue.arguments |= self._reader

    def _on_warning(self) -> None:
        self._catalogue.warned |= self._reader

    def _on_path(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = self._in_cell(args[0] if args else kwargs.get("path", kwargs.get("file")))
        if path and not _is_in_every_cell(path) and kwargs.get("dir_fd") is None:
            self._catalogue.paths[path] |= self._reader
            self._catalogue.file_readers |= self._reader
        return function(*args, **kwargs)

    def _on_listing(self, function: Any, /, path: Any = None) -> Any:
        if folder := self._in_cell("." if path is None else path):
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if caller.startswith(_FINDS_DISTRIBUTIONS):
                self._catalogue.distributions |= self._reader
            else:
                self._catalogue.listings[folder] |= self._reader
                self._catalogue.file_readers |= self._reader
        return function(path)

    def _on_getcwd(self, function: Any) -> str:
        self._catalogue.directory |= self._reader
        self._catalogue.file_readers |= self._reader
        value = function()
        if self._stack:
            self._readings.setdefault(self._stack[-1], []).append((value, function, False))
        return value

    def _on_reading(self, function: Any) -> object:
        value = function()
        if self._stack:
            is_top_level = sys._getframe(2).f_code.co_name == "<module>"
            must_be_kept = is_top_level and function is not _getpid
            self._readings.setdefault(self._stack[-1], []).append((value, function, must_be_kept))
        return value

    def _on_date(self, count: int, function: Any, /, *args: Any) -> object:
        value = function(*args)
        if self._stack and len(args) <= count and sys._getframe(2).f_code.co_name == "<module>":
            reading = value, partial(function, *args), True
            self._readings.setdefault(self._stack[-1], []).append(reading)
        return value

    def _on_urandom(self, function: Any, size: int) -> bytes:
        data = function(size)
        if self._stack:
            self._entropy.note_entropy(data)
        return data

    def _in_cell(self, path: Any) -> str | None:
        """Return a path that a program could write to, in the form that `staleness` takes."""
        if not self._stack or not isinstance(path, (str, bytes, os.PathLike)):
            return None
        text = os.path.normpath(os.fsdecode(path))
        cell = os.path.dirname(script.work_directory())
        if text.startswith(f"{cell}/"):
            return "\0" + text.removeprefix(cell)
        if not text.startswith("/") or (self._has_own_tmp and text == "/tmp"):
            return text
        # What is there already has been mounted, as a package may be, and cannot change.
        is_free = self._has_own_tmp and text.startswith("/tmp/") and not _access(text, os.F_OK)
        return text if is_free else None


def _whole(read: Callable[[], Any]) -> int:
    return int(read())


def _holds(name: str, value: object, reading: object) -> bool:
    """Return whether a variable has the value of a reading, and not just an equal one."""
    if type(reading) is str:  # a path, which is copied as it is made absolute
        return type(value) is str and value == reading
    if type(reading) is float and type(value) is int:
        return value == int(reading) > 256
    is_shared = type(reading) is int and reading <= 256  # Python has one object for each of those
    return value is reading and (not is_shared or "pid" in name.lower())


def _is_in_every_cell(path: str) -> bool:
    return path in (".", "..", "/tmp", "\0/work", "\0/home", "\0/tmp", f"\0/work/{script.MAIN}")


class _Witness:
    """Stands in a filter for the pattern of a warning's text, and reports each try at a match."""

    pattern = ""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def match(self, _: str) -> None:
        self._report()
