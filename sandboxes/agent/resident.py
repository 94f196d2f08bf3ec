"""A workspace that runs the guest agent."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import AsyncIterable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from ..guest.system.frames import Message, encode
from ..guest.system.messages.answers import BecameParentFrame, DoneFrame, RefusedFrame, ResultFrame
from ..guest.system.messages.file_log import ReplayKind, ScanKind
from ..guest.system.messages.orders import CallFrame, OpenFrame
from ..guest.system.messages.sessions import SessionKind
from ..jail.plan import MAX_BRANCH_DEPTH
from ..protocol import MIB, Channel, Job, Limits, SandboxFatalError, SandboxResult
from ..tasks import unattended
from ..workspaces import Declined, Ended, NoInterpreter, Resident, Session, Sink
from . import environment, orders
from .exchange import Answer, Exchange
from .link import Link
from .saving.file_log import FileLogClient
from .saving.variables import checked_report, receive_all, send_all, variables_order
from .sessions import SessionOpener

if TYPE_CHECKING:
    from ..egress.proxy import Network, OpenPort

# A warden, and a child that has done nothing yet.
_SMALLEST_BYTES = 4 * MIB
# A frozen workspace is charged for its children's page tables.
_FORK_BYTES = 256 * MIB


class OwnMachine(Protocol):
    """A virtual machine that holds only this workspace."""

    async def ship(self, directory: str) -> str:
        """Copy a directory into the machine, and return its path there."""
        ...

    def close(self, reason: str) -> None:
        """End the machine."""


class AgentResident(Resident):
    """The service's handle on one workspace, through the link to its warden."""

    def __init__(
        self, link: Link, limits: Limits, depth: int, container_started_at: float | None
    ) -> None:
        super().__init__(container_started_at)
        self.depth = depth
        self.machine: OwnMachine | None = None
        self.memory_bytes = self._base_bytes = _SMALLEST_BYTES
        self.limits = limits
        self._link = link
        self._previous: asyncio.Task[Any] | None = None
        self._port: OpenPort | None = None
        self._opening_port = asyncio.Lock()
        self._sessions = SessionOpener(self._note_file_bytes, lambda: self.on_pip())
        self._file_log = FileLogClient()
        link.listener = self

    def count_setup(self, size: int) -> None:
        """Count the memory of a snapshot's setup that this process has done for itself."""
        self._base_bytes += size
        self.memory_bytes += size

    async def open(self, job: Job, life_s: float) -> None:
        """Make the warden's waiting child a workspace, with the job's variables and limits."""
        limits = orders.limits_field(job.limits)
        order: OpenFrame = {
            "op": "open",
            "imports": list(job.imports),
            "env": dict(job.env),
            "limits": limits,
            "max_age_s": life_s,
        }
        frames = await orders.frames_for(job, order)
        answer, _ = await self._ask(
            frames, DoneFrame, open_fds=lambda: [self._file_log.connect(), self._sessions.connect()]
        )
        self._note_file_bytes(answer["file_bytes"])

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run one call, and note how much memory the workspace then holds."""
        environment.refuse_if_too_late(job, seed_is_set=False)
        if job.network:
            await self.use_network(job.network)
        fields = orders.snippet_fields(job, may_show=True)
        order: CallFrame = {"op": "call", **fields, "code_bytes": len(job.code)}
        frames = await orders.frames_for(job, order)
        answer, exchange = await self._ask(frames, ResultFrame, job=job, channel=channel)
        self._note_memory(answer)
        return exchange.result

    async def save_files(self, kind: ScanKind, sink: Sink) -> tuple[int, str | None]:
        """Save the files. That goes on working once frozen, unless the machine has been saved."""
        return await self._file_log.save(kind, sink)

    async def restore_files(self, kind: ReplayKind, log: AsyncIterable[bytes]) -> None:
        await self._file_log.restore(kind, log)

    async def digest_variables(self, limits: Limits) -> dict[str, str]:
        order = variables_order("digest", limits)
        return await self._transfer(order, limits, partial(receive_all, sink=_discard))

    async def save_variables(
        self,
        sink: Sink,
        limits: Limits,
        digests: dict[str, str],
        most_bytes: int,
        settings: list[dict[str, str]],
    ) -> dict[str, str]:
        order = variables_order("save", limits, digests, most_bytes, settings=settings)
        return await self._transfer(order, limits, partial(receive_all, sink=sink))

    async def load_variables(
        self, save: AsyncIterable[bytes], limits: Limits, env: dict[str, str]
    ) -> dict[str, str]:
        order = variables_order("load", limits, env=env)
        return await self._transfer(order, limits, partial(send_all, chunks=save))

    async def connect(self, kind: SessionKind, memory_bytes: int | None = None) -> Session:
        """Open a session for a command or a file operation."""
        if self.ended:
            raise Ended(self.ended)
        return self._sessions.open(kind, memory_bytes)

    async def use_network(self, network: Network) -> dict[str, str]:
        """Open the proxy's port, or renew its limits. Returns the variables that lead to it."""
        async with self._opening_port:
            if self._port:
                self._port.renew(network.access)
                return network.variables()

            def open_port() -> list[int]:
                self._port = network.open()
                return [self._port.wardens_end]

            try:
                await self._ask(network.frame(is_order=True), DoneFrame, open_fds=open_port)
            except (Declined, Ended) as failure:
                self._close_port()
                if isinstance(failure, Ended):
                    raise
                raise Declined(f"the proxy's port, 3128, could not be opened ({failure})") from None
        return network.variables()

    async def imported(self, modules: list[str]) -> list[str]:
        """Return those of these top-level modules that the workspace has imported."""
        try:
            await self._use_layer(None, modules)
        except Declined as refusal:
            return list(refusal.modules)
        return []

    async def add_layer(self, directory: str) -> None:
        """Copy a directory of packages into the workspace, and put it on its path."""
        if self.machine:
            await self.machine.ship(directory)
        name = f".packages-{os.path.basename(directory)}"
        order = encode({"op": "layer", "name": name})
        await self._ask(order, DoneFrame, open_fds=lambda: [os.open(directory, os.O_RDONLY)])
        await self._use_layer(name, [])

    async def freeze(self) -> tuple[Link, Message]:
        """Make the workspace a parent. Returns the link to its spawner, and its report."""
        if self.depth >= MAX_BRANCH_DEPTH:
            raise Declined(
                f"it lies {self.depth} snapshots and branch points deep, and the limit is "
                f"{MAX_BRANCH_DEPTH}, since namespaces nest only 32 deep",
                fix="Branch an earlier point",
            )
        limits = replace(self.limits, memory_bytes=self.limits.memory_bytes + _FORK_BYTES)
        self._link.expects_fds = True
        order = encode({"op": "freeze", "limits": orders.limits_field(limits)})
        answer, _ = await self._ask(order, BecameParentFrame, ResultFrame)
        if self.ended:
            raise Ended(self.ended)
        if answer["op"] != "warmed":
            raise Declined("its interpreter was lost meanwhile", fix="Its files are kept")
        if self.machine:
            self._file_log.close("its machine is being saved")
        self.ended = "it has become a branch point"
        self._close_port()
        return self._link, answer["report"] | {"depth": answer["depth"]}

    def take_over(self, child: AgentResident) -> None:
        """Go on in a child of the frozen process, after its machine could not be saved."""
        self.depth = child.depth
        self.ended = None
        self._sessions.close("the workspace was branched")
        self._sessions = child._sessions
        self._sessions.report_to(self._note_file_bytes, lambda: self.on_pip())
        self._file_log = child._file_log
        self._link = child._link
        self._link.listener = self

    def stop(self, reason: str) -> None:
        """Close all but the files' log. The warden then empties its cell, and serves only that."""
        if not self.ended:
            self.ended, self.is_stopped = reason, True
            listener = self._link.listener
            self._link.close()
            self._close_port()
            self._sessions.close(reason)
            listener.on_close(self._link, reason)  # which may be a call under way

    def close(self, reason: str) -> None:
        """End the workspace, its machine if it has one, and any call under way."""
        self._file_log.close(reason)
        self.stop(reason)
        if self.is_stopped:  # and not frozen, which leaves its machine to the branch point
            self.is_stopped = False
            if self.machine:
                self.machine.close(reason)

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        """Take a frame between calls as the workspace's end, since only a fault comes then."""
        self._die(str(message.get("message")))

    def on_close(self, link: Link, reason: str) -> None:
        """Note that the workspace's warden has gone."""
        self._die(reason)

    def _close_port(self) -> None:
        if self._port:
            self._port.close()
        self._port = None

    def _die(self, reason: str) -> None:
        """Close the workspace and report its death, unless it has ended already."""
        if not self.ended:
            self.close(reason)
            self.on_death(reason)

    def _note_memory(self, answer: ResultFrame) -> None:
        if answer["held_bytes"] is not None:
            self.memory_bytes = self._base_bytes + answer["held_bytes"]
            self.file_bytes = answer["file_bytes"]

    def _lose_interpreter(self, reason: str) -> None:
        self.memory_bytes = _SMALLEST_BYTES + self.file_bytes
        self.on_loss(reason)

    async def _transfer(
        self,
        order: bytes,
        limits: Limits,
        pump: Callable[[socket.socket], Coroutine[Any, Any, None]],
    ) -> dict[str, str]:
        """Send an order about the variables, while `pump` serves its socket. Returns its report."""
        near, far = socket.socketpair()
        near.setblocking(False)
        pumping = unattended(asyncio.create_task(pump(near)))
        try:
            with far:
                answer, exchange = await self._ask(
                    order, ResultFrame, open_fds=lambda: [os.dup(far.fileno())], limits=limits
                )
            if answer["held_bytes"] is None or exchange.result.status != "ok":
                raise Declined(_cause_of_death(answer, exchange.result))
            await asyncio.wait_for(pumping, limits.timeout_s)
        except Declined:
            if pumping.done() and (failure := pumping.exception()):
                raise failure from None  # which is why the interpreter could not go on
            raise
        finally:
            pumping.cancel()
            await asyncio.wait([pumping])
            near.close()
        self._note_memory(answer)
        return checked_report(exchange.result.vars.get("report"))

    def _note_file_bytes(self, file_bytes: int) -> None:
        self.memory_bytes += file_bytes - self.file_bytes
        self.file_bytes = file_bytes

    async def _use_layer(self, name: str | None, modules: list[str]) -> None:
        """Put a copied layer on the path. Raises Declined if any of `modules` is imported."""
        limits = orders.limits_field(self.limits)
        order = encode({"op": "use_layer", "name": name, "modules": modules, "limits": limits})
        answer, _ = await self._ask(order, ResultFrame)
        if answer["held_bytes"] is None:
            raise Declined("its interpreter was lost meanwhile")

    async def _ask(
        self,
        frames: bytes,
        *answers: type[Answer],
        open_fds: Callable[[], Sequence[int]] = tuple,
        job: Job | None = None,
        channel: Channel | None = None,
        limits: Limits | None = None,
        is_repeat: bool = False,
    ) -> tuple[Answer, Exchange]:
        """Send one order after those before it, and return the answer. A refusal is Declined.

        The exchange is a task of its own, which outlives a caller who gives up.
        """
        while self._previous and not self._previous.done():
            await asyncio.wait([self._previous])
        if self.ended:
            raise Ended(self.ended)
        limits = job.limits if job else limits or self.limits

        def take_back(_: Link | None) -> None:
            """Listen again at once: the link's end may follow in this read, and say less."""
            self._link.listener = self
            last = exchange.answer
            if last and last["op"] == "result" and last["held_bytes"] is None:
                self._lose_interpreter(_cause_of_death(last, exchange.result))
            elif last and last["op"] == "refused" and "has_interpreter" in last and last["message"]:
                self._lose_interpreter(f"between calls, {last['message'][:1000]}")

        exchange = Exchange(self._link, limits, channel or Channel(), take_back)

        async def run() -> Any:
            try:
                return await exchange.run(frames, RefusedFrame, *answers, job=job, fds=open_fds())
            except SandboxFatalError as fault:
                self._die(str(fault))
                if fault.partial and job:
                    raise
                raise Ended(self.ended) from None

        task = self._previous = asyncio.create_task(run())
        unattended(task)
        try:
            answer = await asyncio.shield(task)
        except asyncio.CancelledError:
            exchange.cancel()
            raise
        if answer["op"] == "refused" and "has_interpreter" in answer:
            if not answer["has_interpreter"] or is_repeat:
                raise NoInterpreter
            return await self._ask(
                frames,
                *answers,
                open_fds=open_fds,
                job=job,
                channel=channel,
                limits=limits,
                is_repeat=True,
            )
        if answer["op"] == "refused":
            raise _declined(answer)
        return answer, exchange


def _declined(refusal: RefusedFrame) -> Declined:
    """Return the exception for a workspace's refusal, with the same fields."""
    return Declined(
        refusal["message"],
        refusal.get("errno"),
        fix=refusal.get("fix", ""),
        modules=refusal.get("modules", ()),
    )


def _cause_of_death(answer: ResultFrame, result: SandboxResult) -> str:
    """Return in words why a job ended its interpreter, and at which variable, if it was at one."""
    code = result.exit_code or 0
    cause = f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
    if result.error:
        cause = result.error["message"][:1000]
    return (
        f"{cause}, at the variable {answer['importing'][:200]!a}" if answer["importing"] else cause
    )


async def _discard(_: bytes) -> None:
    """Take bytes that nobody wants."""
