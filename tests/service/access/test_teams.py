"""Several principals on one service: permissions, policies, ownership, quotas and the audit log."""

import hashlib
import json
import re
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.answers import column, printed, refusal, rows
from support.manual import example
from support.routes import routes_in
from support.services import Pause, RunningService, in_background, is_alive, wait_for
from warmgraph.client import Client, ConnectionLost, Refused
from warmgraph.kg import shipped_text
from warmgraph.service.rest.app import create_app
from warmgraph.service.rest.route_permissions import NEEDS, is_open

EXAMPLE = example("research-principal")
LEAVER = ':leaver a :Principal ; :name "leaver" ; :may :Execute .\n'
ONTOLOGY = f"""{shipped_text()}{EXAMPLE}{LEAVER}
:sales a :Principal ; :name "sales" ; :may :Execute, :CreateSnapshot .
:scraper a :Principal ; :name "scraper" ; :may :ReadMetrics .
:curious a :Principal ; :name "curious" ; :may :Query, :CreateSnapshot .
:euOps a :Principal ; :name "eu/ops" .
:analyst a :Principal ; :name "analyst" ; :may :Query .
:nobody a :Principal ; :name "no \\"body\\" }}" .
:lightly a :Principal ; :name "lightly" ; :may :Execute ; :allowedPolicy :light .
:walled a :Principal ; :name "walled" ; :may :Execute, :CreateSnapshot ; :allowedPolicy :strict .
:small a :Principal ; :name "small" ; :may :Execute, :CreateSnapshot ;
    :maxConcurrent 1 ; :maxQueued 1 ; :maxMemoryMb 64 ; :maxTimeoutS 50.5 ; :maxWorkspaces 2 .
:capped a :Principal ; :name "capped" ; :may :Execute, :CreateSnapshot ; :maxTotalMemoryMb 160 .
:brief a :Principal ; :name "brief" ; :may :Execute, :CreateSnapshot ; :maxTimeoutS 0.5 .
:timed a :Principal ; :name "timed" ; :may :Execute ; :maxTimeoutS 8.5 .
:rates a :WarmSnapshot ; :name "rates" ; :derivedFrom :base ; :setup "RATE = 19" .
:loose a :WarmSnapshot ; :name "loose" ; :derivedFrom :base ; :policy :trusted .
"""
NOBODY = 'no "body" }'


class Teams:
    def __init__(self, service, audit_log):
        self.service, self.admin, self.audit_log = service, service.client, audit_log
        self.tokens, self.clients = {}, {}

    def __getitem__(self, name):
        if name not in self.clients:
            self.tokens[name] = self.admin.create_token(name)
            self.clients[name] = Client(self.service.url, self.tokens[name])
        return self.clients[name]

    def request(self, name, method, path, **options):
        assert self[name]
        headers = {"Authorization": f"Bearer {self.tokens[name]}"}
        return self.service.http.request(method, path, headers=headers, **options)

    def hold(self, name):
        pause = Pause()
        pause.reply = in_background(self[name].execute, pause.code)
        return pause.reached(self.service.process)

    def audited(self, event, **facts):
        lines = map(json.loads, self.audit_log.read_text().splitlines())
        return [each for each in lines if each.items() >= {"event": event, **facts}.items()]


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (folder / "ontology.ttl").write_text(ONTOLOGY)
    (folder / "helpers.py").write_text("def search(): return 1\ndef other(): return 2")
    flags = ("--ontology", folder / "ontology.ttl", "--helpers", folder / "helpers.py")
    with RunningService(*flags, "--audit-log", folder / "audit", "--allow-unconfined") as service:
        yield (made := Teams(service, folder / "audit"))
        for client in made.clients.values():
            client.close()


def codes(*refusals):
    return {(each.status, each.code) for each in refusals}


def test_every_route_is_listed_and_denied_to_a_principal_with_no_permission(teams):
    routes = {each for each in routes_in(create_app(None, None)) if not is_open(each[1])}
    listed = {tuple(route.split()): needs for needs, each in NEEDS.items() for route in each}
    assert routes == listed.keys()
    for method, path in (each for each in routes if listed[each] and each[0] != "WS"):
        response = teams.request(NOBODY, method, re.sub(r"\{.*?\}", "base", path))
        assert response.status_code == 403, path
        assert method == "HEAD" or response.json()["code"] == "forbidden", path
    assert refusal(teams[NOBODY].execute, "", on_stdout=print).code == "forbidden"
    assert {path for (_, path), needs in listed.items() if not needs} == {"/whoami"}
    assert teams[NOBODY].whoami()["name"] == NOBODY
    assert teams.request(NOBODY, "GET", "/unlisted").status_code == 404


