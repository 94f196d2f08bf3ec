"""Does what an interpreter does on its way out, for the objects that this run made.

A real shutdown would take apart every preloaded module, which costs more than most snippets do.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from gc import collect, get_objects
from io import RawIOBase
from sys import getrefcount, modules
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from ...jail.kernel import libc
from .. import cpython
from ..cpython import FileBase, run_exit_handlers
from . import native_handles
from .compiling import CompiledScript
from .finalisers import (
    FrozenObjects,
    acting_when_freed,
    can_skip_finaliser,
    has_finaliser,
    is_open_for_writing,
)
from .frameless import Steps, call
from .output_streams import standard_streams
from .statements import CodeRun

# The exit code that Python gives when it cannot write what is left of its output.
FLUSH_FAILED = 120

_SYS = sys.__dict__
_BLOCKED: Any = None  # in `sys.modules`, where it makes an import fail
# The classes of what is left after most runs, none of which does anything when it is freed.
_INERT_KINDS = frozenset(
    (dict, list, tuple, set, CellType, FunctionType, MethodType, partial, CodeRun, CompiledScript)
)
_flush_c_streams = libc.fflush


def join_threads_and_run_handlers() -> Steps[None]:
    """Wait for the non-daemon threads, and then run the `atexit` handlers."""
    if "threading" in modules and (join_threads := cpython.thread_joiner()):
        yield from call(join_threads)
    yield from call(run_exit_handlers)


def flush_standard_streams(reports_failure: bool = True) -> bool:
    """Flush stdout and stderr, and return whether both succeeded."""
    standard_streams.stop_buffering()
    flushed = True
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name, None)
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception as error:
            flushed = False
            if name == "stdout" and reports_failure:
                with suppress(Exception):
                    sys.stderr.write(f"Exception ignored in: {stream!r}\n")
                    sys.stderr.write(f"{type(error).__name__}: {error}\n")
    return flushed


def flush_files(objects: list[Any]) -> list[Any]:
    """Flush those of `objects` that are files open for writing, and return them."""
    kinds = {kind for kind in set(map(type, objects)) if FileBase in kind.__mro__}
    files = [each for each in objects if type(each) in kinds and is_open_for_writing(each)]
    for file in files:
        with suppress(Exception):
            file.flush()
    return files


def release_objects(inherited_files: list[Any], has_threads: bool, frozen: FrozenObjects) -> None:
    """Drop `__main__`, then run the finalisers of whatever something else still holds."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        _SYS.pop(name, None)
    _SYS["stdin"] = _SYS.get("__stdin__")
    _SYS["stdout"] = _SYS.get("__stdout__")
    _SYS["stderr"] = _SYS.get("__stderr__")
    main_globals = {}
    if frozen.has_main:
        if not has_threads:
            frozen.spare_data()
        main_globals = frozen.main_globals()
    modules.pop("__mp_main__", None)
    modules.pop("__main__", None)
    if getrefcount(main_globals) == cpython.SOLE_REFERENCE:
        main_globals = {}
    # By now Python can import nothing, so the traceback of a failed finaliser has no source lines.
    io, traceback = modules.get("io"), modules.get("traceback")
    modules["io"] = modules["traceback"] = _BLOCKED
    collect()
    if frozen.spared and acting_when_freed(get_objects()):  # which the run may have put in there
        frozen.spared.clear()
        collect()
    # Python leaves alone what a daemon thread can still reach, and here those are still running.
    if not has_threads:
        objects = frozen.with_finalisers() + get_objects() if frozen.has_main else get_objects()
        if main_globals or _has_active_object(objects):
            _finalise_survivors(objects, main_globals)
    modules["io"], modules["traceback"] = io or _BLOCKED, traceback or _BLOCKED
    if inherited_files:
        flush_files(inherited_files)
    flush_standard_streams(reports_failure=False)  # the program may have detached the first ones
    _flush_c_streams(None)


def _has_active_object(objects: list[Any]) -> bool:
    """Return False if it is plain at a glance that freeing these objects would do nothing."""
    for each in objects:
        kind = type(each)
        if kind not in _INERT_KINDS and not (kind is GeneratorType and each.gi_running):
            return True
    return False


def _finalise_survivors(objects: list[Any], main_globals: dict[str, Any]) -> None:
    """Do for `objects` what freeing them would do: run their finalisers, and close databases."""
    all_kinds = set(map(type, objects))
    databases = native_handles.sqlite_objects(objects, all_kinds)
    kinds = {kind for kind in all_kinds if has_finaliser(kind)} - set(map(type, databases))
    survivors = [each for each in objects if type(each) in kinds and not can_skip_finaliser(each)]
    flush_files(survivors)
    # Files go last, since other finalisers write to them, and the raw ones beneath last of all.
    survivors.sort(key=lambda each: (isinstance(each, RawIOBase), isinstance(each, FileBase)))
    for each in survivors:
        cpython.call_finaliser(each)
    namespaces = [main_globals]
    if ModuleType in all_kinds:  # those that this run imported
        namespaces += [vars(each) for each in objects if type(each) is ModuleType]
    native_handles.close_sqlite(databases)
    objects.clear()
    databases.clear()
    if sum(map(native_handles.drop_from, namespaces)):
        collect()
