"""The real container engine, and a socket of the test's own to stand in front of it."""

import os
import socket
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache

import docker
from warmgraph.sandboxes.container.engine import socket_path
from warmgraph.sandboxes.protocol import Unavailable

from .needs import lacking


@cache
def engine():
    try:
        return docker.APIClient(f"unix://{socket_path()}", "auto", 60)
    except (Unavailable, docker.errors.DockerException) as cause:
        lacking(f"no container engine can be used: {cause}")


def with_engine():
    """The variables of a service that may use it. By default a test's service has none."""
    engine()
    return {"DOCKER_HOST": f"unix://{socket_path()}"}


def containers_of(service, label="warmgraph"):
    """Those that exist now, of this service's run-time directory."""
    found = engine().containers(all=True, filters={"label": f"{label}.owner"})
    owners = {path.name for path in service.tmp_dir.iterdir()}
    return [each for each in found if each["Labels"][f"{label}.owner"] in owners]


def state_of(container):
    """None once it has been removed."""
    with suppress(docker.errors.NotFound):
        return engine().inspect_container(container)["State"]["Status"]


def remove(container):
    with suppress(docker.errors.APIError):
        engine().remove_container(container, force=True)


class Proxy(ExitStack):
    """Its `mode` is "pass", "hang" (it says nothing), "gone" (it hangs up) or "garble" (it spoils
    a container's seccomp profile)."""

    def __init__(self, mode="pass"):
        super().__init__()
        self.mode, self._engine = mode, with_engine()["DOCKER_HOST"].removeprefix("unix://")
        self.path = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "engine")
        self.env = {"DOCKER_HOST": f"unix://{self.path}"}
        self._listener = self._own(socket.socket(socket.AF_UNIX))
        self._listener.bind(self.path)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _own(self, connection):
        self.enter_context(connection)
        self.callback(_hang_up, connection)
        return connection

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                self._own(far).connect(self._engine)
                for ends in ((self._own(near), far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.mode != "gone":
                if self.mode == "pass":
                    target.sendall(data)
                elif self.mode == "garble":
                    target.sendall(data.replace(b"SCMP_ACT_ALLOW", b"SCMP_ACT_WRONG"))
        _hang_up(source)
        _hang_up(target)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