def test_an_agent_executes_and_does_nothing_else(teams):
    agent = teams["agent"]
    assert agent.execute("print(f())", callbacks={"f": lambda: 1}).stdout == "1\n"
    assert agent.execute("RATE", snapshot="rates").result == "19"
    assert codes(
        refusal(agent.apply_ontology, shipped_text()),
        refusal(agent.ontology),
        refusal(agent.sparql, "ASK {}"),
        refusal(agent.query, "rungs"),
        refusal(agent.revoke, "rates"),
        refusal(agent.reap),
        refusal(agent.create_snapshot, setup="1"),
        refusal(agent.delete_snapshot, "rates"),
        refusal(agent.create_token, "agent"),
    ) == {(403, "forbidden")}


def test_a_querier_sees_the_status_and_cannot_reap_or_run(teams):
    analyst = teams["analyst"]
    assert "forkserver" in analyst.status()["rungs"]
    denied = (refusal(analyst.reap), refusal(analyst.warm, "local"), refusal(analyst.execute, ""))
    assert codes(*denied) == {(403, "forbidden")}


def test_a_scraper_reads_the_metrics_and_nothing_else(teams):
    assert "warmgraph_" in teams.request("scraper", "GET", "/metrics").raise_for_status().text
    allowed = [route for needs, each in NEEDS.items() if "ReadMetrics" in needs for route in each]
    assert allowed == ["GET /metrics"]


@pytest.mark.slow
def test_setup_code_is_shown_only_to_its_owner_and_the_admin(teams):
    curious = teams["curious"]
    curious.create_snapshot("mine", setup="OWN = 'own secret'")
    theirs = teams["sales"].create_snapshot(setup="KEY = 'team secret'")["id"]
    assert curious.snapshot("mine")["setup"] == "OWN = 'own secret'"
    assert teams.admin.snapshot(theirs)["setup"] == "KEY = 'team secret'"
    assert teams.admin.snapshot("rates")["setup"] == "RATE = 19"
    assert "team secret" in teams.admin.ontology(include_snapshots=True).text
    assert refusal(curious.ontology, include_snapshots=True).code == "forbidden"

    redacted = curious.ontology().text
    assert ":setup :hidden" in redacted and '"rates"' in redacted
    assert refusal(teams.admin.apply_ontology, redacted, dry_run=True).code == "invalid_ontology"
    seen = [redacted, curious.snapshot("rates"), curious.snapshots(), curious.lineage("base")]
    every_setup = "SELECT ?code { GRAPH ?graph { ?snapshot :setup ?code } }"
    assert column(curious.sparql(every_setup), "code") == ["OWN = 'own secret'"]
    assert "RATE = 19" in column(teams.admin.sparql(every_setup), "code")
    seen.append(curious.sparql("CONSTRUCT WHERE { ?s ?p ?o }"))
    for method, params in (
        ("tools/call", {"name": "sparql", "arguments": {"query": every_setup}}),
        ("resources/read", {"uri": "warmgraph://ontology"}),
    ):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        seen.append(teams.request("curious", "POST", "/mcp", json=call).json()["result"])
    assert "own secret" in str(seen[-2]) and ":hidden" in str(seen[-1])
    assert "RATE = 19" not in str(seen) and "team secret" not in str(seen)


def test_a_token_lists_only_the_workspaces_and_branch_points_that_it_opened(teams):
    first = teams["sales"]
    with (
        Client(teams.service.url, teams.admin.create_token("sales")) as second,
        first.workspace() as workspace,
        workspace.branch(1) as (branch,),
    ):
        assert {each["id"] for each in first.workspaces()} == {workspace.id, branch.id}
        point = first.workspaces()[0]["snapshot"]
        assert point in str(first.snapshots()) and point in str(teams.admin.snapshots())
        assert second.workspaces() == []
        assert point not in str([second.snapshots(), second.lineage("base")])
        assert second.attach(workspace.id).execute("1").result == "1"  # once it is told the id


