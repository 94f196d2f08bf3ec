"""Forking a live workspace into independent ones."""

import json
import re
import signal

import pytest
from support.agents import Host, Space, refused, taken
from support.answers import column
from support.services import in_background, is_alive, wait_for
from warmgraph.sandboxes.guest.system import procfs
from warmgraph.sandboxes.jail.plan import MAX_BRANCH_DEPTH

PLACES = "('.', os.environ['HOME'], '/tmp', '/dev/shm')"


@pytest.fixture
def space(host):
    opened = host.open()
    opened.value("import os; x = [0]")
    return opened


def namespace_depth(process):
    """How many PID namespaces a process is in, or 0 if it has gone."""
    found = re.search(rb"NSpid:(.*)", procfs.read(f"/proc/{process.pid}/status"))
    return len(found[1].split()) if found else 0


def test_branches_cannot_see_each_others_later_changes_in_memory_or_files(host, space):
    space.value(f"for place in {PLACES}: open(place + '/shared', 'w').write('0')")
    point, *branches = space.branch(2)
    everyone = dict(zip("abc", [space, *branches], strict=True))
    for mark, each in everyone.items():
        each.value(f"""x.append('{mark}')
for place in {PLACES}:
    open(place + '/shared', 'a').write('{mark}'); open(place + '/own-{mark}', 'w').close()""")
    look = f"""import glob
x, {{(open(p + '/shared').read(), *glob.glob('own-*', root_dir=p)) for p in {PLACES}}}"""
    for mark, each in everyone.items():
        assert each.value(look) == ([0, mark], {(f"0{mark}", f"own-{mark}")})
    assert host.value(look, snapshot=point) == ([0], {("0",)})


@pytest.mark.parametrize("opening", ["open('a', 'w+')", "tempfile.TemporaryFile('w+')"])
def test_open_files_are_not_shared_between_branches(space, opening):
    space.value(f"import tempfile; file = {opening}; file.write('unflushed ')")
    everyone = dict(zip("abc", [space, *space.branch(2)[1:]], strict=True))
    for mark, each in everyone.items():
        each.value(f"file.write('{mark}'); file.flush()")
    for mark, each in everyone.items():
        assert each.value("file.seek(0); file.read()") == f"unflushed {mark}"


def test_a_branch_has_the_directory_environment_and_uploads_of_its_origin(space):
    space.value("os.mkdir('d'); os.chdir('d'); input()", env={"A": "a"}, stdin="one\ntwo\n")
    first, _ = space.branch()
    space.put("d/late", b"late")
    second, branch = space.branch()
    code = "open('late').read(), os.environ['A'], input()"
    assert (first != second, branch.value(code, stdin="new")) == (True, ("late", "a", "new"))


def test_a_branchs_files_are_an_exact_copy(space):
    space.value("""
os.makedirs('d/e'); open('d/e/a', 'wb').write(bytes(9 << 20)); os.link('d/e/a', 'b')
os.mkfifo('fifo'); os.symlink('/nowhere', 'link'); os.chmod('b', 0o400); os.chmod('d', 0o500)
def look():
    found = [os.lstat(name) for name in ('d', 'd/e', 'd/e/a', 'b', 'fifo', 'link')]
    return [(s.st_mode, s.st_nlink, s.st_size) for s in found], [s.st_mtime for s in found[:4]]
""")
    before = space.value("look()")
    _, branch = space.branch()
    assert branch.value("look()") == space.value("look()") == before


def test_each_branch_has_fresh_randomness_unless_it_was_seeded(space):
    space.value("import random, numpy.random")
    draw = "random.random(), float(numpy.random.random())"
    draws = [each.value(draw) for each in (*space.branch(2)[1:], space)]
    assert len({number for pair in draws for number in pair}) == 6
    space.value("random.seed(1); numpy.random.seed(1)")
    assert len({each.value(draw) for each in (*space.branch(2)[1:], space)}) == 1


def test_a_branch_point_serves_by_id_and_is_never_picked_by_itself(host, space):
    space.value("import wave, colorsys")
    point, branch = space.branch()
    space.delete()
    for _ in range(2):
        assert host.value("x.append(add(1)); x", snapshot=point, callbacks=["add"]) == [0, 1]
    assert host.open(snapshot=point).value("x") == branch.value("x") == [0]
    assert host.run("import wave, colorsys")["snapshot"] != point
    assert taken(host.http.post("/plan", json={"code": "import wave"}))["snapshot"] != point
    refused(host.http.post("/snapshots", json={"parent": point}), 409, "snapshot_captured")
    refused(host.http.delete(f"/snapshots/{point}"), 409, "snapshot_in_use")


def test_branch_points_have_lineage_in_the_graph(host, space):
    base = taken(space.look())["snapshot"]
    first, branch = space.branch()
    assert space.branch()[0] == first  # nothing has changed since
    branch.value("x = 1")
    second, _ = branch.branch()
    lineage = taken(host.http.get(f"/snapshots/{second}/lineage"))
    assert [each["id"] for each in lineage["ancestors"]] == [first, base]
    query = f'SELECT ?id {{ ?s a :WarmSnapshot ; :id "{second}" ; :derivedFrom/:id ?id }}'
    assert sorted(column(host.service.client.sparql(query), "id")) == sorted([first, base])


