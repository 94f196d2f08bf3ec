"""The container rung on the real engine: how it is locked down, its images, and its faults."""

import os
import socket
import subprocess
import sys

import pytest
from support.answers import asking_if_preloaded
from support.containers import Proxy, containers_of, engine, remove, state_of, with_engine
from support.images import debian_image
from support.jails import CONTAINER, IS_ROOT
from support.manual import example, shell
from support.online import rung_with_way_out
from support.services import in_background, wait_for
from warmgraph.client import Refused
from warmgraph.sandboxes.container import ContainerSandbox, seccomp_profile
from warmgraph.sandboxes.container.engine import socket_path
from warmgraph.sandboxes.host import capacity
from warmgraph.sandboxes.protocol import Blueprint, Job, Limits, RungSettings, Unavailable
from warmgraph.sandboxes.registry import WarmParentRegistry

pytestmark = pytest.mark.slow

BOXED = {"rung": "container_fork"}
UNDER_LANDLOCK = CONTAINER._replace(jail="landlock")
WAITING = "import os, time\nopen('private', 'w').close()\nprint((os.getpid(), os.getcwd()))\n"
WAITING += "time.sleep(40)"


def running_container(service):
    service.client.warm("container_fork")
    wait_for(lambda: len(containers_of(service)) == 1, "the probe's container to go")
    return containers_of(service)[0]


def unavailable(service):
    """What a request for the rung is told, while the others go on."""
    with pytest.raises(Refused) as refusal:
        service.execute("", **BOXED)
    assert service.execute("print(1)").stdout == "1\n"
    state = service.client.status()["rungs"]["container_fork"]
    assert not state["available"]
    assert state["detail"].rstrip(".") in refusal.value.detail
    return state


def test_the_container_is_locked_down(new_service, tmp_path):
    limits = {"container_memory_mb": 900, "container_cpus": 0.75, "container_processes": 300}
    service = new_service(env=with_engine(), **limits)
    container = running_container(service)
    found = engine().inspect_container(container)
    host = found["HostConfig"]
    assert (host["NetworkMode"], host["ReadonlyRootfs"], host["Privileged"]) == (
        "none",
        True,
        False,
    )
    assert (host["CapDrop"], host["CapAdd"]) == (["ALL"], None)
    assert {"no-new-privileges", f"seccomp={seccomp_profile.text()}"} <= {*host["SecurityOpt"]}
    assert (host["Memory"], host["NanoCpus"], host["PidsLimit"]) == (900 << 20, 750_000_000, 300)
    assert not any(mount["RW"] for mount in found["Mounts"])
    assert service.token not in str(found)
    assert service.execute("import os; os.getuid()", **BOXED).result not in ("0", None)
    service.stop()
    # Once it has exited, another service's sweep may be the first to start removing it.
    wait_for(lambda: state_of(container) != "removing", "a removal under way")
    assert state_of(container) is None


def test_a_run_is_a_fork_in_the_container_of_its_ancestors(jails):
    jailed = jails[CONTAINER]
    code = asking_if_preloaded("numpy") + "import os; print(os.stat('/proc/self/ns/user').st_ino)"
    derived = jailed.output(code, imports=["numpy"]).split()
    base = jailed.output(code, snapshot="base").split()
    assert (base[0], derived[0]) == ("False", "True")
    assert base[1] == derived[1] != str(os.stat("/proc/self/ns/user").st_ino)


def test_the_manuals_example_runs(jails, tmp_path):
    uid = shell(example("container-run"), tmp_path, jails[CONTAINER].service)
    assert int(uid) == 1000


def test_a_run_has_a_tmp_of_its_own(jails):
    code = "import os; print(os.listdir('/tmp').count('mine')); open('/tmp/mine', 'w').close()"
    assert [jails[CONTAINER].output(code) for _ in range(4)] == ["0\n"] * 4


def test_no_cpu_limit_is_sent_unless_there_is_one(jails):
    jails[CONTAINER].output("")  # whose container an earlier module may have reaped
    found = engine().inspect_container(containers_of(jails[CONTAINER].service)[0])
    assert bool(found["HostConfig"]["NanoCpus"]) == (capacity.cpus() < os.cpu_count())