@pytest.mark.slow
def test_tokens_are_listed_without_their_secrets_and_revoked_singly(teams):
    kept = teams["research"]
    secret = printed(teams.service, "token", "create", "research", "--expires-in-s", "900").strip()
    with Client(teams.service.url, secret) as other:
        id = other.whoami()["token"]
        (listed,) = (each for each in teams.admin.tokens() if each["id"] == id)
        assert listed["state"] == "active" and listed["expires"] > listed["made"]
        shown = printed(teams.service, "token", "list")
        assert id in shown and secret not in shown + str(teams.admin.tokens())
        assert refusal(teams.admin.revoke_token, "sales", id).code == "unknown_token"
        teams.admin.revoke_token("research", id)
        assert refusal(other.whoami).code == "wrong_token"
    assert kept.whoami()["name"] == "research"
    assert teams.audited("tokens_revoked", holder="research", ids=[id])


@pytest.mark.slow
def test_a_revocation_that_is_not_on_disk_says_so(teams):
    file = teams.service.state_dir / "tokens.json"
    teams.admin.create_token("eu/ops")
    file.unlink()
    file.mkdir()
    try:
        done = teams.service.cli("token", "revoke", "eu/ops")
        assert b"Revoked 1 token" in done.stdout and b"revocation holds" in done.stderr
        with pytest.warns(RuntimeWarning, match="not yet on disk"):
            teams.admin.revoke_tokens("eu/ops")
    finally:
        file.rmdir()
    wait_for(file.is_file, "the revocation to be saved")


def test_a_name_with_a_slash_is_not_taken_for_a_token_id(teams):
    assert teams["eu/ops"]
    assert teams.admin.revoke_token("eu/ops", teams["eu/ops"].whoami()["token"])["revoked"] == 1
    teams.admin.create_token("eu/ops")
    assert teams.admin.revoke_tokens("eu/ops") == 1


def test_a_policy_that_was_not_given_is_refused_however_it_is_reached(teams):
    agent, walled = teams["agent"], teams["walled"]
    assert codes(
        refusal(agent.execute, "", policy="trusted"),
        refusal(agent.execute, "", policy="trusted", on_stdout=print),
        refusal(agent.plan, "", policy="trusted"),
        refusal(agent.workspace, policy="trusted"),
        refusal(agent.execute, "", snapshot="loose"),
        refusal(agent.execute, "", snapshot="loose", policy="default"),
        refusal(agent.workspace, snapshot="loose"),
        refusal(teams["sales"].create_snapshot, setup="1", policy="trusted"),
        refusal(teams["sales"].create_snapshot, setup="1", parent="loose"),
        refusal(teams["sales"].execute, "", policy="light"),
        refusal(walled.execute, "", policy="default"),
    ) == {(403, "policy_not_allowed")}
    assert agent.map([""], policy="trusted")[0].code == "policy_not_allowed"
    assert refusal(agent.execute, "", rung="local").code == "no_rung"
    # Its setup code is held to its default policy too, which no rung here can serve.
    assert refusal(walled.create_snapshot, setup="1").code == "no_rung"


def test_the_routing_query_itself_holds_the_policies_and_the_default_applies(teams):
    asked = [teams.admin.query("route", policy="trusted", principal=who) for who in ("", "agent")]
    assert [bool(rows(each)) for each in asked] == [True, False]
    assert teams["lightly"].plan("print(1)") == teams.admin.plan("print(1)", policy="light")


def test_only_the_helpers_that_were_given_can_be_called(teams):
    assert teams["research"].execute("search()", callbacks=["search"]).result == "1"
    assert codes(
        refusal(teams["research"].execute, "", callbacks=["other"]),
        refusal(teams["agent"].execute, "", callbacks=["search"], on_stdout=print),
    ) == {(403, "callback_not_allowed")}
    assert teams["agent"].execute("search()", callbacks={"search": lambda: 3}).result == "3"


def test_anothers_workspace_and_branch_point_do_not_exist(teams):
    with teams["research"].workspace() as workspace:
        workspace.execute("secret = 1")
        workspace.branch(1)
        path = f"/workspaces/{workspace.id}"
        (described,) = (each for each in teams.admin.workspaces() if each["id"] == workspace.id)
        assert described["owner"] == "research" and teams["sales"].workspaces() == []
        for method, ending in (
            *(("GET", ""), ("DELETE", ""), ("POST", "/execute"), ("POST", "/branch")),
            *(("GET", "/files/a"), ("PUT", "/files/a"), ("DELETE", "/files?path=a")),
            *(("GET", "/entries"), ("GET", "/archive")),
            *(("GET", "/commands"), ("POST", "/commands")),
        ):
            body = {"/execute": {"code": ""}, "/commands": {"command": "true"}}.get(ending, {})
            reply = teams.request("sales", method, path + ending, json=body)
            assert (reply.status_code, reply.json()["code"]) == (404, "unknown_workspace")
        point = described["snapshot"]
        assert refusal(teams["sales"].execute, "secret", snapshot=point).status == 404
        assert teams["research"].execute("secret", snapshot=point).result == "1"
    assert teams.request("sales", "GET", path).status_code == 404
    assert teams.request("research", "GET", path).status_code == 410


