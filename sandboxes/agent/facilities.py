"""Finds what a jail gives a child besides confinement, by having a child use each thing."""

from __future__ import annotations

import asyncio
from contextlib import closing

from ..egress import trial
from ..guest.system.messages.sessions import SpawnFrame
from ..jail.plan import PRIVATE_PATHS
from ..protocol import Channel, Job, Limits, SandboxFatalError, SandboxResult
from ..workspaces import SessionLost
from .parent import AgentParent

FACILITIES = frozenset({"Commands", "PrivatePaths", "Loopback", "Terminals", "Egress"})
FIX = (
    "PrivatePaths, Loopback, Egress and Terminals need user namespaces: `warmgraph doctor` has the "
    "steps. PrivatePaths also needs that no --mount is at or above one of them, such as /mnt/data."
    " Commands needs bash or sh in /bin."
)

_USES = b"""
import os, socket

def PrivatePaths():
    for path in paths:
        if os.stat(path).st_dev != os.stat(".").st_dev:
            raise OSError
        open(f"{path}/probe", "x").close()

def Loopback():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        client.connect(server.getsockname())
        server.accept()[0].close()

def Terminals():
    typing, terminal = os.openpty()
    os.write(typing, b"typed\\n")
    os.read(terminal, 6)

# With no namespaces, those paths and that loopback would be the host's.
for use in (PrivatePaths, Loopback, Terminals) if has_namespaces else (Terminals,):
    try:
        use()
        print(use.__name__)
    except OSError:
        pass
"""
_LIMITS = Limits(timeout_s=60)
_SPAWN: SpawnFrame = {
    "op": "spawn",
    "cwd": "",
    "env": {},
    "timeout_s": _LIMITS.timeout_s,
    "proxy_variables": {},
    "has_input": False,
    "terminal": None,
}


async def shown_by(parent: AgentParent, has_namespaces: bool) -> frozenset[str]:
    """Return those of `FACILITIES` that work in a child of `parent`."""
    inputs = {"paths": list(PRIVATE_PATHS.values()), "has_namespaces": has_namespaces}
    job = Job(_USES, parent.spec.snapshot, inputs=inputs, limits=_LIMITS)
    result = await parent.run(job, Channel())
    if result.status != "ok":
        raise probe_failure(result)
    shown = FACILITIES.intersection(result.stdout.decode().split())
    if await _runs_a_command(parent, may_branch=has_namespaces):
        shown |= {"Commands"}
    if "Loopback" in shown and await _reaches_proxy(parent):
        return shown | {"Egress"}
    return shown


def probe_failure(result: SandboxResult) -> SandboxFatalError:
    """Return the error for a probe's snippet that did not run to its end."""
    reason = result.error["message"] if result.error else result.status
    return SandboxFatalError(f"the probe did not run: {reason}")


async def _reaches_proxy(parent: AgentParent) -> bool:
    async with trial.closed_network() as network:
        job = Job(trial.CODE, parent.spec.snapshot, limits=_LIMITS, network=network)
        return (await parent.run(job, Channel())).status == "ok"


async def _runs_a_command(parent: AgentParent, may_branch: bool) -> bool:
    """Return whether a shell command in a workspace of `parent` gives its exit code."""
    job = Job.for_workspace(parent.spec.snapshot, _LIMITS)
    workspace = await parent.open_workspace(job, _LIMITS.timeout_s, may_branch)
    try:
        with closing(await workspace.connect("command")) as session:
            session.send(_SPAWN, b'"exit 42"')
            async with asyncio.timeout(_LIMITS.timeout_s):
                while (said := (await session.receive())[0])["op"] in ("spawned", "printed"):
                    pass
        return said["op"] == "finished" and said["exit_code"] == 42
    except (SessionLost, TimeoutError):
        return False
    finally:
        workspace.close("the probe is over")
