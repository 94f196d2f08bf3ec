"""The first process of a tree. It starts the first warden and child, then serves as the broker."""

from __future__ import annotations

import ctypes
import os
import select
import signal
from contextlib import suppress
from typing import NoReturn

from ..jail import cgroups, entry, kernel, marks
from ..jail.broker import Broker
from ..jail.cell import first_cell
from ..jail.plan import Plan
from .child.main import JobLoop, resume
from .sessions import starter
from .snippet import frameless
from .snippet.output_streams import standard_streams
from .system import arenas, command, folders, procfs, sockets
from .system.sockets import Wire
from .warden import priority, sessions, spawner
from .warden.child_process import ChildProcess
from .warden.main import Warden


def main(script: bytes, role: str, fd: int) -> BaseException:
    """Start a tree or resume a run. Returns only in a child, with the exception that runs it."""
    standard_streams.install()
    return frameless.launch(resume(fd) if role == "resume" else _launch(Wire(fd), script))


def _launch(link: Wire, script: bytes) -> frameless.Steps[None]:
    """Fork the first warden, which forks the first child. Returns only there, with its steps."""
    order, _ = link.receive()
    plan = Plan(**order["plan"])
    _reset_signals()
    try:
        _make_directories(plan)
        entry.begin_tree(plan)
        if marks.SUPPORTED:
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
        to_launcher, from_guest = map(Wire, sockets.pair())
        if warden := os.fork():
            link.close()
            to_launcher.close()
            arenas.release()
            _serve_as_broker(plan, warden, from_guest)
    except Exception as cause:
        spawner.report(link, cause)
        _remove_tree(plan)
    try:
        from_guest.close()
        if plan.namespaces:
            kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
            priority.open_host_proc()
        cell = first_cell(plan)
        cell.renew()
        child = ChildProcess(cell, sealed=False)
        child.send_cell()
        to_starter, from_wardens = sessions.starter_sockets()
        if os.fork():
            to_launcher.close()
            os.close(from_wardens)
            arenas.release()
            sessions.meet_starter(to_starter, cell)
            Warden(link, cell).serve(child)
        _remove_owner_variable()
        starter.take_mark(plan)
        if (listener := entry.lock_first_guest(plan)) is not None:
            to_launcher.send({"op": "listener"}, fds=[listener])
        starter.fork(plan, from_wardens)
    except Exception as cause:
        spawner.report(link, cause)
        os._exit(1)
    for each in (link, to_launcher, child.channel):
        each.close()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return JobLoop(plan, script).run(child.fds["channel"])


def _reset_signals() -> None:
    """Unblock signals and restore their defaults, however the service was started (`nohup`)."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores those
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _remove_owner_variable() -> None:
    """Remove the owner's variable, also from what /proc/self/environ shows. Wardens keep it."""
    if value := os.environ.get(command.OWNER):
        getenv = kernel.libc["getenv"]
        getenv.restype = ctypes.c_void_p
        end = getenv(command.OWNER.encode()) + len(value)
        del os.environ[command.OWNER]
        size = len(f"{command.OWNER}={value}")
        ctypes.memset(end - size, 0, size)


def _make_directories(plan: Plan) -> None:
    """Make the tree's directory and its control groups."""
    os.mkdir(plan.directory, 0o700)
    os.mkdir(f"{plan.directory}/marks")
    cgroups.make_tree(plan.cgroups)


def _serve_as_broker(plan: Plan, warden: int, from_guest: Wire) -> NoReturn:
    """Answer the seccomp filter's calls until the first warden ends, and then remove the tree."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(warden, signal.SIGKILL))
    # Or a signal would fail a call that is being made for a guest, and the guest would get EINTR.
    signal.siginterrupt(signal.SIGCHLD, False)
    signal.siginterrupt(signal.SIGTERM, False)
    poller = select.poll()
    poller.register(woken, select.POLLIN)
    broker = None
    with suppress(EOFError):
        from_guest.receive(take_fds=True)
        broker = Broker(plan, from_guest.fds[0])
        poller.register(from_guest.fds[0], select.POLLIN)
    while warden not in _reap_orphans(plan):
        for fd, events in poller.poll():
            if fd == woken:
                os.read(woken, 4096)
            elif broker and events & select.POLLIN:
                broker.serve_one()
            else:  # no guest is left
                poller.unregister(fd)
    _remove_tree(plan)


def _reap_orphans(plan: Plan) -> list[int]:
    """Reap ended processes and return their ids. Kills the group of one from a closed cell.

    This catches a process that forks and exits faster than a look through /proc can follow.
    """
    if not marks.SUPPORTED:
        return [os.waitpid(-1, os.WNOHANG)[0]]
    reaped = []
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            mark = marks.read(ended.si_pid)
            if mark > 0 and not os.path.islink(marks.link_path(plan.directory, mark)):
                marks.kill_with_group(ended.si_pid)
            reaped.append(os.waitpid(ended.si_pid, 0)[0])
    return reaped


def _remove_tree(plan: Plan) -> NoReturn:
    """Kill what outlived the first warden, a generation at a time, remove the files, and exit."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with suppress(OSError):
            folders.remove_path(f"{plan.directory}/marks")
        with suppress(ChildProcessError):
            while True:
                for pid in procfs.children_of(os.getpid()):
                    marks.kill_with_group(pid)
                os.wait()
        for directory in set(plan.cgroups.values()):
            cgroups.remove(directory)
        folders.remove_path(plan.directory)
    finally:
        os._exit(0)
