"""Starts the guest agent in containers, and removes those that have ended or were forgotten."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ..agent import bundle, environment
from ..agent.warden_pool import WardenPool
from ..guest.system import command
from ..guest.system.frames import encode
from ..host import capacity
from ..host.streams import log_until_closed, unix_listener
from ..jail.namespaces import HOSTNAME
from ..jail.plan import Plan
from ..processes.agents import HostJail
from ..protocol import MIB, RungSettings, Unavailable
from ..registry import WarmParentRegistry
from . import seccomp_profile
from .engine import ContainerEngine, NotInEngine
from .images import WITHOUT_NAMESPACES, Image, guest_user

if TYPE_CHECKING:
    from docker import APIClient

log = logging.getLogger(__name__)

RUNG = "container_fork"
LABEL = "warmgraph"
APPARMOR_PROFILE = "warmgraph-container"
_JAIL_DIRECTORY = "/sandbox/0"
_HANDOVER_SOCKET = "/run/warmgraph.sock"
# The engine cannot hand a container a descriptor, so the container comes to fetch them.
_FETCH_FDS = f"""
import os, socket, sys
with socket.socket(socket.AF_UNIX) as service:
    service.connect("{_HANDOVER_SOCKET}")
    script, link, output = socket.recv_fds(service, 1, 3)[1]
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


@dataclass(eq=False)
class _RegisteredContainer:
    """A container's entry in the registry, which closes it at the age cap whatever runs in it."""

    remove: Callable[[], None]
    memory_bytes: int = _OVERHEAD_BYTES
    age_s: float = 0.0

    def close(self, reason: str) -> None:
        """Remove the container."""
        self.remove()


