"""Finds the strongest jail that works on this host, by running a child that tries to leave it."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..agent import facilities
from ..agent.parent import AgentParent
from ..forkable import WarmSpec
from ..host.streams import unix_listener
from ..jail import cgroups, entry, landlock
from ..jail.syscall_numbers import NUMBERS
from ..protocol import (
    Blueprint,
    Channel,
    Check,
    Job,
    Limits,
    RungSettings,
    SandboxFatalError,
    WarmFailed,
)
from .agents import HostAgents, HostJail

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
    agents: HostAgents, settings: RungSettings, before: HostJail | None = None
) -> tuple[HostJail, frozenset[str], dict[str, str]]:
    """Return the strongest jail that holds a child, what it gives one, and why others failed.

    Raises SandboxFatalError if not even an unjailed child runs. Once a jail has worked (`before`),
    no other is tried, so that a passing fault cannot weaken it.
    """
    if before and before.confines:
        escapes, shown = await _try_jail(agents, before, settings.scratch)
        if escapes:
            raise SandboxFatalError(f"a child could {escapes[0]}")
        return before, shown, {}
    failures: dict[str, str] = {}
    for name, jail in _candidates(settings, failures):
        for variant in [jail, replace(jail, cgroups=False)] if jail.cgroups else [jail]:
            try:
                escapes, shown = await _try_jail(agents, variant, settings.scratch)
            except (SandboxFatalError, WarmFailed) as fault:
                if name == "none" and not variant.cgroups:
                    raise SandboxFatalError(str(fault)) from None
                failures[name] = str(fault)
                continue
            if name == "none" or not escapes:
                failures.pop(name, None)
                return variant, shown, failures
            failures[name] = f"a child could still {escapes[0]}"
            break
    raise AssertionError("the last candidate returns or raises")


def jail_checks(jail: HostJail, failures: dict[str, str], settings: RungSettings) -> list[Check]:
    """Return a line of `warmgraph doctor` for each mechanism, as the probe found it."""

    def check(name: str, in_use: bool, meaning: str, lack: str, fix: str) -> Check:
        if in_use:
            return Check(f"jail_{name.lower()}", "ok", meaning)
        why = failures.get(name) or failures.get("jail")
        if settings.jail != "auto" and name != "cgroups":
            why, fix = why or f"WARMGRAPH_JAIL is {settings.jail}", "Run `unset WARMGRAPH_JAIL`."
        if why and entry.LISTENER_TAKEN in why:
            fix = "Allow user namespaces, which need no listener. Or, on WSL2, use NAT networking."
        return Check(f"jail_{name.lower()}", "warn", f"{lack} ({why})." if why else f"{lack}.", fix)

    return [
        check(
            "namespaces",
            jail.namespaces,
            "Each child has its own user, mount, PID, network and IPC namespaces.",
            "Children get no namespaces, so a jail has no loopback, terminals or /tmp, and "
            "workspaces branch only by copy",
            "In Docker, use compose.yaml. On Ubuntu, load the AppArmor profile "
            "deploy/apparmor/warmgraph. Elsewhere, run "
            "`sudo sysctl user.max_user_namespaces=15000`.",
        ),
        check(
            "Landlock",
            jail.landlock > 0,
            f"Landlock {jail.landlock} limits the files that a child can open.",
            "Landlock is not in use",
            "Boot Linux 5.13 or later, with landlock in `cat /sys/kernel/security/lsm`.",
        ),
        check(
            "seccomp",
            jail.confines,
            "A filter allows only known system calls.",
            "There is no filter, since there is no jail",
            "Fix jail_namespaces or jail_landlock.",
        ),
        check(
            "cgroups",
            jail.cgroups,
            "Control groups hold each run to its limits.",
            "A watchdog enforces limits, which a run can overshoot for some milliseconds",
            _cgroups_fix(settings),
        ),
    ]


def _cgroups_fix(settings: RungSettings) -> str:
    """Return the step that would give the service control groups on this host."""
    if not settings.cgroups:
        return "Run `unset WARMGRAPH_CGROUPS`."
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return (
            "Limit the container's memory, and on cgroup v2 give it a writable group of its own. "
            "See Control groups in docs/operating/deployment.md."
        )
    if not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        return (
            "This host has cgroup v1, which only root can use. To have v2, boot it with "
            "`systemd.unified_cgroup_hierarchy=1`. Until then, limit the service's memory."
        )
    scope = "--scope" if os.geteuid() == 0 else "--user --scope"
    return (
        f"Start it with `systemd-run {scope} -p Delegate=yes warmgraph serve`, or from "
        "deploy/warmgraph.service."
    )


def _candidates(settings: RungSettings, failures: dict[str, str]) -> Iterator[tuple[str, HostJail]]:
    """Yield the jails to try, strongest first, and note in `failures` those that are ruled out."""
    plain = HostJail(cgroups=settings.cgroups and bool(cgroups.own_directories()))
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


async def _try_jail(
    agents: HostAgents, jail: HostJail, scratch: Path
) -> tuple[list[str], frozenset[str]]:
    """Return what a child in `jail` did that a confined one must not, and what the jail gave it."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        shown = folder / "shown"
        shown.mkdir()
        for path in (folder / "hidden", shown / "file"):
            path.touch()
        tcp = stack.enter_context(socket.socket())
        tcp.bind(("127.0.0.1", 0))
        tcp.listen()
        if jail.confines:
            stack.enter_context(unix_listener(shown / "socket"))
        inputs = {
            "hidden": str(folder / "hidden"),
            "shown": str(shown),
            "port": tcp.getsockname()[1],
            "service": os.getpid(),
        }
        empty = Blueprint("probe")
        cells = agents.start(jail, also=str(shown))
        parent = await AgentParent.first(WarmSpec("probe", empty), cells, _LIMITS, 60, spare=0)
        stack.callback(parent.close, "the probe is over")
        result = await parent.run(Job(_ATTEMPTS, empty, inputs=inputs, limits=_LIMITS), Channel())
        working = await facilities.shown_by(parent, jail.namespaces)
    if result.status != "ok":
        raise facilities.probe_failure(result)
    return result.stdout.decode().splitlines(), working
