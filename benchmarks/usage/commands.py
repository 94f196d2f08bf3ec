"""`true` as a command in a workspace, beside `docker exec` into a running container."""

import argparse
import http.client
import json
import os
import socket
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager

# pyright cannot follow the mapping of folders to packages.
from warmgraph.sandboxes.container.engine import socket_path  # pyright: ignore

from .. import BenchmarkError
from ..harness.docker_cli import run_docker
from ..harness.launch import running_service
from ..harness.report import print_ratios
from ..harness.turns import in_turns, timed

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64")

LEGEND = """\
Medians from the request to the exit code, in turns. The container is running already, and has this
machine's programs mounted. The last row makes the three requests to Docker's engine itself,
without starting the docker command."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time `true` in each way in turns, and print the table."""
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    with (
        running_service() as service,
        service.connect() as client,
        _container() as container,
        closing(_Engine("localhost")) as engine,
    ):
        commands = f"/workspaces/{client.post('/workspaces', {}).body['id']}/commands"

        def in_workspace(command: str | list[str]) -> None:
            status, _, reply = client.post(commands, {"command": command})
            if status != 200 or reply["exit_code"] != 0:
                raise BenchmarkError(f"The command did not succeed: {reply}")

        timers = {
            'workspace, ["true"]': timed(lambda: in_workspace(["true"])),
            'workspace, "true" through bash': timed(lambda: in_workspace("true")),
            "docker exec": timed(lambda: run_docker("exec", container, "true")),
            "the same by Docker's API": timed(lambda: engine.run_true(container)),
        }
        print_ratios(in_turns(rounds, timers), "ms", LEGEND)


class _Engine(http.client.HTTPConnection):
    """A connection to Docker's engine."""

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(str(socket_path()))

    def run_true(self, container: str) -> None:
        """Create an exec, follow it to its end, and read its exit code."""
        order = {"Cmd": ["true"], "AttachStdout": True, "AttachStderr": True}
        id = json.loads(self._ask("POST", f"/containers/{container}/exec", order))["Id"]
        self._ask("POST", f"/exec/{id}/start", {})
        if json.loads(self._ask("GET", f"/exec/{id}/json"))["ExitCode"] != 0:
            raise BenchmarkError("`true` did not succeed in the container.")

    def _ask(self, method: str, path: str, body: object = None) -> bytes:
        text = None if body is None else json.dumps(body)
        self.request(method, path, text, {"Content-Type": "application/json"})
        return self.getresponse().read()


@contextmanager
def _container() -> Iterator[str]:
    """Run a container of an empty image with this machine's programs, and yield its id."""
    name = f"warmgraph-bench:{os.urandom(6).hex()}"
    with tempfile.NamedTemporaryFile() as empty:
        with tarfile.open(empty.name, "w") as archive:
            archive.addfile(tarfile.TarInfo(name.replace(":", "-")))
        run_docker("import", empty.name, name)
    try:
        mounts = [f"--volume={path}:{path}:ro" for path in _SYSTEM if os.path.exists(path)]
        id = run_docker(
            "run", "--detach", "--network=none", *mounts, name, "/bin/sleep", "900"
        ).strip()
        try:
            yield id
        finally:
            run_docker("rm", "--force", id)
    finally:
        run_docker("rmi", name)