@pytest.mark.parametrize(
    ("holding", "named", "letting_go"),
    [
        (
            "stop = threading.Event(); t = threading.Thread(target=stop.wait, name='w'); t.start()",
            "thread(s) running (w)",
            "stop.set(); t.join()",
        ),
        ("a, b = socket.socketpair()", "socket", "a.close(); b.close()"),
        ("a, b = os.pipe()", "pipe", "os.close(a); os.close(b)"),
        ("p = subprocess.Popen(['sleep', '40'])", "processes", "p.kill(); p.wait()"),
        ("m = mmap.mmap(-1, 4096)", "shared memory", "m.close()"),
        ("m = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)", "shared memory", "m.close()"),
        ("os.mkdir('d'); os.chdir('d'); os.rmdir('../d')", "directory", "os.chdir('/tmp')"),
        ("os.mkdir('../d'); os.chdir('../d')", "/sandbox/d", "os.chdir('/tmp')"),
        ("f = open('a', 'w'); os.chmod('a', 0o400)", "work/a", "f.close()"),
        ("f = open('../beside', 'w')", "beside", "f.close()"),
        ("f = open('/proc/self/status')", "status", "f.close()"),
    ],
)
def test_what_a_fork_cannot_carry_is_named_and_never_forked(space, holding, named, letting_go):
    space.value(f"import mmap, socket, subprocess, threading\n{holding}")
    reply = taken(space.host.http.post(f"{space.path}/branch", json={"allow_dropping": True}))
    assert reply["method"] == "copy" and named in reply["reason"]
    space.value(f"{letting_go}; x.append(1)")
    assert taken(space.try_branch())["method"] == "fork"
    assert space.branch()[1].value("x") == space.value("x") == [0, 1]


def test_a_file_that_is_mapped_for_reading_does_not_block_a_branch(space):
    space.put("a", b"mapped")
    space.value("import mmap; m = mmap.mmap(os.open('a', os.O_RDONLY), 0, access=mmap.ACCESS_READ)")
    assert space.branch()[1].value("m[:]") == b"mapped"


def test_asyncio_and_callbacks_do_not_block_a_branch(space):
    code = """import asyncio
asyncio.ensure_future(hang(''))
x = [*await asyncio.gather(echo_later(1), asyncio.to_thread(add, 2))]"""
    space.value(code, callbacks=["hang", "echo_later", "add"])
    space.value("asyncio.run(echo_later(1))", callbacks=["echo_later"])
    assert space.run("await hang('')", callbacks=["hang"], timeout_s=0.2)["status"] == "timeout"
    assert space.branch()[1].value("await echo_later(x)", callbacks=["echo_later"]) == [1, 2]


def test_a_branch_can_be_interrupted_and_its_death_harms_no_other(space):
    _, first, second = space.branch(2)
    assert not first.run("while True: pass", timeout_s=0.2)["state_lost"]
    assert first.run("os.kill(0, 9)")["state_lost"]
    assert second.value("x") == space.value("x") == [0]


def test_branches_and_calls_that_come_at_once_are_all_served(space):
    calls = [in_background(space.value, "x.append(1)") for _ in range(4)]
    branchings = [in_background(space.branch, 3) for _ in range(4)]
    for each in branchings:
        assert len({len(branch.value("x")) for branch in each.result(60)[1:]}) == 1
    assert [each.result(60) for each in calls] == [None] * 4
    assert space.value("len(x)") == 5


@pytest.mark.slow
def test_past_the_depth_of_namespaces_a_branch_is_a_copy(host, space):
    before = set(host.service.descendants())
    points = []
    while (response := space.try_branch()).json()["method"] == "fork":
        host.http.delete(f"/workspaces/{response.json()['workspaces'][0]['id']}")
        points.append(response.json()["snapshot"])
        space.value(f"x = {len(points)}")
    assert f"limit is {MAX_BRANCH_DEPTH}" in response.json()["reason"]
    copy = Space(host, response.json()["workspaces"][0]["id"])
    assert copy.value("x") == len(points)
    copy.delete()
    assert space.value("x") == len(points) == MAX_BRANCH_DEPTH - 1
    assert host.value("x", snapshot=points[-1]) == len(points) - 1
    # Not a child of base that has come meanwhile, and waits for a run.
    deepest_spare = namespace_depth(host.service.process) + 2
    new = set(host.service.descendants()) - before
    made = [each for each in new if namespace_depth(each) > deepest_spare]
    assert len(made) > MAX_BRANCH_DEPTH
    space.delete()
    for point in reversed([*points, response.json()["snapshot"]]):
        assert host.http.delete(f"/snapshots/{point}").is_success
    wait_for(lambda: not any(map(is_alive, made)), "their processes to end")


def test_a_branch_point_inherits_its_workspaces_policy(host):
    space = host.open(policy="trusted")
    first, branch = space.branch()
    branch.value("x = 1")
    second, _ = branch.branch()
    for point in (first, second):
        assert taken(host.http.get(f"/snapshots/{point}"))["policy"] == "trusted"
    refused(host.post("x", snapshot=second, rung="local"), 422, "no_rung")


@pytest.mark.slow
def test_after_kill_9_saved_branch_points_serve_and_their_lineage_is_kept(new_service, host):
    service = new_service()
    space = Host(service).open(snapshot=(made := Host(service).snapshot("x = 1")))
    first, branch = space.branch()
    branch.value("x = 2")
    second, _ = branch.branch()
    exported = service.http.get("/ontology?include=snapshots").text
    records = [service.state_dir / f"workspaces/{id}.json" for id in (first, second)]
    wait_for(
        lambda: all(json.loads(record.read_text())["variables"] for record in records),
        "the points' variables to be saved",
    )
    restarted = Host(service.restart(signal.SIGKILL))
    assert [restarted.open(snapshot=id).value("x") for id in (first, second)] == [1, 2]
    service.client.apply_ontology(exported)
    ancestors = taken(service.http.get(f"/snapshots/{second}/lineage"))["ancestors"]
    states = [(each["id"], each["state"]) for each in ancestors[:2]]
    assert states == [(first, "ready"), (made, "ready")]
