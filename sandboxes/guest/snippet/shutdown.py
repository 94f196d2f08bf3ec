"""What an interpreter does on its way out, for the objects that this run made.

The real thing would take apart every preloaded module, which costs more than most snippets do.
"""

from __future__ import annotations

import ctypes
import sys
from atexit import _run_exitfuncs
from contextlib import suppress
from gc import collect, get_objects
from io import RawIOBase
from sys import modules
from typing import Any

from ...jail.kernel import libc
from . import frameless
from .finalisers import (
    FileBase,
    FrozenObjects,
    acting_when_freed,
    has_finaliser,
    is_idle,
    is_written,
)
from .frameless import Steps

# The exit code that Python gives when it cannot write what is left of its output.
FLUSH_FAILED = 120

finalise = ctypes.pythonapi["PyObject_CallFinalizer"]
finalise.argtypes, finalise.restype = (ctypes.py_object,), None
_SHOW_SOURCE: dict[str, Any] = dict.fromkeys(("io", "traceback"))
_flush_c_streams = libc.fflush


def join_threads_and_run_handlers() -> Steps[None]:
    threading: Any = modules.get("threading")
    if threading:
        yield from frameless.call(threading._shutdown)
    yield from frameless.call(_run_exitfuncs)


def flush_standard_streams() -> bool:
    flushed = True
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name, None)
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception as error:
            flushed = False
            if name == "stdout":
                with suppress(Exception):
                    sys.stderr.write(f"Exception ignored in: {stream!r}\n")
                    sys.stderr.write(f"{type(error).__name__}: {error}\n")
    return flushed


def flush_files(objects: list[Any]) -> list[Any]:
    """Returns those among `objects` that are files open for writing."""
    kinds = {kind for kind in set(map(type, objects)) if FileBase in kind.__mro__}
    files = [each for each in objects if type(each) in kinds and is_written(each)]
    for file in files:
        with suppress(Exception):
            file.flush()
    return files


def release_objects(inherited_files: list[Any], has_threads: bool, legacy: FrozenObjects) -> None:
    """Drop `__main__`, then run the finalisers of whatever something else still holds."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        sys.__dict__.pop(name, None)
    for name in ("stdin", "stdout", "stderr"):
        setattr(sys, name, getattr(sys, f"__{name}__", None))
    if not has_threads:
        legacy.spare_data()
    modules.pop("__mp_main__", None)
    modules.pop("__main__", None)
    # By now Python can import nothing, so the traceback of a failed finaliser has no source lines.
    hidden = {name: modules.get(name) for name in _SHOW_SOURCE}
    modules.update(_SHOW_SOURCE)
    collect()
    if legacy.spared and acting_when_freed(get_objects()):  # which the run may have put in there
        legacy.spared.clear()
        collect()
    # Python leaves alone what a daemon thread can still reach, and here those are still running.
    if not has_threads:
        _finalise_survivors(legacy.mortals() + get_objects())
    modules.update({name: module for name, module in hidden.items() if module})
    if inherited_files:
        flush_files(inherited_files)
    flush_standard_streams()
    _flush_c_streams(None)


def _finalise_survivors(objects: list[Any]) -> None:
    kinds = {kind for kind in set(map(type, objects)) if has_finaliser(kind)}
    mortal = [each for each in objects if type(each) in kinds and not is_idle(each)]
    flush_files(mortal)
    # Files go last, since other finalisers write to them, and the raw ones beneath last of all.
    mortal.sort(key=lambda each: isinstance(each, FileBase) + isinstance(each, RawIOBase))
    for each in mortal:
        finalise(each)
