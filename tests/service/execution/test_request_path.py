"""From a request to a reply: which rung, which snapshot, and what comes back."""

import re
import sys
import venv

import pytest
from support.answers import asking_if_preloaded
from support.services import wait_for
from warmgraph.client import Refused


def edit_rung(service, old, new):
    text, etag = service.client.ontology()
    assert old in text
    service.client.apply_ontology(text.replace(old, new, 1), etag)


def refused(call, **fields):
    with pytest.raises(Refused) as caught:
        call("print(1)", **fields)
    return caught.value


def test_reply_has_every_field(service):
    code = "print(n); FINAL_VAR('answer', [n]); n * 7"
    reply = service.http.post("/execute", json={"code": code, "inputs": {"n": 6}}).json()
    timings, usage = reply.pop("timings"), reply.pop("usage")
    assert re.fullmatch("[0-9a-f]{24}", reply.pop("id"))
    assert service.client.snapshot(reply.pop("snapshot"))["live"]
    assert reply == {
        "status": "ok",
        "exit_code": 0,
        "stdout": "6\n",
        "stderr": "",
        "truncated": False,
        "result": "42",
        "error": None,
        "vars": {"answer": [6]},
        "outputs": [],
        "files": {},
        "completed": True,
        "rung": "forkserver",
        "warm": True,
    }
    assert usage.keys() == {"cpu_ms", "peak_memory_bytes"}
    phases = [timings[f"{phase}_ms"] for phase in ("plan", "queue", "warm", "run")]
    assert 0 < sum(phases) <= timings["total_ms"] + 0.01


@pytest.mark.parametrize(
    ("code", "fields", "status", "exit_code"),
    [
        ("raise SystemExit(0)", {}, "ok", 0),
        ("raise SystemExit(3)", {}, "error", 3),
        ("import os; os.kill(os.getpid(), 15)", {}, "killed", -15),
        ("import time; time.sleep(30)", {"timeout_s": 0.5}, "timeout", -9),
        ("sum(range(10**10))", {"cpu_limit_s": 0.2}, "timeout", -9),
        ("b'x' * (512 * 2**20)", {"memory_mb": 128}, "memory", -9),
    ],
)
def test_each_ending_has_its_status_output_and_usage(service, code, fields, status, exit_code):
    result = service.execute(f"print('so far', flush=True)\n{code}\nprint('end')", **fields)
    assert (result.status, result.exit_code, result.stdout) == (status, exit_code, "so far\n")
    assert result.raw["completed"] is False
    assert result.usage["cpu_ms"] is not None


@pytest.mark.slow
def test_numpy_call_is_warm_after_a_pandas_call(new_service):
    service = new_service()
    plan = service.client.plan("import pandas")
    assert not service.client.snapshot(plan["snapshot"])["live"]

    first = service.execute("import pandas as pd; print(pd.Series([1, 2, 3]).sum())")
    assert (first.stdout, first.warm, first.snapshot) == ("6\n", False, plan["snapshot"])

    second = service.execute(asking_if_preloaded("numpy"))
    assert (second.stdout, second.warm, second.timings["warm_ms"]) == ("True\n", True, 0)
    assert "numpy" in service.client.snapshot(second.snapshot)["provides"]


@pytest.mark.slow
def test_derived_snapshot_does_not_repeat_its_parents_imports(new_service, tmp_path):
    venv.create(tmp_path / "guest", symlinks=True)
    (packages,) = (tmp_path / "guest").glob("lib/python*/site-packages")
    # Each import gets another mark. It is C's clock, since Python's would stop the preloading.
    marking = "import ctypes\nMARK = ctypes.CDLL(None).clock()"
    for name in ("first", "second"):
        (packages / f"{name}.py").write_text(marking)
    service = new_service("--python", tmp_path / "guest/bin/python")

    def loads(*imports):
        names = ", ".join(imports)
        code = f"import {names}; FINAL_VAR('loads', [each.MARK for each in [{names}]])"
        result = service.execute(code, imports=imports)
        return result.snapshot, result.vars["loads"]

    parent, in_parent = loads("first")
    derived, in_derived = loads("first", "second")
    assert service.client.snapshot(derived)["parent"] == parent
    assert (len(in_parent), len(in_derived)) == (1, 2)
    assert in_derived[0] == in_parent[0]
    assert loads("first", "second") == (derived, in_derived)


@pytest.mark.slow
def test_taking_confined_from_the_forkserver_changes_plan_and_execute(new_service):
    service = new_service()
    path = service.state_dir / "ontology_capability.ttl"
    shipped = path.read_text()

    def plan_status():
        return service.http.post("/plan", json={"code": "pass"}).status_code

    assert plan_status() == 200
    path.write_text(shipped.replace(":hasCapability :Confined, ", ":hasCapability ", 1))
    wait_for(lambda: plan_status() == 422, "the edit to be read")
    for call in (service.client.plan, service.execute):
        refusal = refused(call)
        assert refusal.code == "no_rung"
        assert 'Confined, which policy "default" requires' in refusal.detail
        assert "--allow-unconfined" in refused(call, policy="trusted").detail

    path.write_text(shipped)
    wait_for(lambda: plan_status() == 200, "the edit to be undone")
    assert service.execute("pass").rung == "forkserver"


@pytest.mark.slow
def test_with_no_jail_the_default_policy_refuses_and_says_how_to_go_on(new_service):
    service = new_service(jail="none")
    refusal = refused(service.execute)
    assert (refusal.status, refusal.code) == (422, "no_rung")
    assert "Confined" in refusal.detail
    assert "--allow-unconfined" in refusal.fix and '"trusted"' in refusal.fix
    for rung in (None, "forkserver", "local"):
        assert refused(service.execute, policy="trusted", rung=rung).code == "no_rung"


@pytest.mark.slow
def test_with_no_jail_the_way_on_works_and_only_for_trusted_code(new_service):
    service = new_service("--allow-unconfined", jail="none")
    assert refused(service.execute).code == "no_rung"
    result = service.execute("print(1)", policy="trusted")
    assert (result.stdout, result.rung) == ("1\n", "forkserver")


@pytest.mark.slow
def test_local_rung_runs_trusted_code_when_it_is_allowed(new_service, tmp_path):
    service = new_service("--allow-unconfined")
    (tmp_path / "secret").write_text("seen")
    code = f"print(open({str(tmp_path / 'secret')!r}).read())"

    plan = service.client.plan(code, policy="trusted")
    assert [step["rung"] for step in plan["chain"]] == ["forkserver", "local"]
    assert service.execute(code, policy="trusted").status == "error"
    assert refused(service.execute, rung="local").code == "no_rung"

    pinned = service.execute(code, policy="trusted", rung="local")
    assert (pinned.stdout, pinned.rung, pinned.warm) == ("seen\n", "local", False)

    edit_rung(service, ":rank 30", ":rank 5")
    assert service.execute(code, policy="trusted").rung == "local"
    assert service.execute(code).rung == "forkserver"


@pytest.mark.slow
def test_mounted_path_can_be_read_and_not_written(new_service, tmp_path):
    (tmp_path / "data").write_text("shown")
    service = new_service("--mount", tmp_path, "--python", sys.executable)
    code = "print(open(path).read()); open(path, 'w')"
    result = service.execute(code, inputs={"path": str(tmp_path / "data")})
    assert (result.stdout, result.status) == ("shown\n", "error")
    assert (tmp_path / "data").read_text() == "shown"
