"""Turns a job in another language into jobs whose Python starts that language's commands."""

from dataclasses import replace
from typing import NamedTuple

from ...kg import Language, Principal
from ...sandboxes.protocol import MIB, Job, Limits, SandboxResult
from ..schema.replies import CompileReply

BUILD = ".build"  # in a run's work directory, for what the compiler makes
# A limit that suits a program is often too small for its compiler.
_COMPILER_BYTES = 1024 * MIB
_GIVEN_MAIN = ".main.py.given"  # a request's own main.py, until ours has started
_VARIABLES = "SOURCE=$1 BUILD=$2 MEMORY_MB=$3 PYTHON=$4; shift 4; "

# A run's process becomes the command, so its signals and exit code are the program's own.
_IN_A_RUN = """
import os, sys, _signal
os.unlink("main.py")
if {given_main!r}:
    os.rename({given_main!r}, "main.py")
if {has_build!r}:
    os.makedirs({build!r}, exist_ok=True)
for path in {built!r}:
    os.chmod(path, 0o755)
for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(number, _signal.SIG_DFL)
words = ["sh", "-c", {script!r}, "sh", {source!r}, {build!r}, {memory!r}, sys.executable]
os.execv("/bin/sh", words + sys.argv[1:])
"""
# A workspace's interpreter has to stay, so the command is its child. The workspace's files are
# left as they are.
_IN_A_WORKSPACE = """
import os, shutil, sys
import _signal as signal  # which no file of the workspace can shadow
folder = os.path.join(os.environ.get("TMPDIR", "/tmp"), {folder!r})
source = os.path.join("" if {is_beside_files!r} else folder, {source!r})
status = pid = None
try:
    if {is_first!r}:
        os.makedirs(folder + "/build")
        with open(source, "xb") as file:
            file.write(code)
    words = ["sh", "-c", {script!r}, "sh", source, folder + "/build", {memory!r}, sys.executable]
    default = (signal.SIGPIPE, signal.SIGXFSZ)
    pid = os.posix_spawn("/bin/sh", words, os.environ, setpgroup=0, setsigdef=default)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
except KeyboardInterrupt:  # a limit or a cancel
    status = -signal.SIGKILL
    if pid:
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
finally:
    if status != 0 or {is_last!r}:
        if os.path.isfile(source):
            os.unlink(source)
        shutil.rmtree(folder, ignore_errors=True)
if status:
    raise SystemExit(status if status > 0 else 128 - status)
"""


class Program(NamedTuple):
    """The language of a request's code, and the terms on which it is compiled."""

    language: Language
    principal: Principal
    compile_timeout_s: float

    def compiling(self, job: Job) -> Job:
        """Return the job with a compiler's limits, and with no input, stream or files to fetch."""
        return replace(
            job, limits=self._limits(job.limits), stdin=b"", args=(), stream=False, fetch=()
        )

    def _limits(self, limits: Limits) -> Limits:
        principal = self.principal
        memory_bytes = limits.memory_bytes
        if principal.max_total_memory_mb is None:  # to which only the run's limit is charged
            most = principal.max_memory_mb * MIB if principal.max_memory_mb else _COMPILER_BYTES
            memory_bytes = max(memory_bytes, min(_COMPILER_BYTES, most))
        timeout_s = min(self.compile_timeout_s, principal.max_timeout_s or self.compile_timeout_s)
        return replace(limits, timeout_s=timeout_s, cpu_s=None, memory_bytes=memory_bytes)


def in_a_run(job: Job, language: Language, command: str, built: dict[str, bytes]) -> Job:
    """Return the job that runs one command in a fresh child, beside the source and `built`."""
    code = _IN_A_RUN.format(
        script=_VARIABLES + command,
        source=language.source_file,
        build=BUILD,
        has_build=bool(language.compile),
        built=list(built),
        given_main=_GIVEN_MAIN if "main.py" in job.files else "",
        memory=str(job.limits.memory_bytes // MIB),
    )
    files = {**job.files, language.source_file: job.code, **built}
    if "main.py" in files:
        files[_GIVEN_MAIN] = files.pop("main.py")
    return replace(job, code=code.encode(), files=files)


def in_a_workspace(job: Job, language: Language, id: str, is_compiling: bool) -> Job:
    """Return the call that compiles or runs a program. Both steps of a request have one `id`."""
    is_first = is_compiling or not language.compile
    source = language.source_file
    if language.is_beside_files:
        stem, dot, suffix = source.partition(".")
        source = f"{stem}_{id}{dot}{suffix}"
    code = _IN_A_WORKSPACE.format(
        script=_VARIABLES + (language.compile if is_compiling else language.run),
        folder=f"program-{id}",
        source=source,
        is_beside_files=language.is_beside_files,
        is_first=is_first,
        is_last=not is_compiling,
        memory=str(job.limits.memory_bytes // MIB),
    )
    # With globals of its own, so that the workspace's variables are left alone.
    names = {"code": job.code if is_first else b""}
    call = f"__import__('builtins').exec({code!r}, {names!r})"
    return replace(job, code=call.encode(), files=job.files if is_first else {})


def as_program_result(result: SandboxResult) -> SandboxResult:
    """Return a step's result without what describes the Python that started the command."""
    if result.error and result.error["type"] == "SystemExit":
        result.error = None
    result.completed = result.status == "ok"
    return result


def compile_reply(result: SandboxResult, was_cached: bool) -> CompileReply:
    """Return the `compile` field of a reply, for a compiler's result."""
    return {
        "status": result.status,
        "exit_code": result.exit_code,
        "stdout": result.stdout.decode(errors="replace"),
        "stderr": result.stderr.decode(errors="replace"),
        "run_ms": round(result.run_ms, 3),
        "cached": was_cached,
    }


def compile_error(result: SandboxResult) -> SandboxResult:
    """Return the result of a request whose compiler has failed with `result`."""
    if result.status == "fault":
        return result
    message = f"the compiler exited with code {result.exit_code}"
    if result.error:
        cause = result.error["message"].replace("(timeout_s)", "(compile_timeout_s)")
        message = f"it could not be compiled: {cause}"
    error = {"type": "CompileError", "message": message, "traceback": ""}
    return replace(result, error=error, files={}, files_omitted={})
