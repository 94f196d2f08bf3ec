"""Starts a service that belongs to one benchmark, and takes it away afterwards."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import BenchmarkError
from .light_client import LightClient

_START_S = 300.0
_STOP_S = 30.0
_SYSTEM_PYTHON = "/usr/bin/python3"
_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")


@dataclass(frozen=True)
class Service:
    """A running service: where it listens, and its admin's token."""

    pid: int
    port: int
    token: str
    tmp_dir: Path  # its TMPDIR, which holds its run-time directories and nothing else

    @property
    def url(self) -> str:
        """The service's address."""
        return f"http://127.0.0.1:{self.port}"

    def connect(self) -> LightClient:
        """Return a new client of the service."""
        return LightClient(self.port, self.token)


def fair_environment() -> dict[str, str]:
    """Return every measured process's variables: default settings, bytecode, one BLAS thread."""
    dropped = ("WARMGRAPH_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    pinned = {f"{library}_NUM_THREADS": "1" for library in _THREAD_COUNTS}
    return kept | pinned | {"VECLIB_MAXIMUM_THREADS": "1"}


@contextmanager
def running_service(user: str | None = None, **settings: str) -> Iterator[Service]:
    """Run a service on a temporary state directory, with settings as for `serving`."""
    with (
        tempfile.TemporaryDirectory(prefix="wg-bench-") as scratch,
        serving(Path(scratch, "state"), user, **settings) as service,
    ):
        yield service


@contextmanager
def serving(
    state: Path, user: str | None = None, code: str | None = None, **settings: str
) -> Iterator[Service]:
    """Run `warmgraph serve` on `state`. A setting like `grow="false"` is WARMGRAPH_GROW=false.

    Root may name another `user` to run it as. `code` is Python to run in place of the command.
    """
    tmp_dir, log, announced = state.with_name("tmp"), state.with_name("log"), state / "url"
    tmp_dir.mkdir(exist_ok=True)
    variables = {f"WARMGRAPH_{name.upper()}": value for name, value in settings.items()}
    variables["TMPDIR"] = str(tmp_dir)
    program: list[str | Path] = [Path(sys.executable).with_name("warmgraph")]
    if code:
        program = [sys.executable, "-P", "-c", code]
    identity: dict[str, Any] = {}
    if user:
        identity = _hand_over(state.parent, user)
        program = [_python_for_others(), "-c", "from warmgraph.service.cli import main; main()"]
        variables["HOME"] = str(state.parent)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*program, "serve", "--port", "0", "--state-dir", state],
            env=fair_environment() | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **identity,
        )
    try:
        deadline = time.monotonic() + _START_S
        while not announced.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError("The service did not start.")
            time.sleep(0.01)
        port = int(announced.read_text().rpartition(":")[2])
        yield Service(process.pid, port, (state / "token").read_text().strip(), tmp_dir)
    except Exception:
        tail = log.read_text(errors="replace")[-4000:]
        print(f"The end of the service's log:\n{tail}", file=sys.stderr)
        raise
    finally:
        _stop(process)


def execute(client: LightClient, code: str, at: str = "", **fields: object) -> dict[str, Any]:
    """Run code, which must succeed, and return the reply. `at` is a workspace's path."""
    status, _, reply = client.post(f"{at}/execute", {"code": code, **fields})
    if status != 200 or reply["status"] != "ok":
        raise BenchmarkError(f"{code!r} did not succeed: {reply}")
    return reply


def _hand_over(home: Path, user: str) -> dict[str, Any]:
    """Make a directory a user's home, and return the arguments that start a process as them."""
    account = pwd.getpwnam(user)
    for path in (home, home / "tmp"):
        os.chown(path, account.pw_uid, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "cwd": home}


def _python_for_others() -> Path:
    """Return the system's interpreter, in a virtual environment that has our libraries.

    Our own may lie where only root can go. The two must be of the same version.
    """
    environment = Path(sys.prefix, "for-other-users")
    if not (environment / "lib").is_symlink():
        subprocess.run([_SYSTEM_PYTHON, "-m", "venv", "--without-pip", environment], check=True)
        shutil.rmtree(environment / "lib")
        (environment / "lib").symlink_to(Path(sys.prefix, "lib"))
    return environment / "bin/python"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
