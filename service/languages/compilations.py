"""Compiles a program in a child of its own, once for all the runs that one principal gives it."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import TLRUCache

from ...kg import Language
from ...sandboxes.protocol import MIB, Channel, Job, Limits, SandboxResult
from ..rungs.protocol import Rung
from .steps import BUILD, Program, as_program_result, in_a_run

_MOST_BYTES = 256 * MIB
# How long a compilation is cached. It is short, so that a new compiler is noticed, and a failure
# that the host caused does not last.
_KEPT_S = 600
_FAILURE_KEPT_S = 30


class Compilation(NamedTuple):
    """How a compiler ended under `limits`, and the files that it made, by path."""

    result: SandboxResult
    built: dict[str, bytes]
    limits: Limits

    @property
    def is_ok(self) -> bool:
        return self.result.status == "ok"

    def size(self) -> int:
        """Return about how many bytes it holds."""
        output = len(self.result.stdout) + len(self.result.stderr)
        return 4096 + output + sum(map(len, self.built.values()))


class Compiling(Channel):
    """A compiler's channel. The request has not started, but its core may be lent meanwhile."""

    def __init__(self, run: Channel) -> None:
        self._run = run

    def sleeping(self, asleep: bool) -> None:
        self._run.sleeping(asleep)


class Compilations:
    """The recent compilations, in memory. No principal is given another's."""

    def __init__(self) -> None:
        self._done = TLRUCache[bytes, Compilation](_MOST_BYTES, _expiry, getsizeof=Compilation.size)
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def get(
        self,
        program: Program,
        rung: Rung,
        job: Job,
        run: Channel,
        take_turn: Callable[[], Awaitable[None]],
    ) -> tuple[Compilation, bool]:
        """Return the job's compilation, and whether an earlier request made it.

        One request takes its turn and compiles. The others with that program wait without a turn.
        """
        job = program.compiling(job)
        if job.files:  # which can be large
            key = await asyncio.to_thread(_key, program, rung, job)
        else:
            key = _key(program, rung, job)
        async with self._locks.setdefault(key, asyncio.Lock()):
            found = self._done.get(key)
            if found and (found.is_ok or found.limits == job.limits):
                return found, True
            await take_turn()
            made = await compile_on(rung, program.language, job, Compiling(run))
            if made.result.status != "fault" and made.size() <= _MOST_BYTES:
                self._done[key] = made
            return made, False


async def compile_on(rung: Rung, language: Language, job: Job, channel: Channel) -> Compilation:
    """Run a language's compiler on the job's code, in a fresh child.

    It gets no network, since its result is shared, and it may be tried again on another rung.
    """
    step = in_a_run(job, language, language.compile, {})
    step = replace(step, fetch=(f"{BUILD}/**",), network=None)
    result = as_program_result(await rung.execute(step, channel))
    built = {path: bytes(content) for path, content in result.files.items()}
    if result.status == "ok" and result.files_omitted:
        path, why = next(iter(result.files_omitted.items()))
        result.status = "error"
        result.error = {"type": "CompileError", "message": f"of {path}, {why}", "traceback": ""}
    return Compilation(replace(result, files={}), built, job.limits)


def _expiry(_: bytes, compilation: Compilation, now: float) -> float:
    return now + (_KEPT_S if compilation.is_ok else _FAILURE_KEPT_S)


def _key(program: Program, rung: Rung, job: Job) -> bytes:
    """Return a hash of who asks, and of all that the compiler could read."""
    sizes = [(path, len(content)) for path, content in job.files.items()]
    who = program.principal.key
    terms = (who, program.language, rung.name, job.snapshot.id, sorted(job.env.items()), sizes)
    digest = hashlib.sha256(ascii(terms).encode() + b"\0")
    for content in (*job.files.values(), job.code):
        digest.update(content)
    return digest.digest()
