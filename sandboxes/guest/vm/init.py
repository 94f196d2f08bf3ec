"""The agent's door in a virtual machine: it starts the tree, and connects the service to it.

A machine is saved while the porter is at rest, with one line: that to the newest parent's keeper.
Every copy of the machine then has that as line 0.
"""

from __future__ import annotations

import os
import selectors
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from typing import IO, NoReturn

from ...jail import cgroups, landlock
from ...jail.plan import Plan
from ..snippet.script import nameless_copy
from ..system import command, procfs, surroundings
from ..system.frames import Message, encode
from . import identity
from .multiplexer import Multiplexer, Port

# Time for the wardens that were let go to end, which every copy would otherwise see to again.
_SETTLE_S = 0.2


class VmState:
    """What outlasts a saving of the machine."""

    def __init__(self, script: bytes, owns_machine: bool) -> None:
        self.script, self.owns_machine = script, owns_machine
        self.keeper: socket.socket | None = None
        self.launcher: subprocess.Popen[bytes] | None = None

    def serve(self, carrier: socket.socket | Port) -> None:
        """Returns at rest."""
        porter = VmInit(self, carrier)
        while not porter.is_at_rest:
            porter.pump(None)


class VmInit(Multiplexer):
    def __init__(self, lodge: VmState, carrier: socket.socket | Port) -> None:
        # Not epoll, whose state a forked copy would share.
        super().__init__(carrier, selectors.PollSelector())
        self._lodge = lodge
        self._newest_keeper = 0
        self._parcel: IO[bytes] | None = None
        self.is_at_rest = False
        if lodge.keeper:
            self.attach(0, lodge.keeper)

    def on_order(self, message: Message, blob: bytes) -> None:
        try:
            answer = getattr(self, f"_{message['op']}")(message, blob) or {}
        except Exception as cause:
            answer = {"failure": f"{message['op']} failed in the machine: {cause!r}"}
        self.say({"op": "answer", **answer})

    def describe(self, line: int, fds: list[int]) -> list[int | str]:
        """Only a warden that has just become a keeper passes one, which is of no use outside."""
        self._newest_keeper = line
        for fd in fds:
            os.close(fd)
        return []

    def recreate(self, passed: list[int | str]) -> list[int]:
        return [
            os.open(each, os.O_RDONLY) if isinstance(each, str) else self._open_line(each)
            for each in passed
        ]

    def _open_line(self, number: int) -> int:
        near, far = socket.socketpair()
        self.attach(number, near)
        return far.detach()

    def _facts(self, order: Message, _: bytes) -> Message:
        folders = [folder for folder in sys.path if os.path.isdir(folder)]
        names = {*sys.builtin_module_names, *(n for each in folders for n in os.listdir(each))}
        return {
            "boot_id": procfs.boot_id(),
            "landlock": _landlock_version(),
            "release": sys.version_info[:2],
            "installed": sorted(name for name in names if name.endswith(".dist-info")),
            "modules": sorted(filter(str.isidentifier, {name.partition(".")[0] for name in names})),
        }

    def _parcel_part(self, order: Message, data: bytes) -> None:
        self._parcel = self._parcel or tempfile.TemporaryFile()  # noqa: SIM115
        self._parcel.write(data)

    def _unpack(self, order: Message, _: bytes) -> Message:
        """The parts so far are an archive of packages that the service has made."""
        parcel, self._parcel, path = self._parcel, None, tempfile.mkdtemp(prefix="packages-")
        assert parcel
        parcel.seek(0)
        with parcel, tarfile.open(fileobj=parcel) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(path)
        return {"path": path}

    def _launch(self, order: Message, _: bytes) -> None:
        if order["landlock"] and not (order["namespaces"] or _landlock_version()):
            raise OSError("the kernel has no Landlock")
        name, lodge = f"warmgraph-tree-{os.urandom(4).hex()}", self._lodge
        prefixes = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix]
        others = [sys.executable, *sys.path, *order["readable"]]
        groups = cgroups.own_directories() if lodge.owns_machine else {}
        plan = Plan(
            order["namespaces"],
            _landlock_version() if order["landlock"] else 0,
            f"{tempfile.gettempdir()}/{name}",
            surroundings.readable(prefixes, sys.version_info[:2], others),
            {controller: f"{path}/{name}" for controller, path in groups.items()},
            order["disk_bytes"],
        )
        script, link = nameless_copy(lodge.script), self._open_line(order["line"])
        try:
            lodge.launcher = subprocess.Popen(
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

    def _reidentify(self, order: Message, entropy: bytes) -> None:
        launcher = self._lodge.launcher
        if not (self._lodge.owns_machine and launcher):
            raise PermissionError("the machine is not the agent's own")
        identity.take(order["id"], order["hostname"], order["time"], entropy, launcher.pid)

    def _rest(self, order: Message, _: bytes) -> None:
        self._lodge.keeper = self.detach(self._newest_keeper)
        for number in list(self.lines):
            self.detach(number).close()
        time.sleep(_SETTLE_S)
        self.is_at_rest = True


def _landlock_version() -> int:
    with suppress(OSError):
        return landlock.abi_version()
    return 0


def main(script: bytes, role: str, fd: int) -> NoReturn:
    """As the first process of a machine, with a serial port to the service."""
    os.set_blocking(fd, False)
    os.set_inheritable(fd, False)
    lodge, port = VmState(script, owns_machine=os.getpid() == 1), Port(fd)
    while True:
        lodge.serve(port)
