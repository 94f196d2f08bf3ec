"""Guests' way out, on a real service. The destinations are servers of the test's own."""

import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support.answers import column, refusal, rows
from support.manual import environment, example
from support.needs import lacking
from support.online import GET, SECRET, check_way_out
from support.services import RunningService, wait_for
from warmgraph.client import Client
from warmgraph.kg import shipped_text

TEAMS = """
:acme a :Principal ; :name "acme" ; :may :Execute, :CreateSnapshot ;
    :allowedPolicy :online, :default ; :defaultPolicy :online .
"""
# It prints the proxy's variables, and whether anything listens at the proxy's address in its cell.
LOOK = """
import os, socket
print([name for name in os.environ if "PROXY" in name.upper() or "DESTINATION" in name])
with socket.socket() as connection:
    print(connection.connect_ex(("127.0.0.1", 3128)) == 0)
"""
CLOSED = "[]\nFalse\n"


@pytest.fixture(scope="module")
def online(internet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("online")
    (folder / "ontology.ttl").write_text(internet.ontology + TEAMS)
    flags = ("--ontology", folder / "ontology.ttl", "--audit-log", folder / "audit")
    with RunningService(*flags, env=internet.env) as service:
        if not service.http.post("/plan", json={"code": "", "requires": ["Loopback"]}).is_success:
            lacking("a way out needs user namespaces")
        service.audit = folder / "audit"
        yield service


@pytest.fixture
def edit(online, internet):
    def apply(old, new):
        assert old in internet.ontology + TEAMS
        online.client.apply_ontology((internet.ontology + TEAMS).replace(old, new))

    yield apply
    apply("", "")


def client_of(service, principal):
    token = service.http.post("/tokens", json={"principal": principal}).json()["token"]
    return Client(service.url, token)


def reached(service, *columns, **values):
    found = rows(service.client.query("reached", **values))
    return [tuple(row.get(name) for name in columns) for row in found]


def test_runs_workspaces_commands_and_setup_reach_what_is_granted(online, internet):
    check_way_out(online, internet)


def test_no_grant_means_no_way_out_even_after_a_run_that_had_one(online):
    for code in ("pass", LOOK, "pass"):
        assert online.execute(code, policy="online").stdout != CLOSED
        assert [online.execute(LOOK).stdout for _ in range(3)] == [CLOSED] * 3
    with client_of(online, "agent") as agent:
        assert refusal(agent.execute, "", policy="online").code == "policy_not_allowed"


def test_a_guest_has_no_resolver_and_no_route(online):
    code = "import os; os.path.exists('/etc/resolv.conf'), open('/proc/net/route').readlines()[1:]"
    assert online.execute(code, policy="online").result == "(False, [])"


def test_an_address_that_changes_during_connect_leads_nowhere_else(online, internet):
    """A thread flips one byte, between the guest's own listener and the test's server."""
    code = """
import ctypes, socket, struct, threading
own = socket.create_server(("127.0.0.2", port), backlog=100)
packed = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 2)
address, libc, peers = ctypes.create_string_buffer(packed), ctypes.CDLL(None), set()
done = threading.Event()
def flip():
    while not done.is_set():
        address[7] = 3 - ord(address[7])
threading.Thread(target=flip).start()
for _ in range(20):
    with socket.socket() as connection:
        if libc.connect(connection.fileno(), address, 16) == 0:
            peers.add(connection.getpeername()[0])
done.set()
peers - {"127.0.0.2"}, socket.socket().connect_ex(("127.0.0.1", port)) == 0
"""
    before = internet.plain.connections
    result = online.execute(code, inputs={"port": internet.plain.port}, policy="online")
    assert (result.result, internet.plain.connections) == ("(set(), False)", before)


def test_a_refusal_says_why_and_both_kinds_are_on_record(online):
    code = f"{GET}get('http://stock.test/'); print(get('https://Other.test'))"
    result = online.execute(code, policy="online")
    (refused,) = result.refused
    assert refused["host"] == "other.test:443" and refused["reason"] in result.stdout
    assert 'not allowed by policy "online", which may reach https://api.test' in result.stdout
    assert reached(online, "execution", "principal", destination="stock")[0] == (result.id, "admin")
    assert (result.id,) not in reached(online, "execution", destination="api")
    assert column(online.client.query("refused", host="other.test"), "execution")[0] == result.id
    assert online.client.sparql(f'ASK {{ ?e :id "{result.id}" ; :reached :stock }}')["boolean"]
    assert 'warmgraph_network_refusals_total{principal="admin"}' in online.http.get("/metrics").text
    received = 'warmgraph_network_bytes_total{destination="stock",direction="received"}'
    wait_for(lambda: received in online.http.get("/metrics").text, "the bytes to be counted")


def test_a_secret_enters_no_guest_graph_or_log(online, internet):
    code = f"""{GET}
print(get(os.environ["WARMGRAPH_DESTINATION_API"] + "/echo"), os.environ)
print(get(os.environ["WARMGRAPH_DESTINATION_UNSET"]), get("https://api.test/"))
"""
    result = online.execute(code, policy="online")
    assert [each.headers["Authorization"] for each in internet.secure.seen[-2:]] == [SECRET, None]
    assert "WARMGRAPH_SECRET_UNSET, which is not set" in result.stdout
    graph = online.http.get("/sparql", params={"query": "CONSTRUCT WHERE { ?s ?p ?o }"}).text
    assert result.id in graph and '"reached": ["api"]' in online.audit.read_text()
    for text in (str(result.raw), graph, online.log(), online.audit.read_text()):
        assert SECRET.split()[1] not in text
    assert "SECRET_API" not in online.log()  # as a misspelt setting would be


def test_a_secret_enters_no_other_process_and_no_save(online):
    code = f"{GET}echoed = get(os.environ['WARMGRAPH_DESTINATION_API'] + '/echo')"
    assert online.execute("1", policy="light").rung == "monty"
    with online.client.workspace(policy="online") as workspace:
        assert workspace.execute(code).reached == ["api"]
        for process in psutil.Process(online.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                assert SECRET not in process.environ().values(), process.cmdline()
        workspace.pause()
        for path in online.state_dir.rglob("*"):
            with suppress(OSError):
                assert SECRET.split()[1].encode() not in path.read_bytes(), path


def test_a_snapshot_or_a_branch_passes_on_no_way_out(online):
    setup = f"{GET}FETCHED = get('http://stock.test/')"
    with client_of(online, "acme") as acme:
        snapshot = acme.create_snapshot(setup=setup)["id"]
        assert acme.execute("FETCHED", snapshot=snapshot).result == "'hello'"
        assert acme.execute(LOOK, snapshot=snapshot, policy="default").stdout == CLOSED
        with acme.workspace() as workspace:
            workspace.execute(setup)
            (branch,) = workspace.branch()
            for each in (workspace, branch):
                assert each.execute("get('http://stock.test/')").reached == ["stock"]
            point = online.http.get(f"/workspaces/{branch.id}").json()["snapshot"]
            assert acme.execute(LOOK, snapshot=point, policy="default").stdout == CLOSED
    assert ("setup", "acme", snapshot) in reached(online, "status", "principal", "id")
    shared = online.client.create_snapshot(setup="import os; HAD = 'HTTP_PROXY' in os.environ")
    assert online.execute("HAD", snapshot=shared["id"], policy="online").result == "False"


def test_a_request_cannot_open_what_its_snapshots_policy_closes(online, internet):
    code = f"{GET}print(get('http://stock.test/'), get('http://127.0.0.1:3128/api'))"
    rule = 'policy "online" on a snapshot that has policy "default", which may reach nothing'
    before = internet.plain.connections, internet.secure.connections
    closed = online.client.create_snapshot(setup="PRIVATE = 1", policy="default")["id"]
    assert online.execute(code, snapshot=closed, policy="online").stdout.count(rule) == 2
    with online.client.workspace(snapshot=closed, policy="online") as workspace:
        assert workspace.run(["python", "-c", code]).stdout.count(rule) == 2
        with workspace.branch() as branches, online.client.workspace(policy="online") as other:
            for each in (workspace, *branches):
                assert each.execute(code).stdout.count(rule) == 2
            assert refusal(other.rollback, branches.snapshot).code == "cannot_roll_back"
    assert (internet.plain.connections, internet.secure.connections) == before


def test_a_closed_workspace_on_an_online_snapshot_stays_closed_from_its_branch_point(online):
    snapshot = online.client.create_snapshot(setup="A = 1", policy="online")["id"]
    with (
        online.client.workspace(snapshot=snapshot, policy="default") as workspace,
        workspace.branch() as branches,
        online.client.workspace(snapshot=branches.snapshot) as again,
    ):
        for each in (workspace, *branches, again):
            assert each.execute(LOOK).stdout == CLOSED


def test_connections_kept_for_reuse_do_not_stop_a_fork(online):
    code = f"""{GET}
import http.client, httpx, requests
clients = [httpx.Client(), requests.Session()]
def ask():
    return [each.get("https://api.test/").text for each in clients]
ask()
unread = urllib.request.urlopen("http://stock.test/bytes/20000")
"""
    wait_for_end = (
        "import select; p = select.poll(); p.register(unread, select.POLLRDHUP); p.poll()"
    )
    with online.client.workspace(policy="online") as workspace:
        assert workspace.execute(code + wait_for_end).status == "ok"
        with workspace.branch() as first, first[0].branch() as second:
            assert (first.method, second.method) == ("fork", "fork")
            for each in (workspace, *first, *second):
                result = each.execute("ask(), len(unread.read())")
                assert (result.result, result.reached) == ("(['hello', 'hello'], 20000)", ["api"])
    setup = "import requests; session = requests.Session(); session.get('https://api.test/')"
    snapshot = online.client.create_snapshot(setup=setup, policy="online")["id"]
    again = "session.get('https://api.test/').text"
    assert online.execute(again, snapshot=snapshot).result == "'hello'"
    assert online.execute(again, snapshot=snapshot, policy="default").status == "error"


def test_a_fork_never_makes_half_an_answer_look_whole(online):
    code = """
import select, socket
def request(path):
    connection = socket.create_connection(("127.0.0.1", 3128))
    connection.sendall(b"GET /stock/%s HTTP/1.0\\r\\n\\r\\n" % path)
    return connection
waiting = request(b"silent")
"""
    with online.client.workspace(policy="online") as workspace:
        workspace.execute(code)
        with workspace.branch() as first, first[0].branch() as second:
            for each in (workspace, *first, *second):
                assert "ConnectionResetError" in each.execute("waiting.recv(1)").stderr
        workspace.execute("busy = request(b'bytes/30000000'); select.select([busy], [], [])")
        with workspace.branch(allow_dropping=True) as copies:
            assert copies.method == "copy" and "socket" in copies.reason
        assert workspace.execute("len(busy.makefile('rb').read()) > 30000000").result == "True"


def test_what_a_workspace_does_between_calls_is_on_record(online):
    code = f"""{GET}
import threading, time
def later():
    while not os.path.exists("go"):
        time.sleep(0.02)
    get("http://stock.test/")
threading.Thread(target=later).start()
"""
    with online.client.workspace(policy="online") as workspace:
        assert workspace.execute(code).reached == []
        online.http.put(f"/workspaces/{workspace.id}/files/go", content=b"")
        record = ("background", workspace.id)
        wait_for(lambda: record in reached(online, "status", "workspace"), "the record")


@pytest.mark.slow
def test_an_edit_takes_effect_at_once_in_open_workspaces_and_tunnels(online, edit):
    again = "session.get('https://api.test/').text"
    with online.client.workspace(policy="online") as was_open, online.client.workspace() as closed:
        was_open.execute(f"{GET}import requests; session = requests.Session(); {again}")
        assert was_open.execute(again).reached == ["api"]
        assert closed.execute(GET + LOOK).stdout == CLOSED
        edit(":mayReach :api, :stock, :unset .", ":name 'online' . :default :mayReach :stock .")
        for _ in range(2):  # on the tunnel that was open, and on a new one
            result = was_open.execute(again)
            assert (result.status, result.refused[0]["host"]) == ("error", "api.test:443")
        assert closed.execute("get('http://stock.test/')").result == "'hello'"


@pytest.mark.slow
def test_the_way_out_outlasts_a_crash_and_a_pause_and_is_judged_anew(online, edit):
    code = f"{GET}get('https://api.test/')"
    with online.client.workspace(policy="online") as workspace:
        assert workspace.execute(code).result == "'hello'"
        assert workspace.execute("os._exit(1)").state_lost
        assert workspace.execute(code).result == "'hello'"
        workspace.pause()
        assert workspace.execute(code).result == "'hello'"
        workspace.pause()
        edit(":mayReach :api, :stock", ":mayReach :stock")
        assert "403" in workspace.execute(code).result
        assert workspace.execute("'WARMGRAPH_DESTINATION_API' in os.environ").result == "False"


@pytest.mark.slow
def test_a_workspace_follows_its_owners_default_policy(online, edit):
    with client_of(online, "acme") as acme, acme.workspace() as workspace:
        assert workspace.execute(f"{GET}get('http://stock.test/')").result == "'hello'"
        edit(":defaultPolicy :online", ":defaultPolicy :default")
        assert 'policy "default"' in workspace.execute("get('http://stock.test/')").result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [(":acme a", ":successor a"), (":may :Execute, :CreateSnapshot", ":may :CreateSnapshot")],
    ids=["another takes its name", "it may not execute"],
)
def test_a_workspace_loses_its_way_out_with_its_owners_rights(online, edit, old, new):
    code = f"""{GET}
import threading, time
def later():
    while not os.path.exists("go"):
        time.sleep(0.02)
    with open("draft", "w") as draft:
        draft.write(get("http://stock.test/"))
    os.rename("draft", "answer")
threading.Thread(target=later).start()
"""
    with client_of(online, "acme") as acme:
        workspace = acme.workspace()
        workspace.execute(code)
    path = f"/workspaces/{workspace.id}"
    edit(old, new)
    online.http.put(f"{path}/files/go", content=b"")
    wait_for(lambda: online.http.get(f"{path}/files/answer").is_success, "the request")
    assert '"acme" may no longer run code' in online.http.get(f"{path}/files/answer").text
    online.http.delete(path)


@pytest.mark.slow
def test_usual_clients_work_with_their_defaults(online, internet, tmp_path):
    if not (shutil.which("curl") and shutil.which("git")):
        lacking("curl or git is not installed")
    served = internet.files / "repo"
    make = f"""
        git init -q . && echo hello > file && git add file
        git -c user.name=a -c user.email=a@a.test commit -qm first
        git clone -q --bare . {served} && git -C {served} update-server-info
    """
    subprocess.run(make, shell=True, check=True, cwd=tmp_path)
    code = """
import httpx, requests, subprocess, urllib.request
def output(command):
    return subprocess.check_output(command, shell=True, text=True)
for client in (
    lambda: urllib.request.urlopen(url).read().decode(),
    lambda: requests.get(url).text,
    lambda: httpx.get(url).text,
    lambda: output(f"curl -sf {url}"),
    lambda: output(f"git clone -q {url}/files/repo && cat repo/file"),
):
    try:
        print(client().strip())
    except Exception:
        print("refused")
"""
    for url, printed in (("https://api.test", "hello\n"), ("https://other.test", "refused\n")):
        result = online.execute(code, inputs={"url": url}, policy="online", timeout_s=120)
        assert result.stdout == printed * 5, result.stderr


@pytest.mark.slow
def test_a_secret_that_is_not_set_is_named_by_an_edit_and_by_doctor(online, internet):
    edited = online.client.apply_ontology(internet.ontology + TEAMS, dry_run=True)
    assert "WARMGRAPH_SECRET_UNSET, which is not set" in edited["warnings"][0]
    assert b"WARMGRAPH_SECRET_UNSET" in online.cli("doctor").stdout


@pytest.mark.slow
def test_the_manuals_example_is_valid_and_landlock_alone_has_no_way_out(new_service, tmp_path):
    (tmp_path / "ontology.ttl").write_text(shipped_text() + example("network-grant"))
    service = new_service("--ontology", tmp_path / "ontology.ttl", jail="landlock")
    assert column(service.client.query("destinations"), "destination") == [
        "docs",
        "github",
        "stock",
    ]
    refused = refusal(service.execute, "", policy="online")
    assert refused.code == "no_rung" and "Egress" in refused.detail


@pytest.mark.slow
def test_the_manuals_program_prints_what_it_says(online):
    code = example("network-use").replace("stock.internal", "stock.test")
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment(online))
    assert f"# prints: {printed.decode()}" in code
