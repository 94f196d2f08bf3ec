"""The life of a sandbox and who may use it, through E2B's own SDK."""

import signal
import sys
from datetime import datetime

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox
from support.e2b_sdk import point_sdk_at
from support.services import wait_for

pytestmark = pytest.mark.xdist_group("e2b")

# `warmgraph`, on a disk that takes 3 s for each workspace's record.
WITH_SLOW_RECORDS = """
import time
from warmgraph.service.cli import main
from warmgraph.service.workspaces.saves import store
change_files = store.change_files
store.change_files = lambda changes: time.sleep(3) or change_files(changes)
main()
"""


def listed(**options):
    pages, ids = Sandbox.list(**options), []
    while pages.has_next:
        ids += [each.sandbox_id for each in pages.next_items()]
    return ids


def call(service, sandbox_id, token, method="GET", path="/health", **options):
    headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token} | options.pop("headers", {})
    return service.http.request(method, f"/e2b{path}", headers=headers, **options)


def test_a_sandbox_is_created_found_and_killed(service):
    made = Sandbox.create("rates", metadata={"job": "a b&c=é%20"}, envs={"A": "1"}, timeout=100)
    info = made.get_info()
    assert (info.template_id, info.metadata) == ("rates", {"job": "a b&c=é%20"})
    assert round((info.end_at - info.started_at).total_seconds()) == 100
    again = Sandbox.connect(made.sandbox_id)
    assert again.run_code("import os; RATE + int(os.environ['A'])").text == "20"
    assert again.is_running()
    assert (made.kill(), made.kill(), again.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotFoundException):
        made.get_info()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        again.commands.run("true")
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        again.files.list(".")


def test_an_idempotency_key_makes_one_sandbox():
    ids = [Sandbox.create("base", idempotency_key=key).sandbox_id for key in ("a", "a", "b")]
    assert listed(order="asc") == ids[1:]
    assert ids[0] == ids[1]


def test_a_listing_is_filtered_and_paged():
    ids = [Sandbox.create("base", metadata={"k": v}).sandbox_id for v in ("é %20&", "x", "é %20&")]
    assert listed(limit=2) == ids[::-1]
    assert listed(limit=1, order="asc") == ids
    assert listed(query=e2b.SandboxQuery(metadata={"k": "é %20&"})) == [ids[2], ids[0]]
    assert listed(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])) == []


def test_at_its_timeout_a_sandbox_is_killed_or_paused(sandbox):
    lasting = Sandbox.create("base", lifecycle={"on_timeout": "pause", "auto_resume": True})
    lasting.run_code("x = 5")
    for each in (sandbox, lasting):
        each.set_timeout(0)
    wait_for(lambda: not sandbox.is_running(), "the timeout")
    wait_for(lambda: lasting.get_info().state == "paused", "the pause")
    assert lasting.run_code("x").text == "5"
    assert listed() == [lasting.sandbox_id]


def test_a_sandbox_that_the_service_pauses_is_kept_until_its_timeout(service):
    sandbox = Sandbox.create("base", timeout=30 * 86400)
    path, deadline = f"/workspaces/{sandbox.sandbox_id}", sandbox.get_info().end_at

    def deleted_at():
        return datetime.fromisoformat(service.http.get(path).json()["expires_at"])

    service.http.post(f"{path}/pause").raise_for_status()
    assert deleted_at() > deadline
    sandbox.pause()
    assert deleted_at() < deadline


def test_a_paused_sandbox_keeps_its_variables_and_files(sandbox):
    sandbox.run_code("x = 5; open('a', 'w').write('kept')")
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.connect().run_code("x, open('a').read()").text == "(5, 'kept')"


