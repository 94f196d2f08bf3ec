"""A real `warmgraph serve`, with a state directory and a TMPDIR of its own."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import httpx
import psutil
from warmgraph.client import Client

WARMGRAPH = str(Path(sys.executable).with_name("warmgraph"))
_SLOWDOWN = int(os.environ.get("TESTS_SLOWDOWN", 1))  # more in an emulated guest


def wait_for(condition, what, within_s=30):
    """The first true value of `condition()`. The bound is only there to end a hang."""
    deadline = time.monotonic() + within_s * _SLOWDOWN
    while True:
        began_s = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly look, as at every process, must leave most of a core to what is waited for.
        time.sleep(min(0.02 + 4 * (time.thread_time() - began_s), 0.2))


async def until(condition):
    """Lets the event loop run until `condition()` is true. The bound only ends a hang."""
    async with asyncio.timeout(30 * _SLOWDOWN):
        while not condition():
            await asyncio.sleep(0.005)


def timed_out(run, got_far_enough):
    """The result of `run(timeout_s)`, for code that must get some way before its timeout.

    A busy machine may not get that far in a short time, and is then given a longer one.
    """
    for timeout_s in (0.3, 2, 8):
        if got_far_enough(result := run(timeout_s)):
            break
    return result


def clean_environment(**extra):
    """With no container engine or hypervisor in sight, unless `extra` names one."""
    ours = ("WARMGRAPH_", "FORKD_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    absent = {"DOCKER_HOST": "unix:///nonexistent/docker.sock", "WARMGRAPH_QEMU": "no-qemu"}
    return kept | absent | {name: str(value) for name, value in extra.items()}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send_to_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def in_background(call, *arguments, **keywords):
    future = Future()

    def work():
        try:
            future.set_result(call(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Pause:
    """Code that waits on a `sleep` of its own, by which a test sees it run, and lets it go on."""

    _numbers = itertools.count(1)

    def __init__(self):
        self._command = ["sleep", f"50.{os.getpid()}{next(self._numbers):04}"]
        self.code = (
            "import subprocess\nprint('before', flush=True)\n"
            f"subprocess.run({self._command})\nprint('after')\n"
        )

    def reached(self, root):
        """Waits for it, while the process `root` lives. In a container it is no descendant."""

        def find():
            assert psutil.pid_exists(root.pid)
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.cmdline() == self._command:
                        return process

        self.sleep = wait_for(find, "the run to start", 60)
        return self

    def end(self):
        with suppress(psutil.NoSuchProcess):
            self.sleep.kill()


class RunningService:
    """`flags` go to `serve`. Keywords are settings: `jail="none"` is WARMGRAPH_JAIL=none."""

    entered: ClassVar[set] = set()  # those of this process whose `with` block has not ended

    def __init__(self, *flags, env=None, command=(WARMGRAPH,), user=None, **settings):
        # Not under pytest's own directory, whose long path leaves no room for a socket's name.
        self.home = Path(tempfile.mkdtemp(prefix="wg-"))
        self.state_dir = self.home / "state"
        self.tmp_dir = self.home / "tmp"
        self.tmp_dir.mkdir()
        self._log = self.home / "log"
        self._log.touch()
        self._command = [*command, "serve", "--port", "0", "--state-dir", self.state_dir, *flags]
        self._user = user
        variables = {f"WARMGRAPH_{name.upper()}": value for name, value in settings.items()}
        self._env = clean_environment(TMPDIR=self.tmp_dir, **variables, **(env or {}))
        if user is not None:
            for path in (self.home, self.tmp_dir):
                os.chown(path, user, user)
        self.process = None
        self.allows_tracebacks = False
        self._checked_bytes = 0

    def start(self):
        announced = self.state_dir / "url"
        announced.unlink(missing_ok=True)
        identity = {"user": self._user, "group": self._user, "extra_groups": []}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **({} if self._user is None else identity),
            )
        wait_for(lambda: announced.exists() or self.process.poll() is not None, "a start", 60)
        assert self.process.poll() is None, self.log()
        self.url = announced.read_text().strip()
        token_file = self.state_dir / "token"
        self.token = self._env.get("WARMGRAPH_TOKEN") or (
            token_file.read_text().strip() if token_file.exists() else None
        )
        self.client = Client(self.url, self.token)
        self.execute = self.client.execute
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        # It speaks no TLS, so loading the authorities' certificates would only take time.
        options = {"timeout": 120, "trust_env": False, "verify": False}
        self.http = httpx.Client(base_url=self.url, headers=headers, **options)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            try:
                self.process.wait(60)
            finally:
                self.process.kill()
        if hasattr(self, "http"):
            self.client.close()
            self.http.close()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        return self.start()

    def log(self):
        return self._log.read_text(errors="replace")

    def new_tracebacks(self):
        """What it has logged since the last call, if that holds a traceback which is a fault."""
        with self._log.open("rb") as log:
            log.seek(self._checked_bytes)
            added = log.read()
        self._checked_bytes += len(added)
        is_fault = b"Traceback" in added and not self.allows_tracebacks
        return added.decode(errors="replace") if is_fault else ""

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def hold(self, **fields):
        """A run that is under way until its `end()`. Its `reply` is a future."""
        pause = Pause()
        pause.reply = in_background(self.execute, pause.code, **{"timeout_s": 60} | fields)
        return pause.reached(self.process)

    def send(self, code, token=None, **fields):
        """The connection of a request whose reply is not awaited. Closing it hangs up."""
        body = json.dumps({"code": code, "timeout_s": 60} | fields)
        head = f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token or self.token}"
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def cli(self, *arguments, **options):
        """A `warmgraph` command that finds this service."""
        env = clean_environment(WARMGRAPH_STATE_DIR=self.state_dir)
        given = {"env": env, "capture_output": True, "timeout": 120}
        if "input" not in options:
            given["stdin"] = subprocess.DEVNULL
        return subprocess.run([WARMGRAPH, *arguments], **given | options)

    def __enter__(self):
        self.entered.add(self)
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.entered.discard(self)
        self.stop()
        logged = self.new_tracebacks()
        shutil.rmtree(self.home, ignore_errors=True)
        assert not logged, logged
