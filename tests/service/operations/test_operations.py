"""`graph_sandbox`, `doctor` and the log."""

import json
import re
import subprocess

import pytest
from support.services import WARMGRAPH, RunningService, clean_environment, wait_for
from warmgraph.kg import shipped_text


@pytest.fixture(scope="module")
def own():
    with RunningService("--log-format", "json") as running:
        yield running


def alone(*arguments, state_dir, **variables):
    env = clean_environment(WARMGRAPH_STATE_DIR=state_dir, **variables)
    return subprocess.run([WARMGRAPH, *arguments], env=env, capture_output=True, timeout=120)


def checks_in(ended):
    checks = json.loads(ended.stdout)["checks"]
    assert all(check.keys() == {"name", "status", "detail", "fix"} for check in checks)
    assert all(bool(check["fix"]) == (check["status"] != "ok") for check in checks)
    return {check["name"]: check for check in checks}


@pytest.mark.slow
def test_status_has_each_rung_and_the_pooled_parents(own):
    own.client.warm("forkserver")
    status = own.http.post("/graph/sandbox", json={"action": "status"}).json()
    assert status["pooled_parents"]["forkserver"] >= 1
    up, down = status["rungs"]["forkserver"], status["rungs"]["container_fork"]
    assert (up["available"], up["reward"], "Confined" in up["capabilities"]) == (True, 1, True)
    assert (down["available"], down["capabilities"], bool(down["fix"])) == (False, [], True)
    assert json.loads(own.cli("status", "--json").stdout)["rungs"] == status["rungs"]
    assert re.search(rb"^forkserver +yes +1.00 ", own.cli("status").stdout, re.M)


@pytest.mark.slow
def test_reap_closes_what_is_idle_and_warm_pays_the_start(own):
    idle, busy = own.client.workspace(), own.hold()
    try:
        assert own.client.reap(idle_s=1000)["reaped"]["workspaces"] == 0
        reply = own.client.reap()
        assert (reply["reaped"]["workspaces"], reply["pooled_parents"]) == (1, {"forkserver": 1})
    finally:
        busy.end()
    assert busy.reply.result(30).stdout == "before\nafter\n"
    assert idle.info()["state"] == "paused"
    idle.close()
    assert own.cli("reap").stdout.startswith(b"Closed 1 parents, and paused 0 workspaces.\n")
    assert own.client.status()["pooled_parents"] == {}
    assert own.cli("warm", "forkserver").returncode == 0
    assert own.client.warm("forkserver")["warmed"]["was_warm"]
    assert own.execute("").warm


def test_reap_spares_the_branch_point_of_a_workspace_that_it_spares(own):
    with own.client.workspace() as workspace:
        workspace.execute("x = 1")
        with workspace.branch(1):
            point = own.client.workspaces()[0]["snapshot"]
            own.client.reap(idle_s=1000)
            assert own.execute("x", snapshot=point).result == "1"
    own.client.reap()
    assert own.client.snapshot(point)["state"] == "gone"


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ({"action": "run"}, 422, "invalid_request", "'status', 'reap' or 'warm'"),
        ({"action": "status", "code": "print(1)"}, 422, "unknown_field", '"code"'),
        ({"action": "warm"}, 422, "invalid_request", "needs a rung"),
        ({"action": "reap", "rung": "wasm"}, 422, "invalid_request", "every rung"),
        ({"action": "warm", "rung": "forksever"}, 422, "unknown_rung", '"forkserver"'),
        ({"action": "warm", "rung": "container_fork"}, 409, "rung_unavailable", "DOCKER_HOST"),
    ],
)
def test_a_bad_action_is_refused_with_the_fix(own, body, status, code, words):
    problem = own.http.post("/graph/sandbox", json=body).json()
    assert (problem["status"], problem["code"]) == (status, code)
    assert words in problem["detail"] + problem["fix"]


def test_doctor_asks_the_running_service(own):
    own.client.warm("forkserver")
    checks = checks_in(ended := own.cli("doctor", "--json"))
    assert (ended.returncode, checks["warm_fork"]["status"]) == (0, "ok")
    assert re.search(r"forkserver: up.*Live parents: [1-9]", checks["warm_fork"]["detail"])
    assert {"ontology", "state_directory", "memory", "jail_seccomp"} <= checks.keys()
    assert checks["rung_container_fork"]["status"] == "warn"


def test_doctor_names_a_refused_edit_on_disk(own):
    file = own.state_dir / "ontology_capability.ttl"
    file.write_text(f"{shipped_text()}\n:broken")
    try:
        ended = own.cli("doctor")
    finally:
        file.write_text(shipped_text())
    assert ended.returncode == 1
    assert re.search(
        rb"^fail +ontology .*\n +Fix: Run `warmgraph ontology check", ended.stdout, re.M
    )


@pytest.mark.slow
def test_doctor_with_no_service_and_no_warm_rung_gives_lines_that_mend_it(tmp_path):
    file = tmp_path / "ontology_capability.ttl"
    file.write_text(re.sub(r"(?ms)^:(?!local)\w+ a :Rung .*? \.$", "", shipped_text()))
    checks = checks_in(alone("doctor", "--json", state_dir=tmp_path, WARMGRAPH_JAIL="landlock"))
    assert [checks[name]["status"] for name in ("warm_fork", "ontology")] == ["warn", "warn"]
    assert "WARMGRAPH_JAIL" in checks["jail_namespaces"]["fix"]
    file.write_text(file.read_text() + checks["ontology"]["fix"].partition("\n")[2])
    checks = checks_in(alone("doctor", "--json", state_dir=tmp_path))
    assert [checks[name]["status"] for name in ("warm_fork", "ontology")] == ["ok", "ok"]
    assert [path.name for path in tmp_path.iterdir()] == [file.name]


@pytest.mark.parametrize(
    ("file", "variables", "failing"),
    [
        ("ontology_capability.ttl", {}, "ontology"),
        ("format", {}, "service"),
        ("unused", {"WARMGRAPH_PYTHON": "/no/python"}, "service"),
    ],
)
@pytest.mark.slow
def test_doctor_says_why_no_service_could_start(tmp_path, file, variables, failing):
    (tmp_path / file).write_text("nonsense")
    checks = checks_in(ended := alone("doctor", "--json", state_dir=tmp_path, **variables))
    assert (ended.returncode, checks[failing]["status"]) == (1, "fail")
    assert checks["warm_fork"]["status"] == "warn"


def test_the_log_has_each_runs_id_and_never_its_code_or_the_token(own):
    code = "raise SystemError('only-in-the-code')"
    result = own.execute(code, stdin="only-in-the-input", env={"A": "only-in-the-env"})
    own.http.get("/snapshots", headers={"Authorization": "Bearer only-in-a-wrong-token"})
    wait_for(lambda: result.id in own.log(), "the run's line")
    lines = [json.loads(line) for line in own.log().splitlines()]
    (line,) = (line for line in lines if line.get("execution") == result.id)
    assert (line["rung"], line["status"], line["principal"]) == ("forkserver", "error", "admin")
    assert "only-in" not in own.log() and own.token not in own.log()


def test_the_text_log_has_the_id_too(service):
    line = f" INFO run ended execution={service.execute('').id} "
    wait_for(lambda: line in service.log(), "the run's line")
