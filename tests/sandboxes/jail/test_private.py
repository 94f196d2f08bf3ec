"""A run's own paths, loopback and terminals: they work, and nothing in them is anyone else's."""

import os
import socket
from pathlib import Path

import pytest
from support.jails import DISK_BYTES, OWN_USER, USERS, Mode, in_modes
from warmgraph.client import Refused

# Before Landlock 9 the broker makes each connection.
BROKERED = Mode("auto", abi=5)
MODES = [*(Mode(jail, user) for user in USERS for jail in ("auto", "namespaces")), BROKERED]
in_namespaces = in_modes(MODES)
PATHS = ["/tmp", "/var/tmp", "/home/user", "/workspace", "/mnt/data"]
ROUNDS = 4  # enough to come back to every cell that waits for a run

WRITE = f"for path in {PATHS}: open(path + '/' + name, 'x').write(path)"
READ = f"[open(path + '/' + name).read() for path in {PATHS}]"
LOOK = f"""
import os
for path in {PATHS} + ["/dev/shm", "/sandbox", "/sandbox/work", "/dev/pts", "/dev/pts/ptmx"]:
    status = os.stat(path)
    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    print(path, status.st_mode, min(status.st_atime, status.st_mtime) > 9, names)
    print(os.listxattr(path) if "pts" not in path else "")
"""
TRACES = {
    "a file": "open('/workspace/a', 'x')",
    "a file beside the work directory": "open('../a', 'x')",
    "many files": "for n in range(99): open(str(n), 'x').close()",
    "a mode": "os.chmod('/mnt/data', 0o500); os.chmod('.', 0)",
    "the mode of the top": "os.chmod('/sandbox', 0o711)",
    "a time": "os.utime('/var/tmp', (1, 1))",
    "the time of the top": "os.utime('/sandbox', (1, 1))",
    "an attribute": "with suppress(OSError): os.setxattr('/sandbox', 'user.a', b'b')",
    "a renamed directory": "os.rename('../data', '../other')",
    "a removed directory": "os.rmdir('../workspace'); os.mkdir('../workspace')",
    "the mode of ptmx": "with suppress(OSError): os.chmod('/dev/pts/ptmx', 0)",
}
COUNTERS = """
import ctypes, os, struct, time
from contextlib import suppress
from socket import *
names = "dev snmp snmp6 dev_snmp6/lo netstat rt6_stats ipv6_route fib_triestat xfrm_stat igmp"
for name in names.split():
    with suppress(FileNotFoundError), open(f"/proc/net/{name}") as file:
        print(file.read())
def connected(family, host):
    server, client = socket(family, SOCK_DGRAM), socket(family, SOCK_DGRAM)
    server.bind((host, 0))
    client.connect(server.getsockname())
    return client
def send_bad_buffer(client):
    ctypes.CDLL(None).send(client.fileno(), None, 9, 0)
"""
# None of these has put a packet on the loopback by the time that its run ends.
PACKETLESS = {
    "no route": """
    (server := socket(type=SOCK_DGRAM)).bind(("127.0.0.1", 0))
    foreign_source = (IPPROTO_IP, 8, struct.pack("i4s4x", 0, inet_aton("192.0.2.1")))  # IP_PKTINFO
    server.sendmsg([b"x"], [foreign_source], 0, server.getsockname())""",
    "a failed send": "send_bad_buffer(connected(AF_INET, '127.0.0.1'))",
    "a failed send by IPv6": "send_bad_buffer(connected(AF_INET6, '::1'))",
    "a route that was looked up": "connected(AF_INET, '127.0.0.1'); connected(AF_INET6, '::1')",
}
# The kernel reports on a multicast group some milliseconds later, even if it has been left.
JOINS = """
group, group6 = inet_aton("239.1.1.1"), inet_pton(AF_INET6, "ff02::99")
own, own6 = inet_aton("127.0.0.1"), inet_pton(AF_INET6, "::1")
def request(family, *addresses):
    layout = "H2x4s120x" if family == AF_INET else "H6x16s104x"
    return struct.pack("I4x", 1) + b"".join(struct.pack(layout, family, a) for a in addresses)
for family, level, option, value in [
    (AF_INET, IPPROTO_IP, IP_ADD_MEMBERSHIP, group + own),
    (AF_INET, IPPROTO_IP, 39, group + own + own),  # IP_ADD_SOURCE_MEMBERSHIP
    (AF_INET, IPPROTO_IP, 42, request(AF_INET, group)),  # MCAST_JOIN_GROUP
    (AF_INET, IPPROTO_IP, 46, request(AF_INET, group, own)),  # MCAST_JOIN_SOURCE_GROUP
    (AF_INET6, IPPROTO_IPV6, IPV6_JOIN_GROUP, group6 + struct.pack("I", 1)),
    (AF_INET6, IPPROTO_IPV6, 42, request(AF_INET6, group6)),
    (AF_INET6, IPPROTO_IPV6, 46, request(AF_INET6, group6, own6)),
]:
    with suppress(OSError), socket(family, SOCK_DGRAM) as udp:
        udp.setsockopt(level, option, value)
        print("joined by", level, option)
"""


