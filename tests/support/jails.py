"""One service for each way of confining a guest, started when a test first asks for it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import pytest
from warmgraph.client import Refused
from warmgraph.kg import shipped_text
from warmgraph.sandboxes.jail import cgroups

from .containers import with_engine
from .needs import CHECKOUT, lacking, slow_unless
from .services import RunningService, wait_for

MIB = 1 << 20
# Small, so that a test can pass each of them cheaply.
PROCESSES, DISK_BYTES, FETCH_BYTES = 64, 32 * MIB, 4 * MIB
SECRET = "only-the-service-knows-this"
# Defines a function that returns once the watchdog has measured the run, however late it is.
# A sample is due within 50 ms, and a warden takes any that is due between two reads of output.
UNTIL_SAMPLED = """
import fcntl, os, termios, time
def until_sampled():
    for pause_s in (0.06, 0, 0):
        os.write(2, b".")
        while any(fcntl.ioctl(2, termios.FIONREAD, bytes(4))):
            time.sleep(0.002)
        time.sleep(pause_s)
"""

IS_ROOT = os.geteuid() == 0
_NOBODY = 65534
_SYSTEM_PYTHON = "/usr/bin/python3"
_PARTS = ("client", "kg", "ontology", "queries", "sandboxes", "service")


class Mode(NamedTuple):
    jail: str
    user: str = "current"  # or "root", or "ordinary"
    abi: int | None = None
    limits: str = "any"  # or "cgroups", or "watchdog"
    rung: str = "forkserver"

    def __str__(self):
        words = (self.jail, self.abi and f"abi{self.abi}", self.user, self.limits, self.rung)
        return "-".join(
            word for word in words if word not in (None, "current", "any", "forkserver")
        )

    @property
    def uid(self):
        return _NOBODY if IS_ROOT and self.user == "ordinary" else os.geteuid()

    @property
    def service_key(self):
        """Modes with the same key are tested on the same service."""
        return self.jail, self.uid, self.abi, self.limits == "watchdog", self.rung

    def choose_rung(self, folder):
        """Flags and variables under which the default policy lands on its rung."""
        if self.rung == "forkserver":
            return [], {}
        ontology = folder / f"{self.rung}.ttl"
        ontology.write_text(
            shipped_text().replace(":rank 15 ; :enabled true", ":rank 15 ; :enabled false")
        )
        return ["--ontology", ontology], with_engine()


JAILS = [Mode("auto"), Mode("namespaces"), Mode("landlock")]
UNJAILED = Mode("none")
CONTAINER = Mode("auto", limits="watchdog", rung="container_fork")
# The user who runs the tests comes first.
USERS = ("root", "ordinary") if IS_ROOT else ("ordinary", "root")
OWN_USER = USERS[0]
CONFINED = [
    *(mode._replace(user=user) for user in USERS for mode in JAILS),
    Mode("landlock", abi=1),
    Mode("landlock", abi=5),
]
LIMITED = [
    Mode(jail, limits=limits)
    for jail in ("namespaces", "landlock")
    for limits in ("watchdog", "cgroups")
]


def in_modes(modes, quick=None):
    """Run a test in each mode. `make test` runs only the `quick` ones: by default, the first."""
    quick = modes[:1] if quick is None else quick
    cases = [pytest.param(mode, marks=slow_unless(mode in quick)) for mode in modes]
    return pytest.mark.parametrize("mode", cases, ids=str)


class Jailed:
    """A service, with the policy that its mode calls for filled in."""

    def __init__(self, service, mode):
        self.service = service
        self._policy = {"policy": "trusted"} if mode.jail == "none" else {}

    def execute(self, code, **fields):
        return self.service.execute(code, **self._policy | fields)

    def output(self, code, **fields):
        result = self.execute(code, **fields)
        assert result.ok, (result.status, result.error, result.stderr)
        return result.stdout

    def snapshot(self, setup, **fields):
        return self.service.client.create_snapshot(setup=setup, **self._policy | fields)["id"]


class Jails(ExitStack):
    """Every service shows its guests `mounted`, and none shows them `hidden`."""

    def __init__(self):
        super().__init__()
        self._home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="wg-")))
        self.mounted, self.hidden = self._home / "mounted", self._home / "hidden"
        for folder in (self._home, self.mounted, self.hidden):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        self.started = {}

    def __getitem__(self, mode):
        if mode.user == "root" and not IS_ROOT:
            pytest.skip("the tests do not run as root")
        if mode.limits == "cgroups" and not cgroups.own_directories():
            if not IS_ROOT:
                pytest.skip("control groups need root, or a delegated group of version 2")
            lacking("no control groups can be made here")
        key = mode.service_key
        if key not in self.started:
            self.started[key] = Jailed(self.enter_context(self._service(mode)), mode)
        require_mechanism(self.started[key], mode)
        return self.started[key]

    def _service(self, mode):
        settings = {
            "jail": mode.jail,
            "landlock_abi": mode.abi or "",
            "cgroups": int(mode.limits != "watchdog"),
            "max_processes": PROCESSES,
            "max_disk_bytes": DISK_BYTES,
            "max_fetch_bytes": FETCH_BYTES,
            "env": {"SERVICE_SECRET": SECRET},
        }
        if mode.uid != os.geteuid():
            settings["env"] |= {"HOME": self.hidden, "PYTHONPATH": self._public_install()}
            start = "from warmgraph.service.cli import main; main()"
            settings |= {"user": mode.uid, "command": (_SYSTEM_PYTHON, "-c", start)}
        flags, variables = mode.choose_rung(self._home)
        flags += ["--allow-unconfined"] * (mode.jail == "none")
        settings["env"] |= variables
        return RunningService("--mount", self.mounted, *flags, **settings)

    def _public_install(self):
        """Our interpreter and the checkout may lie where only root can go."""
        site, libraries = self._home / "site", sysconfig.get_path("purelib")
        if not _succeeds(f"import sys; assert sys.version_info[:2] == {sys.version_info[:2]}"):
            lacking(f"an ordinary user needs {_SYSTEM_PYTHON}, of the same version as ours")
        if not site.exists():
            for part in _PARTS:
                _copy_package(CHECKOUT / part, site / "warmgraph" / part)
            # Rungs are found through entry points.
            metadata = site / "warmgraph-0.dist-info"
            metadata.mkdir()
            for name in ("METADATA", "entry_points.txt"):
                (metadata / name).write_text(distribution("warmgraph").read_text(name))
            if not _succeeds(f"open({libraries!r} + '/psutil/__init__.py')"):
                for path in Path(libraries).iterdir():
                    if "warmgraph" not in path.name:
                        (_copy_package if path.is_dir() else shutil.copy)(path, site / path.name)
            subprocess.run(["chmod", "-R", "a+rX", site], check=True)
        return f"{site}{os.pathsep}{libraries}"


def reap(shared):
    """Or idle parents would pile up by the thousand, and slow every look through /proc."""
    for jailed in shared:
        jailed.service.client.reap()


def _copy_package(source, target):
    """Copy a package, without the temporary bytecode files that other processes are writing."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.pyc.*"))


