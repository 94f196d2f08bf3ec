"""The record of real runs: what each could import, why it ran there, and what a crash keeps."""

import random
import signal
import threading
import time
from contextlib import suppress

import pytest
from support.answers import column, rows
from support.history import rows_of
from support.services import wait_for
from support.wheels import Interpreter, build_wheel, only_from
from warmgraph.client import WarmgraphError
from warmgraph.kg import shipped_text
from warmgraph.sandboxes.protocol import Unfit

SHOW = "import leftpad; print(leftpad.VERSION, end='')"
ETL = ':etl a :WarmSnapshot ; :name "etl" ; :derivedFrom :base ; :package "leftpad=={}" .'


def exposure(client, **values):
    found = rows(client.query("exposure", package="LeftPad", **values))
    return sorted((row["execution"], row["version"], row["source"]) for row in found)


@pytest.mark.slow
def test_exposure_lists_a_package_had_in_every_way_whatever_changes_later(new_service, tmp_path):
    for version in ("1.0", "1.1", "1.2", "1.3", "2.0"):
        build_wheel(tmp_path / "wheels", "leftpad", version)
    guests = Interpreter(tmp_path / "guests")
    service = new_service(python=guests.python, env=only_from(tmp_path / "wheels"))
    client = service.client
    expected = []

    def ran(result, version, source):
        assert result.stdout == version, result.stderr
        expected.append((result.id, version, source))

    assert client.execute(SHOW).status == "error"
    early = client.workspace()
    assert early.execute(SHOW).status == "error"
    ran(early.execute(SHOW, packages=["leftpad==1.3"]), "1.3", "workspace")
    ran(early.execute(SHOW), "1.3", "workspace")
    [branch] = early.branch(1)
    ran(branch.execute(SHOW), "1.3", "workspace")
    ran(early.execute(SHOW), "1.3", "workspace")
    point = client.workspaces()[0]["snapshot"]
    ran(client.execute(SHOW, snapshot=point), "1.3", "workspace")

    guests.install("leftpad", "1.0")
    ran(client.execute(SHOW), "1.0", "interpreter")  # before the service has noticed
    wait_for(lambda: "1.0" in column(client.query("holders", package="leftpad"), "held"), "news")
    client.create_snapshot("child", setup="X = 1")
    ran(client.execute(SHOW, snapshot="child"), "1.0", "interpreter")
    assert client.execute("print(1)", policy="light").rung == "monty"  # which can import nothing
    ran(client.execute(SHOW, packages=["leftpad==1.1"]), "1.1", "layer")
    client.apply_ontology(shipped_text() + ETL.format("1.2"))
    ran(client.execute(SHOW, snapshot="etl"), "1.2", "layer")
    client.create_snapshot("monthly", parent="etl", setup="X = 1")
    ran(client.execute(SHOW, snapshot="monthly"), "1.2", "layer")
    ran(client.workspace(snapshot="monthly").execute(SHOW), "1.2", "layer")
    plain = client.workspace()
    ran(plain.execute(SHOW), "1.0", "interpreter")
    holders = rows(client.query("holders", package="leftpad==1.3"))
    assert {row["id"] for row in holders if row["source"] == "workspace"} == {early.id, branch.id}
    assert exposure(client) == sorted(expected)

    guests.install("leftpad", "2.0")
    wait_for(lambda: "2.0" in column(client.query("holders", package="leftpad"), "held"), "news")
    ran(client.execute(SHOW), "2.0", "interpreter")
    ran(lingering := plain.execute(SHOW), "1.0", "interpreter")
    expected.append((lingering.id, "2.0", "interpreter"))  # which is what it would import now
    client.apply_ontology(shipped_text() + ETL.format("2.0"))
    ran(client.execute(SHOW, snapshot="etl"), "2.0", "layer")
    client = service.restart().client
    assert exposure(client) == sorted(expected)
    assert exposure(client, version="<2") == sorted(each for each in expected if each[1] != "2.0")
    assert len(rows(client.query("executions", snapshot="etl"))) == 4
    assert "warnings" not in client.query("exposure", package="leftpad")

    service.stop()
    asked = service.cli("query", "exposure_summary", "package=leftpad==1.2", "--format", "csv")
    table = [b"principal,version,runs,iri", b"admin,1.2,3,urn:warmgraph:principal:admin"]
    assert asked.stdout.split() == table, asked.stderr


