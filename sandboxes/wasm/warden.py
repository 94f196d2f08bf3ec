"""A worker's other half, which runs no wasm: it speaks to the service, and enforces the limits.

It keeps the protocol of `guest.warden`, but its guest, the runner, serves again after a clean end.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from signal import SIGKILL, SIGSEGV
from typing import NoReturn

from ..guest.system import folders
from ..guest.system.frames import Frame, Message
from ..guest.system.sockets import Wire
from ..guest.warden import fetch
from ..guest.warden.child_process import PATIENCE_S, ChildProcess, is_readable
from ..guest.warden.jobs import send_fetched
from ..guest.warden.watch import ServiceGone, Watch
from . import runner
from .engine import Engine
from .work_directory import Room, RoomMeter

_TO_TAKE_S = 2
# With a larger limit, it may be the 32-bit address space that has run out.
_ADDRESSABLE_BYTES = (2 << 30) - 1


class _Runner(ChildProcess):
    def __init__(self, engine: Engine, room: Room, shown: Mapping[str, str], link: Wire) -> None:
        super().__init__(room, sealed=True)
        if not os.fork():
            link.close()
            self.channel.close()
            runner.serve(engine, room, shown, self.keys)
        self.await_arrival()

    def expect(self, word: bytes, within_s: float) -> None:
        if not is_readable(self.channel.fd, within_s) or self.channel.socket.recv(1) != word:
            raise OSError("its runner has ended, or does not answer")

    def renew(self) -> None:
        self.cell.renew()
        os.ftruncate(self._stdin, 0)
        os.lseek(self._stdin, 0, os.SEEK_SET)
        self.channel.send({"op": "renew"})
        self.expect(runner.READY, PATIENCE_S)

    def reap_orphans(self) -> float:
        """At each of the watch's ticks. No guest can stop a process, so this is a fault of ours."""
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                raise OSError("its runner was stopped")
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return 0.0

    def end(self) -> int | None:
        if self.status is None:
            os.kill(self.pid, SIGKILL)
        return self.exit_code()


class Warden:
    def __init__(self, link: Wire, engine: Engine, room: Room, shown: Mapping[str, str]) -> None:
        self._link, self._engine, self._room, self._shown = link, engine, room, shown

    def live(self) -> NoReturn:
        guest = None
        try:
            while True:
                guest = guest or _Runner(self._engine, self._room, self._shown, self._link)
                self._serve(guest)
                if guest.status is not None:
                    guest.close()
                    guest = None
        except (ServiceGone, EOFError):
            pass
        except Exception as cause:
            with suppress(OSError):
                errno = getattr(cause, "errno", None)
                self._link.send({"op": "fault", "message": str(cause), "errno": errno})
        finally:
            with suppress(OSError):
                self._link.close()
                if guest:
                    guest.end()
                self._room.remove()
            os._exit(0)

    def _serve(self, guest: _Runner) -> None:
        link = self._link
        guest.renew()
        meter = RoomMeter(self._room)
        link.send({"op": "ready"})
        order, job = self._receive(guest, meter)
        meter.start(order["limits"])
        watch = Watch(link, guest, meter, order)
        if order["stream"]:  # a slow reader may hold the last of the output for that long
            link.limit_waiting(PATIENCE_S + int(order["limits"]["timeout_s"]))
        guest.channel.send({"op": "run", **order["limits"]}, job, link.fds)
        guest.expect(runner.TAKEN, _TO_TAKE_S)
        link.send({"op": "start"})
        for fd in link.take_fds():
            os.close(fd)
            guest.channel.send({"op": "go"})
        try:
            watch.run()
            self._conclude(order, guest, watch, meter)
        except OSError:
            watch.collect()
            raise
        finally:
            watch.relay.send_all()
        if guest.status is None:
            guest.channel.send({"op": "done"})

    def _receive(self, guest: _Runner, meter: RoomMeter) -> Frame:
        while True:
            message, blob = self._link.receive(take_fds=True)
            if message["op"] == "stdin":
                guest.give_stdin(blob)
                meter.excuse(len(blob))
            elif message["op"] == "file":
                parts = ["work", *message["path"].split("/")]
                with open(folders.create(parts, self._room.folder), "wb") as file:
                    file.write(blob)
            elif message["op"] != "cancel":  # too late for the job before
                return message, blob

    def _conclude(self, order: Message, guest: _Runner, watch: Watch, meter: RoomMeter) -> None:
        usage = {"cpu_ms": max(round(meter.cpu_s() * 1000, 3), 0)}
        peak = meter.peak_bytes()
        if watch.ending == "exit":
            verdict = _verdict(watch.said["exit"], peak, order["limits"]["memory_bytes"])
        else:
            verdict = {"ending": watch.ending, "exit_code": guest.end()}
            if (verdict["exit_code"] or 0) > 0:
                raise OSError("its runner failed")
        watch.collect()
        omitted = send_fetched(order, watch, self._room.folder, self._link)
        ended = watch.said.get("ended", {})
        if guest.status is None and ended.get("describe"):
            if watch.describe() != "rested":
                guest.end()
            watch.collect()
        result, error = watch.said.get("described", ended).get("result"), ended.get("error")
        watch.relay.say(
            {
                "op": "result",
                "completed": ended.get("completed") is True,
                "result": result if isinstance(result, str) else None,
                "error": _texts(error) if isinstance(error, dict) else None,
                "truncated": watch.relay.truncated
                or bool({*omitted.values()} - {fetch.NOT_A_FILE}),
                "omitted": omitted,
                "usage": usage | {"peak_memory_bytes": peak},
                "held_bytes": None,
                **verdict,
            }
        )


def _verdict(said: Message, peak_bytes: int | None, memory_bytes: int) -> Message:
    """From the guest's last words, which may be anything, or from the trap that ended it."""
    code = said.get("code")
    has_crashed = type(code) is not int or not -64 < code < 256
    if said.get("memory") or (peak_bytes or 0) > memory_bytes:
        doubt = {"unfit": "its addresses have 32 bits"} if memory_bytes > _ADDRESSABLE_BYTES else {}
        return {"ending": "memory", "exit_code": None, **doubt}
    if has_crashed:
        trap = str(said.get("trap"))[:200]
        error = {"type": "WasmTrap", "message": trap, "traceback": ""}
        return {"ending": "exit", "exit_code": -SIGSEGV.value, "error": error, "unfit": trap}
    doubt = {key: str(said[key])[:200] for key in ("unfit", "missing", "withheld") if key in said}
    return {"ending": "exit", "exit_code": code, **doubt}


def _texts(error: Message) -> dict[str, str]:
    return {key: str(error.get(key, "")) for key in ("type", "message", "traceback")}
