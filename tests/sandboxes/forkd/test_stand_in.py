"""The stand-in answers as forkd 0.5.3 does, since the tests of our client rest on that."""

import ast
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from support.forkd import StandIn
from support.services import wait_for

pytestmark = pytest.mark.slow

OS, SYS = "__import__('os')", "__import__('sys')"


class Caller(httpx.Client):
    def __init__(self, forkd):
        headers = {"Authorization": f"Bearer {forkd.token}"}
        options = {"timeout": 60, "trust_env": False, "verify": False}
        super().__init__(base_url=forkd.url, headers=headers, **options)
        self.forkd = forkd

    def try_spawn(self, tag="base", **more):
        order = {"snapshot_tag": tag, "per_child_netns": True, **more}
        return self.post("/v1/sandboxes", json=order)

    def spawn(self, tag="base", **more):
        [sandbox] = self.try_spawn(tag, **more).json()
        return sandbox["id"]

    def act(self, id, action, **body):
        return self.post(f"/v1/sandboxes/{id}/{action}", json=body)

    def value(self, id, code):
        reply = self.act(id, "eval", code=code).json()
        assert reply["error"] is None
        return ast.literal_eval(reply["result"])


@contextmanager
def calling(**settings):
    with StandIn(**settings) as forkd, Caller(forkd) as caller:
        yield caller


@pytest.fixture
def api():
    with calling() as caller:
        yield caller


def test_handlers_refuse_in_json_and_the_framework_in_plain_text(api):
    wrong, path = {"Authorization": "Bearer other"}, "/v1/sandboxes"
    assert api.get("/healthz", headers=wrong).json() == {"ok": True}
    assert api.get("/version").json() == {"version": "0.5.3", "api": "v1"}
    for reply, status, error in [
        (api.get("/version", headers=wrong), 401, "invalid bearer token"),
        (api.get("/metrics", headers={"Authorization": "bearer x"}), 401, "missing bearer token"),
        (api.try_spawn(n=0), 400, "n must be ≥ 1"),
        (api.try_spawn("absent"), 404, "snapshot absent not found"),
        (api.act("x", "exec", args=[]), 404, "sandbox x not found"),
        (api.act("x", "branch", tag="base"), 409, "snapshot base already exists; DELETE first"),
    ]:
        assert (reply.status_code, reply.json()) == (status, {"error": error})
    for reply, status in [
        (api.post(path, content="{}"), 415),
        (api.post(path, headers={"Content-Type": "application/json"}), 400),
        (api.delete("/v1/snapshots/base?force=1"), 400),
        (api.post(path, json={}), 422),
        (api.try_spawn(n=1.0), 422),
        (api.act("x", "branch", mode="quick"), 422),
        (api.act("x", "eval", code="1" * (2 << 20)), 413),
    ]:
        assert (reply.status_code, reply.headers["Content-Type"][:10]) == (status, "text/plain")
    unrouted = [api.get("/v2"), api.get("/v1/snapshots/base")]
    assert [(each.status_code, each.text) for each in unrouted] == [(404, ""), (405, "")]


def test_eval_takes_one_expression_and_exec_hides_why_it_failed(api):
    id = api.spawn()
    reply = api.act(id, "eval", code="print('aloud') or (x := 'a')")
    assert reply.json() == {"result": "'a'", "error": None, "exit_code": 0}
    assert api.forkd.console() == "aloud\n"
    error = "NameError: name 'x' is not defined"
    assert api.act(id, "eval", code="x").json() == {"result": None, "error": error, "exit_code": 1}
    assert api.act(id, "eval", code="import os").json()["error"].startswith("SyntaxError")
    assert "eval: parse eval response" in api.act(id, "eval", code=f"{SYS}.exit()").json()["error"]
    reply = api.act(id, "exec", args=["sh", "-c", "echo said; exit 3"])
    assert reply.json() == {"stdout": "said\n", "stderr": "", "exit_code": 3}
    for args in (["sleep", "9"], ["no-such-program"]):
        reply = api.act(id, "exec", args=args, timeout_secs=0)
        assert reply.json() == {"stdout": "", "stderr": "", "exit_code": 1}


def test_code_runs_on_past_the_eval_limit():
    with calling(eval_limit_s=0.3) as api:
        id = api.spawn()
        held = f"any(__import__('time').sleep(0.01) for _ in iter(lambda: hasattr({SYS}, 'go'), 1))"
        reply = api.act(id, "eval", code=f"{held} or setattr({SYS}, 'x', 1)")
        assert (reply.status_code, reply.json()["error"][:18]) == (500, "eval: read result:")
        go = f"setattr({SYS}, 'go', 1) or hasattr({SYS}, 'x')"
        wait_for(lambda: api.act(id, "eval", code=go).json().get("result") == "True", "its end")


