"""How long `/healthz` waits while one large request is served, for each shape of request."""

import argparse
import json
import sys
import time
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from typing import Any, NamedTuple

from websockets.sync.client import connect

from .. import BenchmarkError
from ..harness.launch import Service, execute, running_service
from ..harness.report import figure, machine, render

_PAUSE_S = 0.002
_LIMITS = {"memory_mb": 4096, "timeout_s": 120}

LEGEND = """\
One process sends the request and checks its answer. Another asks /healthz every 2 ms meanwhile,
and its longest wait is shown, as a share of the request's time too. The process that parses large
bodies is running already, so its start is in no request's time."""


class Shape(NamedTuple):
    """A large request: where it goes, its body for a size, and what the reply must contain."""

    path: str
    body: Callable[[int], Any]
    expected: bytes = b'"stdout":"True\\n"'


def _run(code: str, **fields: Any) -> dict[str, Any]:
    return {"code": code, **fields, **_LIMITS}


def _records(size: int) -> list[dict[str, Any]]:
    return [{"id": 1234567, "name": "a name", "x": 1.5}] * (size // 45)


def _base64(size: int) -> str:
    return b64encode(bytes(size * 3 // 4)).decode()


_READS_STDIN = "import sys; print(len(sys.stdin.buffer.read()) > 1000)"
_READS_FILE = "import os; print(os.path.getsize('f0') > 10)"
_GIVES_RECORDS = "FINAL_VAR('a', [dict(id=1234567, x=1.5)] * 150_000); print(True)"
SHAPES = {
    "records in inputs": Shape(
        "/execute", lambda n: _run("print(len(a) > 1000)", inputs={"a": _records(n)})
    ),
    "many inputs": Shape(
        "/execute", lambda n: _run("print(v9 == 0)", inputs={f"v{i}": 0 for i in range(n // 15)})
    ),
    "text in inputs": Shape(
        "/execute", lambda n: _run("print(len(a) > 1000)", inputs={"a": "x" * n})
    ),
    "stdin": Shape("/execute", lambda n: _run(_READS_STDIN, stdin="x" * n)),
    "stdin_base64": Shape("/execute", lambda n: _run(_READS_STDIN, stdin_base64=_base64(n))),
    "one file, fetched back": Shape(
        "/execute", lambda n: _run(_READS_FILE, files={"f0": {"base64": _base64(n)}}, fetch=["f0"])
    ),
    "10,000 files": Shape(
        "/execute",
        lambda n: _run(
            _READS_FILE, files={f"f{i}": {"text": "x" * (n // 10_000)} for i in range(10_000)}
        ),
    ),
    "env": Shape(
        "/execute",
        lambda n: _run("print(True)", env={f"V{i}": "x" * (n // 1000) for i in range(1000)}),
    ),
    "code (refused)": Shape("/execute", lambda n: _run("#" * n), b"code_too_large"),
    "a batch's defaults": Shape(
        "/execute/batch",
        lambda n: {"items": [{}] * 2, "defaults": _run(_READS_STDIN, stdin="x" * n)},
    ),
    "a batch's items": Shape(
        "/execute/batch", lambda n: {"items": [_run(_READS_STDIN, stdin="x" * (n // 200))] * 200}
    ),
    "a snapshot's file": Shape(
        "/snapshots", lambda n: {"files": {"f0": {"text": "x" * n}}}, b'"state":"ready"'
    ),
    "/run_code": Shape(
        "/run_code", lambda n: {"code": _READS_FILE, "files": {"f0": _base64(n)}, "stdin": "x"}
    ),
    "a stream's first frame": Shape(
        "/execute/stream", lambda n: _run("print(len(a) > 1000)", inputs={"a": _records(n)})
    ),
    "4 MiB of records in `vars`": Shape("/execute", lambda _: _run(_GIVES_RECORDS)),
    "a file in a stream's last frame": Shape(
        "/execute/stream",
        lambda n: _run(f"open('f', 'wb').write(bytes({n * 3 // 4})); print(True)", fetch=["f"]),
    ),
    "stdin in a stream": Shape("/execute/stream", lambda n: _run(_READS_STDIN, stdin="x" * n)),
}


def main(parser: argparse.ArgumentParser) -> None:
    """Send each shape once, and print the longest wait of `/healthz` beside its time."""
    parser.add_argument("--mib", type=int, default=60, help="the size of each request")
    parser.add_argument("--only", default="", help="the shapes that have this in their names")
    options = parser.parse_args()
    rows = []
    spawn = get_context("spawn")
    with running_service() as service, spawn.Manager() as shared:
        with service.connect() as client:
            execute(client, "pass", stdin="x" * (1 << 20))
        with ProcessPoolExecutor(1, spawn) as pool:
            pool.submit(_longest_wait, service, None).result()  # so that it has started
            for name, shape in SHAPES.items():
                if options.only in name:
                    print(name, file=sys.stderr)
                    body = json.dumps(shape.body(options.mib << 20)).encode()
                    done = shared.Event()
                    watching = pool.submit(_longest_wait, service, done)
                    try:
                        took_s = _send(service, shape, body)
                    finally:
                        done.set()
                    wait_s = watching.result()
                    times = [figure(took_s * 1000), figure(wait_s * 1000), f"{wait_s / took_s:.1%}"]
                    rows.append([name, f"{len(body) / 2**20:.0f}", *times])
    header = ("shape", "MiB", "request, ms", "/healthz, ms", "share")
    print(render(header, rows), LEGEND, machine(), sep="\n\n")


def _send(service: Service, shape: Shape, body: bytes) -> float:
    """Send a request, check its reply, and return the seconds that it took."""
    began = time.perf_counter()
    if shape.path.endswith("/stream"):
        address = f"ws://127.0.0.1:{service.port}{shape.path}"
        headers = {"Authorization": f"Bearer {service.token}"}
        with connect(address, additional_headers=headers, proxy=None, max_size=None) as socket:
            socket.send(body, text=True)
            reply = "".join(map(str, socket)).encode()
    else:
        with service.connect() as client:
            reply = client.send("POST", shape.path, body).body
    took_s = time.perf_counter() - began
    if shape.expected not in reply:
        raise BenchmarkError(f"{shape.path} answered {reply[:1000]!r}")
    return took_s


def _longest_wait(service: Service, done: Event | None) -> float:
    """Ask `/healthz` again and again until `done`, and return the longest wait in seconds."""
    longest_s = 0.0
    with service.connect() as client:
        while done and not done.is_set():
            began = time.perf_counter()
            client.get("/healthz")
            longest_s = max(longest_s, time.perf_counter() - began)
            time.sleep(_PAUSE_S)
    return longest_s
