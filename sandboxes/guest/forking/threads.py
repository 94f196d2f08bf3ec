"""Lists this process's other threads, each with the native library that started it."""

from __future__ import annotations

import os
from bisect import bisect
from contextlib import suppress
from typing import NamedTuple

from ..system import procfs
from . import mappings
from .mappings import Mapping

# These start threads only on another library's behalf.
_RUNTIMES = ("libc.", "libc-", "libpthread", "libstdc++", "libc++", "libgcc_s", "ld-")
_FUTEX_CALLS = {"x86_64": b"202", "aarch64": b"98"}
_DEEPEST_STACK_BYTES = 1 << 20
_WORD_BYTES = 8


class OtherThread(NamedTuple):
    """A thread other than the main one."""

    id: int
    name: str  # as the kernel has it
    library: str  # the name of the file whose code it was started in, or "" if that is not known
    is_running: bool
    is_idle: bool  # it waits on a lock or a condition, as a pool's worker does for work


def others() -> list[OtherThread]:
    """Return every thread but the main one."""
    ids = [int(name) for name in procfs.names_in("/proc/self/task") if int(name) != os.getpid()]
    mapped = mappings.of_this_process() if ids else []
    return [_describe(id, mapped) for id in ids]


def _describe(id: int, mapped: list[Mapping]) -> OtherThread:
    name = procfs.read(f"/proc/self/task/{id}/comm").decode(errors="replace").strip()
    # The number and arguments of the call that it waits in, then its stack pointer and address.
    call = procfs.read(f"/proc/self/task/{id}/syscall").split()
    if len(call) < 3:
        return OtherThread(id, name, "", is_running=call == [b"running"], is_idle=False)
    library = _outermost_library(_stack(int(call[-2], 16), mapped), mapped)
    is_idle = call[0] == _FUTEX_CALLS.get(os.uname().machine)
    return OtherThread(id, name, library, is_running=False, is_idle=is_idle)


def _stack(pointer: int, mapped: list[Mapping]) -> list[int]:
    """Return the words on a thread's stack, innermost first, or none if it cannot be read."""
    start = pointer - pointer % _WORD_BYTES
    end = next((each.end for each in mapped if each.start <= start < each.end), start)
    words: list[int] = []
    # Through the kernel, since the thread may end meanwhile and take its stack with it.
    with suppress(OSError), open("/proc/self/mem", "rb", 0) as memory:
        data = os.pread(memory.fileno(), min(end - start, _DEEPEST_STACK_BYTES), start)
        words = memoryview(data).cast("Q").tolist()
    # The mapping may go on into other memory. On x86-64 the stack ends at the thread's control
    # block, whose first and third words hold its own address.
    for index in range(len(words) - 2):
        if words[index] == words[index + 2] == start + index * _WORD_BYTES:
            return words[:index]
    return words


def _outermost_library(stack: list[int], mapped: list[Mapping]) -> str:
    """Return the name of the file that the outermost return address on a stack points into."""
    code = [each for each in mapped if "x" in each.permissions]
    starts = [each.start for each in code]
    for word in reversed(stack):
        nearest = code[bisect(starts, word) - 1]
        name = os.path.basename(nearest.path)
        if nearest.start <= word < nearest.end and not name.startswith(_RUNTIMES):
            return name
    return ""
