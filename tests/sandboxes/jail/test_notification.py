"""The broker's view of one system call."""

import socket
import subprocess
import sys

import pytest
from warmgraph.sandboxes.jail.notification import Notification

CALLER = """
import ctypes, os, socket, struct
from warmgraph.sandboxes.jail import kernel, seccomp
kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
code = seccomp.assemble({"unlinkat": seccomp.ASK_BROKER}, seccomp.ALLOW)
held = ctypes.create_string_buffer(code)
header = struct.pack("HP", len(code) // 8, ctypes.addressof(held))
listener = kernel.call("seccomp", 1, seccomp.NEW_LISTENER, header)
broker = socket.socket(fileno=0)
socket.send_fds(broker, [b"."], [listener])
os.unlink("name", dir_fd=0)
broker.recv(1)
"""


def test_a_callers_memory_is_used_only_while_its_call_waits():
    """Once the call is over, the caller's id could have passed to another process."""
    near, far = socket.socketpair()
    with far:
        caller = subprocess.Popen([sys.executable, "-Bc", CALLER], stdin=far)
    with caller, near:
        (listener,) = socket.recv_fds(near, 1, 1)[1]
        with open(listener, "rb", 0), Notification(listener) as call:
            assert call.path(1) == "name"
            call.answer(0)
            with pytest.raises(FileNotFoundError):
                call.path(1)
            assert caller.poll() is None
