"""Starts the agent as a process of this host, and sees each tree of guests to its end."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from ..agent import bundle, environment
from ..agent.warden_pool import WardenPool
from ..guest.snippet.script import nameless_copy
from ..guest.system import command, folders
from ..guest.system.frames import encode
from ..jail import cgroups
from ..jail.plan import Plan
from ..protocol import RungSettings, SetupError
from . import orphans
from .interpreter import Interpreter, inspect

log = logging.getLogger(__name__)
_numbers = itertools.count()
_LAST_WORDS = 4000
_PATIENCE_S = 5


@dataclass(frozen=True)
class Jail:
    """Which mechanisms a tree uses. With none it is not confined."""

    namespaces: bool = False
    landlock: int = 0
    cgroups: bool = False

    @property
    def lets_workspaces_branch(self) -> bool:
        """Under Landlock alone a workspace would have to be left able to read all of /proc."""
        return self.namespaces or not self.landlock

    def __str__(self) -> str:
        parts = ["namespaces"] * self.namespaces + [f"Landlock {self.landlock}"] * (
            self.landlock > 0
        )
        jail = ", ".join([*parts, "seccomp"]) if parts else "no jail"
        return f"{jail}; limits by {'cgroups' if self.cgroups else 'watchdog'}"


class Trees:
    def __init__(self, settings: RungSettings) -> None:
        self._settings = settings
        self._running: dict[subprocess.Popen[bytes], asyncio.Future[None]] = {}
        for private in (*settings.private, settings.scratch):
            for path in self._readable:
                if private.resolve().is_relative_to(os.path.realpath(path)):
                    raise SetupError(
                        f"{private} lies inside {path}, which guests can read. "
                        "Move the state directory or TMPDIR, or mount less."
                    )

    @property
    def interpreter(self) -> Interpreter:
        return inspect(self._settings.python)

    @property
    def _readable(self) -> list[str]:
        return [*self.interpreter.readable, *map(str, self._settings.mounts)]

    def start(
        self, jail: Jail, also: str | None = None, hash_seed: str | None = None
    ) -> WardenPool:
        """The first cell of a new tree, which starts on `take`. Its guests may also read `also`."""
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
        )
        env = environment.for_agent(self.interpreter.env, hash_seed) | orphans.label()
        order = encode({"op": "launch", "plan": plan._asdict()})
        return WardenPool(lambda far: self._launch(far, plan, env), spare=0, greeting=order)

    async def close(self) -> None:
        """Every link is closed by now, so the trees are ending by themselves."""
        for _ in range(2):
            if self._running:
                await asyncio.wait(self._running.values(), timeout=_PATIENCE_S)
            for launcher in self._running:
                launcher.terminate()

    def _launch(self, far: socket.socket, plan: Plan, env: dict[str, str]) -> None:
        script = nameless_copy(bundle.script())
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
        self._running[launcher] = asyncio.ensure_future(self._see_out(launcher, plan))

    async def _see_out(self, launcher: subprocess.Popen[bytes], plan: Plan) -> None:
        assert launcher.stdout
        try:
            await log_until_closed(launcher.stdout)
            if await asyncio.to_thread(launcher.wait):
                await asyncio.to_thread(_clear, plan)
        finally:
            del self._running[launcher]


async def log_until_closed(pipe: IO[bytes]) -> None:
    """The launcher and every warden hold its output pipe, so the pipe's end is the tree's."""
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    try:
        while said := await reader.read(_LAST_WORDS):
            log.warning("the guest agent said: %s", said.decode(errors="replace"))
    finally:
        transport.close()


def _clear(plan: Plan) -> None:
    """What a launcher does at its end, unless it is killed."""
    for directory in set(plan.cgroups.values()):
        cgroups.remove(directory)
    with suppress(OSError):
        folders.remove_path(plan.directory)
