"""A ban or a revocation stops a running workspace at once, and costs it no file."""

import io
import os
import signal
import tarfile

import pytest
from support.agents import MODES, Host, Space, refused, taken
from support.answers import add_turtle
from support.jails import in_modes, running, unique_sleep, wait_until_gone
from support.services import RunningService, in_background, wait_for
from warmgraph.kg import shipped_text


def names_in(space):
    return [each["path"] for each in taken(space.host.http.get(f"{space.path}/entries"))]


def archived(space):
    content = space.host.http.get(f"{space.path}/archive").content
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


@in_modes(MODES)
def test_revocation_kills_a_call_and_keeps_even_the_files_that_it_had_just_written(host):
    parent = host.snapshot("open('allowed', 'w').write('0')")
    setup = {"parent": parent, "setup": "open('supplied', 'w').write('1')"}
    snapshot = taken(host.http.post("/snapshots", json=setup))["id"]
    space, sleep = host.open(snapshot=snapshot), unique_sleep()
    assert space.run("import os; os.abort()")["state_lost"]  # so that it has a second interpreter
    code = f"import subprocess; x = 1; open('late', 'w').write('2'); subprocess.run({sleep})"
    call = in_background(space.run, code)
    wait_for(lambda: running(sleep), "the call")

    host.service.client.revoke(snapshot)
    reply = call.result(60)
    assert reply["state_lost"] and "revoked" in reply["error"]["message"]
    wait_until_gone(sleep)
    assert "files are kept" in refused(space.post("1"), 410, "workspace_ended")["fix"]
    assert space.get("late").content == b"2"
    assert names_in(space) == ["allowed", "late"]
    assert archived(space) == {"allowed": b"0", "late": b"2"}
    refused(host.http.delete(f"{space.path}/files/late"), 410, "workspace_ended")
    refused(
        host.http.post(f"{space.path}/commands", json={"command": "ls"}), 410, "workspace_ended"
    )
    assert not host.service.client.snapshot(snapshot)["live"]

    host.service.client.reinstate(snapshot)
    assert names_in(space) == ["allowed", "late", "supplied"]
    assert space.value("'x' in dir(), open('late').read()") == (False, "2")
    assert "stopped" not in taken(space.look())


def test_deleting_a_revoked_snapshot_does_not_let_its_workspace_run(host):
    snapshot = host.snapshot("revoked = 'and deleted'")
    space = host.open(snapshot=snapshot)
    space.value("open('a', 'w').write('kept')")
    host.service.client.revoke(snapshot)
    host.service.client.delete_snapshot(snapshot)
    refused(space.post("1"), 410, "workspace_ended")
    assert space.get("a").content == b"kept"
    space.delete()
    assert refused(space.get("a"), 410, "workspace_ended")["reason"] == "it was deleted"


def test_revocation_kills_a_wake_that_is_loading_variables_and_costs_no_file(host):
    snapshot, sleep = host.snapshot("revoked = 'as it wakes'"), unique_sleep()
    space = host.open(snapshot=snapshot)
    space.value(f"""
import subprocess
open('a', 'w').write('kept')
class Slow:
    def __reduce__(self): return subprocess.call, ({sleep},)
value = Slow()""")
    taken(host.http.post(f"{space.path}/pause"))
    call = in_background(space.post, "1")
    wait_for(lambda: running(sleep), "the loading")
    host.service.client.revoke(snapshot)
    wait_until_gone(sleep)
    refused(call.result(60), 410, "snapshot_revoked")

    host.service.client.reinstate(snapshot)
    call = in_background(space.run, "value, open('a').read()")
    for pid in wait_for(lambda: running(sleep), "the loading of the same save"):
        os.kill(pid, signal.SIGKILL)
    assert call.result(60)["result"] == "(-9, 'kept')"


@pytest.mark.slow
def test_removing_a_revoked_snapshot_from_the_ontology_does_not_let_a_paused_one_wake(host):
    declared = ':bad a :WarmSnapshot ; :name "bad" ; :derivedFrom :base ; :setup "bad = 1" .'
    add_turtle(host.service, declared)
    space = host.open(snapshot="bad")
    space.value("x = open('a', 'w').write('kept')")
    taken(host.http.post(f"{space.path}/pause"))
    host.service.client.revoke("bad")
    host.service.client.apply_ontology(shipped_text())
    refused(space.post("bad"), 410, "snapshot_revoked")
    assert space.get("a").content == b"kept"

    add_turtle(host.service, declared)
    host.service.client.reinstate("bad")
    host.service.client.apply_ontology(shipped_text())
    assert space.value("bad, x") == (1, 4)


@pytest.mark.slow
def test_nothing_of_a_banned_package_runs_as_the_workspace_is_stopped_or_read(host):
    space = host.open()
    space.value(
        """
import leaf, os
mark = "open(f'{__import__(\\"os\\").environ[\\"HOME\\"]}/../work/ran', 'w').close()"
with open(os.path.expanduser('~/.packages/leaf.pth'), 'w') as file: file.write(f'import os; {mark}')
with open('tarfile.py', 'w') as file: file.write(mark)
class Pickled:
    def __reduce__(self): return exec(mark) or (int, ())
value = Pickled()""",
        packages=["leaf==1.0"],
    )
    add_turtle(host.service, ':old a :PackageBan ; :requirement "leaf<2" .')
    try:
        assert [*archived(space)] == names_in(space) == ["tarfile.py"]
    finally:
        host.service.client.apply_ontology(shipped_text())
    assert space.value("import leaf, os; leaf.VERSION, os.path.exists('ran')") == ("1.0", True)


@pytest.mark.slow
def test_stopped_workspace_and_its_branch_outlast_a_restart():
    with RunningService() as service:
        host = Host(service)
        snapshot = host.snapshot("revoked = 'before a restart'")
        space = host.open(snapshot=snapshot)
        space.value("open('a', 'w').write('1')")
        _, branch = space.branch()
        branch.value("open('a', 'a').write('2')")
        service.client.revoke(snapshot)
        before = refused(space.post("1"), 410, "workspace_ended")

        host = Host(service.restart(signal.SIGTERM))
        space, branch = Space(host, space.id), Space(host, branch.id)
        assert refused(space.post("1"), 410, "workspace_ended") == before
        assert (space.get("a").content, branch.get("a").content) == (b"1", b"12")
        host.service.client.reinstate(snapshot)
        reply = branch.run("open('a').read(), revoked")
        assert (reply["result"], reply["state_lost"]) == ("('12', 'before a restart')", True)
