"""A child's path from the fork to its exit. Start reading the guest's side here.

1. `forking.fork_loop.ForkLoop.serve` returns in the new child, with its channel to a warden.
2. `JobLoop._enter_cell` locks it in, gives it its own files and randomness, and says `hello`.
3. After `set_up`, if its snapshot's setup cannot be forked, it waits for one job from its warden:
   - `run`: `runner.run` runs the snippet, reports how it ended, and exits.
   - `open`: `WorkspaceLoop.serve` takes calls until the workspace ends or is branched.
   - `warm`: `forking.warmup.warm` does a snapshot's imports and setup.
4. After a warm-up or a branch it is a parent, and its own children begin at step 1.

The functions on this path are generators, for the reason that `snippet.frameless` gives.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from contextlib import suppress
from functools import partial
from os import dup2, getpid
from typing import TYPE_CHECKING, NoReturn

from ...jail import kernel, retries
from ...jail.entry import enter
from ...jail.plan import Plan
from ..cpython import REMEMBERS_STACK_LIMIT, read_stack_limit_again
from ..forking import warmup, working_set
from ..forking.fork_loop import ForkLoop
from ..forking.inherited_state import InheritedState
from ..preloading.handover import keep_only
from ..snippet import script
from ..snippet.frameless import Steps
from ..snippet.warden_client import WardenClient
from ..system import command
from ..system.sockets import Wire
from . import rehearsal, runner
from .channel import CHANNEL_FD, receive_job
from .workspace import WorkspaceLoop

if TYPE_CHECKING:
    from ..system.messages.child import EnterFrame
    from ..system.messages.orders import RunFrame

_HIGHEST_FD = 2**31 - 1


class JobLoop:
    """The top level of a tree's first child, and of every process that is forked from it."""

    def __init__(self, plan: Plan, agent_script: bytes) -> None:
        self._plan = plan
        self._agent_script = agent_script
        keep_only(script.AT_START_UP)
        self._inherited = InheritedState()
        self._fork_loop = ForkLoop(plan)

    def run(self, channel_fd: int) -> Steps[None]:
        """Enter a cell and do its job. Each later turn of the loop runs in a newly forked child."""
        channel = Wire(dup2(channel_fd, CHANNEL_FD, inheritable=False))
        warden = WardenClient(channel)
        workspace = WorkspaceLoop(warden, self._inherited)
        _install_retries(self._plan, self._inherited)
        warden.install_builtins()
        script.new_main()
        while True:
            home = self._enter_cell(channel)
            job, code, callback_fd = receive_job(channel)
            if job["op"] == "set_up":
                yield from warmup.set_up(job, channel, self._inherited)
                job, code, callback_fd = receive_job(channel)
            if job["op"] == "run":
                if job["restart"]:
                    self._restart(job, callback_fd, home)
                if REMEMBERS_STACK_LIMIT and job["limits"]["has_large_stack"]:
                    read_stack_limit_again()
                yield from runner.run(job, code, callback_fd, warden, self._inherited)
            elif job["op"] == "open":
                yield from workspace.serve(job)
            elif job["op"] == "warm":
                warmed = yield from warmup.warm(job, channel, self._inherited)
                del job
                yield from rehearsal.prepare_for_children(self._inherited)
                channel.socket.sendall(warmed)  # only now, since a virtual machine is then saved
            dup2(self._fork_loop.serve(channel), CHANNEL_FD, inheritable=False)

    def _enter_cell(self, channel: Wire) -> str:
        """Take the cell's streams, jail and directory, say `hello`, and return that directory.

        Exits if a step fails.
        """
        plan = self._plan
        try:
            _close_range(3, CHANNEL_FD - 1)
            _close_range(CHANNEL_FD + 1, _HIGHEST_FD)
            order: EnterFrame = channel.receive(take_fds=True)[0]
            fds = dict(zip(order["fds"], channel.take_fds(), strict=True))
            enter(plan, fds, order["sealed"])
            dup2(fds["stdin"], 0)
            dup2(fds["stdout"], 1)
            dup2(fds["stderr"], 2)
            _close_range(3, CHANNEL_FD - 1)
            home = order["home"]
            script.move_to(home, plan.namespaces)
            self._inherited.restore(home)
            if order["touch"]:
                working_set.touch(channel.receive()[1])
        except Exception as cause:
            channel.send({"op": "failed", "message": f"a child could not start: {cause}"})
            os._exit(1)
        channel.send({"op": "hello", "pid": getpid()})
        return home

    def _restart(self, job: RunFrame, callback_fd: int | None, home: str) -> NoReturn:
        """Replace this process with a new interpreter, in the same jail, that goes on at `resume`.

        Python reads some environment variables only while it starts, and an extension module that
        was preloaded cannot be imported afresh.
        """
        state = json.dumps(
            {"job": job, "callback_fd": callback_fd, "home": home, "plan": self._plan._asdict()}
        )
        script_fd = command.nameless_copy(self._agent_script)
        state_fd = command.nameless_copy(state.encode())
        _keep_sockets_on_exec(callback_fd, True)
        argv = command.start_agent(sys.executable, script_fd, "resume", state_fd)
        os.execve(sys.executable, argv, os.environ | job["env"])


def resume(state_fd: int) -> Steps[None]:
    """Run the job that `JobLoop._restart` has handed to this new interpreter."""
    with open(state_fd, "rb") as file:
        state = json.load(file)
    _keep_sockets_on_exec(state["callback_fd"], False)
    script.set_work_directory(f"{state['home']}/work")
    warden = WardenClient(Wire(CHANNEL_FD))
    keep_only(script.AT_START_UP)
    inherited = InheritedState()
    _install_retries(Plan(**state["plan"]), inherited)
    gc.freeze()  # or the agent's objects would be finalised with the snippet's
    script.new_main()
    with open(script.main_path(), "rb") as file:
        code = file.read()
    yield from runner.run(state["job"], code, state["callback_fd"], warden, inherited)


def _install_retries(plan: Plan, inherited: InheritedState) -> None:
    """Have interrupted brokered calls repeated, also in the `socket` that a program imports."""
    retries.install(plan)
    inherited.preloads.on_load["socket"] = partial(retries.install_in_socket, plan)


def _keep_sockets_on_exec(callback_fd: int | None, keep: bool) -> None:
    """Set whether the channel and the socket for callbacks stay open across an exec."""
    os.set_inheritable(CHANNEL_FD, keep)
    if callback_fd is not None:
        os.set_inheritable(callback_fd, keep)


def _close_range(first: int, last: int) -> None:
    """Close the descriptors from `first` to `last`, both included."""
    try:
        # Not os.closerange: a Python built on an older C library would try every number.
        kernel.call("close_range", first, last)
    except kernel.JailError:  # a system with no jail, or a kernel before 5.9
        for fd in map(int, os.listdir("/dev/fd")):
            if first <= fd <= last:
                with suppress(OSError):
                    os.close(fd)
