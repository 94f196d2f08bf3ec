"""Starting a command's process, with pipes or a terminal for its standard streams."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import struct
from _signal import pthread_sigmask  # type: ignore
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...jail import kernel
from .place import Place

if TYPE_CHECKING:
    from ..system.messages.sessions import SpawnFrame

# Models write bash, whatever /bin/sh is.
_SHELLS = ("/bin/bash", "/bin/sh")
# As a shell has them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Spawned(NamedTuple):
    """A command's process, and the supervisor's ends of its streams."""

    pid: int
    stdin: int  # -1 if it has no input
    outputs: dict[int, str]  # each stream's name, by descriptor
    terminal: int  # -1 if it has none
    exec_errno: int | None


def spawn(
    place: Place, order: SpawnFrame, command: str | list[str], env: dict[str, str]
) -> Spawned:
    """Start a command. If its program cannot be run, it exits as under a shell, with 126 or 127."""
    if isinstance(command, str):
        shell = next(filter(os.path.exists, _SHELLS), _SHELLS[-1])
        command = [shell, "-c", command]
    terminal = stdin = -1
    if size := order["terminal"]:
        terminal, far = os.openpty()
        resize(terminal, *size)
        stdin, outputs, streams = os.dup(terminal), {terminal: "stdout"}, [far] * 3
        env = {"TERM": "xterm-256color", **env}
    else:
        if order["has_input"]:
            far_stdin, stdin = os.pipe()
        else:
            far_stdin = os.open(os.devnull, os.O_RDONLY)
        (stdout, far_stdout), (stderr, far_stderr) = os.pipe(), os.pipe()
        outputs = {stdout: "stdout", stderr: "stderr"}
        streams = [far_stdin, far_stdout, far_stderr]
    failure, far_failure = os.pipe()
    if not (pid := kernel.fork_without_handlers()):
        _become_command(place, command, env, streams, terminal >= 0, far_failure)
    for fd in {*streams, far_failure}:
        os.close(fd)
    number = os.read(failure, 16)  # which is empty once the exec has closed the pipe
    os.close(failure)
    for fd in (stdin, *outputs):
        if fd >= 0:
            os.set_blocking(fd, False)
    return Spawned(pid, stdin, outputs, terminal, int(number) if number else None)


def resize(terminal: int, rows: int, columns: int) -> None:
    """Set a terminal's size, which sends SIGWINCH to its foreground processes."""
    import termios  # only here, so that parents do not have it loaded

    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _become_command(
    place: Place,
    argv: list[str],
    env: dict[str, str],
    streams: list[int],
    has_terminal: bool,
    failure: int,
) -> NoReturn:
    """Join the cell's control group, take the streams, and replace this process by the program.

    With no terminal it leads no process group, or `setsid` in it would fork and return at once.
    """
    code = _NOT_EXECUTABLE
    try:
        for fd, stream in enumerate(streams):
            os.dup2(stream, fd)
        for group in place.groups:
            os.write(group, b"0")
        place.drop_capabilities()
        with suppress(kernel.NoJail):  # without its supervisor it would have no deadline
            kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        if has_terminal:
            import termios

            os.setsid()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        pthread_sigmask(signal.SIG_SETMASK, ())  # `signal` would make an enum of each old one
        os.execve(_program(argv[0], env), argv, env)
    except OSError as cause:
        reason = cause.strerror
        if cause.errno == errno.ENOENT:
            code, reason = _NOT_FOUND, "command not found"
        os.write(failure, b"%d" % (cause.errno or errno.EINVAL))
        os.write(2, os.fsencode(f"{argv[0][:1000]}: {reason}\n"))
    finally:
        os._exit(code)


def _program(name: str, env: dict[str, str]) -> str:
    """Return the path of the program that a shell would run for this name."""
    if "/" in name:
        return name
    paths = (f"{folder or '.'}/{name}" for folder in env.get("PATH", os.defpath).split(":"))
    for path in paths:
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
