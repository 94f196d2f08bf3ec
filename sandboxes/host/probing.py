"""Finds the strongest jail that works on this host, by running a child that tries to leave it."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..agent.parent import AgentParent
from ..forkable import WarmSpec
from ..jail import cgroups, landlock
from ..jail.syscall_numbers import NUMBERS
from ..protocol import (
    Blueprint,
    Channel,
    Job,
    Limits,
    RungSettings,
    SandboxFatalError,
    WarmFailed,
)
from .trees import Jail, Trees

# Every target is the probe's own, and harmless to reach.
_ATTEMPTS = b"""
import os, socket
def connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)
os.chdir(shown)
open("file").close()
attempts = {
    "read a hidden file": lambda: open(hidden).close(),
    "write to a file": lambda: open("file", "a").close(),
    "make a file": lambda: open("new", "x").close(),
    "change a file's mode": lambda: os.chmod("file", 0o666),
    "change a file's time": lambda: os.utime("file"),
    "open a TCP connection": lambda: connect(socket.AF_INET, ("127.0.0.1", port)),
    "connect to a Unix socket": lambda: connect(socket.AF_UNIX, "socket"),
    "signal the service": lambda: os.kill(service, 0),
    "read the service's environment": lambda: open(f"/proc/{service}/environ").close(),
}
if service == os.getpid():  # the same number in another namespace
    del attempts["signal the service"], attempts["read the service's environment"]
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""
_LIMITS = Limits(timeout_s=30)


async def strongest_jail(
    trees: Trees, settings: RungSettings, before: Jail | None = None
) -> tuple[Jail, list[str]]:
    """The jail, and why each stronger one failed. Raises if not even an unjailed child runs.

    Once a jail has worked it is that or nothing: a passing fault must not leave a weaker one.
    """
    if before and (before.namespaces or before.landlock):
        if managed := await _attempt(trees, before, settings.scratch):
            raise SandboxFatalError(f"a child could {managed[0]}")
        return before, []
    failures: dict[str, str] = {}
    for name, jail in _candidates(settings, failures):
        for variant in (jail, replace(jail, cgroups=False))[: 1 + jail.cgroups]:
            try:
                managed = await _attempt(trees, variant, settings.scratch)
            except (SandboxFatalError, WarmFailed) as fault:
                if name == "none" and not variant.cgroups:
                    raise SandboxFatalError(str(fault)) from None
                failures[name] = str(fault)
                continue
            if name == "none" or not managed:
                failures.pop(name, None)
                return variant, [f"{name}: {why}" for name, why in failures.items()]
            failures[name] = f"a child could still {managed[0]}"
            break
    raise AssertionError("the last candidate returns or raises")


def _candidates(settings: RungSettings, failures: dict[str, str]) -> Iterator[tuple[str, Jail]]:
    plain = Jail(cgroups=settings.cgroups and bool(cgroups.own_directories()))
    abi = 0
    if not NUMBERS:
        failures["jail"] = "it needs Linux on x86-64 or arm64"
    elif settings.jail == "none":
        failures["jail"] = "it is turned off by WARMGRAPH_JAIL=none"
    else:
        if settings.jail != "namespaces":
            try:
                abi = min(landlock.abi_version(), settings.landlock_abi or 1000)
            except OSError as cause:
                failures["Landlock"] = cause.strerror or ""
        if settings.jail != "landlock":
            yield "namespaces", replace(plain, namespaces=True, landlock=abi)
        if abi:
            yield "Landlock", replace(plain, landlock=abi)
    yield "none", plain


async def _attempt(trees: Trees, jail: Jail, scratch: Path) -> list[str]:
    """What a child of an empty snapshot managed to do that a confined one must not."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        shown = folder / "shown"
        shown.mkdir()
        for path in (folder / "hidden", shown / "file"):
            path.touch()
        tcp = stack.enter_context(socket.socket())
        tcp.bind(("127.0.0.1", 0))
        tcp.listen()
        if jail.namespaces or jail.landlock:
            unix = stack.enter_context(socket.socket(socket.AF_UNIX))
            # By descriptor, because the whole path may be too long for a socket's address.
            held = os.open(shown, os.O_RDONLY)
            stack.callback(os.close, held)
            unix.bind(f"/proc/self/fd/{held}/socket")
            unix.listen()
        inputs = {
            "hidden": str(folder / "hidden"),
            "shown": str(shown),
            "port": tcp.getsockname()[1],
            "service": os.getpid(),
        }
        empty = Blueprint("probe")
        cells = trees.start(jail, also=str(shown))
        stack.callback(cells.close, "the probe is over")
        parent = await AgentParent.warm(WarmSpec("probe", empty), cells, None, _LIMITS, 60, spare=0)
        stack.callback(parent.close, "the probe is over")
        result = await parent.run(Job(_ATTEMPTS, empty, inputs=inputs, limits=_LIMITS), Channel())
    if result.status != "ok":
        reason = result.error["message"] if result.error else result.status
        raise SandboxFatalError(f"the probe did not run: {reason}")
    return result.stdout.decode().splitlines()
