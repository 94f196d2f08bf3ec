"""Each reaper alone, on real containers and processes, under a short maximum age."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from support.containers import containers_of, engine, remove, state_of, with_engine
from support.reapers import ALL, under
from support.rungs import require
from support.services import in_background, is_alive, wait_for
from warmgraph.client import Refused
from warmgraph.sandboxes.host import orphans
from warmgraph.sandboxes.registry import MAX_AGE_S, WarmParentRegistry

pytestmark = pytest.mark.slow

CAP_S = 11
BOXED = {"rung": "container_fork"}
SPIN = "import time\nprint('spinning')\nend = time.time() + 45\nwhile time.time() < end: pass"


@pytest.fixture
def label():
    name = f"test{os.urandom(6).hex()}"
    yield name
    for container in engine().containers(all=True, filters={"label": f"{name}.owner"}):
        remove(container)


@pytest.fixture
def serving(new_service, label):
    def start(*reapers, cap_s=CAP_S, **options):
        return new_service(**under(cap_s, label, reapers, env=with_engine(), **options))

    return start


def spinning(service, label, code=SPIN):
    """The container in which a child has begun to spin, and that run's future reply."""
    service.client.warm("container_fork")
    said = []
    reply = in_background(service.execute, code, timeout_s=50, on_stdout=said.append, **BOXED)
    wait_for(lambda: said or reply.done(), "the run to start")
    newest = max(
        containers_of(service, label), key=lambda each: int(each["Names"][0].split("-")[2])
    )
    assert state_of(newest) == "running"
    return newest, reply


def age_s(container):
    return time.time() - container["Created"]


def test_a_container_ends_itself_while_its_service_is_stopped(serving, label):
    service = serving("self")
    container, reply = spinning(service, label)
    first = engine().inspect_container(container)
    assert [first["Path"], *first["Args"][:2]] == ["timeout", "--signal=KILL", str(CAP_S)]
    assert container["Labels"][f"{label}.rung"] == "container_fork"
    assert container["Labels"][f"{label}.max-age-s"] == str(CAP_S)
    service.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: state_of(container) == "exited", "the container to end")
    finally:
        service.process.send_signal(signal.SIGCONT)
    assert age_s(container) >= CAP_S
    assert (reply.result(30).status, reply.result().stdout) == ("fault", "spinning\n")


def test_a_container_ends_with_its_service_and_a_restart_removes_it(serving, label):
    service = serving("self", cap_s=50)
    container, _ = spinning(service, label)
    service.stop(signal.SIGKILL)
    wait_for(lambda: state_of(container) == "exited", "the container to end", within_s=20)
    serving("sweep")
    wait_for(lambda: state_of(container) is None, "the sweep")


def test_the_registry_removes_a_busy_container_at_the_cap(serving, label):
    container, reply = spinning(serving("registry"), label)
    wait_for(lambda: state_of(container) is None, "the registry")
    assert age_s(container) >= CAP_S - 1
    assert reply.result(30).status == "fault"


def test_the_sweep_removes_what_a_killed_service_left_and_nothing_else(serving, label):
    other = serving(*ALL[:2], cap_s=150)
    other.client.warm("container_fork")
    service = serving("sweep")
    container, _ = spinning(service, label)
    (young,) = containers_of(other, label)
    mounts = engine().inspect_container(young)["HostConfig"]["Mounts"]
    config = {"Mounts": [each for each in mounts if not each["Target"].endswith(".sock")]}
    with ExitStack() as stack:
        strangers = []
        for command in (["sleep", "50"], ["true"]):
            strangers.append(engine().create_container(young["Image"], command, host_config=config))
            stack.callback(remove, strangers[-1])
            engine().start(strangers[-1])
        service.restart(signal.SIGKILL)
        wait_for(lambda: state_of(container) is None, "the sweep")
        assert age_s(container) >= CAP_S
        assert service.client.reap()["reaped"]["failures"] == {}
        assert [state_of(each) for each in (young, *strangers)] == ["running", "running", "exited"]
    assert other.execute("", timeout_s=1, **BOXED).warm


