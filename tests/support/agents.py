"""Services with helpers and local wheels, and raw ways to drive workspaces and streams."""

import json
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from websockets.sync.client import connect

from .jails import CONTAINER, MIB, UNJAILED, Mode, require_mechanism
from .jails import Jailed as _Jailed
from .services import RunningService
from .wheels import build_wheel, only_from

# Between them they have each mechanism, and each way of holding limits.
NAMESPACES, LANDLOCK = Mode("namespaces"), Mode("landlock", limits="watchdog")
MODES = [NAMESPACES, LANDLOCK, CONTAINER]
LOCAL = UNJAILED
MOST_CALLS, DISK_BYTES = 1000, 16 * MIB

HELPERS = """
import asyncio, functools, threading
from os import getcwd

_meetings, _gates, _notes = {}, {}, {}

def add(a, b=0): return a + b
def echo(value): return value
async def echo_later(value): return value
def text_of(size): return "x" * size
def _private(): pass

def _passing_on(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args)
    return wrapper

@_passing_on
async def decorated(value): return value

async def meet(key, count):
    return await _meetings.setdefault(key, asyncio.Barrier(count)).wait()

def meet_in_threads(key, count):
    return _meetings.setdefault(key, threading.Barrier(count)).wait(50)

def note(key, value=True): _notes.setdefault(key, []).append(value)
def notes(key): return _notes.get(key, [])
def open_gate(key): _gates.setdefault(key, threading.Event()).set()

def wait_at_gate(key):
    note(key)
    _gates.setdefault(key, threading.Event()).wait()

async def hang(key):
    note(key, "began")
    try:
        await asyncio.Event().wait()
    finally:
        note(key, "ended")

class Odd(Exception): pass
class Mute(Exception):
    def __str__(self): raise ValueError

def fail(kind): raise eval(kind)("why")
async def fail_later(kind): raise eval(kind)("why")
def evaluate(text): return eval(text)
"""


class Host(_Jailed):
    """A service's replies as they were sent."""

    def __init__(self, service, mode=NAMESPACES):
        super().__init__(service, mode)
        self.http = service.http
        self._place = self._policy | ({"rung": "local"} if mode == LOCAL else {})

    def post(self, code, **fields):
        return self.http.post("/execute", json={"code": code, **self._place, **fields})

    def run(self, code, **fields):
        return taken(self.post(code, **fields))

    def value(self, code, **fields):
        return value_of(self.run(code, **fields))

    def helper(self, name, *args):
        return self.value(f"{name}(*{args!r})", callbacks=[name])

    def open(self, **fields):
        opened = taken(self.http.post("/workspaces", json=self._policy | fields))
        return Space(self, opened["id"])

    def close_workspaces(self):
        for each in self.http.get("/workspaces").json():
            self.http.delete(f"/workspaces/{each['id']}")

    def connect(self, **options):
        token = {"Authorization": f"Bearer {self.service.token}"}
        given = {"additional_headers": token, "max_size": None, "proxy": None} | options
        return connect(f"ws{self.service.url[4:]}/execute/stream", **given)

    @contextmanager
    def stream(self, code, **fields):
        place = {} if "workspace" in fields else self._place
        with self.connect() as socket:
            stream = Stream(socket)
            stream.send(code=code, **place, **fields)
            yield stream


class Space:
    """A workspace. It can stand in for a `Jailed` in `attempts.managed`."""

    def __init__(self, host, id):
        self.host, self.id, self.path = host, id, f"/workspaces/{id}"

    def post(self, code, **fields):
        return self.host.http.post(f"{self.path}/execute", json={"code": code, **fields})

    def run(self, code, **fields):
        return taken(self.post(code, **fields))

    def value(self, code, **fields):
        return value_of(self.run(code, **fields))

    def output(self, code, **fields):
        value_of(reply := self.run(code, **fields))
        return reply["stdout"]

    def look(self):
        return self.host.http.get(self.path)

    def delete(self):
        assert self.host.http.delete(self.path).status_code == 204

    def get(self, path):
        return self.host.http.get(f"{self.path}/files/{path}")

    def put(self, path, content):
        return self.host.http.put(f"{self.path}/files/{path}", content=content)

    def try_branch(self, count=1):
        return self.host.http.post(f"{self.path}/branch", json={"count": count})

    def branch(self, count=1):
        """The branch point's id, then each branch."""
        reply = taken(self.try_branch(count))
        return reply["snapshot"], *(Space(self.host, each["id"]) for each in reply["workspaces"])


class Stream:
    def __init__(self, socket):
        self.socket, self.seen = socket, []

    def send(self, **frame):
        self.socket.send(json.dumps(frame))

    def until(self, kind):
        while True:
            self.seen.append(frame := strict_json(self.socket.recv(60)))
            if frame["type"] == kind:
                return frame
            assert frame["type"] != "result", frame


class Hosts(ExitStack):
    """One service for each mode, started when a test first asks for it."""

    def __init__(self):
        super().__init__()
        home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="wg-")))
        self.helpers, self.wheels = home / "helpers.py", home / "wheels"
        self.helpers.write_text(HELPERS)
        for version in ("1.0", "2.0"):
            build_wheel(self.wheels, "leaf", version)
        build_wheel(self.wheels, "app", "1.0", requires=["leaf"])
        self.started = {}

    def __getitem__(self, mode):
        if mode not in self.started:
            flags, variables = mode.choose_rung(self.helpers.parent)
            service = RunningService(
                *("--helpers", self.helpers, "--allow-unconfined", *flags),
                env=only_from(self.wheels) | variables,
                jail=mode.jail,
                cgroups=int(mode.limits != "watchdog"),
                max_calls=MOST_CALLS,
                max_disk_bytes=DISK_BYTES,
                max_request_bytes=8 * MIB,
            )
            self.started[mode] = Host(self.enter_context(service), mode)
        require_mechanism(self.started[mode], mode)
        return self.started[mode]


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def taken(response):
    assert response.is_success, response.text
    return strict_json(response.text)


def refused(response, status, code):
    problem = response.json()
    assert (response.status_code, problem.get("code")) == (status, code), problem
    assert problem["fix"]
    return problem


def value_of(reply):
    """The final expression of a run that went well."""
    assert reply["status"] == "ok", reply
    return reply["result"] and eval(reply["result"])


def pause(space):
    """Pause a workspace."""
    taken(space.host.http.post(f"{space.path}/pause"))


def woken(space, times=1):
    """Pause a workspace, and return what the next reply names as dropped."""
    dropped = []
    for _ in range(times):
        pause(space)
        reply = space.run("pass")
        assert not reply["state_lost"], reply
        dropped += reply["dropped"]
    return sorted(dropped)
