"""The process that runs wasm: one instance after another, until its warden kills it."""

from __future__ import annotations

import os
import resource
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from signal import SIGKILL
from typing import NoReturn

from ..guest.system.frames import CHUNK, GUEST_LIMIT, Decoder, FrameError, Message, encode
from ..guest.system.sockets import Wire
from ..guest.warden.child_process import is_readable
from ..jail import kernel
from .engine import Engine, Host, Instance, Trapped
from .work_directory import Room

# Single bytes, so that a warden can read one and leave the frames behind it for its watch.
READY, TAKEN = b"r", b"t"
_PASSED_ON = ("var", "output", "ended", "described")
_LONGEST_WAIT_S = 3600.0
# So that steady growth is ended by the warden, and not by CPython failing at every step.
_HEADROOM_BYTES = 16 << 20
_CLOSED = encode({"op": "closed", "message": "the way to the host has closed"})


class _Run(Host):
    """Only the runner says that a guest has ended, since the guest could say so and go on."""

    def __init__(self, warden: Wire, job: bytes, callbacks: socket.socket | None) -> None:
        self._warden, self._job, self._callbacks = warden, job, callbacks
        self.exit: Message | None = None

    def job(self) -> str:
        return self._job.decode()

    def tell(self, frame: bytes) -> None:
        decoder = Decoder(GUEST_LIMIT)
        decoder.feed(frame)
        with suppress(FrameError, OSError):
            if (parts := decoder.pop()) and not decoder.has_unread():
                if (op := parts[0]["op"]) == "exit":
                    self.exit = parts[0]
                elif op == "call" and self._callbacks:
                    self._callbacks.sendall(frame)
                elif op in _PASSED_ON:
                    self._warden.socket.sendall(frame)

    def listen(self, within_s: float) -> bytes:
        with suppress(OSError):
            if self._callbacks:
                within_s = min(within_s, _LONGEST_WAIT_S) if within_s > 0 else 0
                if not is_readable(self._callbacks.fileno(), within_s):
                    return b""
                return self._callbacks.recv(CHUNK) or _CLOSED
        return _CLOSED


def serve(engine: Engine, room: Room, shown: Mapping[str, str], keys: dict[str, int]) -> NoReturn:
    warden = Wire(keys["channel"])
    try:
        if sys.platform == "linux":
            kernel.prctl(kernel.PR_SET_PDEATHSIG, SIGKILL)
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_FSIZE, (room.plan.disk_bytes, room.plan.disk_bytes))
        stdin, stdout, stderr = (f"/dev/fd/{keys[name]}" for name in ("stdin", "stdout", "stderr"))

        def arrive() -> Instance:
            instance = engine.instantiate(room.home, stdin, stdout, stderr, shown)
            instance.call("arrive")
            return instance

        warden.send({"op": "hello", "pid": os.getpid()})
        while warden.receive():
            instance = arrive()
            warden.socket.sendall(READY)
            order, job = warden.receive(take_fds=True)
            warden.socket.sendall(TAKEN)
            if os.fstat(keys["stdin"]).st_size:  # wasmtime reads it whole as an instance is made
                instance.close()
                instance = arrive()
            instance.limit(order["memory_bytes"] + _HEADROOM_BYTES)
            _run(engine, instance, job, warden)
            instance.close()
    except Exception as cause:
        print(f"a runner failed: {cause!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _run(engine: Engine, instance: Instance, job: bytes, warden: Wire) -> None:
    callbacks = socket.socket(fileno=warden.fds.pop()) if warden.fds else None
    if callbacks:  # they go straight to the service, which must first have heard of the start
        warden.receive()
    run = engine.host = _Run(warden, job, callbacks)
    engine.cpu_base_s = time.process_time()
    trap = None
    try:
        instance.call("run")
    except Trapped as trapped:
        trap = str(trapped)
    if callbacks:
        callbacks.close()
    warden.send(run.exit or {"op": "exit", "trap": trap or "it ended without a word"})
    while warden.receive()[0]["op"] == "describe":
        with suppress(Trapped):
            instance.call("describe")
        warden.send({"op": "rested"})
    engine.host = Host()