def test_under_landlock_alone_runs_in_one_container_cannot_reach_each_other(jails):
    jailed = jails[UNDER_LANDLOCK]
    with jailed.service.client.stream(WAITING) as other:
        said = ""
        while not said.endswith("\n"):
            said += next(other).text
        pid, work = eval(said)
        code = """
import os
assert os.path.exists(f"/proc/{pid}") and os.path.exists(f"{work}/private")
for attempt in (
    lambda: open(f"{work}/private"), lambda: os.listdir(work), lambda: open(f"{work}/new", "w"),
    lambda: os.chmod(f"{work}/private", 0), lambda: os.kill(pid, 0),
    lambda: open(f"/proc/{pid}/environ"), lambda: open(f"/proc/{pid}/mem"),
):
    try:
        attempt()
    except PermissionError:
        print("denied")
"""
        assert jailed.output(code, inputs={"pid": pid, "work": work}) == "denied\n" * 7


def test_a_way_out_leads_from_a_container_that_has_no_network(new_service, internet):
    service = new_service(env=with_engine() | internet.env)
    assert rung_with_way_out(service, internet, "ContainerIsolation") == "container_fork"


def test_a_workspace_branches(jails):
    with jails[CONTAINER].service.client.workspace() as workspace:
        workspace.execute("x = [1]")
        first, second = workspace.branch(2)
        first.execute("x.append(2)")
        result = second.execute("x")
        assert (result.rung, result.result) == ("container_fork", "[1]")


async def test_a_workspace_on_a_branch_point_knows_when_its_container_began(tmp_path, monkeypatch):
    """The service pauses a workspace by that time, before the container is removed."""
    monkeypatch.setenv("DOCKER_HOST", with_engine()["DOCKER_HOST"])
    registry = WarmParentRegistry(2, 1 << 30)
    rung = ContainerSandbox(RungSettings(sys.executable, tmp_path), registry)
    base = Blueprint("base")
    point = Blueprint("point", base, captured=True)
    try:
        assert (await rung.probe()).available
        origin = await rung.open_workspace(Job.for_workspace(base, Limits()), 60)
        with await rung.freeze(origin, point, 60):
            branch = await rung.open_workspace(Job.for_workspace(point, Limits()), 60)
            branch.close("the test is over")
        origin.close("the test is over")
        assert origin.container_started_at is not None
        assert branch.container_started_at == origin.container_started_at
    finally:
        await registry.drain()
        await rung.close()


def test_under_landlock_alone_a_workspace_branches_by_copy(jails):
    with jails[UNDER_LANDLOCK].service.client.workspace() as workspace:
        workspace.execute("x = 7")
        with workspace.branch(1) as branches:
            result = branches[0].execute("x")
        assert (branches.method, result.rung, result.result) == ("copy", "container_fork", "7")


def test_a_container_killed_under_a_run_is_a_fault_and_is_replaced(new_service):
    service, said = new_service(env=with_engine()), []
    container = running_container(service)
    reply = in_background(service.execute, WAITING, on_stdout=said.append, **BOXED)
    wait_for(lambda: said, "the run to start")
    engine().kill(container)
    result = reply.result(30)
    assert (result.status, result.error["type"]) == ("fault", "SandboxFault")
    assert result.stdout == "".join(said)
    assert service.execute("print(1)", **BOXED).stdout == "1\n"
    wait_for(lambda: state_of(container) is None, "the dead container to be removed")


def test_the_operators_image_is_used_with_what_it_has(new_service):
    service = new_service("--container-image", debian_image(), env=with_engine())
    code = "import os, pwd, sys, sqlite3; print(sys.executable, pwd.getpwuid(os.getuid()).pw_dir)"
    printed = service.execute(code, imports=["sqlite3"], **BOXED).stdout
    assert printed == "/usr/bin/python3 /sandbox/home\n"
    digest = engine().inspect_image(debian_image())["Id"]
    assert {each["ImageID"] for each in containers_of(service)} == {digest}
    # The host has numpy and the image does not, which must not count against the host's.
    for fields in ({}, {"snapshot": "numpy"}):
        lacked = service.execute("import numpy", **fields, **BOXED)
        assert lacked.error["type"] == "ModuleNotFoundError"
    assert service.execute(asking_if_preloaded("numpy"), imports=["numpy"]).stdout == "True\n"


