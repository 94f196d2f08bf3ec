"""The service on a real Ray cluster. The tests share one, in order: it grows, and then dies off."""

import json
import signal
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
from support.answers import column, printed, refusal, rows
from support.cluster import Cluster, kill
from support.needs import lacking
from support.online import Internet, rung_with_way_out
from support.services import Pause, RunningService, in_background, is_alive, wait_for
from support.wheels import build_wheel, only_from
from warmgraph.sandboxes.host import capacity

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

HELPERS = """
from collections import Counter
_starts = Counter()
def began(n): _starts[n] += 1
def starts(): return sorted(_starts.values())
def fail(): raise KeyError("why")
"""
OURS = "pool=sandboxes"
# Under Landlock alone a workspace cannot branch, so only the head has Branching.
NO_BRANCHING = {"WARMGRAPH_JAIL": "landlock"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not find_spec("ray"):
        lacking("the ray extra is not installed")
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "helpers.py").write_text(HELPERS)
    build_wheel(folder / "wheels", "leaf", "1.0")
    try:
        cluster = Cluster().__enter__()
    except OSError as cause:
        lacking(str(cause))
    try:
        internet = Internet(cluster, folder)
        trust = {"SSL_CERT_FILE": internet.authority.path}
        processes = [cluster.add(OURS, **trust), cluster.add(OURS, **NO_BRANCHING)]
        flags = ("--ray", cluster.address, "--ray-label", OURS, "--helpers", folder / "helpers.py")
        env = cluster.env | internet.env | only_from(folder / "wheels")
        with RunningService(*flags, env=env) as service:
            yield SimpleNamespace(
                cluster=cluster, service=service, processes=processes, internet=internet
            )
    finally:
        cluster.close()


@pytest.fixture
def service(site):
    return site.service


def nodes(service):
    return service.client.status()["nodes"]


def holders(service, snapshot):
    return {parent["node"] for parent in service.client.snapshot(snapshot)["parents"]}


def the_head(service):
    found = rows(service.client.query("nodes"))
    (head,) = (row["node"] for row in found if "Branching" in row["shown"].split())
    return head


def test_one_machine_does_not_import_ray():
    code = "import sys, warmgraph.service.server; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"


def test_nodes_show_in_the_reply_the_graph_status_doctor_and_metrics(service):
    names, result = set(nodes(service)), service.execute("print(1)")
    assert len(names) == 2 and result.stdout == "1\n" and result.node in names
    ran = service.client.sparql(f'SELECT ?n {{ ?e :id "{result.id}" ; :onNode ?n }}')
    assert column(ran, "n") == [result.node]
    assert set(column(service.client.query("live_parents"), "node")) == names
    checks = {each["name"]: each["status"] for each in service.client.doctor()["checks"]}
    metrics, status = service.http.get("/metrics").text, printed(service, "status")
    for name in names:
        assert checks[f"node_{name}"] == "ok" and name in status
        assert f'warmgraph_node_parents{{node="{name}"}}' in metrics


def test_a_run_goes_where_its_snapshot_is_warm_and_a_hot_one_spreads(service):
    recipe = {"setup": "TEXT = open('data').read()", "files": {"data": "x" * (5 << 20)}}
    id = service.client.create_snapshot(**recipe)["id"]
    (home,) = holders(service, id)
    quiet = [service.execute("len(TEXT)", snapshot=id) for _ in range(6)]
    assert {(each.node, each.warm) for each in quiet} == {(home, True)}

    def used():
        busy = service.client.map(["import time; time.sleep(0.01); len(TEXT)"] * 100, snapshot=id)
        assert {each.result for each in busy} == {str(5 << 20)}
        return {each.node for each in busy}

    # The other node warms it in the background, which may outlast a batch.
    wait_for(lambda: used() == set(nodes(service)), "both nodes to be used")
    assert holders(service, id) == set(nodes(service))


def test_a_requirement_that_one_node_meets_is_served_there_alone(service):
    results = service.client.map(["1"] * 40, requires=["Branching"])
    assert {each.node for each in results} == {the_head(service)}
    assert refusal(service.execute, "", policy="strict").code == "no_rung"