def test_the_sweep_ends_the_stopped_processes_of_a_killed_service_alone(serving):
    other, service = serving(*ALL[:2], cap_s=150), serving("sweep", cap_s=50)
    living, tree = other.descendants(), service.descendants()
    with ExitStack() as stack:
        bystander = stack.enter_context(subprocess.Popen(["sleep", "50"]))
        stack.callback(bystander.kill)
        for process in tree:
            stack.callback(lambda process=process: is_alive(process) and process.kill())
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        (directory,) = service.tmp_dir.glob("warmgraph-*")
        service.stop(signal.SIGKILL)
        assert any(map(is_alive, tree))
        service.start()
        wait_for(lambda: not any(map(is_alive, tree)), "the sweep")
        assert bystander.poll() is None
    assert not directory.exists()
    assert is_alive(living[0]) and other.execute("", timeout_s=1).warm


def test_the_sweep_kills_a_process_past_its_age_and_one_whose_service_is_gone(monkeypatch, label):
    monkeypatch.setattr(orphans, "OWNER", label)
    namespace, pid, started, _ = orphans.label()[label].split()
    labels = {
        "young": (orphans.label(50)[label], False),
        "old": (orphans.label(0.001)[label], True),
        "of a service whose number is another's now": (f"{namespace} {pid} 1 0", True),
        "of a service in a container": (f"1 {pid} 1 0", False),
        "garbled": (started, False),
    }
    with ExitStack() as stack:
        made = {}
        for name, (value, _) in labels.items():
            made[name] = stack.enter_context(subprocess.Popen(["sleep", "50"], env={label: value}))
            stack.callback(made[name].kill)
        time.sleep(1.1)  # a process's start is known to the second
        assert len(orphans.sweep()) == 2
        for name, (_, is_stale) in labels.items():
            assert (made[name].wait(10) == -9) if is_stale else (made[name].poll() is None), name


@pytest.mark.parametrize("rung", ["forkserver", "wasm"])
def test_a_process_parent_ends_itself_while_its_service_is_stopped(serving, rung):
    service = serving("self", cap_s=CAP_S)
    require(service, rung)
    parents = service.client.snapshot("base")["parents"]
    parent = psutil.Process(next(each["pid"] for each in parents if each["rung"] == rung))
    tree = [parent, *parent.children(recursive=True)]
    service.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: not any(map(is_alive, tree)), "the parent to end")
    finally:
        service.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("raising", "working"), [("sweep workspaces", "registry"), ("registry", "sweep")]
)
def test_one_reaper_raising_does_not_stop_the_others(serving, label, raising, working):
    service = serving(*ALL[1:], raising=raising.split())
    service.allows_tracebacks = True
    workspace = service.client.workspace(idle_timeout_s=0.1, retention_s=0.1)
    # Each reaper has a test above with a child that takes a whole core.
    container, _ = spinning(service, label, SPIN.replace("pass", "time.sleep(0.1)"))
    wait_for(lambda: state_of(container) is None, f"the {working}")
    assert service.log().count("a chore failed") > 2
    if "workspaces" not in raising:
        wait_for(lambda: not service.client.workspaces(), "the workspace's end")
        with pytest.raises(Refused, match="expired"):
            workspace.execute("")


def test_parents_in_use_roll_over_with_no_failed_or_cold_call(serving, label):
    cap_s, rungs = 30, ("forkserver", "container_fork")
    service = serving(*ALL, cap_s=cap_s)
    snapshot = service.client.create_snapshot(setup="import os; BORN = os.urandom(8)")["id"]

    def run(rung):
        return service.execute("BORN", snapshot=snapshot, rung=rung, timeout_s=2)

    first = {rung: run(rung).result for rung in reversed(rungs)}
    (container,) = (each for each in containers_of(service, label) if each["State"] == "running")
    workspace = service.client.workspace(**BOXED)
    workspace.execute("kept = 1")
    replies = []
    while age_s(container) < cap_s + 2:
        replies += map(run, rungs)
        time.sleep(0.2)
    assert {(reply.status, reply.warm) for reply in replies} == {("ok", True)}
    assert all(reply.result != first[reply.rung] for reply in replies[-2:])
    assert state_of(container) is None
    assert workspace.execute("kept").result == "1"


def test_nothing_raises_the_maximum_age():
    assert WarmParentRegistry(1, 1, max_age_s=10**6).max_age_s == MAX_AGE_S == 3600