def test_forks_and_snapshots_are_independent_copies(sandbox):
    sandbox.run_code("x = [1]; open('a', 'w').write('first')")
    left, right = sandbox.fork(count=2)
    left.run_code("x.append(2); open('a', 'w').write('left')")
    assert right.run_code("x, open('a').read()").text == "([1], 'first')"
    kept = left.create_snapshot(name="kept")
    for each in (sandbox, left, right):
        each.kill()
    assert listed() == []
    assert [each.names for each in Sandbox.list_snapshots().next_items()] == [["kept"]]
    for template in (kept.snapshot_id, "kept"):
        assert Sandbox.create(template).run_code("x, open('a').read()").text == "([1, 2], 'left')"
    assert [Sandbox.delete_snapshot(kept.snapshot_id) for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_sandboxes_tokens_contexts_and_snapshots_outlast_a_restart(new_service, monkeypatch):
    point_sdk_at(service := new_service(), monkeypatch)
    sandbox = Sandbox.create("base", metadata={"a": "b"})
    context = sandbox.create_code_context()
    sandbox.run_code("x = 1\ndef f(): return x", context=context)
    sandbox.run_code("x = 2")
    kept = sandbox.create_snapshot()
    point_sdk_at(service.restart(), monkeypatch)
    assert call(service, sandbox.sandbox_id, sandbox.traffic_access_token).is_success
    again = Sandbox.connect(sandbox.sandbox_id)
    assert again.get_info().metadata == {"a": "b"}
    assert (again.run_code("f()", context=context).text, again.run_code("x").text) == ("1", "2")
    assert Sandbox.create(kept.snapshot_id).run_code("x").text == "2"


@pytest.mark.slow
def test_a_sandbox_and_its_fork_outlast_kill_9_straight_after_their_reply(new_service, monkeypatch):
    point_sdk_at(service := new_service(), monkeypatch)
    sandbox = Sandbox.create("base")
    [fork] = sandbox.fork()
    keyed = Sandbox.create("base", idempotency_key="once")
    point_sdk_at(service.restart(signal.SIGKILL), monkeypatch)
    assert Sandbox.create("base", idempotency_key="once").sandbox_id == keyed.sandbox_id
    for each in (sandbox, fork, keyed):
        assert call(service, each.sandbox_id, each.traffic_access_token).is_success


@pytest.mark.slow
def test_no_workspace_is_left_by_a_caller_who_hangs_up_while_it_is_recorded(new_service):
    service = new_service(command=(sys.executable, "-P", "-c", WITH_SLOW_RECORDS))
    service.execute("import sqlite3")  # so that the parent is warm
    key = {"X-API-Key": service.token}
    with pytest.raises(httpx.ReadTimeout):
        service.http.post("/e2b/sandboxes", json={"templateID": "base"}, headers=key, timeout=0.7)
    wait_for(lambda: not service.client.workspaces(), "the workspace to end", within_s=5)


def test_a_sandboxs_token_opens_only_that_sandbox(service, sandbox):
    token, [fork] = sandbox.traffic_access_token, sandbox.fork()
    assert call(service, sandbox.sandbox_id, token).status_code == 204
    for wrong in ("", service.token, fork.traffic_access_token, f"x{token}"):
        assert call(service, sandbox.sandbox_id, wrong).status_code == 401
    as_key = service.http.get("/e2b/v2/sandboxes", headers={"X-API-KEY": token})
    as_bearer = service.http.get("/workspaces", headers={"Authorization": f"Bearer {token}"})
    assert (as_key.status_code, as_bearer.status_code) == (401, 401)
    assert call(service, sandbox.sandbox_id, token, path="/v2/sandboxes").status_code == 501
    assert service.http.get("/e2b/v2/sandboxes").status_code == 401


def test_a_key_has_its_principals_rights_and_takes_its_sandbox_tokens_with_it(service):
    red, blue, reader = map(service.client.create_token, ("red", "blue", "reader"))
    own = Sandbox.create("base", api_key=red)
    # Their default timeouts are over the principal's quota.
    assert (own.commands.run("echo 1").stdout, own.run_code("2").text) == ("1\n", "2")
    kept = own.create_snapshot()
    assert (listed(api_key=red), listed(api_key=blue)) == ([own.sandbox_id], [])
    assert not Sandbox.kill(own.sandbox_id, api_key=blue)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(own.sandbox_id, api_key=blue)
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(kept.snapshot_id, api_key=blue)
    with pytest.raises(e2b.SandboxException, match="needs :Execute"):
        Sandbox.create("base", api_key=reader)
    service.http.delete("/tokens/red").raise_for_status()
    with pytest.raises(e2b.AuthenticationException):
        own.commands.run("true")


def test_a_key_lists_only_the_snapshots_that_it_made(service):
    first, second, other = map(service.client.create_token, ("blue", "blue", "red"))
    kept = Sandbox.create("base", api_key=first).create_snapshot(name="kept")
    pages = (Sandbox.list_snapshots(api_key=key) for key in (first, second, other))
    assert [len(each.next_items()) for each in pages] == [1, 0, 0]
    assert Sandbox.create("kept", api_key=second).is_running()
    for ref in ("kept", kept.snapshot_id):
        assert not Sandbox.delete_snapshot(ref, api_key=other)
    assert [Sandbox.delete_snapshot(ref) for ref in ("kept", kept.snapshot_id)] == [False, True]


def test_the_policy_decides_the_network_and_a_denial_is_never_ignored():
    proxy = "echo ${HTTP_PROXY:+set}"
    assert Sandbox.create("base", allow_internet_access=True).commands.run(proxy).stdout == "\n"
    assert Sandbox.create("base", allow_internet_access=False).is_running()
    assert Sandbox.create("connected").commands.run(proxy).stdout == "set\n"
    with pytest.raises(e2b.SandboxException, match="hosts that its policy grants"):
        Sandbox.create("connected", allow_internet_access=False)
    assert len(listed()) == 3


@pytest.mark.slow
def test_a_later_grant_does_not_reach_a_sandbox_that_was_to_have_no_network(service):
    sandbox = Sandbox.create("base", allow_internet_access=False)
    before = service.client.ontology().text
    service.client.apply_ontology(f"{before}\n:default :mayReach :stock .")
    try:
        with pytest.raises(e2b.SandboxException, match="hosts that its policy grants"):
            sandbox.commands.run("true")
    finally:
        service.client.apply_ontology(before)
    assert sandbox.commands.run("true").exit_code == 0


def test_what_is_lacking_is_refused_by_name(service, sandbox):
    for name, attempt in {
        "allowOut": lambda: Sandbox.create(network={"allow_out": ["127.0.0.1"]}),
        "no-such-template": lambda: Sandbox.create("no-such-template"),
        "metrics": sandbox.get_metrics,
        "only the files": lambda: sandbox.pause(mode="filesystem"),
        "second user": lambda: sandbox.commands.run("id", user="postgres"),
        "contexts in r": lambda: sandbox.create_code_context(language="r"),
    }.items():
        with pytest.raises(e2b.SandboxException, match=name):
            attempt()
    build = service.http.post("/e2b/v3/templates", headers={"X-API-KEY": service.token})
    assert "template builds" in build.json()["message"]
    assert sandbox.get_host(8000).endswith("public-hosts-are-not-supported.invalid")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("multipart/form-data; boundary=b", b"--b\r\nContent-Disposition: form-data\r\n\r\nnew"),
        ("multipart/form-data; boundary=b", b"nonsense"),
        ("gzip", b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03K"),
        ("gzip", b"nonsense"),
    ],
)
def test_a_damaged_upload_changes_nothing(service, sandbox, kind, body):
    sandbox.files.write("a", "old")
    headers = {"Content-Encoding" if kind == "gzip" else "Content-Type": kind}
    where = sandbox.sandbox_id, sandbox.traffic_access_token, "POST", "/files?path=a"
    assert call(service, *where, headers=headers, content=body).status_code == 400
    assert sandbox.files.read("a") == "old"


