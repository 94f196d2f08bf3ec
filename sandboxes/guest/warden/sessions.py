"""A warden's part in its workspace's commands and file operations (see `guest.sessions`)."""

from __future__ import annotations

import os
import selectors
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from signal import SIGKILL
from time import monotonic, sleep
from typing import TYPE_CHECKING

from ...jail import marks
from ...jail.cell import Cell
from ..sessions import descriptors, server
from ..system import folders, procfs, sockets
from ..system.frames import CHUNK, GUEST_LIMIT, FrameError, Message
from ..system.sockets import Wire, is_readable
from . import priority
from .child_process import PEER_TIMEOUT_S
from .jobs import Jobs
from .watch import Watch

if TYPE_CHECKING:
    from ..system.messages.sessions import SessionFrame

_EXIT_WITHIN_S = 2
_PIP_FIFO = "pip-wanted"  # in the cell's directory. See `programs.pip_front`.
# The socket to this tree's starter. The first warden sets it, and the others inherit it.
_starter: socket.socket | None = None


def starter_sockets() -> tuple[int, int]:
    """Return the first warden's and the starter's ends of a new socket."""
    near, far = sockets.pair()
    wire = Wire(near)
    wire.identify_sender()
    return wire.socket.detach(), far


def meet_starter(fd: int, first_cell: Cell) -> None:
    """Wait for the tree's starter to speak, and keep its socket."""
    global _starter
    wire = Wire(fd)
    if wire.read(take_fds=True):
        first_cell.starter_session = procfs.Stat(wire.sender).session
    _starter = socket.socket(fileno=wire.socket.detach())


class _Helper:
    """A supervisor or a file worker, at the other end of `wire`."""

    def __init__(self, wire: Wire, is_supervisor: bool, kills_before: int) -> None:
        self.wire = wire
        self.is_supervisor = is_supervisor
        self.kills_before = kills_before  # for memory, in the whole cell, when it began
        self.limit_hit: str | None = None
        # When a supervisor started, in clock ticks, for as long as its command may have processes.
        self.supervises_since: int | None = None


