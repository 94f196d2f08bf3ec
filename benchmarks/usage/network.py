"""A download by a guest through the proxy, against plain Python's over loopback."""

import argparse
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from warmgraph.kg import shipped_text

from .. import BenchmarkError
from ..harness.launch import execute, fair_environment, running_service
from ..harness.report import print_ratios

_PIECE = bytes(1_000_000)
_GRANT = """
:plain a :Destination ; :name "plain" ; :origin "http://files.test" ; :connectTo "{address}" .
:keyed a :Destination ; :name "keyed" ; :origin "http://keyed.test" ; :connectTo "{address}" ;
    :header "Authorization" ; :secret "keyed" .
:online a :Policy ; :name "online" ; :requires :Confined, :NativeRuntime ;
    :mayReach :plain, :keyed .
"""
_DOWNLOAD = """
import os, time, urllib.request
opener = urllib.request.build_opener({handler})
began, size = time.perf_counter(), 0
with opener.open({base} + "/{megabytes}") as answer:
    while piece := answer.read(1 << 20):
        size += len(piece)
print(size, (time.perf_counter() - began) * 1000)
"""
_IN_GUEST = {
    "through the proxy": "'http://files.test'",
    "with a secret added, and masked": "os.environ['WARMGRAPH_DESTINATION_KEYED']",
}
_SHORT_RUNS = 20  # in each round


class _Files(BaseHTTPRequestHandler):
    """Answers /N with N megabytes."""

    def do_GET(self) -> None:
        count = int(self.path[1:])
        self.send_response(200)
        self.send_header("Content-Length", str(count * len(_PIECE)))
        self.end_headers()
        for _ in range(count):
            self.wfile.write(_PIECE)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main(parser: argparse.ArgumentParser) -> None:
    """Download each way in turns, and print the tables."""
    parser.add_argument("--quick", action="store_true", help="a few rounds, to see that it works")
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    megabytes = options.megabytes
    downloads: dict[str, list[float]] = defaultdict(list)
    runs: dict[str, list[float]] = defaultdict(list)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Files) as server,
        tempfile.TemporaryDirectory() as at,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        ontology = Path(at, "ontology.ttl")
        ontology.write_text(shipped_text() + _GRANT.format(address=address))
        with running_service(ontology=str(ontology), secret_keyed="Bearer benchmark") as service:
            client = service.connect()
            for _ in range(3 if options.quick else 15):
                downloads["direct"].append(_direct_ms(address, megabytes))
                for name, base in _IN_GUEST.items():
                    code = _DOWNLOAD.format(handler="", base=base, megabytes=megabytes)
                    printed = execute(client, code, policy="online")["stdout"]
                    downloads[name].append(_checked_ms(printed, megabytes))
                for name, policy in (("with no network", "default"), ("with a way out", "online")):
                    replies = [execute(client, "pass", policy=policy) for _ in range(_SHORT_RUNS)]
                    runs[name] += [reply["timings"]["total_ms"] for reply in replies]
        server.shutdown()
    for samples, legend in (
        (downloads, f"Medians for {megabytes} MB of plain HTTP by urllib, which times itself."),
        (runs, "Medians of `total_ms` for empty runs, back to back."),
    ):
        print_ratios({name: median(each) for name, each in samples.items()}, "ms", legend)


def _direct_ms(address: str, megabytes: int) -> float:
    """Download in a new interpreter, past any proxy of this machine's, and return its time."""
    handler = "urllib.request.ProxyHandler({})"
    code = _DOWNLOAD.format(handler=handler, base=repr(f"http://{address}"), megabytes=megabytes)
    printed = subprocess.check_output([sys.executable, "-c", code], env=fair_environment())
    return _checked_ms(printed.decode(), megabytes)


def _checked_ms(printed: str, megabytes: int) -> float:
    size, ms = printed.split()
    if int(size) != megabytes * len(_PIECE):
        raise BenchmarkError(f"The download had {size} bytes.")
    return float(ms)
