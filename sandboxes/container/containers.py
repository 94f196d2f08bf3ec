"""Starts the agent in a container, sees the container to its end, and sweeps up forgotten ones."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..agent import bundle, environment
from ..agent.warden_pool import WardenPool
from ..guest.snippet.script import nameless_copy
from ..guest.system import command
from ..guest.system.frames import encode
from ..host import capacity
from ..host.trees import log_until_closed
from ..jail.namespaces import HOSTNAME
from ..jail.plan import Plan
from ..protocol import MIB, RungSettings, Unavailable
from ..registry import WarmParentRegistry
from .engine import Absent, Engine
from .images import Image, guest_user

if TYPE_CHECKING:
    from docker import APIClient

log = logging.getLogger(__name__)

RUNG = "container_fork"
LABEL = "warmgraph"
_TREE = "/sandbox/0"
_DOOR = "/run/warmgraph.sock"
# The engine cannot hand a container a descriptor, so the container comes to fetch them.
_KNOCK = f"""
import os, socket, sys
with socket.socket(socket.AF_UNIX) as door:
    door.connect("{_DOOR}")
    script, link, output = socket.recv_fds(door, 1, 3)[1]
for fd, number in ((output, 1), (output, 2), (script, 10), (link, 11)):
    os.dup2(fd, number)
for fd in (script, link, output):
    os.close(fd)