@in_namespaces
def test_each_private_path_is_a_directory_of_its_own_and_not_the_hosts(jailed):
    name = f"wg-{os.urandom(8).hex()}"
    code = f"import os\n{WRITE}\nassert not any(map(os.path.islink, {PATHS}))\nprint({READ})"
    for _ in range(ROUNDS):
        assert jailed.output(code, inputs={"name": name}) == f"{PATHS}\n"
    assert not any(Path(path, name).exists() for path in PATHS)


@in_namespaces
def test_the_private_paths_share_one_disk_limit(jailed):
    code = f"for path in {PATHS}: open(path + '/big', 'wb').write(bytes({DISK_BYTES // 4}))"
    assert "No space" in jailed.execute(code).error["message"]


@in_namespaces
def test_no_trace_in_the_private_paths_is_left_for_the_next_run(jailed):
    before = jailed.output(LOOK)
    for name, trace in TRACES.items():
        code = f"{LOOK}\nfrom contextlib import suppress\n{trace}"
        assert {jailed.output(code) for _ in range(ROUNDS)} == {before}, name


@in_modes(MODES[:1])
def test_a_run_that_touches_only_its_work_directory_costs_no_new_mount_or_network(jailed):
    code = """
import os
open("file", "w").close()
print(os.stat("/tmp").st_ctime_ns, os.stat("/proc/self/ns/net").st_ino)
"""
    assert len({jailed.output(code) for _ in range(20)}) < 20


@in_namespaces
def test_a_branch_has_a_copy_of_the_private_paths(host):
    space = host.open()
    space.value(f"name = 'kept'\n{WRITE}")
    _, branch = space.branch()
    assert branch.value(READ) == PATHS
    branch.value(f"for path in {PATHS}: open(path + '/kept', 'w').close()")
    assert space.value(READ) == PATHS


@in_modes(MODES)
def test_tcp_and_udp_work_on_the_loopback(jailed):
    code = """
import socket, threading, time
with socket.create_server(("localhost", 0), backlog=1) as server:
    def call():
        with socket.create_connection(server.getsockname()) as client:
            client.sendall(b"t")
    for _ in range(3):  # one more than its queue holds
        threading.Thread(target=call).start()
    time.sleep(0.1)
    print([server.accept()[0].recv(1) for _ in range(3)])
server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
server.bind((socket.gethostname(), 0))
client.connect(server.getsockname())
client.send(b"u")
print(server.recv(1), "lo" in dict(socket.if_nameindex()).values())
"""
    assert jailed.output(code) == "[b't', b't', b't']\nb'u' True\n"


@in_namespaces
def test_no_port_or_connection_is_left_for_the_next_run(jailed):
    code = """
import socket
print(open("/proc/net/tcp").readlines()[1:])
server = socket.socket()
server.bind(("127.0.0.1", 8000))  # with no SO_REUSEADDR
server.listen()
client = socket.create_connection(server.getsockname())
server.accept()[0].close()  # first, so that port 8000 is the one in TIME_WAIT
client.close()
"""
    assert {jailed.output(code) for _ in range(2 * ROUNDS)} == {"[]\n"}


@in_namespaces
@pytest.mark.parametrize("act", PACKETLESS)
def test_no_network_counter_is_left_for_the_next_run(jailed, act):
    before = jailed.output(COUNTERS)
    code = f"{COUNTERS}\nwith suppress(OSError): {PACKETLESS[act]}"
    assert {jailed.output(code) for _ in range(2 * ROUNDS)} == {before}


