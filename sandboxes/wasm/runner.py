"""The process that runs wasm: one instance after another, until its warden kills it."""

from __future__ import annotations

import json
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from signal import SIGKILL
from typing import NoReturn

from ..guest.system.frames import CHUNK, GUEST_LIMIT, Decoder, FrameError, encode
from ..guest.system.messages.child import ExitFrame
from ..guest.system.messages.orders import RunFrame
from ..guest.system.messages.wasm import LoadFrame
from ..guest.system.sockets import Wire, is_readable
from ..jail import kernel
from .engine import HostFunctions, Instance, Trapped, WasmEngine

# Single bytes, so that a warden can read one and leave the frames behind it for its watch.
READY = b"r"
TAKEN = b"t"
_PASSED_ON = ("var", "output", "ended", "described")
_LONGEST_WAIT_S = 3600.0
# So that steady growth is ended by the warden, and not by CPython failing at every step.
_HEADROOM_BYTES = 16 << 20
_CLOSED = encode({"op": "closed", "message": "the way to the host has closed"})


class _JobHost(HostFunctions):
    """The host's functions for one job. `exit` is held back, since the guest could go on."""

    def __init__(self, warden: Wire, job: str, callbacks: socket.socket | None) -> None:
        self._warden = warden
        self._job = job
        self._callbacks = callbacks
        self.exit: ExitFrame | None = None  # as the guest sent it; the warden checks it

    def job(self) -> str:
        return self._job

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


def serve(engine: WasmEngine, root: str, load: LoadFrame, fds: dict[str, int]) -> NoReturn:
    """Make an instance with `root` as its file system for each `renew`, and run one job in it."""
    warden = Wire(fds["channel"])
    try:
        if sys.platform == "linux":
            kernel.prctl(kernel.PR_SET_PDEATHSIG, SIGKILL)
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_FSIZE, (load["disk_bytes"], load["disk_bytes"]))
        stdin, stdout, stderr = (f"/dev/fd/{fds[name]}" for name in ("stdin", "stdout", "stderr"))

        def new_instance() -> Instance:
            instance = engine.instantiate(root, stdin, stdout, stderr, load["mounts"])
            instance.call("arrive")
            return instance

        warden.send({"op": "hello", "pid": os.getpid()})
        warden.receive()  # the first `renew`
        while True:
            instance = new_instance()
            warden.socket.sendall(READY)
            order: RunFrame
            order, code = warden.receive(take_fds=True)
            warden.socket.sendall(TAKEN)
            if os.fstat(fds["stdin"]).st_size:  # wasmtime reads it whole as an instance is made
                instance.close()
                instance = new_instance()
            instance.limit(order["limits"]["memory_bytes"] + _HEADROOM_BYTES)
            _run(engine, instance, instance_job(order, code, load["unseen"]), warden)
            instance.close()
    except Exception as cause:
        print(f"a runner failed: {cause!r}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def instance_job(order: RunFrame, code: bytes, unseen: list[str]) -> str:
    """Return a job as the JSON that `inside.main` reads."""
    return json.dumps(
        {
            "code": code.decode("latin-1"),
            "env": order["env"],
            "inputs": order["inputs"],
            "callbacks": order["callbacks"],
            "modules": order["shadowed"],
            "unseen": unseen,
        }
    )


def _run(engine: WasmEngine, instance: Instance, job: str, warden: Wire) -> None:
    """Run one job in the instance, and return when the warden sends the next `renew`."""
    callbacks = socket.socket(fileno=warden.fds.pop()) if warden.fds else None
    if callbacks:
        warden.receive()  # `go`
    host = engine.host = _JobHost(warden, job, callbacks)
    engine.cpu_base_s = time.process_time()
    trap = "it ended with no exit code"
    try:
        instance.call("run")
    except Trapped as trapped:
        trap = str(trapped)
    if callbacks:
        callbacks.close()
    warden.send(host.exit or {"op": "exit", "trap": trap})
    while warden.receive()[0]["op"] == "describe":
        with suppress(Trapped):
            instance.call("describe")
        warden.send({"op": "rested"})
    engine.host = HostFunctions()
