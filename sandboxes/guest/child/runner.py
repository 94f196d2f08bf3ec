"""Runs one snippet the way `python -u main.py` would, and ends the process."""

from __future__ import annotations

import sys
from functools import partial
from os import _exit, execv, getpid, kill
from signal import SIG_DFL, SIGINT, signal
from typing import TYPE_CHECKING, NoReturn

from ..cpython import other_threads
from ..forking.inherited_state import InheritedState
from ..notebook.packages import redirect_pip
from ..preloading.handover import Preloads
from ..snippet import frameless, outcome, rich_output, script, shutdown
from ..snippet.compiling import CompiledScript, compile_script
from ..snippet.frameless import Steps
from ..snippet.shutdown import join_threads_and_run_handlers
from ..snippet.statements import DEFAULT_HOOK, CodeRun
from ..snippet.warden_client import WardenClient
from ..system.frames import MAIN, encode, from_json

if TYPE_CHECKING:
    from ..system.messages.orders import RunFrame, SnippetFields


def run(
    job: RunFrame,
    source: bytes,
    callback_fd: int | None,
    warden: WardenClient,
    inherited: InheritedState,
) -> Steps[NoReturn]:
    """Run the snippet, shut down as an interpreter does, report to the warden, and exit."""
    script.is_running_main = True
    code_run = yield from run_code(job, source, callback_fd, warden, inherited)
    yield from join_threads_and_run_handlers()
    finish(job, code_run, warden, inherited)
    try:
        if code_run.send_exit():
            while warden.channel.receive():  # "describe", if anything: the warden will end us
                yield from code_run.describe()
    finally:
        if code_run.exit_code < 0:  # an uncaught KeyboardInterrupt ends Python by its signal
            signal(SIGINT, SIG_DFL)
            kill(getpid(), SIGINT)
        _exit(code_run.exit_code)


def run_code(
    job: RunFrame,
    source: bytes,
    callback_fd: int | None,
    warden: WardenClient,
    inherited: InheritedState,
) -> Steps[CodeRun]:
    """Prepare for the snippet, compile it, and run it to its last statement."""
    preloads = inherited.preloads
    prepare(job, source, callback_fd, warden, preloads)
    if job["may_start_again"]:
        preloads.start_again = partial(_start_again, warden)
    if "may_run_pip" in job:
        redirect_pip(preloads)
    if job["args"]:
        sys.argv += job["args"]
        sys.orig_argv += job["args"]
    if job["shadowed"]:
        script.forget_modules(job["shadowed"], all_others=False)
    if job["imports"]:
        yield from import_first(job["imports"])
    code_run = CodeRun(warden)
    compiled, error = _compile(source, warden, may_await=bool(job["callbacks"]))
    if compiled and compiled.first_imports and not preloads.has_run_code:
        preloads.first_imports.give(compiled.first_imports)
    yield from code_run.execute(compiled, error, DEFAULT_HOOK)
    return code_run


def finish(
    job: RunFrame, code_run: CodeRun, warden: WardenClient, inherited: InheritedState
) -> None:
    """Flush the streams and release the snippet's objects, once its exit handlers have run."""
    if job["callbacks"]:  # so that no thread of ours is taken for one of the snippet's
        warden.end_job()
    if not shutdown.flush_standard_streams():
        code_run.exit_code = shutdown.FLUSH_FAILED
    try:  # noqa: SIM105 (`suppress` is Python code, whose pages each child would copy)
        shutdown.release_objects(inherited.file_objects, other_threads() > 0, inherited.frozen)
    except Exception:
        pass
    inherited.preloads.start_again = None


def prepare(
    job: SnippetFields,
    source: bytes,
    callback_fd: int | None,
    warden: WardenClient,
    preloads: Preloads,
) -> None:
    """Install a job's builtins, environment variables and inputs, and the hook for figures."""
    warden.begin_job(job["callbacks"], callback_fd)
    if job["env"]:
        script.set_environment(job["env"])
    if job["inputs"]:
        vars(sys.modules["__main__"]).update(from_json(job["inputs"]))
    if b"show" in source or job["may_show"]:
        rich_output.hook_show(preloads.when_loaded)


def import_first(names: list[str]) -> Steps[None]:
    """Do the imports of a snapshot that the caller has named, as if its recipe ran first."""
    for name in names:
        if name not in sys.modules:  # a failure is left for the code's own import to meet
            yield from frameless.call(__import__, name)


def _start_again(warden: WardenClient) -> None:
    """End the run, for the service to repeat in a new interpreter. Returns in a forked copy."""
    if warden.send_encoded(encode({"op": "exit", "code": 1, "stale": True})):
        _exit(1)


def _compile(
    source: bytes, warden: WardenClient, may_await: bool
) -> tuple[CompiledScript | None, BaseException | None]:
    """Return the compiled snippet or its SyntaxError. For other errors, exec `python main.py`."""
    try:
        if not source.isascii():
            _check_encoding(source)
        return compile_script(source, script.main_path(), may_await), None
    except Exception as error:
        error.with_traceback(None)
        if isinstance(error, SyntaxError) and error.lineno and b"\0" not in source:
            return None, error
        # Python words these differently for a file than for `compile`, so let it print them.
        warden.send({"op": "ended", "error": outcome.describe_error(error)})
        execv(sys.executable, [sys.executable, "-u", MAIN])


def _check_encoding(source: bytes) -> None:
    """Raise if source with no coding line is not UTF-8. `compile` overlooks that in a comment."""
    if not any(b"coding" in line for line in source.split(b"\n", 2)[:2]):
        source.decode()
