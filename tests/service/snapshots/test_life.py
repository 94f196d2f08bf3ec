"""Snapshots made at run time: what their children get, and what is refused."""

import json

import psutil
import pytest
from support.answers import add_turtle, column, output, printed, refusal
from support.services import RunningService, in_background, is_alive, wait_for

UNFIT = {
    "raises": ("raise KeyError('rate')", "KeyError"),
    "does not parse": ("def (", "SyntaxError"),
    "exits": ("import os; os._exit(3)", "exit code 3"),
}


@pytest.fixture(
    scope="module", params=["namespaces", pytest.param("landlock", marks=pytest.mark.slow)]
)
def jailed(request, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "rates.csv").write_text("de,19\nfr,20\n")
    with RunningService("--mount", data, jail=request.param, setup_timeout_s=4) as started:
        started.data = data
        yield started


@pytest.fixture(scope="module")
def service():
    with RunningService("--allow-unconfined") as started:
        yield started


def assert_not_kept(service, **fields):
    def kept():  # without the history, where an earlier run is written a moment after its reply
        paths = set(service.state_dir.glob("*/*")) - set(service.state_dir.glob("history/*"))
        return service.client.snapshots(), paths

    before = kept()
    refused = refusal(service.client.create_snapshot, "unfit", files={"a": "b"}, **fields)
    assert kept() == before
    assert refused.status == 422
    return refused


def test_setup_runs_once_and_each_child_has_its_own_globals(jailed):
    jailed.client.create_snapshot("once", setup="import os; MARK = os.urandom(8).hex(); seen = []")
    jailed.client.create_snapshot("heir", parent="once", setup="MORE = 1")
    code = "seen.append(1); print(MARK, seen)"
    runs = [in_background(output, jailed, code, snapshot=name) for name in ["once", "heir"] * 4]
    (answer,) = {run.result(60) for run in runs}
    assert answer.endswith(" [1]")
    assert jailed.execute("MARK").error["type"] == "NameError"


def test_files_and_open_files_are_each_childs_own(jailed):
    setup = "log = open('log', 'a'); table = open('in/table', 'rb', 0); table.read(2)"
    jailed.client.create_snapshot("filed", files={"in/table": "abcdef"}, setup=setup)
    code = "log.write('x'); log.flush(); print(table.read(2), open('log').read())"
    assert [output(jailed, code, snapshot="filed") for _ in range(3)] == ["b'cd' x"] * 3


def test_setup_reads_a_mount_and_is_jailed(jailed):
    rates, token = jailed.data / "rates.csv", jailed.state_dir / "token"
    jailed.client.create_snapshot("rates", setup=f"RATES = open('{rates}').read().split()")
    assert output(jailed, "print(RATES[1])", snapshot="rates") == "fr,20"
    for setup in (f"open('{rates}', 'w')", f"open('{token}')"):
        error = assert_not_kept(jailed, setup=setup).problem["error"]
        assert error["type"] in ("OSError", "PermissionError", "FileNotFoundError")


@pytest.mark.parametrize(("setup", "message"), UNFIT.values(), ids=UNFIT)
def test_unfit_setup_gives_its_error_and_leaves_no_snapshot(jailed, setup, message):
    refused = assert_not_kept(jailed, setup=setup)
    assert refused.code == "setup_failed" and message in refused.detail


@pytest.mark.slow
def test_setup_that_hangs_is_ended(jailed):
    assert "4 s" in assert_not_kept(jailed, setup="import time; time.sleep(50)").detail


def test_a_module_that_is_not_there_is_refused(jailed):
    assert assert_not_kept(jailed, imports=["no_such_module"]).code == "import_failed"


@pytest.mark.slow
def test_a_chain_deeper_than_the_jail_can_nest(jailed):
    parent = jailed.client.create_snapshot(setup="steps = []")["id"]
    for step in range(15):
        parent = jailed.client.create_snapshot(parent=parent, setup=f"steps.append({step})")["id"]
    assert output(jailed, "print(steps)", snapshot=parent) == str(list(range(15)))
    assert len(jailed.client.lineage(parent)["ancestors"]) == 16


def test_the_same_recipe_is_the_same_snapshot(service):
    replies = [
        service.http.post("/snapshots", json={"name": name, "imports": imports})
        for name, imports in [("a", ["csv", "uuid"]), ("b", ["uuid", "csv"]), ("a", ["csv"])]
    ]
    assert [reply.status_code for reply in replies] == [201, 200, 409]
    assert replies[0].json()["id"] == replies[1].json()["id"]
    assert replies[0].json()["live"]


