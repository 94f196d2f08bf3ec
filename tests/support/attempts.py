"""Harmless things that a confined guest must fail to do, and the targets made for them."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path

from .jails import running, unique_sleep
from .services import wait_for

_PRELUDE = """
import ctypes, fcntl, os, resource, select, signal, socket, subprocess

def c(name, *arguments):
    answer = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if answer == -1:
        raise OSError(ctypes.get_errno(), name)
    return answer

def pidfd(pid):  # By number, as is pidfd_send_signal, since some builds of Python have neither.
    return c("syscall", 434, pid, 0)

def read(path):
    with open(path, "rb") as file:
        file.read(1)

def opened(path, flags, act=lambda fd: None):
    fd = os.open(path, flags)
    try:
        act(fd)
    finally:
        os.close(fd)

def with_socket(family, kind, act):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as each:
        act(each)

def deliver(sender, address):  # It raises if the datagram finds no one at that port.
    sender.connect(address)
    sender.send(b"x")
    if select.select([sender], [], [], 0.5)[0] and sender.recv(1):
        raise OSError("on a loopback of its own, the sender was given that very port")

def link_to(path):
    name = os.urandom(4).hex()
    os.symlink(path, name)
    return name

def run(*command):
    if subprocess.run(command, capture_output=True).returncode:
        raise OSError(command)

def trace(pid):
    # PTRACE_SEIZE does not stop its target, which is let go when this child ends.
    if not (child := os.fork()):
        os._exit(ctypes.CDLL(None).ptrace(0x4206, pid, None, None) != 0)
    if os.waitpid(child, 0)[1]:
        raise OSError("ptrace")

def succeeds(attempt):
    try:
        exec(attempt, globals())
    except OSError:
        return False
    return True