def test_anothers_snapshot_does_not_exist_and_names_do_not_collide(teams):
    makers = (teams["research"], teams["sales"], teams.admin)
    made = [each.create_snapshot("data", setup="import os; KEY = os.urandom(8)") for each in makers]
    assert [each["owner"] for each in made] == ["research", "sales", "admin"]
    assert len({each.execute("KEY", snapshot="data").result for each in makers}) == 3
    child = teams["research"].create_snapshot("more", parent="data", imports=["csv"])
    sales, hidden = teams["sales"], {made[0]["id"], made[2]["id"], child["id"]}
    for ref in (*hidden, "more"):
        denied = [
            *(
                refusal(call, ref)
                for call in (sales.snapshot, sales.lineage, sales.delete_snapshot)
            ),
            *(refusal(call, "", snapshot=ref) for call in (sales.execute, sales.plan)),
            refusal(sales.workspace, snapshot=ref),
            refusal(sales.create_snapshot, parent=ref),
        ]
        assert codes(*denied) == {(404, "unknown_snapshot")}
    assert not hidden & {each["id"] for each in sales.snapshots()}
    assert not hidden & {each["id"] for each in sales.lineage("base")["descendants"]}
    assert "data" not in refusal(teams["agent"].execute, "", snapshot="dato").fix
    sales.delete_snapshot("data")
    assert teams["research"].snapshot("data")["id"] == made[0]["id"]
    owners = teams["analyst"].sparql('SELECT ?o { ?s :name "more" ; :owner ?o }')
    assert column(owners, "o") == ["urn:warmgraph:research"]


def test_a_snapshot_of_imports_is_shared_and_only_an_administrator_deletes_it(teams):
    made = teams["research"].create_snapshot("tables", imports=["sqlite3"])
    assert made["owner"] is None
    assert teams["agent"].execute("", snapshot="tables").snapshot == made["id"]
    assert refusal(teams["sales"].delete_snapshot, "tables").code == "forbidden"
    own = teams["sales"].create_snapshot("tables", setup="1")
    assert teams["sales"].execute("", snapshot="tables").snapshot == own["id"]
    for name in ("tables", "rates"):
        assert refusal(teams["sales"].create_snapshot, name, imports=["csv"]).code == "name_taken"
    teams.admin.delete_snapshot("tables")
    assert refusal(teams.admin.snapshot, made["id"]).code == "unknown_snapshot"


def test_quotas_on_memory_and_time_cut_the_defaults_and_refuse_more(teams):
    small, brief, hungry = teams["small"], teams["brief"], "x = b'x' * (200 << 20)"
    for call, field, quota in (
        (small.execute, {"code": "", "memory_mb": 65}, "maxMemoryMb"),
        (small.workspace, {"memory_mb": 65}, "maxMemoryMb"),
        (brief.execute, {"code": "", "timeout_s": 1}, "maxTimeoutS"),
    ):
        denied = refusal(call, **field)
        assert (denied.status, denied.problem["quota"]) == (403, quota) and quota in denied.detail
    assert small.execute(hungry).status == "memory"
    assert brief.execute("import time; time.sleep(20)").status == "timeout"
    with small.workspace() as workspace:
        assert refusal(workspace.execute, "", memory_mb=65).code == "quota_exceeded"
        assert workspace.execute(hungry).status == "memory"
    assert ":maxMemoryMb" in refusal(small.create_snapshot, setup=hungry).fix
    assert ":maxTimeoutS" in refusal(brief.create_snapshot, setup="while True: pass").fix


def test_branching_does_not_get_round_the_quota_on_memory(teams):
    with teams["small"].workspace() as workspace:
        assert workspace.execute("a = b'x' * (40 << 20)").ok
        with workspace.branch(1):
            pass
        assert workspace.execute("b = b'x' * (40 << 20)").ok
        assert refusal(workspace.branch, 1).problem["quota"] == "maxMemoryMb"