@pytest.mark.slow
def test_a_kill_loses_at_most_a_second_of_runs_and_no_acknowledged_change(new_service):
    service = new_service()
    chance = random.Random(9)
    runs, snapshots = [], []

    def work(client):
        with suppress(WarmgraphError):
            while True:
                runs.append((client.execute("1").id, time.time()))
                if len(runs) % 10 == 0:
                    snapshots.append(client.create_snapshot(setup=f"N = {len(runs)}")["id"])

    due = set()
    for cut in (1, 2, 3):
        service.hold()
        worker = threading.Thread(target=work, args=[service.client])
        worker.start()
        wait_for(lambda: runs, "the first run")
        time.sleep(chance.uniform(1.1, 2))
        killed_at = time.time()
        service.process.send_signal(signal.SIGKILL)
        worker.join()
        due |= {id for id, at in runs if at < killed_at - 1}
        runs.clear()
        client = service.restart().client
        answer = client.query("recent", limit=10_000)
        statuses = {row["execution"]: row["status"] for row in rows(answer)}
        assert {statuses.get(id) for id in due} <= {"ok"}
        assert list(statuses.values()).count("interrupted") >= cut
        assert "was not shut down" in answer["warnings"][0]
        assert set(snapshots) <= {each["id"] for each in client.snapshots()}
    assert due


async def test_why_names_the_rungs_passed_over_and_no_code(scripted):
    def unfit(job, channel):
        raise Unfit("secret_name is not understood")

    scripted.first.on_run = unfit
    id = (await scripted.execute("secret_name = 1"))["id"]
    queries = scripted.service.queries
    why = rows_of(await queries.named("why", {"execution": id}))
    assert [(row["rung"], row["outcome"]) for row in why[:5]] == [
        ("monty", "rejected"),
        ("first", "failed"),
        ("wasm", "rejected"),
        ("second", "chosen"),
        ("forkserver", "rejected"),
    ]
    assert why[0]["policy"] == "default" and "Confined" in why[0]["needs"]
    passed = """SELECT ?rung { ?e :underPolicy :default ; prov:endedAtTime ?at ;
                :passedOver [ :name ?rung ] } ORDER BY ?rung"""
    assert [row["rung"] for row in rows_of(await queries.query(passed))] == [
        "first",
        "monty",
        "wasm",
    ]
    assert b"secret_name" not in (await queries.query("SELECT * { ?s ?p ?o }")).body


async def test_a_run_writes_nothing_to_the_planners_store(scripted):
    await scripted.execute()
    changes = scripted.service.graph.store.follow()
    await scripted.execute()
    assert len(rows_of(await scripted.service.queries.named("recent", {}))) == 2
    assert changes.drain() == []


@pytest.mark.slow
def test_workspaces_and_their_memory_are_in_the_graph_and_the_metrics(new_service):
    service = new_service()  # a shared one may have a parent that is larger than the workspace
    with service.client.workspace() as space:
        call = space.execute("ballast = b'x' * (64 << 20)")
        largest = rows(service.client.query("memory"))[0]
        assert (largest["kind"], largest["id"], largest["owner"]) == (
            "workspace",
            space.id,
            "admin",
        )
        assert int(largest["memoryBytes"]) > 60 << 20
        assert space.id in column(service.client.query("workspaces"), "workspace")
        mine = "SELECT ?id { ?e :inWorkspace [ :id $space ] ; :id ?id }"
        assert column(service.client.sparql(mine, space=space.id), "id") == [call.id]
        assert (
            'warmgraph_principal_workspaces{principal="admin"} 1'
            in service.http.get("/metrics").text
        )
    assert space.id not in column(service.client.query("workspaces"), "workspace")
