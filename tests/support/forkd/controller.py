"""The handlers for sandboxes and branches. Each returns a status and a body.

Checks come in forkd's order, since that decides which status a doubly wrong request gets.
"""

import itertools
import os
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from .conduct import Conduct
from .errors import Refusal, check_tag, failing_as, find, refuse_if
from .faults import Faults
from .machine import Machine
from .snapshots import MEMORY_BYTES, Snapshot, Snapshots, as_writing
from .workspaces import Workspaces

VERSION = "0.5.3"
_PING_LIMIT_S = 3
_BACKGROUND_WRITE_S = 0.3


@dataclass
class Sandbox:
    machine: Machine
    info: dict
    live_fork: bool
    folder: tuple  # of its API socket. A batch has one, named for its tag and its first namespace.
    has_socket: bool = True
    is_branching: bool = False
    last_branch: Snapshot | None = None
    born: float = field(default_factory=time.monotonic)


class Controller:
    def __init__(self, folder, eval_limit_s, branch_cap, namespaces):
        self._eval_limit_s, self._branch_cap = eval_limit_s, branch_cap
        self._namespaces = [f"forkd-child-{k + 1}" for k in range(namespaces)]
        self.faults, self.conduct = Faults(), Conduct()
        self.snapshots, self.workspaces = Snapshots(folder), Workspaces(self)
        self.sandboxes = {}
        self._being_written = set()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def healthz(self):
        return 200, {"ok": True}

    def version(self):
        return 200, {"version": VERSION, "api": "v1"}

    def metrics(self):
        gauges = [
            ("snapshots_total", "", len(self.snapshots.table)),
            ("sandboxes_active", "", len(self.sandboxes)),
            ("branches_in_flight", "", len(self._being_written)),
            ("branch_concurrency_cap", "", self._branch_cap),
            ("build_info", f'{{version="{VERSION}"}}', 1),
        ]
        return 200, "".join(
            f"# TYPE forkd_{name} gauge\nforkd_{name}{labels} {value}\n"
            for name, labels, value in gauges
        )

    def list(self):
        with self._lock:
            return 200, [self.sandboxes[id].info for id in sorted(self.sandboxes)]

    def get(self, id):
        return 200, find(self.sandboxes, "sandbox", id).info

    def delete(self, id):
        refuse_if(not self.remove(id), 404, f"sandbox {id} not found")
        return 204, None

    def remove(self, id):
        with self._lock:
            sandbox = self.sandboxes.pop(id, None)
        if sandbox:
            sandbox.machine.kill()
        return sandbox

    def ping(self, id):
        return self._call(id, "ping", _PING_LIMIT_S)

    def eval(self, id, code):
        return self._call(id, "eval", self._eval_limit_s, code=code)

    def exec(self, id, args, timeout_secs):
        find(self.sandboxes, "sandbox", id)
        refuse_if(not args, 400, "args must contain at least one element")
        timeout_secs = min(timeout_secs, 1 << 20)  # about the most that poll() takes
        return self._call(id, "exec", timeout_secs + 5, args=args, timeout_secs=timeout_secs)

    def _call(self, id, action, limit_s, **fields):
        sandbox = find(self.sandboxes, "sandbox", id)
        is_late = self.faults.is_agent_late(action, time.monotonic() - sandbox.born)
        refuse_if(is_late, 500, f"{action}: connect: Connection refused")
        with failing_as(action):
            return 200, sandbox.machine.call(action, limit_s, **fields)

    def spawn(
        self, snapshot_tag, n=1, per_child_netns=False, memory_limit_mib=None, live_fork=False, **_
    ):
        refuse_if(n == 0, 400, "n must be ≥ 1")
        refuse_if(n > 1000, 400, "n must be ≤ 1000 (sanity cap)")
        check_tag(snapshot_tag, "snapshot_tag")
        snapshot = find(self.snapshots.table, "snapshot", snapshot_tag)
        self.conduct.note_if(snapshot.is_writing, "a spawn used a snapshot still being written")
        refuse_if(live_fork and snapshot.parent_tag, 400, "live_fork cannot use a chained snapshot")
        source = self.snapshots.restorable(snapshot_tag, "restore_many")
        with self.conduct.during("spawn"), failing_as("restore_many"), ExitStack() as undo:
            places = self._choose_places(n, per_child_netns)
            self.faults.delay("spawn")
            machines = []
            for _ in places:
                machines.append(source.copy())
                undo.callback(machines[-1].kill)
            batch = self._register(machines, places, snapshot_tag, memory_limit_mib, live_fork)
            undo.pop_all()
        return 201, batch

    def _choose_places(self, n, per_child_netns):
        """A run of namespaces that look free, as do those of an unfinished spawn or branch."""
        exhausted = Refusal(500, f"restore_many: no run of {n} free network namespaces")
        if self.faults.has("full", "spawn"):
            raise exhausted
        with self._lock:
            seen = {each.info["netns"] for each in self.sandboxes.values() if not each.is_branching}
            has_company = n + len(self.sandboxes) > 1
        if not per_child_netns:
            self.conduct.note_if(has_company, "a sandbox among others had no per_child_netns")
            return [None] * n
        for offset in range(len(self._namespaces) - n + 1):
            if seen.isdisjoint(run := self._namespaces[offset : offset + n]):
                return run
        raise exhausted

    def _register(self, machines, places, snapshot_tag, memory_limit_mib, live_fork):
        now, batch = int(time.time()), []
        with self._lock:
            taken = [*places, *(each.info["netns"] for each in self.sandboxes.values())]
            refuse_if(len(set(taken)) < len(taken), 500, "restore_many: Device or resource busy")
            folder = (snapshot_tag, places[0] or object())
            for other in self.sandboxes.values():  # a spawn empties its folder
                if other.folder == folder:
                    other.has_socket = False
            for machine, netns in zip(machines, places, strict=True):
                info = {
                    "id": f"sb-{now:x}-{next(self._numbers):04x}",
                    "snapshot_tag": snapshot_tag,
                    "netns": netns,
                    "guest_addr": "10.42.0.2:8888",
                    "created_at_unix": now,
                    "pid": machine.pid,
                    "memory_limit_mib": memory_limit_mib,
                    "has_branched": False,
                    "last_branch_memory_path": None,
                    "branch_count": 0,
                }
                self.sandboxes[info["id"]] = Sandbox(machine, info, live_fork, folder)
                batch.append(info)
        return batch

    def branch(self, id, tag, mode, wait, parent_tag, diff, live, measure_diff):
        if tag is None:
            tag = f"branch-{id}-{int(time.time())}-{os.urandom(2).hex()}"
        check_tag(tag)
        with ExitStack() as slot:
            slot.enter_context(self.branch_slot(tag, "branch"))
            refuse_if(mode and (diff or live), 400, "set `mode` or `diff`/`live`, not both")
            diff, live = diff or mode == "diff", live or mode == "live"
            refuse_if(diff + live + measure_diff > 1, 400, "set one of measure_diff, diff and live")
            refuse_if(not (wait or live), 400, "`wait: false` requires live mode")
            self.snapshots.refuse_taken(tag, 409)
            sandbox = find(self.sandboxes, "sandbox", id)
            if parent_tag is not None:
                origin = sandbox.info["snapshot_tag"]
                refuse_if(parent_tag != origin, 400, f"parent_tag must be the sandbox's `{origin}`")
                refuse_if(not diff, 400, "parent_tag requires diff mode")
            snapshot = self.save(sandbox, tag, "branch", diff, live, measure_diff, parent_tag, wait)
            if wait:
                return 201, snapshot.info
            slot.callback(setattr, snapshot, "is_writing", False)
            slot.callback(self.faults.delay, "write")
            threading.Timer(_BACKGROUND_WRITE_S, slot.pop_all().close).start()
            return 202, as_writing(snapshot.info)

    @contextmanager
    def branch_slot(self, tag, route):
        with self._lock:
            is_full = len(self._being_written) >= self._branch_cap or self.faults.has("full", route)
            refuse_if(is_full, 503, f"daemon is at its branch concurrency cap ({self._branch_cap})")
            refuse_if(tag in self._being_written, 409, f"branch for tag '{tag}' is in progress")
            self._being_written.add(tag)
        try:
            yield
        finally:
            self._being_written.remove(tag)

    def save(self, sandbox, tag, route, diff, live=False, measure=False, parent=None, wait=True):
        id, last = sandbox.info["id"], sandbox.last_branch
        with self._checked_out(sandbox), self.conduct.during("diff" if diff else "branch"):
            refuse_if(live and not sandbox.live_fork, 500, "branch: not spawned with live_fork")
            refuse_if(not sandbox.has_socket, 500, f"{route}: pause: No such file or directory")
            is_lost = last and self.snapshots.table.get(last.info["tag"]) is not last
            self.conduct.note_if(diff and is_lost, "a diff branch followed one that was deleted")
            began = time.monotonic()
            self.faults.delay(route)
            with failing_as(route):
                machine = sandbox.machine.copy()
            pause_ms = int((time.monotonic() - began) * 1000)
            facts = {"branched_from": id, "pause_ms": pause_ms}
            if diff or measure:
                facts["diff_ms"] = pause_ms
                facts["diff_physical_bytes"] = facts["diff_logical_bytes"] = MEMORY_BYTES
            snapshot = self.snapshots.add(tag, machine, parent, not wait, **facts)
            sandbox.last_branch = snapshot
            sandbox.info = sandbox.info | {
                "has_branched": True,
                "last_branch_memory_path": f"{snapshot.info['dir']}/memory.bin",
                "branch_count": sandbox.info["branch_count"] + 1,
            }
        return snapshot

    @contextmanager
    def _checked_out(self, sandbox):
        with self._lock:
            refuse_if(sandbox.is_branching, 404, f"sandbox {sandbox.info['id']} not found")
            sandbox.is_branching = True
        try:
            yield
        finally:
            sandbox.is_branching = False
