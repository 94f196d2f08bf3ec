"""A ban that comes after the guests' interpreter was patched, while processes keep the old code."""

import pytest
from support.answers import column, refusal
from support.osv import affected, record
from support.services import wait_for
from support.wheels import Interpreter
from warmgraph.kg import shipped_text

BAN = '[] a :PackageBan ; :requirement "leftpad==1.0" .'


@pytest.mark.slow
def test_a_ban_ends_the_branches_and_branch_points_that_have_the_old_version(new_service, tmp_path):
    guests = Interpreter(tmp_path / "guests")
    guests.install("leftpad", "1.0")
    client = new_service(python=guests.python).client
    first = client.workspace()
    first.execute("import leftpad")
    guests.install("leftpad", "2.0")
    wait_for(lambda: "base" in column(client.query("holders", package="leftpad==2"), "name"), "2.0")
    [branch] = first.branch(1)
    point = client.workspaces()[0]["snapshot"]
    assert client.execute("leftpad.VERSION", snapshot=point).result == "'1.0'"
    patched = client.workspace()

    dry = client.apply_advisories(record(affected("leftpad", versions=["1.0"])), dry_run=True)
    assert {each["id"] for each in dry["workspaces"]} == {first.id, branch.id}
    assert dry["exposed_runs"] == 2
    assert [each["id"] for each in dry["ended"]] == [point]
    dry = client.apply_ontology(shipped_text() + BAN, dry_run=True)
    assert dry["snapshots"]["ended"] == [point] and "leftpad 1.0" in dry["reasons"][point]
    assert f"snapshot {point}" in dry["bans"][0]["matches"]
    report = client.apply_ontology(shipped_text() + BAN)
    assert {each["id"] for each in report["workspaces"]["ended"]} == {first.id, branch.id}
    assert "leftpad 1.0 is banned" in branch.info()["stopped"]
    woken = branch.execute("had = 'leftpad' in dir(); import leftpad; had, leftpad.VERSION")
    assert (woken.result, woken.state_lost) == ("(False, '2.0')", True)
    assert "leftpad 1.0 is banned" in refusal(client.execute, "", snapshot=point).detail
    assert patched.execute("import leftpad; leftpad.VERSION").result == "'2.0'"
