"""Starts the guest agent as a process of this host, and cleans up when it ends.

The first process is the launcher. With every parent, warden and child below it, it forms one
process tree.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from ..agent import bundle, environment
from ..agent.warden_pool import WardenPool
from ..guest.system import command, folders
from ..guest.system.frames import encode
from ..host import orphans
from ..host.interpreter import Interpreter, inspect
from ..host.streams import log_until_closed
from ..jail import cgroups
from ..jail.plan import Plan
from ..protocol import RungSettings, SetupError

_numbers = itertools.count()

_CLOSE_S = 5


@dataclass(frozen=True)
class HostJail:
    """The mechanisms that confine one process tree. With none of them it is not confined."""

    namespaces: bool = False
    landlock: int = 0  # the version of its ABI, or 0 for none
    cgroups: bool = False

    @property
    def confines(self) -> bool:
        """Whether there is a jail at all. Control groups only set limits."""
        return self.namespaces or self.landlock > 0

    @property
    def lets_workspaces_branch(self) -> bool:
        """Whether a workspace can be forked.

        Under Landlock alone it would have to be left able to read all of /proc.
        """
        return self.namespaces or not self.landlock

    def __str__(self) -> str:
        parts = ["namespaces"] if self.namespaces else []
        if self.landlock:
            parts.append(f"Landlock {self.landlock}")
        jail = ", ".join([*parts, "seccomp"]) if parts else "no jail"
        return f"{jail}; limits by {'cgroups' if self.cgroups else 'watchdog'}"


class HostAgents:
    """The guest agents that one rung runs as processes of this host."""

    def __init__(self, settings: RungSettings) -> None:
        self._settings = settings
        self._running: dict[subprocess.Popen[bytes], asyncio.Future[None]] = {}
        self._plans: dict[subprocess.Popen[bytes], Plan] = {}  # while their groups may exist
        for private in (*settings.private, settings.scratch):
            for path in self._readable:
                if private.resolve().is_relative_to(os.path.realpath(path)):
                    raise SetupError(
                        f"{private} lies inside {path}, which guests can read.",
                        "Move the state directory or TMPDIR, or mount less.",
                    )

    @property
    def interpreter(self) -> Interpreter:
        """The Python that the agents run on."""
        return inspect(self._settings.python)

    @property
    def _readable(self) -> list[str]:
        return [*self.interpreter.readable, *map(str, self._settings.mounts)]

    def start(
        self,
        jail: HostJail,
        also: str | None = None,
        hash_seed: str | None = None,
        has_workspaces: bool = True,
    ) -> WardenPool:
        """Return the first warden of a new process tree, whose guests may also read `also`.

        The launcher starts when the warden is taken from the pool.
        """
        number = next(_numbers)
        scratch = self._settings.scratch
        groups = cgroups.own_directories() if jail.cgroups else {}
        plan = Plan(
            jail.namespaces,
            jail.landlock,
            f"{scratch}/{number}",
            [*self._readable, *([also] if also else [])],
            {name: f"{path}/{scratch.name}-{number}" for name, path in groups.items()},
            self._settings.disk_bytes,
            has_workspaces,
            self._settings.share_directories,
        )
        env = environment.for_agent(self.interpreter.env, hash_seed) | orphans.label()
        order = encode({"op": "launch", "plan": plan._asdict()})
        return WardenPool(lambda far: self._launch(far, plan, env), spare=0, greeting=order)

    async def sweep(self) -> list[str]:
        """Reap killed launchers, and remove and name the groups that killed processes left."""
        for launcher in self._running:
            launcher.poll()  # its wardens may hold its output open for an hour yet
        removed: list[str] = []
        for launcher, plan in list(self._plans.items()):
            directories = set(plan.cgroups.values())
            for directory in directories:
                removed += await asyncio.to_thread(cgroups.remove_abandoned, directory)
            if launcher not in self._running:
                await asyncio.to_thread(_clean_up, plan)
                if not any(map(os.path.exists, directories)):
                    self._plans.pop(launcher, None)
        return [f"control group {path}" for path in removed]

    async def close(self) -> None:
        """Wait for the launchers, whose links are closed by now, and terminate any that linger."""
        for _ in range(2):
            if self._running:
                await asyncio.wait(self._running.values(), timeout=_CLOSE_S)
            for launcher in self._running:
                launcher.terminate()

    def _launch(self, far: socket.socket, plan: Plan, env: dict[str, str]) -> None:
        script = command.nameless_copy(bundle.script())
        try:
            with far:
                launcher = subprocess.Popen(
                    command.start_agent(
                        self.interpreter.executable, script, "launch", far.fileno()
                    ),
                    env=env,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(script, far.fileno()),
                    start_new_session=True,
                )
        finally:
            os.close(script)
        if plan.cgroups:
            self._plans[launcher] = plan
        self._running[launcher] = asyncio.ensure_future(self._await_end(launcher, plan))

    async def _await_end(self, launcher: subprocess.Popen[bytes], plan: Plan) -> None:
        """Log a launcher's output until it exits, and clean up after it if it failed."""
        assert launcher.stdout
        try:
            await log_until_closed(launcher.stdout)
            if await asyncio.to_thread(launcher.wait):
                await asyncio.to_thread(_clean_up, plan)
        finally:
            del self._running[launcher]


def _clean_up(plan: Plan) -> None:
    """Remove a process tree's control groups and files, as a launcher does unless it is killed."""
    for directory in set(plan.cgroups.values()):
        cgroups.remove(directory)
    with suppress(OSError):
        folders.remove_path(plan.directory)
