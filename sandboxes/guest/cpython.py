"""The guest's uses of CPython's private parts. Check this file first on a new version of Python.

Each holds on 3.10 to 3.15, unless it names other versions. `snippet.frameless` also depends on the
order in which CPython does two things, and `wasm.inside` on the one version that it is built with.
"""

from __future__ import annotations

import _signal  # pyright: ignore[reportMissingImports]
import _thread
import atexit
import ctypes
import io
import json
import opcode
import sys
import tempfile
from _json import encode_basestring_ascii, make_encoder
from collections.abc import Callable
from sys import getrefcount, modules
from typing import Any

# The C class beneath every file object. A subclass test against `IOBase` would run Python code.
FileBase = io.IOBase.__mro__[1]
# Returns the number of running threads other than the main one, however they were started.
other_threads = _thread._count
# Returns a signal's handler, as `signal.getsignal` does, but runs no Python code.
signal_handler = _signal.getsignal
# Runs the `atexit` handlers, and clears them.
run_exit_handlers = atexit._run_exitfuncs
# Runs an object's `__del__` as freeing it would: at most once, with errors printed and ignored.
call_finaliser = ctypes.pythonapi["PyObject_CallFinalizer"]
call_finaliser.argtypes = (ctypes.py_object,)
call_finaliser.restype = None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# JSON's C encoder and scanner. The Python around them uses builtins, which a snippet may replace.
json_chunks = make_encoder(
    None, json.JSONEncoder().default, encode_basestring_ascii, None, ":", ",", False, False, False
)
scan_json = vars(json.JSONDecoder(parse_constant=_refuse_constant))["scan_once"]


def _count_sole_reference() -> int:
    """Return `getrefcount` of an object that one local variable holds: 2, or 1 from 3.14."""
    value = object()
    return getrefcount(value)


SOLE_REFERENCE = _count_sole_reference()


# From 3.14, Python reads the limit on its stack once, and raises RecursionError as it nears that.
REMEMBERS_STACK_LIMIT = sys.version_info >= (3, 14)


def read_stack_limit_again() -> None:
    """Have this thread take up a limit on its stack that has been raised since Python started."""
    thread_state = ctypes.pythonapi["PyThreadState_Get"]
    thread_state.restype = ctypes.c_void_p
    ctypes.pythonapi["_Py_InitializeRecursionLimits"](ctypes.c_void_p(thread_state()))


def thread_joiner() -> Callable[[], object] | None:
    """Return the function that waits at exit for non-daemon threads, if `threading` is loaded."""
    threading: Any = modules.get("threading")
    return threading._shutdown if threading else None


def let_stop_iteration_through(generator_function: Any) -> None:
    """Patch a function's bytecode so that its `yield from` raises a StopIteration thrown into it.

    From 3.12 the instruction CLEANUP_THROW takes that exception for the end of the iterator.
    """
    if "CLEANUP_THROW" in opcode.opmap:
        code = bytearray(generator_function.__code__.co_code)
        offset = 2 * code[::2].index(opcode.opmap["CLEANUP_THROW"])
        code[offset : offset + 2] = opcode.opmap["RERAISE"], 0
        generator_function.__code__ = generator_function.__code__.replace(co_code=bytes(code))


# Before 3.12, calls between C functions count towards the recursion limit too.
C_CALLS_COUNT_AS_RECURSION = sys.version_info < (3, 12)
# A script that fails with a RecursionError whose message gives the current depth.
DEPTH_PROBE = "import sys; sys.setrecursionlimit(1)"


def discount_recursion(probe_error: BaseException | None) -> None:
    """Take the C calls beneath `DEPTH_PROBE` off the recursion depth. For 3.10 and 3.11.

    `probe_error` is what that script raised. Its message gives the depth.
    """
    depth = int(str(probe_error).partition("depth ")[2].partition(":")[0])
    for _ in range(depth - 2):  # the script's own frame, and the call that measured
        ctypes.pythonapi.Py_LeaveRecursiveCall()


def current_loop(asyncio: Any) -> Any:
    """Return the loop that has been set for this thread, or None. Asking asyncio would make one."""
    local = getattr(asyncio.events._event_loop_policy, "_local", None)
    return getattr(local, "_loop", None)


def forget_current_loop(asyncio: Any) -> None:
    """Make it as if no loop had ever been set for this thread."""
    if local := getattr(asyncio.events._event_loop_policy, "_local", None):
        vars(local).clear()


def close_loop_descriptors(loop: Any) -> bool:
    """End an asyncio loop's executor, and close its selector and wake-up pipe. Its tasks stay.

    Returns False, with the descriptors left open, if the loop watches any other descriptor.
    """
    if executor := loop._default_executor:
        loop._default_executor = None
        executor.shutdown(wait=False)
    if len(loop._selector.get_map()) != 1:
        return False
    loop._close_self_pipe()
    loop._selector.close()
    return True


def reopen_loop_descriptors(loop: Any) -> None:
    """Give a loop a new selector and wake-up pipe, after `close_loop_descriptors`."""
    loop._selector = type(loop._selector)()
    loop._make_self_pipe()


def multiprocessing_helpers() -> dict[int, Callable[[], object]]:
    """Return the running fork server and resource tracker: each process id, and how to end it."""
    found = {}
    for name, attribute in (("forkserver", "_forkserver_pid"), ("resource_tracker", "_pid")):
        helper: Any = getattr(modules.get(f"multiprocessing.{name}"), f"_{name}", None)
        if pid := getattr(helper, attribute, None):
            found[pid] = helper._stop
    return found


def sqlite_handle(connection: Any) -> int | None:
    """Return the address of a connection's `sqlite3` structure, which is its first field."""
    return ctypes.c_void_p.from_address(id(connection) + object.__basicsize__).value


def forget_temporary_names(find: Callable[[str], list[Any]]) -> None:
    """Drop what `tempfile` and `multiprocessing` know of temporary files, in every copy of them."""
    for module in (tempfile, *find("tempfile")):
        vars(module).update(_name_sequence=None, tempdir=None)
    for process in find("multiprocessing.process"):
        process.current_process()._config.pop("tempdir", None)


def set_multiprocessing_directory(path: str) -> None:
    """Set the directory that `multiprocessing` recorded on import as the one Python started in."""
    if process := modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = path
