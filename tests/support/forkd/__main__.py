"""The daemon. The test's orders are lines of JSON on stdin, so its port has only forkd's routes.

It ends when stdin does, and so also cleans up after a test run that was killed.
"""

import ctypes
import json
import os
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from .controller import Controller
from .errors import Refusal, find
from .machine import CONSOLE, Machine
from .wire import Server, as_logged

_PR_SET_CHILD_SUBREAPER = 36
_REAP_EVERY_S = 0.05


def main(token, tag, **limits):
    # Orphans become our children, so that none of a machine's descendants gets away.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "the stand-in cannot become a subreaper")
    # An ignored SIGCHLD would be inherited, and evaluated code waits for its children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="forkd-") as name:
        try:
            controller = Controller(folder := Path(name), **limits)
            controller.snapshots.add(tag, Machine.boot(folder))
            server = Server(controller, token)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            say({"value": server.server_port})
            obey(orders(server, controller, folder))
        finally:
            end_descendants()


def orders(server, controller, folder):
    return {
        "sandboxes": lambda: sorted(controller.sandboxes),
        "snapshots": lambda: sorted(controller.snapshots.table),
        "violations": controller.conduct.violations.copy,
        "requests": lambda: [(*line, as_logged(body)) for *line, body in server.requests.copy()],
        "console": lambda: (folder / CONSOLE).read_text(errors="replace"),
        "kill_vm": lambda id: find(controller.sandboxes, "sandbox", id).machine.kill(),
        "fault": controller.faults.add,
        "heal": controller.faults.heal,
    }


def obey(known):
    while True:
        reap()
        if not select.select([sys.stdin], [], [], _REAP_EVERY_S)[0]:
            continue
        name, *arguments = json.loads(sys.stdin.readline() or '["close"]')
        if name == "close":
            return
        try:
            say({"value": known[name](*arguments)})
        except (ValueError, Refusal) as mistake:
            say({"mistake": str(mistake)})


def say(message):
    print(json.dumps(message), flush=True)


def reap():
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants():
    """A generation at a time, since each death makes that process's children ours."""
    while reap():
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):
                if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(entry.name), signal.SIGKILL)
        time.sleep(0.005)


main(**json.loads(sys.stdin.readline()))
os._exit(0)  # without waiting for requests that hang