def test_a_run_waits_on_its_node_for_memory(service):
    there = {"requires": ["Branching"]}
    held = service.hold(**there)
    more_than_is_free = (capacity.memory_bytes() >> 20) - 1
    large = in_background(service.execute, "1", memory_mb=more_than_is_free, **there)
    wait_for(lambda: nodes(service)[the_head(service)]["running"] == 2, "the run to be sent")
    assert service.execute("2", **there).result == "2"
    assert not large.done()
    held.end()
    assert held.reply.result(60).ok
    assert large.result(60).result == "1"


def test_streams_callbacks_files_and_packages_cross_to_a_node(service):
    said, code = [], "import leaf\nprint(twice(leaf.VERSION))\nopen('out', 'w').write(input())"
    fields = {"packages": ["leaf"], "stdin": "in", "fetch": ["out"], "on_stdout": said.append}
    result = service.execute(code, callbacks={"twice": lambda text: text * 2}, **fields)
    assert ("".join(said), result.files) == ("1.01.0\n", {"out": b"in"})
    assert service.execute("fail()", callbacks=["fail"]).error["type"] == "KeyError"
    deep = json.loads("[" * 500 + "]" * 500)
    assert service.execute("FINAL_VAR('v', v)", inputs={"v": deep}).vars == {"v": deep}
    assert refusal(service.client.create_snapshot, setup="1 / 0").code == "setup_failed"
    assert service.execute("print(2)", policy="light").rung == "monty"
    with service.client.stream("print(1)\nwhile True: pass") as events:
        next(events)
        events.cancel()
        assert list(events)[-1].status == "killed"


def test_a_nodes_proxy_is_judged_and_given_secrets_by_the_front(site, service):
    assert rung_with_way_out(service, site.internet, "Confined") == "forkserver"


def test_hanging_up_ends_the_run_on_its_node(service):
    pause = Pause()
    with service.send(pause.code):
        pause.reached(service.process)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)


def test_a_workspace_and_its_branches_stay_on_their_node(service):
    head = the_head(service)
    with service.client.workspace(requires=["Branching"]) as workspace:
        workspace.upload("big", content := bytes(range(256)) * 12_000)
        workspace.execute("import leaf; x = [leaf.VERSION]", packages=["leaf"])
        assert workspace.execute("%pip install -t a leaf").stdout.startswith("Successfully")
        with workspace.branch(3) as branches:
            results = [each.execute("x.append(1); x") for each in (workspace, *branches)]
            assert {(each.result, each.node) for each in results} == {("['1.0', 1]", head)}
            assert branches[0].download("big") == content
            echoed = branches[2].run("cat - big", stdin="in")
            assert (echoed.stdout_bytes, echoed.node) == (b"in" + content, head)
            point = service.execute("x", snapshot=results[0].snapshot)
            assert (point.result, point.node) == ("['1.0']", head)
            assert branches[1].execute("import os; os._exit(3)").state_lost
            assert branches[1].download("big") == content
            branches[0].pause()
            assert branches[0].execute("x, len(open('big', 'rb').read())").result == repr(
                (["1.0", 1], len(content))
            )
    # The child that saves a branch point counts too, until it has finished.
    wait_for(lambda: [each["workspaces"] for each in nodes(service).values()] == [0, 0], "the end")


def test_a_guest_is_no_fork_of_ray_and_cannot_reach_it(site, service):
    code = """
import os, socket, sys
print("ray" in sys.modules, [name for name in os.environ if "RAY" in name])
for attempt in (lambda: socket.create_connection(("127.0.0.1", 6379), 2), lambda: os.listdir(ray)):
    try:
        attempt()
    except OSError:
        print("denied")
"""
    inputs = {"ray": str(site.cluster.env["RAY_TMPDIR"] / "ray")}
    results = service.client.map([code] * 30, inputs=inputs)
    assert {each.stdout for each in results} == {"False []\ndenied\ndenied\n"}


def test_revoking_and_reaping_end_parents_on_the_nodes(service):
    made = service.client.create_snapshot(setup="doomed = 1")
    parents = [psutil.Process(each["pid"]) for each in made["parents"]]
    with service.client.workspace(snapshot=made["id"]) as stopped:
        stopped.execute("open('a', 'w').write('kept')")
        service.client.revoke(made["id"])
        assert refusal(stopped.execute, "").code == "workspace_ended"
        assert stopped.download("a") == b"kept"
    wait_for(lambda: not any(each["workspaces"] for each in nodes(service).values()), "its end")
    wait_for(lambda: not any(map(is_alive, parents)), "its parent to end", 10)
    parents = [psutil.Process(each["pid"]) for each in service.client.snapshot("base")["parents"]]
    # Reaping spares a parent that is in use, and earlier runs may have begun to grow the tree.
    wait_for(lambda: service.client.reap()["pooled_parents"] == {}, "no parent to be left", 20)
    wait_for(lambda: not any(map(is_alive, parents)), "the others to end", 10)


