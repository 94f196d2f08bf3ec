"""Runs a request's program, in a fresh child or in a workspace, after compiling it if need be."""

import os
from collections.abc import Awaitable, Callable

from ...sandboxes.protocol import Channel, Job, SandboxResult
from ...sandboxes.workspaces import Resident
from ..rungs.protocol import Rung
from ..schema.refusals import Refusal
from ..schema.replies import CompileReply, ExecuteReply
from . import steps
from .compilations import Compilation, Compilations, Compiling


class ProgramRun:
    """One request's program."""

    def __init__(self, program: steps.Program) -> None:
        self._program = program
        self._language = program.language
        self._compilation: Compilation | None = None
        self._compile_reply: CompileReply | None = None

    async def compile_for(
        self,
        rung: Rung,
        job: Job,
        run: Channel,
        compilations: Compilations,
        take_turn: Callable[[], Awaitable[None]],
    ) -> bool:
        """Compile the program for `in_a_child` if need be, and return whether a compiler ran."""
        self._refuse_files_in_the_way(job)
        if not self._language.compile:
            return False
        found, was_cached = await compilations.get(self._program, rung, job, run, take_turn)
        self._compilation = found
        self._compile_reply = steps.compile_reply(found.result, was_cached)
        return not was_cached

    async def in_a_child(self, rung: Rung, job: Job, run: Channel) -> SandboxResult:
        """Run the program in a fresh child, or return its compiler's failure."""
        compilation = self._compilation
        if compilation and not compilation.is_ok:
            return _failed(compilation.result, job, run)
        built = compilation.built if compilation else {}
        step = steps.in_a_run(job, self._language, self._language.run, built)
        result = await rung.execute(step, run)
        for path in {self._language.source_file, *built}.difference(job.fetch):
            result.files.pop(path, None)  # as with main.py, no glob returns them
        return steps.as_program_result(result)

    async def in_a_workspace(self, resident: Resident, job: Job, run: Channel) -> SandboxResult:
        """Compile and run the program in a workspace. It may include files that have changed."""
        id = os.urandom(4).hex()
        if self._language.compile:
            compiling = self._program.compiling(job)
            step = steps.in_a_workspace(compiling, self._language, id, is_compiling=True)
            result = steps.as_program_result(await resident.execute(step, Compiling(run)))
            self._compile_reply = steps.compile_reply(result, was_cached=False)
            if result.status != "ok":
                return _failed(result, job, run)
        step = steps.in_a_workspace(job, self._language, id, is_compiling=False)
        return steps.as_program_result(await resident.execute(step, run))

    def add_to(self, reply: ExecuteReply) -> None:
        """Add the field `compile` to the request's reply, if a compiler ran."""
        if self._compile_reply:
            reply["compile"] = self._compile_reply

    def _refuse_files_in_the_way(self, job: Job) -> None:
        language = self._language
        taken = (language.source_file, steps.BUILD) if language.compile else (language.source_file,)
        for path in job.files:
            if (name := path.partition("/")[0]) in taken:
                detail = f"files: {name} is where a program in {language.name} goes."
                raise Refusal("invalid_request", detail, "Send it as `code`, or rename the file.")


def _failed(compiler: SandboxResult, job: Job, run: Channel) -> SandboxResult:
    """Return the result of a request that did not compile, and stream the compiler's output."""
    for stream, data in (("stdout", compiler.stdout), ("stderr", compiler.stderr)):
        if job.stream and data:
            run.output(stream, bytes(data))
    return steps.compile_error(compiler)
