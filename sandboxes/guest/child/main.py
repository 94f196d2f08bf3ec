"""The life of a guest process, from its arrival in a cell. A forked child carries on from here."""

from __future__ import annotations

import fcntl
import gc
import json
import os
import sys
from contextlib import suppress
from typing import NoReturn

from ...jail import entry, kernel
from ...jail.plan import Plan
from ..forking import fork_loop, inherited_state, rehearsal, warmup, working_set
from ..snippet import script
from ..snippet.builtin_functions import Bridge
from ..snippet.frameless import Steps
from ..system import command
from ..system.frames import Message, encode
from ..system.sockets import Wire
from . import runner
from .workspace import Workspace

# High, so that a snippet's first file is 3 as usual, but within a new process's table.
CHANNEL = 63
# Every line that a child runs costs it copies of pages, so what can be is made ahead.
_HELLO = encode({"op": "hello"})


class Life:
    def __init__(self, plan: Plan, agent: bytes) -> None:
        self._plan = plan
        self._agent = agent
        self._heritage = inherited_state.InheritedState()

    def begin(self, order: Message, keys: dict[str, int]) -> Steps[None]:
        keys = {name: fcntl.fcntl(fd, fcntl.F_DUPFD, CHANNEL + 1) for name, fd in keys.items()}
        self._channel = Wire(os.dup2(keys["channel"], CHANNEL))
        bridge = Bridge(self._channel)
        workspace = Workspace(bridge, self._heritage, self._next_job)
        script.new_main()
        is_first = True
        while True:
            self._arrive(order, keys)
            job, code = self._next_job()
            if job["op"] == "run":
                if job["restart"]:
                    self._restart(job, order["home"])
                yield from runner.run(job, code, bridge, self._heritage)
            elif job["op"] == "open":
                yield from workspace.serve(job)
            else:
                if is_first:  # and so before any caller's code, which could tell
                    yield from rehearsal.rehearse(bridge)
                yield from warmup.warm(job, self._channel, self._heritage)
            is_first = False
            order, keys = fork_loop.serve(self._channel)

    def _arrive(self, order: Message, keys: dict[str, int]) -> None:
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            os.dup2(keys[name], fd)
        os.dup2(keys["channel"], CHANNEL, inheritable=False)
        try:
            entry.enter(self._plan, keys, order["sealed"])
            _close_inherited()
            script.move_to(order["home"], own_tmp=self._plan.namespaces)
            self._heritage.take_up(order["home"])
            if order.get("touch"):
                working_set.touch(self._channel.receive()[1])
        except Exception as cause:
            self._channel.send({"op": "failed", "message": f"a child could not start: {cause}"})
            os._exit(1)
        os.write(
            CHANNEL, _HELLO if self._plan.confined else encode({"op": "hello", "pid": os.getpid()})
        )

    def _next_job(self) -> tuple[Message, bytes]:
        try:
            job, blob = self._channel.receive(take_fds=True)
        except (EOFError, OSError):
            os._exit(0)
        # The socket for its callbacks, which may have come in one read with the frame before.
        for fd in self._channel.take_fds() if job.get("callbacks") else ():
            job["fd"] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, CHANNEL + 1)
            os.close(fd)
        return job, blob

    def _restart(self, job: Message, home: str) -> NoReturn:
        """Some variables are read only while an interpreter starts. Start one, inside the jail."""
        order = json.dumps({"job": job, "home": home}).encode()
        agent, orders = (script.nameless_copy(data) for data in (self._agent, order))
        for fd in (CHANNEL, job.get("fd", CHANNEL)):
            os.set_inheritable(fd, True)
        argv = command.start_agent(sys.executable, agent, "resume", orders)
        os.execve(sys.executable, argv, os.environ | job["env"])


def _close_inherited() -> None:
    try:
        # Not os.closerange: a Python built on an older C library would try every number.
        kernel.call("close_range", 3, CHANNEL - 1)
        kernel.call("close_range", CHANNEL + 1, 2**31 - 1)
    except kernel.JailError:  # a system with no jail, or a kernel before 5.9
        for fd in map(int, os.listdir("/dev/fd")):
            if fd > 2 and fd != CHANNEL:
                with suppress(OSError):
                    os.close(fd)


def resume(orders_fd: int) -> Steps[None]:
    """The rest of `Life._restart`, in the new interpreter."""
    with open(orders_fd, "rb") as file:
        order = json.load(file)
    for fd in (CHANNEL, order["job"].get("fd", CHANNEL)):
        os.set_inheritable(fd, False)
    script.take_name(f"{order['home']}/work")
    bridge = Bridge(Wire(CHANNEL))
    gc.freeze()  # or the agent's objects would be finalised with the snippet's
    script.new_main()
    with open(script.path(), "rb") as file:
        code = file.read()
    yield from runner.run(order["job"], code, bridge, inherited_state.InheritedState())