def test_a_node_that_joins_is_used_and_one_without_the_label_is_not(site, service):
    before = set(nodes(service))
    site.cluster.add("pool=other")
    site.processes.append(site.cluster.add(OURS, **NO_BRANCHING))
    (site.newest,) = wait_for(lambda: set(nodes(service)) - before, "the node to join", 120)

    def used():
        return {each.node for each in service.client.map(["sum(range(10**5))"] * 50)}

    wait_for(lambda: site.newest in used(), "the node to be used", 60)
    assert len(nodes(service)) == 3


def test_a_node_killed_during_a_batch_costs_only_its_started_runs(site, service):
    workspaces = []
    while not workspaces or workspaces[-1].execute("").node != site.newest:
        assert len(workspaces) < 40
        workspaces.append(service.client.workspace())
    for each in workspaces[:-1]:
        each.close()
    moved = workspaces[-1]
    moved.execute("x = 1; open('notes', 'w').write('kept')")
    moved.pause()
    guests = site.processes[2].children(recursive=True)
    items = [{"code": "began(n); n", "inputs": {"n": n}} for n in range(1000)]
    replies = []
    for index, outcome in service.client.map_as_completed(items, callbacks=["began"]):
        replies.append((index, outcome))
        if len(replies) == 300:
            kill(site.processes[2])
    assert sorted(index for index, _ in replies) == list(range(1000))
    statuses = Counter(outcome.status for _, outcome in replies)
    assert statuses.keys() <= {"ok", "fault"} and statuses["fault"] <= 2 * 5 * psutil.cpu_count()
    for index, outcome in replies:
        assert outcome.result == str(index) if outcome.ok else outcome.node == site.newest
    assert site.newest in {outcome.node for _, outcome in replies[:300]}
    starts = json.loads(service.execute("starts()", callbacks=["starts"]).result)
    assert set(starts) == {1} and len(starts) >= statuses["ok"]

    woken = moved.execute("x, open('notes').read()")
    assert (woken.result, woken.node == site.newest) == ("(1, 'kept')", False)
    moved.close()
    wait_for(lambda: site.newest not in nodes(service), "its loss to be seen", 60)
    left = f'ASK {{ GRAPH :runtime {{ ?s ?p "{site.newest}" }} }}'
    assert service.client.sparql(left)["boolean"] is False
    wait_for(lambda: not any(map(is_alive, guests)), "its guests to end", 20)


def test_a_run_whose_actor_dies_under_its_warm_up_moves_and_the_node_gets_another(site, service):
    pause, before = Pause(), set(nodes(service))
    making = in_background(service.client.create_snapshot, setup=pause.code)
    first = pause.reached(service.process).sleep
    next(each for each in first.parents() if "NodeActor" in each.name()).kill()
    wait_for(lambda: not is_alive(first), "its guests to end")
    pause.reached(service.process).end()
    assert making.result(60)["live"]
    wait_for(lambda: set(nodes(service)) == before, "a new actor", 60)


def test_the_actors_and_their_guests_go_with_the_service(site, service):
    def ours():
        everything = (each for node in site.processes[:2] for each in node.children(recursive=True))
        actors = [each for each in everything if is_alive(each) and "NodeActor" in each.name()]
        return [each for actor in actors for each in (actor, *actor.children(recursive=True))]

    for how in (signal.SIGTERM, signal.SIGKILL):
        service.client.workspace().execute("import os\nif not os.fork():\n  while True: pass")
        running = ours()
        assert len(running) > 6
        service.stop(how)
        wait_for(lambda running=running: not any(map(is_alive, running)), "all to end", 60)
        if how == signal.SIGTERM:
            assert service.process.returncode == 0
            service.start()


def test_a_cluster_that_is_not_there_is_named(site, tmp_path):
    ended = site.service.cli("serve", "--port=0", f"--state-dir={tmp_path}", "--ray=127.0.0.1:1")
    assert ended.returncode == 2 and b"No Ray cluster can be joined at 127.0.0.1:1" in ended.stderr