@in_namespaces
def test_no_multicast_report_is_left_for_the_next_run(jailed):
    before = jailed.output(COUNTERS)
    for _ in range(ROUNDS):
        said = jailed.output(COUNTERS + JOINS)
        assert jailed.output(f"import time; time.sleep(0.02)\n{COUNTERS}") == before
        assert said == before


@in_namespaces
def test_no_write_hint_or_flow_label_is_left_for_the_next_run(jailed):
    code = """
import fcntl, os, socket, struct
from contextlib import suppress
F_GET_RW_HINT, F_SET_RW_HINT, IPV6_FLOWLABEL_MGR = 1035, 1036, 32
folder = os.open("/tmp", os.O_RDONLY)
print(any(fcntl.fcntl(folder, F_GET_RW_HINT, bytes(8))), end=" ")
labels = "/proc/net/ip6_flowlabel"
print(open(labels).readlines()[1:] if os.path.exists(labels) else [])
with suppress(OSError):
    fcntl.fcntl(folder, F_SET_RW_HINT, struct.pack("Q", 4))
with suppress(OSError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as udp:
    # A new label for ::1, which anyone may share, and which lingers for 30 seconds.
    request = struct.pack("=16sIBBHHH4x", bytes(15) + b"\\1", 0, 0, 255, 1, 30, 30)
    udp.setsockopt(socket.IPPROTO_IPV6, IPV6_FLOWLABEL_MGR, request)
"""
    assert {jailed.output(code) for _ in range(2 * ROUNDS)} == {"False []\n"}


@in_namespaces
def test_a_port_is_open_neither_to_the_host_nor_to_a_sibling(host):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = reserved.getsockname()
        space = host.open()
        space.value(f"import socket; server = socket.create_server({address})")
        attempt = f"import socket; socket.socket().connect_ex({address}) == 0"
        assert (space.value(attempt), host.value(attempt)) == (True, False)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


@in_namespaces
def test_no_other_kind_of_socket_can_be_made(jailed):
    code = """
from socket import *
for kind in (
    (AF_INET, SOCK_RAW, IPPROTO_ICMP), (AF_INET, SOCK_DGRAM, IPPROTO_ICMP), (AF_PACKET, SOCK_RAW),
    (AF_INET, SOCK_STREAM, IPPROTO_SCTP), (AF_NETLINK, SOCK_RAW, 15), (AF_VSOCK, SOCK_STREAM),
):
    try:
        print(socket(*kind))
    except PermissionError:
        pass
print(open("/proc/net/route").readlines()[1:])
"""
    assert jailed.output(code) == "[]\n"


@in_namespaces
def test_a_shell_has_job_control_on_a_terminal(jailed):
    code = """
import os, pty, termios, tty
pid, typing = pty.fork()
if not pid:
    termios.tcsetwinsize(0, (24, 99))
    tty.setraw(0)
    os.execvp("bash", ["bash", "--norc", "-ic", "stty size </dev/tty; sleep 0 & fg; echo $-"])
seen = b""
try:
    while more := os.read(typing, 999):
        seen += more
except OSError:
    print(seen.decode())
"""
    lines = jailed.output(code).strip().splitlines()
    assert lines[0] == "24 99" and "m" in lines[-1]


@in_namespaces
def test_terminals_are_few_and_neither_the_hosts_nor_a_siblings(host):
    count = """
import os
held = []
try:
    while len(held) < 40:
        held.append(os.openpty())
except OSError:
    pass
len(held)
"""
    space = host.open()
    assert space.value(count) == 32
    assert host.value("import os; os.listdir('/dev/pts')") == ["ptmx"]
    assert host.value(count) == 32
    assert "No such device" in host.run("open('/dev/tty')")["error"]["message"]
    typed = space.run("import fcntl, termios; fcntl.ioctl(held[0][1], termios.TIOCSTI, b'x')")
    assert "Inappropriate ioctl" in typed["error"]["message"]


@pytest.mark.parametrize("capability", ["PrivatePaths", "Loopback", "Terminals", "Egress"])
@pytest.mark.slow
def test_each_is_offered_in_namespaces_and_refused_under_landlock_alone(jails, capability):
    assert jails[Mode("auto", OWN_USER)].execute("", requires=[capability]).ok
    with pytest.raises(Refused, match=capability) as refusal:
        jails[Mode("landlock", OWN_USER)].execute("", requires=[capability])
    assert "user namespaces" in refusal.value.fix
