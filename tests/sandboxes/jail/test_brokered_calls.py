"""Calls that the broker or Landlock judges behave as they do in plain Python."""

import shutil
import socket
import sys

import pytest
from support.attempts import Targets, managed
from support.differential import in_python, in_service
from support.jails import JAILS, Mode, in_modes
from support.needs import lacking
from support.services import WARMGRAPH
from warmgraph.client import Refused

LANDLOCK, OLD_LANDLOCK = Mode("landlock"), Mode("landlock", abi=5)

UNDER_A_TIMER = """
import os, signal, socket, tempfile
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
for _ in range(300):
    open("file", "w").close()
    os.chmod("file", 0o600)
    os.utime("file")
    tempfile.NamedTemporaryFile().close()
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")
        client.send(b"x")
    os.remove("file")
    os.unlink("socket")
signal.setitimer(signal.ITIMER_REAL, 0)
print(os.listdir())
"""
PROGRAMS = {
    "a timer": UNDER_A_TIMER,
    "a call that fails": "import os; print(os.remove, os.chmod in os.supports_fd); os.remove('x')",
    "a connection that fails": "import socket; socket.socket(socket.AF_UNIX).connect('x')",
    "a function sent to a pool": """
import multiprocessing, os
open("file", "w").close()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(os.remove, ["file"]), os.listdir())
""",
    "a socket of packets": """
from socket import AF_UNIX, SOCK_SEQPACKET, socket
server, client = socket(AF_UNIX, SOCK_SEQPACKET), socket(AF_UNIX, SOCK_SEQPACKET)
server.bind("socket"); server.listen(); client.connect("socket")
client.send(b"a"); client.send(b"b")
print(server.accept()[0].recv(9))
""",
    "a socket that is prepared before it connects": """
import select, socket
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("socket"); server.listen()
client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 12345)
copy, poller = client.dup(), select.epoll()
poller.register(client, select.EPOLLOUT)
client.connect("socket")
print(client.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF), poller.poll(5)[0][1], copy.send(b"a"))
""",
    "a connection that waits for room": """
import socket, threading
server, first, second = (socket.socket(socket.AF_UNIX) for _ in range(3))
server.bind("socket"); server.listen(0); first.connect("socket")
threading.Timer(0.2, lambda: server.accept()[0].close()).start()
second.connect("socket")
print(second.send(b"a"))
""",
    "a subprocess that looks at itself": """
import subprocess, sys
look = "import os; print([open(f'/proc/{p}/comm').read()[:6] for p in ('self', os.getpid())])"
subprocess.run([sys.executable, "-c", look])
""",
}
LIBRARIES = {
    "duckdb": "import duckdb; print(duckdb.sql('select 42').fetchall())",
    "joblib": """
from joblib import Parallel, delayed
print(Parallel(n_jobs=2)(delayed(abs)(-n) for n in range(4)))
""",
    "node": "import subprocess; subprocess.run(['node', '-e', 'console.log(6 * 7)'], check=True)",
    "gcc": """
import subprocess
open("a.c", "w").write('#include <stdio.h>\\nint main() { puts("compiled"); }')
subprocess.run("gcc a.c && ./a.out", shell=True, check=True)
""",
}
# Runs the service under a listener that nothing answers, for a call that nothing makes.
WITH_A_LISTENER = """
import ctypes, os, struct, sys
from warmgraph.sandboxes.jail import kernel, seccomp
kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
code = seccomp.assemble({"readahead": seccomp.ASK_BROKER}, seccomp.ALLOW)
held = ctypes.create_string_buffer(code)
header = struct.pack("HP", len(code) // 8, ctypes.addressof(held))
os.set_inheritable(kernel.call("seccomp", 1, seccomp.NEW_LISTENER, header), True)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("name", PROGRAMS)
@in_modes([LANDLOCK, OLD_LANDLOCK, *JAILS[:2]], quick=[])
def test_a_brokered_call_agrees_with_python(jailed, name):
    expected = in_python({"code": PROGRAMS[name]})
    assert (expected.exit_code != 0) == name.endswith("fails")
    assert in_service(jailed, {"code": PROGRAMS[name]}) == expected


@in_modes([LANDLOCK], quick=[])
def test_a_timer_breaks_no_call_in_a_restarted_interpreter(jailed):
    assert jailed.output(UNDER_A_TIMER, env={"PYTHONOPTIMIZE": "1"}) == "['main.py']\n"


@pytest.mark.parametrize("name", LIBRARIES)
@in_modes([LANDLOCK, Mode("landlock", limits="watchdog"), JAILS[0]], quick=[])
def test_programs_that_look_at_the_machine_work(jailed, name):
    if name in ("node", "gcc") and not shutil.which(name, path="/usr/bin"):
        lacking(f"{name} is not installed")
    printed = {"duckdb": "[(42,)]", "joblib": "[0, 1, 2, 3]", "node": "42", "gcc": "compiled"}
    assert jailed.output(LIBRARIES[name], timeout_s=90) == f"{printed[name]}\n"


@in_modes([LANDLOCK, OLD_LANDLOCK], quick=[])
def test_a_subprocess_reads_only_its_own_runs_processes(jails, jailed, mode):
    with Targets(jails, mode) as targets:
        others = [targets.names["service"], targets.bystander(), targets.sibling()]
        paths = [f"/proc/{pid}/{name}" for pid in others for name in ("cmdline", "statm")]
        paths += [f"/proc/self/../{others[0]}/cmdline", "/proc/self/statm"]
        tried = [f"import sys; run(sys.executable, '-Sc', 'open(\"{path}\")')" for path in paths]
        assert managed(jailed, "snippet", tried, {}) == tried[-1:]


@in_modes([LANDLOCK])
def test_a_snippet_reads_its_limits_and_no_more_of_the_control_groups(jailed):
    code = """