@pytest.mark.slow
def test_a_streamed_message_is_bounded_as_a_body_is(new_service, monkeypatch):
    point_sdk_at(new_service(max_request_bytes=100_000), monkeypatch)
    commands = Sandbox.create("base").commands
    assert commands.run("echo ${#A}", envs={"A": "a" * 80_000}).stdout == "80000\n"
    with pytest.raises(e2b.InvalidArgumentException, match="over 100000 bytes"):
        commands.run("true", envs={"A": "a" * 110_000})


@pytest.mark.slow
def test_a_sandboxs_token_follows_its_keys_permissions_quotas_and_life(service):
    before = service.client.ontology().text

    def declare(facts):
        service.client.apply_ontology(f'{before}\n:green a :Principal ; :name "green" ; {facts} .')

    def status(sandbox):
        return call(service, sandbox.sandbox_id, sandbox.traffic_access_token).status_code

    allowed = ":may :Execute ; :maxWorkspaces 1 ; :maxMemoryMb 256"
    declare(allowed)
    try:
        key = service.client.create_token("green")
        with pytest.raises(e2b.SandboxException, match="maxMemoryMb"):
            Sandbox.create("base", memory_mb=512, api_key=key)
        own = Sandbox.create("base", api_key=key)
        for path in ("/sandboxes", f"/sandboxes/{own.sandbox_id}/fork"):
            refused = service.http.post(f"/e2b{path}", json={}, headers={"X-API-KEY": key})
            assert "maxWorkspaces" in refused.json()["message"]
        declare(":may :Query")
        assert status(own) == 403
        service.client.apply_ontology(before)
        assert status(own) == 401
        declare(allowed)
        assert status(own) == 204
    finally:
        service.client.apply_ontology(before)


@pytest.mark.slow
def test_a_sandboxs_token_expires_with_its_key(service):
    id = Sandbox.create("base", api_key=service.client.create_token("blue")).sandbox_id
    for life_s in (1, 4, 16):  # a slow machine may need a longer one
        brief = service.client.create_token("blue", expires_in_s=life_s)
        connected = service.http.post(f"/e2b/sandboxes/{id}/connect", headers={"X-API-KEY": brief})
        if connected.is_success:
            break
    token = connected.json()["envdAccessToken"]
    wait_for(lambda: "expired" in call(service, id, token).text, "the key's expiry")


def test_a_revoked_sandbox_is_not_running_and_its_files_can_be_read(service):
    snapshot = service.client.create_snapshot(setup="revoked = True")["id"]
    sandbox = Sandbox.create(snapshot)
    sandbox.files.write("a", "kept")
    service.client.revoke(snapshot)
    assert not sandbox.is_running()
    with pytest.raises(e2b.TimeoutException, match="was stopped"):
        sandbox.commands.run("true")
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.files.read("a") == "kept"
    assert sandbox.kill()
