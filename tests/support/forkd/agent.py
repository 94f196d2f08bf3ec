"""A machine's only process, run as a script: forkd's guest agent, and a way to be copied.

Each message on its channel brings a socket: a connection for one call, or the channel of a copy.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

try:
    import numpy
except ImportError:
    numpy = None

connections = set()
connections_lock = threading.Lock()


def ping():
    return {
        "pong": True,
        "numpy_version": numpy.__version__ if numpy else "not-installed",
        "pid": 1,
        "agent_lang": "python",
        "warmup_ready": False,
    }


def evaluate(code):
    try:
        result = repr(eval(code, {"numpy": numpy, "np": numpy} if numpy else {}))
    except Exception as cause:
        return {"result": None, "error": f"{type(cause).__name__}: {cause}", "exit_code": 1}
    return {"result": result, "error": None, "exit_code": 0}


def execute(args, timeout_secs):
    try:
        done = subprocess.run(args, capture_output=True, timeout=timeout_secs)
    except Exception:
        return {"stdout": "", "stderr": "", "exit_code": 1}
    stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
    return {"stdout": stdout, "stderr": stderr, "exit_code": done.returncode}


ACTIONS = {"ping": ping, "eval": evaluate, "exec": execute}


def answer(connection):
    try:
        with suppress(OSError, ValueError):
            request = json.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
            reply = ACTIONS[request.pop("action")](**request)
            connection.sendall(json.dumps(reply).encode() + b"\n")
    finally:
        with connections_lock:
            connections.discard(connection)
            connection.close()


def copy():
    """True in the copy. It is a grandchild, so that evaluated code never has it to wait for."""
    random = sys.modules.get("random")
    state = random.getstate() if hasattr(random, "getstate") else None
    with connections_lock:
        between = os.fork()
    if between:
        with suppress(ChildProcessError):
            os.waitpid(between, 0)
        return False
    between = os.getpid()
    try:
        is_copy = os.fork() == 0
    except OSError:
        is_copy = False
    if not is_copy:
        os._exit(0)
    while os.getppid() == between:  # so that its parent is the daemon from the first call on
        time.sleep(0.001)
    os.setsid()
    while connections:
        connections.pop().close()
    if state:  # Python reseeds in a fork, but a restored machine repeats its snapshot's numbers.
        random.setstate(state)
    return True


def greet(channel):
    channel.set_inheritable(False)
    channel.send(str(os.getpid()).encode())
    return channel


def serve(channel):
    while True:
        order, fds, _, _ = socket.recv_fds(channel, 16, 1)
        if not fds:
            return
        passed = socket.socket(fileno=fds[0])
        passed.set_inheritable(False)
        passed.setblocking(True)
        if order == b"call":
            with connections_lock:
                connections.add(passed)
            threading.Thread(target=answer, args=[passed], daemon=True).start()
        elif copy():
            channel.close()
            channel = greet(passed)
        else:
            passed.close()


if __name__ == "__main__":
    try:
        serve(greet(socket.socket(fileno=int(sys.argv.pop()))))
    except OSError as cause:
        print(f"the agent has stopped: {cause!r}", file=sys.stderr)
    finally:
        os._exit(0)  # without waiting for the threads of evaluated code
