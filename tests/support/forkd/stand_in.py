"""What a test holds. The daemon has a process of its own, so no machine is a fork of pytest."""

import json
import secrets
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

_IMPORT_ROOT = Path(__file__).parents[__package__.count(".") + 1]


class Request(NamedTuple):
    method: str
    path: str  # with its query
    body: Any  # parsed if it is JSON, and None if it is empty


class StandIn:
    """`namespaces` is how many sandboxes with `per_child_netns` there can be at once."""

    def __init__(self, eval_limit_s=30, branch_cap=4, namespaces=64):
        self.token, self.tag = secrets.token_hex(16), "base"
        self._settings = {
            "token": self.token,
            "tag": self.tag,
            "eval_limit_s": eval_limit_s,
            "branch_cap": branch_cap,
            "namespaces": namespaces,
        }
        self._lock = threading.Lock()

    def __enter__(self):
        self._daemon = subprocess.Popen(
            [sys.executable, "-E", "-m", __package__],
            cwd=_IMPORT_ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C leaves it to clean up
        )
        try:
            self.url = f"http://127.0.0.1:{self._ask(self._settings)}"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._daemon.communicate(b'["close"]\n', timeout=20)
        finally:
            self._daemon.kill()
            self._daemon.wait()

    @property
    def env(self):
        return {"FORKD_URL": self.url, "FORKD_TOKEN": self.token, "FORKD_SNAPSHOT_TAG": self.tag}

    def sandboxes(self):
        """The ids not yet deleted. As in forkd, that includes those whose machine has died."""
        return self._ask(["sandboxes"])

    def snapshots(self):
        """The tags, `tag` among them."""
        return self._ask(["snapshots"])

    def violations(self):
        return self._ask(["violations"])

    def requests(self):
        """In the order of their arrival, answered or not."""
        return [Request(*each) for each in self._ask(["requests"])]

    def console(self):
        """What the machines have printed."""
        return self._ask(["console"])

    def kill_vm(self, id):
        """As a crash: the sandbox stays listed, and calls on it give 500."""
        self._ask(["kill_vm", id])

    def fault(self, kind, on=None, seconds=None):
        """Faults add up, and last until `heal`. `on` is a name in `routes.ROUTES`, or else all.

        slow         each request waits `seconds` (1), and is then carried out
        hang         each request waits for `heal` or `seconds`, and is then carried out
        late_ping    ping, eval and exec give 500 until a sandbox is `seconds` (0.3) old
        dead         connections close unanswered. A request under way is still carried out.
        full         branch and suspend give 503, and spawn gives 500 for want of a namespace
        wrong_token  401, as if the daemon had another token

        The last three end by themselves after `seconds`, if that is given. The first two can be on
        "write", which is what goes on after a branch that was not waited for.
        """
        self._ask(["fault", kind, on, seconds])

    def heal(self):
        self._ask(["heal"])

    def _ask(self, order):
        with self._lock:
            self._daemon.stdin.write(json.dumps(order).encode() + b"\n")
            self._daemon.stdin.flush()
            line = self._daemon.stdout.readline()
        if not line:
            raise RuntimeError("the forkd stand-in has died: its traceback is on stderr")
        reply = json.loads(line)
        if "mistake" in reply:
            raise ValueError(reply["mistake"])
        return reply["value"]