class Containers:
    """The containers that this service runs."""

    def __init__(
        self, engine: ContainerEngine, settings: RungSettings, registry: WarmParentRegistry
    ) -> None:
        self._engine, self._settings, self._registry = engine, settings, registry
        self._tasks: set[asyncio.Task[None]] = set()
        self._profile_options: list[str] = []

    async def start(
        self, image: Image, jail: HostJail, layer: str | None, hash_seed: str | None
    ) -> WardenPool:
        """Start the agent in a new container, which ends with it, and return its first warden."""
        began = time.monotonic()
        also = [layer] if layer else []
        plan = Plan(
            jail.namespaces,
            jail.landlock,
            _JAIL_DIRECTORY,
            [*image.readable, *also, *([] if jail.namespaces else WITHOUT_NAMESPACES)],
            {},
            self._settings.disk_bytes,
            shares_directories=self._settings.share_directories,
        )
        env = environment.for_agent(image.env, hash_seed)
        agent = command.start_agent(image.python, 10, "launch", 11)
        argv = [image.python, "-I", "-S", "-c", _FETCH_FDS, *agent]
        name = self._new_name()
        path = self._settings.scratch / f"handover-{next(_numbers)}"
        with ExitStack() as undo, unix_listener(path) as listener:
            path.chmod(0o666)  # only we and the engine can enter its directory
            listener.setblocking(False)
            undo.callback(self._remove, name)
            mounts = {each: each for each in (*image.mounts, *also)} | {_HANDOVER_SOCKET: str(path)}
            await self._create_and_start(name, image, argv, env, mounts, jail.namespaces)
            connection = await self._accept(name, listener)
            undo.pop_all()
        output, written = os.pipe()
        near, far = socket.socketpair()
        with connection, far, suppress(OSError):  # the warm-up will find that it has gone
            try:
                script = command.nameless_copy(bundle.script())
                socket.send_fds(connection, [b"."], [script, far.fileno(), written])
                os.close(script)
            finally:
                os.close(written)
        self._in_background(self._hold_until_ended(name, output, began))
        return WardenPool.of_one(near, greeting=encode({"op": "launch", "plan": plan._asdict()}))

    async def output_of(self, image: Image, program: str) -> str:
        """Return what a short program prints in a container of its own, or why it did not start."""
        name = self._new_name()
        try:
            await self._create_and_start(name, image, [image.python, "-c", program], {}, {})
            async with asyncio.timeout(_START_S):
                return await self._output_at_exit(name)
        except TimeoutError:
            return f"it did not end in {_START_S} s"
        except Unavailable as failure:
            if "executable" not in str(failure):
                raise
            return str(failure)
        finally:
            self._remove(name)

    async def sweep(self) -> list[str]:
        """Remove and name any service's expired containers, which it finds by their labels."""
        wanted = {"label": [f"{LABEL}.rung", f"{LABEL}.max-age-s"]}
        listed = await self._engine.call(lambda api: api.containers(all=True, filters=wanted))
        removed = []
        for found in filter(_is_expired, listed):
            with suppress(NotInEngine):
                await self._engine.call(partial(_force_remove, found["Id"]))
                removed.append(f"container {found['Id'][:12]}")
        return removed

    async def close(self) -> None:
        """Wait for containers to be removed. The age cap or a sweep ends any that are left."""
        deadline = time.monotonic() + _CLOSE_S
        while self._tasks and (left_s := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left_s)
        for task in self._tasks:
            task.cancel()

    def _new_name(self) -> str:
        """Return a container name.

        It is known before the engine answers, so that a container can be removed even if its caller
        has left.
        """
        return f"{self._settings.scratch.name}-{next(_numbers)}"

    async def _create_and_start(
        self,
        name: str,
        image: Image,
        argv: Sequence[str],
        env: Mapping[str, str],
        mounts: Mapping[str, str],
        namespaces: bool = False,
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
            "HostConfig": self._host_config(mounts, await self._profiles() if namespaces else []),
        }

        def create_and_start(api: APIClient) -> None:
            api.create_container_from_config(config, name)
            api.start(name)

        try:
            await self._engine.call(create_and_start)
        except Unavailable as failure:
            if "bind source path does not exist" in str(failure):
                failure.fix = (
                    "The engine has to see the service's files under the same paths: run the "
                    "service on the engine's host, with TMPDIR outside any private /tmp."
                )
            raise

    async def _profiles(self) -> list[str]:
        """Return the security options that allow namespaces, in the form that this engine takes."""
        if not self._profile_options:
            info, version = await self._engine.call(lambda api: (api.info(), api.version()))
            options = [f"seccomp={seccomp_profile.text()}"]
            if any("Podman" in part["Name"] for part in version.get("Components") or ()):
                # It takes a profile by its path, and ignores an empty `MaskedPaths`.
                path = self._settings.scratch / "seccomp.json"
                path.write_text(seccomp_profile.text())
                options = [f"seccomp={path}", "unmask=ALL"]
            # Podman refuses a profile on a host without AppArmor.
            if any("apparmor" in option for option in info.get("SecurityOptions") or ()):
                options.append(f"apparmor={APPARMOR_PROFILE}")
            self._profile_options = options
        return self._profile_options

    def _host_config(self, mounts: Mapping[str, str], profiles: list[str]) -> dict[str, Any]:
        """Return the engine's settings that confine a container and limit its resources."""
        settings = self._settings
        memory = settings.container_memory_bytes or self._registry.memory_bytes
        config: dict[str, Any] = {
            "NetworkMode": "none",
            "IpcMode": "private",
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            # SELinux would deny a labelled container the service's socket and interpreter.
            "SecurityOpt": ["no-new-privileges", "label=disable"],
            "Init": False,
            "Memory": memory,
            "MemorySwap": memory,
            "PidsLimit": settings.container_processes,
            "Tmpfs": {
                os.path.dirname(_JAIL_DIRECTORY): f"rw,exec,nosuid,nodev,mode=1777,size={memory}"
            },
            "Mounts": [
                {"Type": "bind", "Source": source, "Target": target, "ReadOnly": True}
                for target, source in mounts.items()
            ],
            # Only what is printed before the agent starts goes there.
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
        }
        # Only when there is a limit, since a rootless engine may lack the CPU controller.
        cpus = min(settings.container_cpus or capacity.cpus(), capacity.cpus())
        if cpus < (os.cpu_count() or 1):
            config["NanoCpus"] = int(cpus * 1e9)
        if profiles:  # compose.yaml gives the reason for each of these
            config["SecurityOpt"] += profiles
            config |= {"MaskedPaths": [], "ReadonlyPaths": []}
        return config

    async def _accept(self, name: str, listener: socket.socket) -> socket.socket:
        """Return the connection that a new container makes. Raises Unavailable if none comes."""
        accepting = asyncio.ensure_future(asyncio.get_running_loop().sock_accept(listener))
        end = asyncio.ensure_future(self._output_at_exit(name))
        try:
            await asyncio.wait(
                [accepting, end], timeout=_START_S, return_when=asyncio.FIRST_COMPLETED
            )
            if accepting.done():
                return accepting.result()[0]
            said = end.result().strip()[-500:] if end.done() else f"nothing in {_START_S} s"
            raise Unavailable(
                f"the agent did not start in its container, which said: {said}",
                "Let every user read the guests' interpreter (`chmod -R a+rX` its directory), "
                "or name an image with --container-image.",
            )
        finally:
            accepting.cancel()
            end.cancel()
            await asyncio.gather(accepting, end, return_exceptions=True)

    async def _output_at_exit(self, name: str) -> str:
        """Wait for a container to stop, and return its log."""
        while True:
            await asyncio.sleep(0.1)
            state = (await self._engine.call(lambda api: api.inspect_container(name)))["State"]
            if not state["Running"]:
                output = await self._engine.call(lambda api: api.logs(name))
                return output.decode(errors="replace")

    async def _hold_until_ended(self, name: str, output: int, began: float) -> None:
        """Keep a container in the registry until its processes have closed `output`."""
        life_s = self._registry.max_age_s - (time.monotonic() - began)
        container = _RegisteredContainer(partial(self._remove, name))
        lease = self._registry.adopt("container", name, container, life_s)
        with lease:
            await log_until_closed(open(output, "rb", buffering=0))  # noqa: SIM115
        self._registry.discard(lease.entry, "its processes have ended")

    def _remove(self, name: str) -> None:
        """Remove a container in the background."""

        async def remove() -> None:
            try:
                await self._engine.call(partial(_force_remove, name))
            except NotInEngine:
                pass
            except Unavailable as failure:
                log.warning("container %s is left to the sweep: %s", name, failure)

        self._in_background(remove())

    def _in_background(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _force_remove(name: str, api: APIClient) -> None:
    try:
        api.remove_container(name, v=True, force=True)
    except OSError as refusal:
        if "already in progress" not in str(refusal):
            raise


def _is_expired(container: Mapping[str, Any]) -> bool:
    """Say whether a container has exited or passed its age cap.

    One that is only created may be about to be started, so it too has until its cap.
    """
    try:
        max_age_s = float(container["Labels"][f"{LABEL}.max-age-s"])
    except (KeyError, ValueError):
        return False
    has_exited = container["State"] in ("exited", "dead", "stopped")
    return has_exited or time.time() - container["Created"] > max_age_s + 1  # whole seconds
