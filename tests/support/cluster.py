"""A real Ray cluster on this machine, in a network namespace that has only loopback."""

import ctypes
import fcntl
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from .services import clean_environment, wait_for

_NEW_NET, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1
_HEAD = "127.0.0.1:6379"
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_prestart_worker_first_driver": "0"}


@contextmanager
def no_route_out():
    """For this thread, and the threads and processes that it starts. Raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_NEW_NET):
            raise OSError(ctypes.get_errno(), "no network namespace can be made")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
            yield
        finally:
            assert libc.setns(outside.fileno(), _NEW_NET) == 0


class Cluster(ExitStack):
    """Enter it, and add nodes. The first is the head."""

    address = _HEAD

    def __enter__(self):
        super().__enter__()
        self.enter_context(no_route_out())
        self._home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="wg-")))
        self._count = 0
        self.env = _QUIET | {"RAY_TMPDIR": self._home, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        return self

    def add(self, labels=None, **variables):
        """Its process, once it has begun to start. Its TMPDIR is its own, as a machine's is."""
        is_head, self._count = not self._count, self._count + 1
        (tmp_dir := self._home / str(self._count)).mkdir()
        role = ["--head", "--include-dashboard=false"] if is_head else [f"--address={_HEAD}"]
        ports = 10_000 + 1000 * self._count
        flags = [*role, "--block", "--disable-usage-stats", "--num-cpus=0", "--num-gpus=0"]
        flags += ["--object-store-memory=100000000", "--include-log-monitor=false"]
        flags += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 999}"]
        flags += [f"--labels={labels}"] if labels else []
        with (log := self._home / f"log-{self._count}").open("wb") as output:
            process = psutil.Popen(
                [Path(sys.executable).with_name("ray"), "start", *flags],
                env=clean_environment(TMPDIR=tmp_dir, PYTHONUNBUFFERED=1, **self.env, **variables),
                cwd=self._home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(kill, process)
        wait_for(lambda: "--block" in log.read_text() or process.poll() is not None, "Ray", 120)
        assert process.poll() is None, log.read_text()
        return process


def kill(node):
    """Ray's processes on it. The guests have to end by themselves."""
    if node.poll() is None:
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.Error):
                if process.environ().get("RAY_TMPDIR") or process.name().startswith("ray"):
                    process.kill()
    node.wait(10)
