"""The processes of the workspaces that are on a node."""

import itertools
from functools import partial
from time import monotonic
from typing import Any

from ...sandboxes.egress.proxy import Network, Proxy
from ...sandboxes.protocol import (
    NotStarted,
)
from ...sandboxes.workspaces import Ended, Resident
from ..rungs.local import LocalRungs
from ..rungs.protocol import with_workspaces
from . import wire
from .events import EventQueue, FrontChannel
from .node_jobs import NodeJobs
from .sessions import NodeSessions
from .transfers import NodeFiles
from .wire import PackedJob, PackedResult


class NodeWorkspaces:
    """Serves the front's calls on workspaces, which it knows by number."""

    def __init__(
        self, rungs: LocalRungs, jobs: NodeJobs, files: NodeFiles, proxy: Proxy, events: EventQueue
    ) -> None:
        self._rungs, self._jobs, self._files = rungs, jobs, files
        self._proxy, self._events = proxy, events
        self._residents: dict[int, Resident] = {}
        self._numbers = itertools.count()
        self.sessions = NodeSessions()

    async def open(self, channel: FrontChannel, rung: str, sent: PackedJob, life_s: float) -> Any:
        """Open a workspace. Return its number, memory, file bytes and its container's age."""
        sandbox = with_workspaces(self._rungs[rung])
        if not self._rungs.registry.make_room(0):
            raise NotStarted("its memory budget is full")
        attempt = partial(sandbox.open_workspace, await self._jobs.unpack(channel, sent), life_s)
        resident = await self._jobs.dispatch(rung, attempt, is_plain=False)
        self._rungs.registry.charge(resident)
        self._residents[number := next(self._numbers)] = resident
        resident.on_pip = lambda: self._events.tell("pip", number)
        resident.on_death = lambda _: self._report(number, resident)
        resident.on_loss = partial(self._events.tell, "interpreter_lost", number)
        began = resident.container_started_at
        age_s = None if began is None else monotonic() - began
        return number, resident.memory_bytes, resident.file_bytes, age_s

    async def call(self, channel: FrontChannel, number: int, sent: PackedJob) -> PackedResult:
        """Run a job in a workspace."""
        async with self._jobs.memory_for(channel, sent.job):
            return await self.act(channel, number, "execute", sent)

    async def act(self, channel: FrontChannel, number: int, action: str, *arguments: Any) -> Any:
        """Do one action on a workspace, and report its state afterwards."""
        if not (resident := self._residents.get(number)):
            raise Ended("its process has ended")
        try:
            match action, arguments:
                case "execute", [sent]:
                    return wire.packed(
                        await resident.execute(await self._jobs.unpack(channel, sent), channel)
                    )
                case "connect", [kind, memory_bytes]:
                    report = partial(self._report, number, resident)
                    return await self.sessions.open(resident, report, kind, memory_bytes)
                case "save_files", [kind]:
                    return await resident.save_files(kind, channel.give)
                case "restore_files", [kind]:
                    return await resident.restore_files(kind, channel.chunks())
                case "digest_variables", [limits]:
                    return await resident.digest_variables(limits)
                case "save_variables", [limits, digests, most_bytes, settings]:
                    return await resident.save_variables(
                        channel.give, limits, digests, most_bytes, settings
                    )
                case "load_variables", [limits, env]:
                    return await resident.load_variables(channel.chunks(), limits, env)
                case "add_layer", [directory]:
                    return await resident.add_layer(await self._files.copy_of(directory))
                case "freeze", [rung, sent, life_s]:
                    return await self._freeze(resident, rung, sent, life_s)
                case "stop", [reason]:
                    return resident.stop(reason)
                case "close", [reason]:
                    return resident.close(reason)
                case "use_network", [access]:
                    return await resident.use_network(Network(access, self._proxy))
                case "imported", [modules]:
                    return await resident.imported(modules)
                case _:
                    raise ValueError(f"a workspace has no action {action}")
        finally:
            self._report(number, resident)

    def close(self) -> None:
        """End every workspace's process."""
        for resident in list(self._residents.values()):
            resident.close("the service stopped")

    async def _freeze(self, resident: Resident, rung: str, sent: bytes, life_s: float) -> Any:
        sandbox = with_workspaces(self._rungs[rung])
        lease = await sandbox.freeze(resident, await self._files.blueprint(sent), life_s)
        resident.close("it has become a branch point")
        with lease as parent:
            self._rungs.registry.keep_warm(lease.entry)  # until the front says otherwise
            return self._jobs.facts_of(rung, parent)

    def _report(self, number: int, resident: Resident) -> None:
        """Tell the front of a workspace's size, and forget the workspace if it has ended."""
        ended = None if resident.is_stopped else resident.ended  # its files are yet to be saved
        self._events.tell("resident", number, resident.memory_bytes, resident.file_bytes, ended)
        if ended:
            self._residents.pop(number, None)
            self._rungs.registry.release(resident)