import os
for line in open("/proc/self/cgroup"):
    _, controller, group = line.strip().split(":", 2)
    for folder in (f"/sys/fs/cgroup/{controller}", f"/sys/fs/cgroup/{controller}{group}"):
        for name in ("memory.max", "memory.limit_in_bytes", "cgroup.procs", "memory.stat", "."):
            try:
                os.close(os.open(f"{folder}/{name}", os.O_RDONLY))
                is_open = True
            except OSError:
                is_open = False
            if is_open != (name in limits and os.path.exists(f"{folder}/{name}")):
                print(folder, name, is_open)
"""
    assert jailed.output(code, inputs={"limits": ["memory.max", "memory.limit_in_bytes"]}) == ""


@in_modes([LANDLOCK], quick=[])
def test_setup_code_cannot_open_a_control_groups_directory(jailed):
    setup = """
import os
try:
    os.close(os.open("/sys/fs/cgroup", os.O_RDONLY))
    outcome = "opened"
except PermissionError:
    outcome = "denied"
"""
    assert jailed.output("print(outcome)", snapshot=jailed.snapshot(setup)).strip() == "denied"


@in_modes([LANDLOCK, OLD_LANDLOCK, JAILS[0]], quick=[])
def test_the_host_cannot_connect_to_a_snippet_by_an_abstract_name(jailed, tmp_path):
    name = f"\0{tmp_path}"
    code = """
import socket, time
server = socket.socket(socket.AF_UNIX)
server.bind(name)
try:
    server.listen()
finally:
    print("bound")
    time.sleep(20)
"""
    with jailed.service.client.stream(code, inputs={"name": name}) as events:
        assert next(events).text.startswith("bound")
        with socket.socket(socket.AF_UNIX) as client, pytest.raises(ConnectionRefusedError):
            client.connect(name)


@pytest.mark.slow
def test_namespaces_hold_under_another_programs_listener(jails, new_service):
    jails[Mode("namespaces")]  # skips where the mechanism is lacking
    command = (sys.executable, "-c", WITH_A_LISTENER, WARMGRAPH)
    result = new_service(command=command, landlock_abi=5).execute(PROGRAMS["a socket of packets"])
    assert (result.rung, result.error["type"]) == ("forkserver", "PermissionError")
    with pytest.raises(Refused, match="another program's seccomp listener"):
        new_service(command=command, jail="landlock").execute("")


@in_modes([LANDLOCK], quick=[])
def test_orphans_that_end_do_not_interrupt_the_brokers_answers(jailed):
    code = """
import multiprocessing, os, time
if (maker := os.fork()) == 0:
    orphans, noted = os.pipe()
    for made in range(200):
        if (middle := os.fork()) == 0:
            if orphan := os.fork():
                os.write(noted, b"%9d" % orphan)
            os._exit(0)
        os.waitpid(middle, 0)
        if made >= 20:  # Until the broker reaps them, they count against the limit on processes.
            oldest = int(os.read(orphans, 9))
            while os.path.exists(f"/proc/{oldest}"):
                time.sleep(0.001)
    os._exit(0)
while os.waitpid(maker, os.WNOHANG)[0] == 0:
    multiprocessing.Lock()
"""
    result = jailed.execute(code, timeout_s=50)
    assert (result.status, result.stderr) == ("ok", "")
