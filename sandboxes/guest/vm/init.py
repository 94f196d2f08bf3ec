"""The agent's entry point in a virtual machine: it starts the tree, and connects the service to it.

A machine is saved while this process is at rest, with one line open: the one to the newest
parent's spawner. Every copy of the machine then has that as line 0.
"""

from __future__ import annotations

import itertools
import os
import selectors
import socket
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from ...jail import cgroups, landlock
from ...jail.plan import Plan
from ..system import command, procfs, surroundings
from ..system.frames import encode
from . import identity
from .multiplexer import Multiplexer, SerialPort
from .unpacker import Unpacker

if TYPE_CHECKING:
    from ..system.messages.vm import ReidentifyFrame, ToVm, VmAnswerFrame, VmLaunchFrame

# Time for the closed wardens to exit before the machine is saved, and not in every copy of it.
_SETTLE_S = 0.2


class VmState:
    """What the agent keeps when the machine is saved and restored."""

    def __init__(self, script: bytes, owns_machine: bool) -> None:
        self.script = script
        self.owns_machine = owns_machine
        self.spawner: socket.socket | None = None
        self.launcher: subprocess.Popen[bytes] | None = None

    def serve(self, carrier: socket.socket | SerialPort) -> None:
        """Serve the service over `carrier`, until it asks for a rest."""
        init = VmInit(self, carrier)
        while not init.is_at_rest:
            init.pump(None)


class VmInit(Multiplexer):
    """The machine's end of the multiplexer, from a boot or restore until the next rest."""

    awaits_answers = True

    def __init__(self, state: VmState, carrier: socket.socket | SerialPort) -> None:
        # Not epoll, whose state a forked copy would share.
        super().__init__(carrier, selectors.PollSelector())
        self._state = state
        self._newest_spawner = 0
        self._listening: set[int] = set()  # the lines whose socket is a cell's port for the proxy
        self._own_numbers = itertools.count(-1, -1)
        self._unpacker: Unpacker | None = None
        self.is_at_rest = False
        if state.spawner:
            self.attach(0, state.spawner)

    def on_message(self, message: ToVm, blob: bytes) -> None:
        """Carry out an order from the service, and answer it."""
        answer: VmAnswerFrame = {"op": "answer"}
        try:
            match message["op"]:
                case "facts":
                    answer = _facts()
                case "archive_part":
                    self._unpacker = self._unpacker or Unpacker()
                    self._unpacker.write(blob)
                case "unpack":
                    answer["path"] = self._unpack()
                case "launch":
                    self._launch(message)
                case "reidentify":
                    self._reidentify(message, blob)
                case "rest":
                    self._rest()
                case _:
                    raise ValueError("there is no such order")
        except Exception as cause:
            answer["failure"] = f"{message['op']} failed in the machine: {cause!r}"
        self.send(answer)

    def export_fds(self, line: int, fds: list[int]) -> list[int | str]:
        """Keep a listener in its line's place, or drop a new spawner's pidfd and note its line."""
        if stat.S_ISSOCK(os.fstat(fds[0]).st_mode):
            self.detach(line).close()
            self.attach(line, socket.socket(fileno=fds[0]))
            self._listening.add(line)
            return []
        self._newest_spawner = line
        for fd in fds:
            os.close(fd)
        return []

    def on_readable(self, number: int) -> None:
        """Read from a line or, if it listens, carry a guest's new connection as another."""
        if number not in self._listening:
            return super().on_readable(number)
        with suppress(OSError):
            connection, _ = self.lines[number].socket.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.attach(new := next(self._own_numbers), connection, is_paced=True)
            self.send({"op": "accepted", "line": number, "new": new})

    def import_fds(self, passed: list[int | str]) -> list[int]:
        """Open a line for each number, and a directory for each path."""
        return [
            os.open(each, os.O_RDONLY) if isinstance(each, str) else self._open_line(each)
            for each in passed
        ]

    def _open_line(self, number: int) -> int:
        """Attach a new line, and return the descriptor of its other end."""
        near, far = socket.socketpair()
        self.attach(number, near)
        return far.detach()

    def _unpack(self) -> str:
        """End the archive of packages that the service has sent, and return its directory."""
        unpacker = self._unpacker
        self._unpacker = None
        assert unpacker
        return unpacker.finish()

    def _launch(self, order: VmLaunchFrame) -> None:
        """Start the launcher of a tree, with its link to the service on a new line."""
        if order["landlock"] and not (order["namespaces"] or _landlock_version()):
            raise OSError("the kernel has no Landlock")
        name = f"warmgraph-tree-{os.urandom(4).hex()}"
        prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
        others = [sys.executable, *sys.path, *order["readable"]]
        groups = cgroups.own_directories() if self._state.owns_machine else {}
        plan = Plan(
            order["namespaces"],
            _landlock_version() if order["landlock"] else 0,
            f"{tempfile.gettempdir()}/{name}",
            surroundings.readable(prefixes, sys.version_info[:2], others),
            {controller: f"{path}/{name}" for controller, path in groups.items()},
            order["disk_bytes"],
        )
        script = command.nameless_copy(self._state.script)
        link = self._open_line(order["line"])
        try:
            self._state.launcher = subprocess.Popen(
                command.start_agent(sys.executable, script, "launch", link),
                env={"PATH": surroundings.search_path(sys.executable), **order["env"]},
                cwd="/",
                stdin=subprocess.DEVNULL,
                pass_fds=(script, link),
                start_new_session=True,
            )
        finally:
            os.close(script)
            os.close(link)
        self.lines[order["line"]].socket.send(encode({"op": "launch", "plan": plan._asdict()}))

    def _reidentify(self, order: ReidentifyFrame, entropy: bytes) -> None:
        """Give this copy of a saved machine an identity of its own."""
        launcher = self._state.launcher
        if not (self._state.owns_machine and launcher):
            raise PermissionError("the machine is not the agent's own")
        identity.renew(order["id"], order["hostname"], order["time"], entropy, launcher.pid)

    def _rest(self) -> None:
        """Close every line but the newest spawner's, so that the machine can be saved."""
        self._state.spawner = self.detach(self._newest_spawner)
        for number in list(self.lines):
            self.detach(number).close()
        time.sleep(_SETTLE_S)
        self.is_at_rest = True


def _facts() -> VmAnswerFrame:
    """Describe this machine's kernel and interpreter."""
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    names = {*sys.builtin_module_names, *(name for each in folders for name in os.listdir(each))}
    tmp = os.statvfs(tempfile.gettempdir())
    return {
        "op": "answer",
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        "free_tmp_mb": tmp.f_bavail * tmp.f_frsize >> 20,
        "boot_id": procfs.boot_id(),
        "landlock": _landlock_version(),
        "release": [sys.version_info.major, sys.version_info.minor],
        "installed": sorted(name for name in names if name.endswith(".dist-info")),
        "modules": sorted(filter(str.isidentifier, {name.partition(".")[0] for name in names})),
    }


def _landlock_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if it has none."""
    with suppress(OSError):
        return landlock.abi_version()
    return 0


def main(script: bytes, role: str, fd: int) -> NoReturn:
    """Serve as the first process of a machine, with `fd` a serial port to the service."""
    os.set_blocking(fd, False)
    os.set_inheritable(fd, False)
    state = VmState(script, owns_machine=os.getpid() == 1)
    port = SerialPort(fd)
    while True:
        state.serve(port)