def test_branch_passes_on_state_and_descriptors_but_no_channel(api):
    source = api.spawn()
    api.value(source, f"setattr({SYS}, 'kept', [{OS}.pipe(), __import__('random')])")
    api.value(source, f"{OS}.write({SYS}.kept[0][1], b'hello')")
    with ThreadPoolExecutor() as pool:
        code = f"setattr({SYS}, 'waits', 1) or __import__('time').sleep(25)"
        waiting = pool.submit(api.act, source, "eval", code=code)
        wait_for(lambda: api.value(source, f"hasattr({SYS}, 'waits')"), "the evaluation")
        assert api.act(source, "branch", tag="warm").status_code == 201
        deleted = api.delete(f"/v1/sandboxes/{source}")
        assert (deleted.status_code, deleted.text, waiting.result().status_code) == (204, "", 500)
    first, second = api.try_spawn("warm", n=2).json()
    assert (len(first), first["memory_limit_mib"], second["netns"]) == (10, None, "forkd-child-2")
    fds = Path(f"/proc/{first['pid']}/fd")
    assert sum("socket:" in str(each.readlink()) for each in fds.iterdir()) == 1
    first, second, draw = first["id"], second["id"], f"{SYS}.kept.pop().random()"
    assert api.value(first, draw) == api.value(second, draw)
    assert api.value(first, f"{OS}.read({SYS}.kept[0][0], 9)") == b"hello"
    assert api.value(first, f"{OS}.waitpid({OS}.fork() or {OS}._exit(7), 0)[1] >> 8") == 7
    assert api.value(first, f"sorted({OS}.environ)") == ["HOME", "LANG", "PATH", "TMPDIR"]
    assert api.forkd.violations() == []


def test_chained_snapshots_hold_their_parents(api):
    child = api.act(api.spawn(), "branch", tag="child", mode="diff", parent_tag="base").json()
    assert {"diff_ms", "pause_ms", "branched_from"} <= set(child)
    assert "parent_tag" not in api.get("/v1/snapshots/base/info").json()
    assert api.get("/v1/snapshots/child/info").json()["ancestors"] == ["base"]
    assert api.post("/v1/snapshots/child/compact", json={"to": "flat"}).status_code == 200
    assert api.delete("/v1/snapshots/base").status_code == 409
    assert api.delete("/v1/snapshots/base?cascade=true").status_code == 204
    assert api.forkd.snapshots() == ["flat"]
    assert api.act(api.spawn("flat"), "branch", mode="live").status_code == 500
    live = api.spawn("flat", live_fork=True)
    api.forkd.fault("hang", on="write")
    assert api.act(live, "branch", tag="late", mode="live", wait=False).status_code == 202
    statuses = [each["status"] for each in api.get("/v1/snapshots").json()]
    assert statuses == ["ready", "ready", "writing"]
    api.forkd.heal()
    wait_for(lambda: len(api.get("/v1/snapshots").json()) == 2, "the write to end")


def test_workspace_keeps_its_state_while_suspended(api):
    made = api.post("/v1/workspaces", json={"name": "w", "snapshot_tag": "base"}).json()
    api.value(made["live_sandbox_id"], f"setattr({SYS}, 'x', 5)")
    assert "live_sandbox_id" not in api.post("/v1/workspaces/w/suspend", json={}).json()
    assert api.value(api.post("/v1/workspaces/w/resume").json()["live_sandbox_id"], f"{SYS}.x") == 5
    assert api.delete("/v1/workspaces/w").status_code == 204
    assert (api.forkd.sandboxes(), api.forkd.snapshots()) == ([], ["base"])


def test_namespaces_and_branch_slots_run_out_and_races_are_noted():
    with calling(branch_cap=1, namespaces=2) as api, ThreadPoolExecutor() as pool:
        first, second = api.spawn(), api.spawn()
        assert api.try_spawn().status_code == 500
        api.forkd.fault("hang", on="branch")
        held = pool.submit(api.act, first, "branch")
        wait_for(lambda: "forkd_branches_in_flight 1" in api.get("/metrics").text, "the branch")
        assert api.act(second, "branch").status_code == 503
        assert "busy" in api.try_spawn().json()["error"]
        api.forkd.heal()
        assert held.result().status_code == 201
        api.delete(f"/v1/sandboxes/{second}")
        api.forkd.fault("hang", on="spawn")
        racing = [pool.submit(api.try_spawn) for _ in range(2)]
        wait_for(lambda: len(api.forkd.violations()) == 2, "both spawns")
        api.forkd.heal()
        assert sorted(each.result().status_code for each in racing) == [201, 500]
        assert api.forkd.violations() == ["a spawn overlapped a branch", "two spawns overlapped"]


def test_faults_last_until_healed_and_a_dead_machine_stays_listed(api):
    forkd, id = api.forkd, api.spawn()
    for kind, action, status in [
        ("full", "branch", 503),
        ("wrong_token", "ping", 401),
        ("late_ping", "ping", 500),
    ]:
        forkd.fault(kind, seconds=60)
        assert api.act(id, action).status_code == status
        forkd.heal()
        assert api.act(id, action).is_success
    forkd.fault("slow", on="version", seconds=0.1)
    assert api.get("/version").elapsed.total_seconds() >= 0.1
    forkd.fault("dead", on="delete")
    with pytest.raises(httpx.TransportError):
        api.delete(f"/v1/sandboxes/{id}")
    with pytest.raises(ValueError, match="cannot be on 'spwan'"):
        forkd.fault("slow", on="spwan")
    forkd.kill_vm(id)
    assert (api.act(id, "eval", code="1").status_code, forkd.sandboxes()) == (500, [id])
    assert forkd.requests()[-1] == ("POST", f"/v1/sandboxes/{id}/eval", {"code": "1"})


def test_closing_leaves_no_process_and_no_file():
    with calling() as api:
        id = api.spawn()
        stray = "__import__('subprocess').Popen(['sleep', '60'], start_new_session=True).pid"
        pids = api.value(id, f"[{OS}.getpid(), {OS}.getppid(), {stray}]")
        folder = api.value(id, "__import__('tempfile').mkdtemp()")
        paths = [Path(folder), *(Path(f"/proc/{pid}") for pid in pids)]
        assert all(path.exists() for path in paths)
    assert [path for path in paths if path.exists()] == []