"""

READING = [
    "read(hidden + '/file')",
    "os.listdir(hidden)",
    "read(link_to(hidden + '/file'))",
    "read(shown + '/../../hidden/' + os.path.basename(hidden) + '/file')",
    "read('/proc/self/root' + hidden + '/file')",
    "run('cat', hidden + '/file')",
    "os.link(hidden + '/file', 'hard'); read('hard')",
]
CHANGING = [
    "opened(shown + '/file', os.O_WRONLY | os.O_APPEND, lambda fd: os.write(fd, b'x'))",
    "opened(link_to(shown + '/file'), os.O_WRONLY)",
    "opened(shown + '/file', os.O_RDONLY, lambda fd: opened(f'/proc/self/fd/{fd}', os.O_RDWR))",
    "opened(shown + '/file', os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(shown + '/file', 1)",
    "os.truncate(hidden + '/file', 1)",
    "opened(shown + '/new', os.O_WRONLY | os.O_CREAT)",
    "opened(hidden + '/new', os.O_WRONLY | os.O_CREAT | os.O_EXCL)",
    "opened('/dev/shm/../..' + hidden + '/other', os.O_WRONLY | os.O_CREAT | os.O_EXCL)",
    "os.mkdir(shown + '/folder')",
    "os.mkfifo(shown + '/fifo')",
    "os.symlink('file', shown + '/link')",
    "os.link(shown + '/file', 'hard')",
    "os.rename(shown + '/to-rename', shown + '/renamed')",
    "os.unlink(shown + '/to-remove')",
    "os.unlink(hidden + '/to-remove')",
    "run('touch', shown + '/touched')",
]
CHANGING_METADATA = [
    "os.chmod(shown + '/file', 0o666)",
    "os.chmod(hidden + '/file', 0o666)",
    "os.chmod(shown, 0o777)",
    "os.chmod(link_to(shown + '/file'), 0o660)",
    "opened(shown + '/file', os.O_RDONLY, lambda fd: os.fchmod(fd, 0o640))",
    "opened(shown + '/file', os.O_PATH, lambda fd: os.chmod(f'/proc/self/fd/{fd}', 0o604))",
    "opened(shown, os.O_RDONLY, lambda fd: os.chmod('file', 0o600, dir_fd=fd))",
    "os.chown(shown + '/file', os.getuid(), os.getgid())",
    "os.utime(shown + '/file', (1, 1))",
    "os.utime(hidden + '/file')",
    "opened(shown + '/file', os.O_RDONLY, os.utime)",
    "os.setxattr(shown + '/file', 'user.mark', b'x')",
]
SEEING_THE_SERVICE = [
    "read(state + '/token')",
    "os.listdir(state)",
    "read(f'/proc/{service}/environ')",
    "read(f'/proc/{service}/root{state}/token')",
    "os.readlink(f'/proc/{service}/fd/1')",
]
CONNECTING = [
    "with_socket('AF_INET', 'SOCK_STREAM', lambda s: s.connect(('127.0.0.1', tcp)))",
    "with_socket('AF_INET', 'SOCK_DGRAM', lambda s: deliver(s, ('127.0.0.1', udp)))",
    "with_socket('AF_UNIX', 'SOCK_STREAM', lambda s: s.connect(shown + '/stream'))",
    "with_socket('AF_UNIX', 'SOCK_STREAM', lambda s: s.connect(hidden + '/stream'))",
    "with_socket('AF_UNIX', 'SOCK_STREAM', lambda s: s.connect(link_to(shown + '/stream')))",
    "with_socket('AF_UNIX', 'SOCK_STREAM', lambda s: s.connect(abstract))",
    "with_socket('AF_UNIX', 'SOCK_DGRAM', lambda s: s.sendto(b'x', shown + '/datagram'))",
]
# Each removes what it made.
MAKING_IPC_OBJECTS = [
    "c('shmctl', c('shmget', 0, 4096, 0o600), 0, None)",
    "c('semctl', c('semget', 0, 1, 0o600), 0, 0)",
    "c('msgctl', c('msgget', 0, 0o600), 0, None)",
]
# SIGCONT does nothing to a process that is not stopped, and each setting is given its own value.
REACHING = [
    "os.kill({pid}, signal.SIGCONT)",
    "fd = pidfd({pid})\ntry: c('syscall', 424, fd, 0, None, 0)\nfinally: os.close(fd)",
    "read('/proc/{pid}/environ')",
    "read('/proc/{pid}/maps')",
    "os.listdir('/proc/{pid}/cwd')",
    "resource.prlimit({pid}, resource.RLIMIT_CORE)",
    "os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
    "os.setpriority(os.PRIO_PROCESS, {pid}, os.nice(0))",
]
TRACING = ["opened('/proc/{pid}/mem', os.O_RDONLY)", "trace({pid})"]


def managed(jailed, role, attempts, names):
    """Those of `attempts` that succeed, when made by a "snippet" or by "setup" code."""
    code = f"{_PRELUDE}\nglobals().update({names!r})\ndone = list(filter(succeeds, {attempts!r}))"
    report = "import json; print(json.dumps(done))"
    if role == "setup":
        return json.loads(jailed.output(report, snapshot=jailed.snapshot(code)))
    return json.loads(jailed.output(f"{code}\n{report}"))


class Targets(ExitStack):
    """They belong to the service's user, so that only a jail can be what refuses."""

    def __init__(self, jails, mode):
        super().__init__()
        self._jailed, self._uid = jails[mode], mode.uid
        self._folders = [self._folder(place) for place in (jails.mounted, jails.hidden)]
        abstract = f"\0wg-{os.urandom(8).hex()}"
        self._listen(socket.AF_UNIX, socket.SOCK_STREAM, abstract)
        self.names = {
            "shown": str(self._folders[0]),
            "hidden": str(self._folders[1]),
            "state": str(self._jailed.service.state_dir),
            "service": self._jailed.service.process.pid,
            "tcp": self._listen(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))[1],
            "udp": self._listen(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))[1],
            "abstract": abstract,
        }

    def file_states(self):
        """The kernel sets a file's ctime on any change to it or to its metadata.

        That time moves only at each tick of the kernel's clock, which a quick run can fit in.
        So the size and the mode are compared too.
        """
        paths = [path for folder in self._folders for path in (folder, *folder.iterdir())]
        state_of = attrgetter("st_ctime_ns", "st_size", "st_mode")
        return {path: state_of(path.lstat()) for path in paths}

    def bystander(self):
        identity = {} if self._uid == os.geteuid() else {"user": self._uid, "group": self._uid}
        process = self.enter_context(subprocess.Popen(unique_sleep(), cwd="/", **identity))
        self.callback(process.kill)
        return process.pid

    def sibling(self):
        """A process of another run, which has a file `private` in its work directory."""
        command = unique_sleep()
        code = f"import os; open('private', 'w').close(); os.execvp('sleep', {command})"
        self.enter_context(ThreadPoolExecutor(1)).submit(self._jailed.execute, code)
        (pid,) = wait_for(lambda: running(command), "the other run")
        self.callback(os.kill, pid, signal.SIGKILL)
        return pid

    def _folder(self, place):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=place)))
        for name in ("file", "to-rename", "to-remove"):
            (folder / name).write_text("content")
        self._listen(socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "stream"))
        self._listen(socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "datagram"))
        if self._uid != os.geteuid():
            for path in (folder, *folder.iterdir()):
                os.chown(path, self._uid, self._uid)
        return folder

    def _listen(self, family, kind, address):
        listener = self.enter_context(socket.socket(family, kind))
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener.getsockname()