os.execv(sys.argv[1], sys.argv[1:])
"""
_START_S = 60
_CLOSE_S = 10
# The engine's shim and its record of the container.
_OVERHEAD_BYTES = 12 * MIB
_numbers = itertools.count()


class _Held:
    """A container, as the registry holds it: it is closed at the cap, whatever runs in it."""

    memory_bytes, age_s = _OVERHEAD_BYTES, 0.0

    def __init__(self, end: Callable[[], object]) -> None:
        self._end = end

    def close(self, reason: str) -> None:
        self._end()


class Containers:
    def __init__(
        self, engine: Engine, settings: RungSettings, registry: WarmParentRegistry
    ) -> None:
        self._engine, self._settings, self._registry = engine, settings, registry
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, image: Image, landlock: int, layer: str | None, hash_seed: str | None
    ) -> WardenPool:
        """The first cell of a tree in a new container, which ends when the tree does."""
        also, began = [layer] if layer else [], time.monotonic()
        plan = Plan(False, landlock, _TREE, [*image.readable, *also], {}, self._settings.disk_bytes)
        env = environment.for_agent(image.env, hash_seed)
        agent = command.start_agent(image.python, 10, "launch", 11)
        argv = [image.python, "-I", "-S", "-c", _KNOCK, *agent]
        name = self._new_name()
        with ExitStack() as undo, self._door() as (listener, path):
            undo.callback(self._remove, name)
            mounts = {each: each for each in (*image.mounts, *also)} | {_DOOR: str(path)}
            await self._run(name, image, argv, env, mounts)
            connection = await self._await_knock(name, listener)
            undo.pop_all()
        output, written = os.pipe()
        near, far = socket.socketpair()
        with connection, far, suppress(OSError):  # the warm-up will find that it has gone
            try:
                script = nameless_copy(bundle.script())
                socket.send_fds(connection, [b"."], [script, far.fileno(), written])
                os.close(script)
            finally:
                os.close(written)
        self._spawn(self._see_out(name, output, began))
        return WardenPool.of_one(near, greeting=encode({"op": "launch", "plan": plan._asdict()}))

    async def ask(self, image: Image, program: str) -> str:
        """What a short program prints in a container of its own, or why it could not start."""
        name = self._new_name()
        try:
            await self._run(name, image, [image.python, "-c", program], {}, {})
            async with asyncio.timeout(_START_S):
                return await self._last_words(name)
        except TimeoutError:
            return f"it did not end in {_START_S} s"
        except Unavailable as hindrance:
            if "executable" not in str(hindrance):
                raise
            return str(hindrance)
        finally:
            self._remove(name)

    async def sweep(self) -> list[str]:
        """From labels alone, so it needs no memory of who started what."""
        wanted = {"label": [f"{LABEL}.rung", f"{LABEL}.max-age-s"]}
        listed = await self._engine.call(lambda api: api.containers(all=True, filters=wanted))
        removed = []
        for found in filter(_is_spent, listed):
            with suppress(Absent):
                await self._engine.call(partial(_force_remove, found["Id"]))
                removed.append(f"container {found['Id'][:12]}")
        return removed

    async def close(self) -> None:
        """After the registry has drained. What an engine leaves undone, the cap or a sweep does."""
        deadline = time.monotonic() + _CLOSE_S
        while self._tasks and (left_s := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left_s)
        for task in self._tasks:
            task.cancel()

    def _new_name(self) -> str:
        """Known before the engine answers, so that one made for a caller who has left can go."""
        return f"{self._settings.scratch.name}-{next(_numbers)}"

    async def _run(
        self,
        name: str,
        image: Image,
        argv: Sequence[str],
        env: Mapping[str, str],
        mounts: Mapping[str, str],
    ) -> None:
        max_age_s = self._registry.max_age_s
        labels = {"rung": RUNG, "max-age-s": f"{max_age_s:g}", "owner": self._settings.scratch.name}
        config = {
            "Image": image.id,
            "Entrypoint": command.expiring(argv, max_age_s),
            "Cmd": [],
            "Env": [f"{key}={value}" for key, value in env.items()],
            "User": "{}:{}".format(*guest_user()),
            "Hostname": HOSTNAME,
            "WorkingDir": "/",
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": {f"{LABEL}.{key}": value for key, value in labels.items()},
            "HostConfig": self._confinement(mounts),
        }

        def create_and_start(api: APIClient) -> None:
            api.create_container_from_config(config, name)
            api.start(name)

        try:
            await self._engine.call(create_and_start)
        except Unavailable as hindrance:
            if "bind source path does not exist" in str(hindrance):
                hindrance.fix = (
                    "The engine has to see the service's files under the same paths: run the "
                    "service on the engine's host, with TMPDIR outside any private /tmp."
                )
            raise

    def _confinement(self, mounts: Mapping[str, str]) -> dict[str, Any]:
        settings = self._settings
        memory = settings.container_memory_bytes or self._registry.memory_bytes
        return {
            "NetworkMode": "none",
            "IpcMode": "private",
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "Init": False,
            "Memory": memory,
            "MemorySwap": memory,
            "NanoCpus": int(min(settings.container_cpus or 1e6, capacity.cpus()) * 1e9),
            "PidsLimit": settings.container_processes,
            "Tmpfs": {os.path.dirname(_TREE): f"rw,exec,nosuid,nodev,mode=1777,size={memory}"},
            "Mounts": [
                {"Type": "bind", "Source": source, "Target": target, "ReadOnly": True}
                for target, source in mounts.items()
            ],
            # Only what is printed before the agent starts goes there.
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
        }

    @contextmanager
    def _door(self) -> Iterator[tuple[socket.socket, Path]]:
        """Open to all, inside a directory that only we and the engine can enter."""
        path = self._settings.scratch / f"door-{next(_numbers)}"
        with ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")  # the whole path may be too long
            stack.callback(path.unlink)
            path.chmod(0o666)
            listener.listen()
            listener.setblocking(False)
            yield listener, path

    async def _await_knock(self, name: str, listener: socket.socket) -> socket.socket:
        knock = asyncio.ensure_future(asyncio.get_running_loop().sock_accept(listener))
        end = asyncio.ensure_future(self._last_words(name))
        try:
            await asyncio.wait([knock, end], timeout=_START_S, return_when=asyncio.FIRST_COMPLETED)
            if knock.done():
                return knock.result()[0]
            said = end.result().strip()[-500:] if end.done() else f"nothing in {_START_S} s"
            raise Unavailable(
                f"the agent did not start in its container, which said: {said}",
                "Let every user read the guests' interpreter (`chmod -R a+rX` its directory), "
                "or name an image with --container-image.",
            )
        finally:
            knock.cancel()
            end.cancel()
            await asyncio.gather(knock, end, return_exceptions=True)

    async def _last_words(self, name: str) -> str:
        while True:
            await asyncio.sleep(0.1)
            state = (await self._engine.call(lambda api: api.inspect_container(name)))["State"]
            if not state["Running"]:
                return (await self._engine.call(lambda api: api.logs(name))).decode(
                    errors="replace"
                )

    async def _see_out(self, name: str, output: int, began: float) -> None:
        life_s = self._registry.max_age_s - (time.monotonic() - began)
        lease = self._registry.adopt("container", name, _Held(partial(self._remove, name)), life_s)
        with lease:
            await log_until_closed(open(output, "rb", buffering=0))  # noqa: SIM115
        self._registry.discard(lease.entry, "its processes have ended")

    def _remove(self, name: str) -> None:
        async def remove() -> None:
            try:
                await self._engine.call(partial(_force_remove, name))
            except Absent:
                pass
            except Unavailable as hindrance:
                log.warning("container %s is left to the sweep: %s", name, hindrance)

        self._spawn(remove())

    def _spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _force_remove(name: str, api: APIClient) -> None:
    try:
        api.remove_container(name, v=True, force=True)
    except OSError as refusal:
        if "already in progress" not in str(refusal):
            raise


def _is_spent(container: Mapping[str, Any]) -> bool:
    """One that is only created may be about to be started, so it too has until its cap."""
    try:
        max_age_s = float(container["Labels"][f"{LABEL}.max-age-s"])
    except (KeyError, ValueError):
        return False
    has_exited = container["State"] in ("exited", "dead", "stopped")
    return has_exited or time.time() - container["Created"] > max_age_s + 1  # whole seconds