@pytest.mark.slow
def test_a_policy_is_inherited_and_cannot_be_shed(service):
    add_turtle(
        service,
        """:Mine a :Capability . :local :hasCapability :Mine .
        :mine a :Policy ; :name "mine" ; :requires :Mine .""",
    )
    create = service.client.create_snapshot
    create("ruled", setup="x = 1", policy="mine")
    assert create("subject", parent="ruled", setup="x += 1")["policy"] == "mine"
    result = service.execute("print(x)", snapshot="subject")
    assert (result.rung, result.stdout) == ("local", "2\n")
    assert service.execute("", snapshot="subject", policy="trusted").rung == "local"
    assert refusal(service.execute, "", snapshot="subject", rung="forkserver").code == "no_rung"
    assert refusal(create, parent="subject", policy="default").code == "policy_conflict"
    assert refusal(create, setup="y = 1", policy="strict").code == "no_rung"


def test_keep_warm_starts_a_parent_and_replaces_it(service):
    def pids():
        return [parent["pid"] for parent in service.client.snapshot("kept")["parents"]]

    add_turtle(
        service,
        ':kept a :WarmSnapshot ; :name "kept" ; :derivedFrom :base ; :setup "1" ; :keepWarm true .',
    )
    (first,) = wait_for(pids, "a parent")
    (ours,) = (process for process in service.descendants() if process.pid == first)
    ours.kill()
    wait_for(lambda: pids() not in ([], [first]), "another parent")
    assert service.execute("", snapshot="kept").warm


def test_revoke_reinstate_and_delete(service):
    client = service.client
    top = client.create_snapshot("top", setup="t = 1", files={"f": "top's"})
    leaf = client.create_snapshot("leaf", parent="top", setup="t += 1")
    processes = [psutil.Process(each["parents"][0]["pid"]) for each in (top, leaf)]
    assert client.revoke("top")["revoked"] == [top["id"], leaf["id"]]
    wait_for(lambda: not any(map(is_alive, processes)), "the parents to end")
    assert refusal(service.execute, "", snapshot="leaf").status == 410
    assert refusal(client.create_snapshot, parent="leaf", setup="1").status == 410
    assert refusal(client.create_snapshot, setup="t = 1", files={"f": "top's"}).status == 410
    assert refusal(client.reinstate, "leaf").status == 410
    client.reinstate("top")
    assert output(service, "print(t, open('f').read())", snapshot="leaf") == "2 top's"
    assert refusal(client.delete_snapshot, "top").code == "snapshot_has_descendants"
    assert refusal(client.delete_snapshot, "plotting").code == "snapshot_declared"
    client.delete_snapshot("leaf")
    client.delete_snapshot("top")
    assert refusal(client.snapshot, "top").status == 404
    assert list(service.state_dir.glob("files/*")) == []


@pytest.mark.parametrize(
    "name",
    ['" . } DROP ALL #\\', "{'$snapshot'} <a>\n", "../../token", "a/lineage", "..", "é 表 %2F?x"],
)
def test_a_hostile_name_stays_text(service, name):
    made = service.client.create_snapshot(name, setup=f"NAME = {name!r}")
    assert service.client.snapshot(name)["id"] == made["id"]
    assert service.execute("NAME", snapshot=name).result == repr(name)
    assert column(service.client.query("ancestors", snapshot=name), "name") == ["base"]
    assert name in column(service.client.query("descendants", snapshot="base"), "name")
    assert [each["name"] for each in service.client.lineage(name)["ancestors"]] == ["base"]
    assert service.client.revoke(name)["revoked"] == [made["id"]]
    service.client.delete_snapshot(name)
    assert refusal(service.client.snapshot, made["id"]).status == 404


@pytest.mark.slow
def test_the_snapshot_commands(service, tmp_path):
    def run(*arguments):
        return printed(service, "snapshot", *arguments, cwd=tmp_path)

    (tmp_path / "setup.py").write_text("DATA = open('data').read()")
    (tmp_path / "data").write_text("rows")
    id = run("create", "trunk", "--setup-file", "setup.py", "--file", "data").strip()
    run("create", "twig\x1b[2J", "--parent", "trunk", "--import", "csv")
    assert output(service, "print(DATA)", snapshot=id) == "rows"
    assert id in [each["id"] for each in json.loads(run("list", "--json"))]
    lines = run("tree").splitlines()
    (at,) = (number for number, line in enumerate(lines) if id in line)
    assert lines[at + 1].index("└─ twig\\x1b[2J") == lines[at].index("trunk")
    kinds = [line.split()[0] for line in run("lineage", "trunk").splitlines()[1:]]
    assert kinds == ["ancestor", "descendant"]
    assert run("revoke", "trunk").count("revoked") == 2
    assert "ready" in run("reinstate", "trunk")
    run("delete", "twig\x1b[2J")
    assert service.client.lineage("trunk")["descendants"] == []