class Sessions:
    """Starts a workspace's sessions, and answers their questions.

    It never waits for the interpreter, so it serves beside a call, and after a crash.
    """

    def __init__(self, orders: int, jobs: Jobs) -> None:
        self._environment = b"{}"  # the interpreter's, as JSON
        self._is_in_call = False
        self._orders = Wire(orders)
        self._jobs = jobs
        self._cell = jobs.cell
        self._server: Wire | None = None
        self._server_pid = 0  # 0 where it is outside the cell's PID namespace
        self._helpers: dict[int, _Helper] = {}
        self._ended: deque[int] = deque(maxlen=64)  # the latest helpers, which may be exiting still
        self._own_kills = 0
        self._selector = selectors.DefaultSelector()
        self._selector.register(orders, selectors.EVENT_READ, self._on_orders)
        jobs.side[self._selector.fileno()] = self._serve
        folders.remove(_PIP_FIFO, self._cell.folder)
        os.mkfifo(_PIP_FIFO, 0o600, dir_fd=self._cell.folder)
        self._pip_fifo = os.open(_PIP_FIFO, os.O_RDWR | os.O_NONBLOCK, dir_fd=self._cell.folder)
        self._listen_for_pip()

    def meet_interpreter(self) -> None:
        """Take a new interpreter's first frame, its variables, and spare it from now on."""
        self._jobs.meter.kill_offender = self._kill_offender
        if self._server:
            self._jobs.child.set_oom_score(priority.oom_score_beside_commands())
        channel = self._jobs.child.channel
        if is_readable(channel.fd, PEER_TIMEOUT_S):
            with suppress(EOFError, FrameError):  # its death is noticed elsewhere
                self._environment = channel.receive()[1]

    @contextmanager
    def beside(self, watch: Watch) -> Iterator[None]:
        """Leave the cell's limits to a call while it runs, and then take its variables."""
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False
            self._environment = watch.environment or self._environment

    def pids(self) -> set[int]:
        """Return the cell's members that serve sessions, or that came from a command."""
        roots = {self._server_pid, *(each.wire.sender for each in self._helpers.values())} - {0}
        return roots.union(*map(procfs.descendants_of, roots))

    def wait_for_exits(self) -> None:
        """Wait for supervisors that have nothing left to supervise, and are about to exit."""
        deadline = monotonic() + _EXIT_WITHIN_S
        supervisors = {*self._ended, *(each.wire.sender for each in self._helpers.values())}
        for pid in supervisors.intersection(self._cell.strays() if supervisors else ()):
            while procfs.is_running(pid) and monotonic() < deadline:
                if procfs.listed_children(pid):
                    break
                sleep(0.001)

    def close(self) -> None:
        """Close every socket, which ends the session server. Sessions end with the service's."""
        self._selector.close()
        os.close(self._pip_fifo)
        for wire in (self._orders, self._server, *(each.wire for each in self._helpers.values())):
            if wire:
                wire.close()

    def _serve(self) -> None:
        """Take the orders and questions that have come."""
        for key, _ in self._selector.select(0):
            key.data()

    def _listen_for_pip(self) -> None:
        if self._pip_fifo not in self._selector.get_map():
            self._selector.register(self._pip_fifo, selectors.EVENT_READ, self._on_pip)

    def _on_pip(self) -> None:
        """Tell the service, and listen no more until it starts a session, so none can flood it."""
        self._selector.unregister(self._pip_fifo)
        with suppress(OSError):
            os.read(self._pip_fifo, CHUNK)
            self._orders.send({"op": "pip_wanted"})

    def _on_orders(self) -> None:
        self._listen_for_pip()
        if not self._orders.fill(take_fds=True):
            self._selector.unregister(self._orders.fd)
        while frame := self._orders.pop():
            if self._orders.fds:  # it is dropped if this process has no descriptor to spare
                service = self._orders.fds.pop(0)
                try:
                    self._start(frame[0], service)
                except (OSError, EOFError) as cause:
                    failure = OSError(f"no process could be started for it: {cause}")
                    descriptors.send_failure(service, failure)
                os.close(service)

    def _start(self, order: SessionFrame, service: int) -> None:
        """Have the session server fork a process for the service's socket."""
        if order["memory_bytes"] and not self._is_in_call:
            with suppress(OSError):  # it has just taken more than that
                self._jobs.meter.limit_memory(order["memory_bytes"])
        if not self._server or is_readable(self._server.fd, 0):  # it speaks only as it ends
            self._start_server()
        assert self._server
        near, far = sockets.pair()
        helper = _Helper(Wire(near, GUEST_LIMIT), order["kind"] == "command", self._memory_kills())
        helper.wire.identify_sender()
        helper.wire.set_send_timeout(PEER_TIMEOUT_S)
        self._helpers[near] = helper
        self._selector.register(near, selectors.EVENT_READ, partial(self._on_question, helper))
        try:
            kind = server.COMMAND if helper.is_supervisor else server.FILES
            self._server.socket.sendmsg([kind], sockets.rights([service, far]), socket.MSG_DONTWAIT)
        finally:
            os.close(far)

    def _start_server(self) -> None:
        """Have the starter fork a session server, and admit that to the cell."""
        if self._server:
            self._server.close()
        self._server = None
        if _starter is None:
            raise OSError("this tree of processes has no starter")
        near, far = sockets.pair()
        wire = Wire(near, GUEST_LIMIT)
        wire.identify_sender()
        own_fds = {"far": far}
        try:
            _starter.sendmsg([b"!"], sockets.rights([far]), socket.MSG_DONTWAIT)
            os.close(own_fds.pop("far"))
            _expect("hello", wire)
            self._admit(wire)
            # In namespaces it has no rules of its own, and shares the interpreter's domain.
            passed = {} if self._cell.plan.namespaces else self._cell.guest_fds(sealed=True)
            with suppress(FileNotFoundError):
                passed["proc"] = os.open("/proc", os.O_RDONLY)
            own_fds |= passed
            passed |= self._cell.lasting_fds
            wire.send(
                {"op": "enter", "home": self._cell.home, "fds": [*passed]}, b"", [*passed.values()]
            )
            _expect("ready", wire)
            self._server = wire
        finally:
            for fd in own_fds.values():
                os.close(fd)
            if not self._server:
                wire.close_fds()
                wire.close()

    def _admit(self, wire: Wire) -> None:
        """Make a new server a member of the cell, whose commands go first when memory is short."""
        self._server_pid = wire.sender
        self._cell.admit_other(wire.sender)
        for pidfd in wire.take_fds():
            priority.kill_first(pidfd)
            os.close(pidfd)
        self._jobs.child.set_oom_score(priority.oom_score_beside_commands())

    def _on_question(self, helper: _Helper) -> None:
        wire = helper.wire
        try:
            is_open = wire.fill(take_fds=True)
            wire.close_fds()
            while frame := wire.pop():
                self._answer(helper, frame[0])
        except (OSError, FrameError):
            is_open = False
        if not is_open:
            self._selector.unregister(wire.fd)
            del self._helpers[wire.fd]
            self._ended.append(wire.sender)
            wire.close()
            if helper.supervises_since is not None:
                self._kill_orphans(wire.sender, helper.supervises_since)

    def _answer(self, helper: _Helper, question: Message) -> None:
        if question["op"] == "environment":  # which it asks before it starts the command
            helper.supervises_since = procfs.Stat(helper.wire.sender).started
            helper.wire.send({"op": "environment"}, self._environment)
        elif question["op"] == "leaving":
            helper.supervises_since = None
        elif question["op"] == "limit_hit":
            memory = "memory" if self._memory_kills() > helper.kills_before else None
            helper.wire.send({"op": "limit_hit", "limit": helper.limit_hit or memory})
        elif question["op"] == "room":
            meter = self._jobs.meter
            meter.add_given_file(question["written_bytes"])
            fits = meter.would_fit(question["wanted_bytes"], question["wanted_files"])
            helper.wire.send({"op": "granted" if fits else "denied"})

    def _kill_orphans(self, supervisor: int, since: int) -> None:
        """Kill the processes of a command whose supervisor was killed, as they have no deadline."""
        deadline = monotonic() + _EXIT_WITHIN_S
        # Its socket closes before its children get a new parent.
        while procfs.is_running(supervisor) and monotonic() < deadline:
            sleep(0.001)
        while orphans := self._orphans(since):
            for pid in orphans:
                marks.kill_with_group(pid)
            if monotonic() > deadline:
                break
            sleep(0.001)

    def _orphans(self, since: int) -> list[int]:
        """Return the processes of the Unix sessions that have begun since then, and have no owner.

        An owner is the interpreter, a live supervisor or an older process. The kernel does not say
        whose an orphan was, so a daemon that the interpreter has started meanwhile is among them.
        """
        stats = {pid: procfs.Stat(pid) for pid in self._cell.strays()}
        owners = {self._cell.guest, self._server_pid}
        owners.update(each.wire.sender for each in self._helpers.values())
        # In namespaces, a supervisor that has not spoken yet is known by its parent being outside.
        owners.update(pid for pid, stat in stats.items() if stat.started < since or not stat.parent)
        owners.discard(0)
        owned = owners.union(*map(procfs.descendants_of, owners))
        sessions = {procfs.Stat(pid).session for pid in (*owned, os.getpid())}
        return [
            pid for pid, stat in stats.items() if pid not in owned and stat.session not in sessions
        ]

    def _memory_kills(self) -> int:
        return self._cell.cgroup.oom_kills() if self._cell.cgroup else self._own_kills

    def _kill_offender(self, limit: str) -> bool:
        """Kill what has taken the cell past a limit, unless that is the interpreter itself."""
        return self._kill_largest() if limit == "memory" else self._kill_most_numerous()

    def _kill_largest(self) -> bool:
        """Kill the largest process but the interpreter, as the kernel does in a control group."""
        helpers = {self._server_pid, *(each.wire.sender for each in self._helpers.values())}
        others = [pid for pid in self._cell.strays() if pid not in helpers]
        if not others:
            return False
        self._own_kills += 1
        _kill_all([max(others, key=lambda pid: procfs.sizes(pid, "status", b"RssAnon"))])
        return True

    def _kill_most_numerous(self) -> bool:
        """Kill the command that has the most threads, if it has more than the interpreter."""
        supervisors = [each for each in self._helpers.values() if each.is_supervisor]
        counts = [_threads_below(each.wire.sender) for each in supervisors]
        guest = self._cell.guest
        if not counts or max(counts) <= _threads_below(guest) + procfs.Stat(guest).threads:
            return False
        culprit = supervisors[counts.index(max(counts))]
        culprit.limit_hit = "processes"
        _kill_all(procfs.descendants_of(culprit.wire.sender))  # its supervisor kills any new ones
        return True


def _expect(op: str, wire: Wire) -> None:
    """Wait for a session server's next frame. Raises OSError if it is not of this kind."""
    if not is_readable(wire.fd, PEER_TIMEOUT_S):
        raise OSError("the session server does not answer")
    message: Message = wire.receive(take_fds=True)[0]
    if message["op"] != op:
        raise OSError(str(message.get("message")))


def _threads_below(pid: int) -> int:
    return sum(procfs.Stat(each).threads for each in procfs.descendants_of(pid))


def _kill_all(pids: list[int]) -> None:
    """Kill these processes, and wait a moment for them to give up what they hold."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, SIGKILL)
    deadline = monotonic() + _EXIT_WITHIN_S
    while any(map(procfs.is_running, pids)) and monotonic() < deadline:
        sleep(0.001)