def _succeeds(code):
    if not os.path.exists(_SYSTEM_PYTHON):
        return False
    identity = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
    ended = subprocess.run([_SYSTEM_PYTHON, "-c", code], capture_output=True, cwd="/", **identity)
    return ended.returncode == 0


@cache
def require_mechanism(jailed, mode):
    """Skip unless the mode's jail is in force, or a host might test Landlock twice in silence."""
    try:
        result = jailed.execute("import os; print(os.getcwd())")
    except Refused as refusal:
        if mode.jail == "none" or not _runs_without_a_jail():
            raise  # the fault is ours, and not the host's
        lacking(f"the jail {mode} cannot be had here: {refusal}")
    assert (result.status, result.rung) == ("ok", mode.rung)
    in_namespaces = result.stdout == "/sandbox/work\n"
    if mode.jail == "auto" and not in_namespaces:
        lacking("user namespaces are not allowed here")
    assert in_namespaces == (mode.jail in ("auto", "namespaces"))


@cache
def _runs_without_a_jail():
    with RunningService("--allow-unconfined", jail="none") as service:
        reply = service.http.post("/execute", json={"code": "", "policy": "trusted"})
    return reply.is_success and (reply.json()["status"], reply.json()["rung"]) == (
        "ok",
        "forkserver",
    )


def unique_sleep():
    """A command that no other process has, and that ends by itself."""
    return ["sleep", f"40.{int.from_bytes(os.urandom(5))}"]


def running(command):
    """The ids of the processes with this command line, wherever they have been adopted."""
    wanted = "".join(f"{word}\0" for word in command).encode()
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        try:
            if (path / "cmdline").read_bytes() == wanted:
                found.append(int(path.name))
        except OSError:
            continue
    return found


def wait_until_gone(command):
    wait_for(lambda: not running(command), f"the end of {command}", within_s=10)
