"""Checks a component's confinement with a real run, before any caller's code runs on it."""

from __future__ import annotations

import os
import socket
import tempfile
from pathlib import Path

from ..guest.system.sockets import is_readable
from ..protocol import Blueprint, Echo, Job, Limits, SandboxFatalError
from .workers import WasmWorkers

_CODE = b"""
import os, socket, sys

def works(act):
    try:
        act()
    except OSError:
        return False
    return True

def connect():
    socket.socket().connect(("127.0.0.1", port))

def through_a_link():
    os.symlink("../" * 20 + secret, "link")
    open("link").read()

with open("/tmp/own", "w") as file:
    file.write(input() + open("given").read())
FINAL_VAR("found", {
    "reads the host's files": works(lambda: open(secret).read()) or works(through_a_link),
    "leaves its directory": works(lambda: open("/../../log")),
    "writes the host's files": works(lambda: open(secret, "w").write("changed")),
    "reaches the network": works(connect),
    "sees the host's environment": os.environ["HOME"] != "/home" or len(os.environ) != 4,
    "has no files of its own": open("/tmp/own").read() != "ab",
    "cannot call the host": echo(7) != 7,
})
FINAL_VAR("modules", sorted(sys.modules))
"""


class TrialFailed(Exception):
    """The trial ran, and did not show what it had to."""


async def run(workers: WasmWorkers, scratch: Path) -> frozenset[str]:
    """Run the trial on a component, and return the modules that it has already imported."""
    with (
        tempfile.NamedTemporaryFile(dir=scratch, prefix="wasm-secret-") as secret,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        job = Job(
            _CODE,
            Blueprint("trial"),
            stdin=b"a\n",
            inputs={"secret": secret.name, "port": listener.getsockname()[1]},
            files={"given": b"b"},
            callbacks={"echo": False},
            limits=Limits(timeout_s=10),
        )
        try:
            result, _ = await workers.run(job, Echo())
        except SandboxFatalError as fault:
            raise type(fault)(f"the trial run failed: {fault}") from None
        if os.stat(secret.name).st_size or is_readable(listener.fileno(), 0):
            raise TrialFailed("a guest has reached the host's files or network")
    match result.status, result.vars:
        case "ok", {"found": dict(found), "modules": list(modules)}:
            if wrong := [claim for claim, is_so in found.items() if is_so]:
                raise TrialFailed(f"a guest {', and '.join(wrong)}")
            return frozenset(name for name in modules if isinstance(name, str))
    why = result.error["message"] if result.error else result.exit_code
    raise TrialFailed(f"the trial run ended with {result.status}: {why}")
