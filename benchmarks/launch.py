"""Starts a service that belongs to one benchmark, and takes it away afterwards."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import BenchmarkError
from .light_client import LightClient

_START_S = 60.0
_STOP_S = 30.0
_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")


@dataclass(frozen=True)
class Service:
    pid: int
    port: int
    token: str
    tmp_dir: Path  # its TMPDIR, which holds its run-time directories and nothing else

    def connect(self) -> LightClient:
        return LightClient(self.port, self.token)


def fair_environment() -> dict[str, str]:
    """What every measured process starts with: default settings, bytecode, one BLAS thread."""
    dropped = ("WARMGRAPH_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    pinned = {f"{library}_NUM_THREADS": "1" for library in _THREAD_COUNTS}
    return kept | pinned | {"VECLIB_MAXIMUM_THREADS": "1"}


@contextmanager
def running_service() -> Iterator[Service]:
    """`warmgraph serve` with its defaults, so that no rung without a jail can run anything."""
    with tempfile.TemporaryDirectory(prefix="wg-bench-") as scratch:
        state_dir, tmp_dir, log = (Path(scratch, name) for name in ("state", "tmp", "log"))
        tmp_dir.mkdir()
        port = _free_port()
        program = Path(sys.executable).with_name("warmgraph")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [program, "serve", "--port", str(port), "--state-dir", state_dir],
                env=fair_environment() | {"TMPDIR": str(tmp_dir)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            _await_health(process, port)
            yield Service(process.pid, port, (state_dir / "token").read_text().strip(), tmp_dir)
        except Exception:
            tail = log.read_text(errors="replace")[-4000:]
            print(f"The end of the service's log:\n{tail}", file=sys.stderr)
            raise
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _await_health(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None:
        with suppress(OSError), LightClient(port, token="none") as client:
            if client.get("/healthz").status == 200:
                return
        if time.monotonic() > deadline:
            raise BenchmarkError(f"The service did not answer /healthz within {_START_S:.0f} s.")
        time.sleep(0.05)
    raise BenchmarkError(f"The service exited with {process.returncode} as it started.")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
