"""Decides whether the exception that ended a run is one that native CPython might not raise."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from opcode import opmap
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from .library import FOLDER

if TYPE_CHECKING:
    from ...guest.system.messages.answers import WasmDoubt

_MOST_CAUSES = 50
# These have fewer names under WASI.
_PARTIAL = {
    *("os", "posix", "time", "signal", "socket", "select", "selectors", "hashlib", "errno"),
    *("threading", "_thread", "asyncio", "faulthandler", "locale", "shutil"),
}
_SOCKETS = tuple(f"{FOLDER}/{name}" for name in ("socket", "selectors", "asyncio/"))
_SYSTEM = ("/bin/", "/dev/", "/etc/", "/proc/", "/sys/", "/usr/", f"{FOLDER}/")
_NARROW = ("C long", "C ssize_t", "C size_t", "C unsigned long", "index-sized", "too long", "'l'")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is from an allocation that failed, and not `raise MemoryError`."""
    last = _innermost(error) if type(error) is MemoryError else None
    return bool(last and last.tb_frame.f_code.co_code[last.tb_lasti] != opmap["RAISE_VARARGS"])


def doubt(error: BaseException, unseen: list[str]) -> WasmDoubt:
    """Return why wasm may have caused `error`, or {} if native CPython would raise it too.

    `unseen` are the paths that a native guest is shown, and this one is not.
    """
    for each in _causes(error):
        if isinstance(each, ModuleNotFoundError) and isinstance(each.name, str):
            return {"missing": each.name}
        if reason := _reason(each, unseen):
            return {"unfit": reason}
    return {}


def _reason(error: BaseException, unseen: list[str]) -> str | None:
    """Return the lack of wasm that would explain this one exception, or None."""
    last = _innermost(error)
    place = last.tb_frame.f_code.co_filename if last else ""
    text = " ".join(each for each in error.args if type(each) is str)
    match error:
        case RecursionError() if "Stack overflow" in text:
            return "its stack for recursion through C is smaller"
        case OverflowError() if any(words in text for words in _NARROW):
            return "its C integers have 32 bits"
        case NotImplementedError() if place.startswith(_SOCKETS) or "unavailable" in text:
            return "it lacks a feature of the operating system"
        case RuntimeError() if "start new thread" in text:
            return "it has no threads"
        case AttributeError(obj=ModuleType() as module) if module.__name__ in _PARTIAL:
            return f"it has no {module.__name__}.{error.name}"
        case ImportError() if error.name in _PARTIAL:
            return f"it has only part of {error.name}"
        case OSError() if error.errno in (errno.ENOTSUP, errno.ENOSYS):
            return "it lacks a feature of the operating system"
        case OSError() if error.errno and place.startswith(_SOCKETS):
            return "it has no sockets"
        case OSError(filename=str(path)) if path.startswith(_SYSTEM) or path in unseen:
            return f"it has no {path}"
        case KeyError() if place.startswith(f"{FOLDER}/zoneinfo/"):
            return "it has no time zone data"
        case ValueError() if text.startswith("unsupported hash type"):
            return "it has no OpenSSL"
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, its causes and the members of its groups, up to a limit."""
    found = [error]
    for each in found:
        yield each
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        if len(found) < _MOST_CAUSES:
            found += [e for e in (each.__cause__ or each.__context__, *inner) if e is not None]


def _innermost(error: BaseException) -> TracebackType | None:
    """Return the traceback entry at which an exception was raised."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return step