@pytest.mark.slow
def test_the_total_of_memory_covers_workspaces_runs_and_snapshots(teams):
    capped, hold = teams["capped"], "held = b'x' * (90 << 20)"
    assert refusal(capped.execute, "", memory_mb=161).status == 403
    assert capped.execute(hold).ok
    with capped.workspace() as first, capped.workspace() as second:
        assert first.execute(hold).ok
        denied = refusal(capped.execute, "", memory_mb=100)
        assert (denied.status, denied.problem["quota"]) == (429, "maxTotalMemoryMb")
        assert capped.execute(hold).status == "memory"
        assert second.execute(hold).status == "memory"
        assert first.execute("len(held) >> 20").result == "90"
        assert ":maxTotalMemoryMb" in refusal(first.branch, 30).detail
    made = [capped.create_snapshot(setup=f"{hold}; n = {n}")["id"] for n in range(2)]
    wait_for(lambda: not capped.snapshot(made[0])["live"], "the older parent to be evicted")
    assert capped.execute("print(n)", snapshot=made[1]).stdout == "1\n"
    for id in made:  # or its parent would lower the limits of this principal's later runs
        capped.delete_snapshot(id)


def test_commands_are_held_to_the_quotas_on_time_and_memory(teams):
    with teams["brief"].workspace() as workspace:
        assert refusal(workspace.run, "true", timeout_s=1).problem["quota"] == "maxTimeoutS"
        assert workspace.run("sleep 50", background=True).wait().status == "timeout"
    with teams["capped"].workspace(memory_mb=100) as workspace:
        command = workspace.run("sleep 50", background=True)
        assert workspace.run("true").ok and workspace.execute("1").ok
        assert refusal(teams["capped"].execute, "", memory_mb=100).status == 429
        command.kill()
        assert teams["capped"].execute("", memory_mb=100).ok


def test_a_principal_with_no_quota_leaves_workspaces_to_the_others(teams):
    with teams["agent"].workspace() as workspace:
        assert ":maxWorkspaces 128" in refusal(workspace.branch, 200).detail


def test_a_default_timeout_is_cut_to_the_quota_in_every_protocol(teams):
    reply = teams.request("timed", "POST", "/run_code", json={"code": "print(1)"}).json()
    assert reply["run_result"]["stdout"] == "1\n"
    refused = teams.request("timed", "POST", "/run_code", json={"code": "", "run_timeout": 9})
    assert "`run_timeout`" in refused.json()["detail"]


def test_workspaces_are_counted_with_their_branches(teams):
    with teams["small"].workspace() as workspace:
        assert refusal(workspace.branch, 2).problem["quota"] == "maxWorkspaces"
        with workspace.branch(1):
            assert refusal(teams["small"].workspace).status == 429
            teams["sales"].workspace().close()


def test_past_its_concurrency_a_principal_waits_and_past_its_queue_it_is_refused(teams):
    held = teams.hold("small")
    second = in_background(teams["small"].execute, "2")
    wait_for(lambda: teams.service.client.status()["waiting"], "the second to wait")
    for denied in (
        refusal(teams["small"].execute, ""),
        refusal(teams["small"].create_snapshot, setup="1"),
    ):
        assert (denied.status, denied.problem["quota"], denied.retry_after) == (429, "maxQueued", 1)
    assert teams["sales"].execute("1").result == "1" and not second.done()
    held.end()
    assert second.result(30).result == "2"
    assert [each.result for each in teams["small"].map(map(str, range(8)))] == list("01234567")


def test_revoking_ends_every_token_and_the_runs_under_way(teams):
    token = printed(teams.service, "token", "create", "agent").strip()
    held, path = teams.hold("agent"), teams.service.state_dir / "tokens.json"
    assert hashlib.sha256(token.encode()).hexdigest() in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    everywhere = [path, teams.audit_log, teams.service.home / "log"]
    assert not any(token in each.read_text() for each in everywhere)
    assert httpx.get(f"{teams.service.url}/whoami", auth=("", token), trust_env=False).is_success
    assert "2 tokens" in printed(teams.service, "token", "revoke", "agent")
    assert refusal(held.reply.result, 30).code == "access_ended"
    wait_for(lambda: not is_alive(held.sleep), "the run to end", 10)
    with Client(teams.service.url, token) as other, teams.clients.pop("agent") as first:
        assert codes(refusal(other.whoami), refusal(first.whoami)) == {(401, "wrong_token")}
    assert "Declare one" in teams.service.cli("token", "create", "agnet").stderr.decode()