def test_no_engine_is_named_with_the_fix(service):
    state = unavailable(service)
    assert "there is no container engine at" in state["detail"]
    assert "systemctl start docker" in state["fix"]


def test_no_permission_on_the_socket_is_named_with_the_fix(tmp_path, monkeypatch):
    with socket.socket(socket.AF_UNIX) as listener:
        monkeypatch.chdir(tmp_path)
        listener.bind("engine")
        os.chmod("engine", 0)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/engine")
        if (pid := os.fork()) == 0:
            try:
                if IS_ROOT:
                    os.setuid(65534)
                socket_path()
            except Unavailable as hindrance:
                os._exit("no permission" in str(hindrance) and "usermod" in hindrance.fix)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1


def test_an_engine_on_another_machine_is_refused(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1:1")
    with pytest.raises(Unavailable, match="has to be on this machine"):
        socket_path()


def test_a_missing_image_is_named_and_not_pulled(new_service):
    state = unavailable(new_service("--container-image", "no-such:1", env=with_engine()))
    assert (state["detail"], state["fix"]) == (
        "the container engine has no image no-such:1",
        "Run `docker pull no-such:1`, or correct --container-image.",
    )


@pytest.mark.parametrize("lacked", ["python3", "timeout"])
def test_an_image_without_python_is_named(new_service, tmp_path, lacked):
    programs = ["/usr/bin/timeout"] if lacked == "python3" else ["/usr/bin/true"]
    libraries = subprocess.check_output(["ldd", *programs], text=True).split()
    files = [*programs, *(word for word in libraries if word.startswith("/"))]
    archive = subprocess.run(["tar", "-ch", *files], capture_output=True, check=True).stdout
    name = f"wg-test-{os.urandom(4).hex()}"
    engine().import_image_from_data(archive, name)
    service = new_service("--container-image", name, env=with_engine())
    try:
        state = unavailable(service)
    finally:
        for container in containers_of(service):
            remove(container)
        engine().remove_image(name, force=True)
    assert "Python did not run in the image" in state["detail"]
    assert lacked in state["detail"]


def test_an_engine_that_refuses_the_profile_leaves_landlock_and_a_warning(new_service):
    with Proxy("garble") as proxy:
        service = new_service(env=proxy.env)
        state = service.client.warm("container_fork")["rungs"]["container_fork"]
        assert "Confined" in state["capabilities"] and "Branching" not in state["capabilities"]
        assert "container_namespaces" in service.cli("doctor", "--json").stdout.decode()
        service.stop()


def test_an_engine_that_hangs_holds_up_no_other_rung(new_service):
    with Proxy("hang") as proxy:
        service = new_service(env=proxy.env)
        waiting = in_background(unavailable, service)
        assert [service.execute("print(1)").stdout for _ in range(5)] == ["1\n"] * 5
        assert not waiting.done()
        assert "gave no answer" in waiting.result(60)["detail"]


def test_an_engine_that_goes_away_is_reported_and_taken_back(new_service):
    with Proxy() as proxy:
        service = new_service(env=proxy.env)
        container = running_container(service)
        proxy.mode = "gone"
        assert service.execute("print(1)", **BOXED).stdout == "1\n"  # a fork needs no engine
        assert "cannot be reached" in service.client.reap()["reaped"]["failures"]["container_fork"]
        wait_for(lambda: not service.client.status()["rungs"]["container_fork"]["available"], "it")
        assert "cannot be reached" in unavailable(service)["detail"]
        proxy.mode = "pass"
        service.client.warm("container_fork")
        assert service.execute("print(2)", **BOXED).stdout == "2\n"
        # A sweep takes it only once it has exited, and does not wait for another's removal of it.
        wait_for(lambda: service.client.reap() and state_of(container) is None, "its removal")
        service.stop()
