"""Branches and snapshots after real libraries give plain Python's answer on both sides."""

import subprocess
import tempfile
from functools import cache

import pytest
from support.agents import NAMESPACES, Host, Space, refused, taken
from support.jails import require_mechanism
from support.libraries import THREADED_SESSION, USES, python_with_libraries
from support.services import RunningService
from warmgraph.sandboxes.agent.environment import BASE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.xdist_group("libraries")]
PATIENT = {"timeout_s": 120}


@pytest.fixture(scope="module")
def library_host():
    with RunningService(python=python_with_libraries(), jail="namespaces") as service:
        require_mechanism(host := Host(service), NAMESPACES)
        yield host


@pytest.fixture
def host(library_host):
    yield library_host
    library_host.close_workspaces()
    library_host.service.client.reap()


def branched(space, method):
    reply = taken(space.try_branch())
    assert (reply["method"], reply["dropped"]) == (method, []), reply["reason"]
    return Space(space.host, reply["workspaces"][0]["id"])


@cache
def plain_answer(use):
    with tempfile.TemporaryDirectory() as folder:
        command = [python_with_libraries(), "-c", f"{use.setup}\nprint(repr(({use.work})))"]
        return eval(subprocess.check_output(command, cwd=folder, env=BASE, timeout=200))


@pytest.mark.parametrize("name", USES)
def test_a_workspace_branches_after_a_library_and_both_sides_go_on_using_it(host, name):
    use, space = USES[name], host.open()
    assert space.run(use.setup, **PATIENT)["status"] == "ok"
    branch = branched(space, "fork" if use.can_fork else "copy")
    assert branch.value(use.work, **PATIENT) == plain_answer(use)
    assert space.value(use.work, **PATIENT) == plain_answer(use)
    if use.can_fork:  # with pools that were started again, and objects that are frozen
        assert branched(branch, "fork").value(use.work, **PATIENT) == plain_answer(use)


@pytest.mark.parametrize("name", USES)
def test_a_library_works_as_setup(host, name):
    use = USES[name]
    snapshot = host.service.client.create_snapshot(setup=use.setup)
    assert snapshot["setup_in_each_child"] is not use.can_fork
    assert host.value(use.work, snapshot=snapshot["id"], **PATIENT) == plain_answer(use)


def test_snapshots_derive_from_one_whose_pools_were_stopped(host):
    use = USES["duckdb"]
    more_imports = host.snapshot("", parent=host.snapshot(use.setup), imports=["wave"])
    more_setup = host.snapshot(f"answer = {use.work}", parent=more_imports)
    assert host.value(f"[answer, ({use.work})]", snapshot=more_setup) == [plain_answer(use)] * 2


def test_an_import_that_cannot_be_forked_is_refused_with_a_remedy_that_works(host):
    problem = refused(
        host.http.post("/snapshots", json={"imports": ["polars"]}), 422, "import_failed"
    )
    assert "1 thread(s) running (polars)" in problem["detail"] and "`setup`" in problem["fix"]
    snapshot = host.snapshot("import polars")
    assert host.value("polars.Series([1, 2]).sum()", snapshot=snapshot) == 3
    assert host.http.post("/snapshots", json={"imports": ["onnxruntime"]}).is_success


def test_a_refusal_names_the_library_and_leaves_other_pools_as_they_were(host):
    space = host.open()
    space.run(USES["opencv"].setup + THREADED_SESSION.setup, **PATIENT)
    problem = refused(space.try_branch(), 409, "cannot_branch")
    assert "(ONNX Runtime)" in problem["detail"] and "intra_op_num_threads=1" in problem["fix"]
    assert space.value("cv2.getNumThreads()") == 3
    space.value("""
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession('m.onnx', options)""")
    assert branched(space, "fork").value(THREADED_SESSION.work) == plain_answer(THREADED_SESSION)


def test_duckdb_can_be_imported_ahead_of_time(host):
    code = "import duckdb; duckdb.sql('SELECT sum(range) FROM range(2000000)').fetchall()"
    snapshot = host.snapshot("", imports=["duckdb"])
    assert host.value(code, snapshot=snapshot) == [(sum(range(2_000_000)),)]