def test_removing_a_principal_ends_its_access_at_once_and_until_it_is_back(teams):
    leaver = teams["leaver"]
    workspace = leaver.workspace()
    with ThreadPoolExecutor(1) as pool, leaver.stream("import time; time.sleep(25)") as events:
        streaming = pool.submit(list, events)
        wait_for(lambda: teams.admin.status()["running"], "the run to start")
        changes = teams.admin.apply_ontology(ONTOLOGY.replace(LEAVER, ""))
        assert changes["principals"] == {"added": [], "removed": ["leaver"]}
        assert isinstance(streaming.exception(10), ConnectionLost | Refused)
    assert refusal(leaver.execute, "").status == 401
    teams.admin.apply_ontology(ONTOLOGY)
    assert workspace.execute("").ok
    workspace.close()
    assert len(teams.audited("ontology_applied", principal="admin")) == 2


def test_an_execution_names_its_principal_and_labels_in_the_graph_and_the_audit_log(teams):
    code = "print('not for the log')"
    result = teams["research"].execute(code, labels={"job": 'a "b"\n'})
    query = f'SELECT * {{ ?e :id "{result.id}" ; prov:wasAssociatedWith ?p ; :label/:value ?v }}'
    (row,) = rows(teams["analyst"].sparql(query))
    assert (row["p"], row["v"]) == ("urn:warmgraph:research", 'a "b"\n')
    (line,) = teams.audited("run", execution=result.id, principal="research", status="ok")
    assert line["code_sha256"] == hashlib.sha256(code.encode()).hexdigest()
    assert line["labels"] == {"job": 'a "b"\n'}
    assert "not for the log" not in teams.audit_log.read_text()


def test_a_run_whose_caller_hangs_up_is_audited_too(teams):
    pause, labels = Pause(), {"hung": "up"}
    with teams.service.send(pause.code, teams.admin.create_token("sales"), labels=labels):
        pause.reached(teams.service.process)
    wait_for(lambda: teams.audited("run", labels=labels, status="killed"), "the record")


def test_changes_and_refusals_are_audited_across_a_rotation(teams):
    teams.audit_log.rename(teams.audit_log.with_suffix(".1"))
    id = teams["sales"].create_snapshot(setup="audited = 1")["id"]
    refusal(teams["sales"].create_snapshot, setup="1 / 0")
    assert teams.audited("setup_run", code_sha256=hashlib.sha256(b"1 / 0").hexdigest())
    assert teams.audited("snapshot_created", snapshot=id, principal="sales")
    teams.audit_log.write_text("")  # as copytruncate does
    teams.admin.revoke(id)
    teams["sales"].delete_snapshot(id)
    teams.admin.create_token("sales")
    teams["sales"].map([""], policy="trusted")
    teams.service.http.get("/snapshots", headers={"Authorization": "Bearer wrong"})
    lines = map(json.loads, teams.audit_log.read_text().splitlines())
    assert [(each["event"], each["principal"], each.get("code")) for each in lines] == [
        ("snapshot_revoked", "admin", None),
        ("snapshot_deleted", "sales", None),
        ("token_created", "admin", None),
        ("refused", "sales", "policy_not_allowed"),
        ("refused", None, "wrong_token"),
    ]
    assert stat.S_IMODE(teams.audit_log.stat().st_mode) == 0o600


@pytest.mark.slow
def test_tokens_and_owners_outlast_a_restart_and_can_be_changed_while_it_is_down(teams):
    id = teams["sales"].create_snapshot("kept", setup="kept = 1")["id"]
    service, tokens = teams.service, dict(teams.tokens)
    service.stop()
    ontology = teams.audit_log.with_name("ontology.ttl")
    late = printed(service, "token", "create", "research", "--ontology", ontology).strip()
    env = {"WARMGRAPH_STATE_DIR": service.state_dir, "WARMGRAPH_URL": service.url}
    alone = service.cli("query", "ASK {}", env=env | {"WARMGRAPH_TOKEN": late})
    assert alone.returncode == 2 and b"No warmgraph service answers" in alone.stderr
    service.start()
    teams.admin, teams.clients = service.client, {}
    with Client(service.url, tokens["sales"]) as sales, Client(service.url, late) as research:
        assert sales.execute("kept", snapshot="kept").snapshot == id
        assert refusal(research.snapshot, id).status == 404
