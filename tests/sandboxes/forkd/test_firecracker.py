"""The firecracker rung as forkd's client: what it asks, and what it does when that goes wrong.

All on the stand-in, since a real controller cannot be given faults. The contract suite uses a real
one when FORKD_URL is set.
"""

import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from support.answers import column, refusal
from support.differential import cases, request_fields
from support.forkd import StandIn
from support.services import RunningService, wait_for
from support.wheels import build_wheel, only_from
from warmgraph.client import Result
from warmgraph.sandboxes.forkd import FirecrackerSandbox, fleet
from warmgraph.sandboxes.forkd.controller import Controller
from warmgraph.sandboxes.protocol import RungSettings, Unavailable
from warmgraph.sandboxes.registry import WarmParentRegistry

pytestmark = pytest.mark.slow

THERE = {"rung": "firecracker"}


@pytest.fixture
def forkd():
    with StandIn() as stand_in:
        yield stand_in
        assert stand_in.violations() == []


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A service and its controller, which gives up on an evaluation sooner than forkd would."""
    build_wheel(wheels := tmp_path_factory.mktemp("forkd") / "wheels", "leaf", "1.0")
    with ExitStack() as stack:
        forkd = stack.enter_context(StandIn(eval_limit_s=12))
        env = forkd.env | only_from(wheels)
        yield stack.enter_context(RunningService(env=env, vm_ahead=0)), forkd
        assert forkd.violations() == []


@pytest.fixture
async def own_fleet(forkd, tmp_path, monkeypatch):
    for name, value in forkd.env.items():
        monkeypatch.setenv(name, value)
    yield (made := fleet.Fleet(Controller(), [tmp_path], 3600))
    await made.close()


def sent(forkd, ending):
    return [each.body for each in forkd.requests() if each.path.endswith(ending) and each.body]


def assert_nothing_is_left(service, forkd):
    service.stop()
    assert (forkd.sandboxes(), forkd.snapshots()) == ([], [forkd.tag])
    assert not list(service.state_dir.glob("forkd/*"))


@pytest.mark.parametrize("case", cases("known_answers"), ids=lambda case: case["name"])
def test_a_known_answer_holds(shared, case):
    result = shared[0].execute(case["code"], **request_fields(case), **THERE)
    last_line = "".join(result.stderr.splitlines()[-1:])
    wanted = (case["stdout"], case["stderr_last_line"], case["exit_code"])
    assert (result.stdout, last_line, result.exit_code) == wanted


def test_a_run_may_outlast_the_controllers_limit_on_an_evaluation(shared):
    assert shared[0].execute("import time; time.sleep(13); 1", **THERE).result == "1"


def test_each_machine_is_deleted_after_its_run(shared):
    service, forkd = shared
    forkd.fault("slow", on="spawn", seconds=0.3)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: service.execute(str(n), **THERE).result, range(6)))
    forkd.heal()
    assert results == list("012345")
    wait_for(lambda: not forkd.sandboxes(), "the machines to be deleted")


def test_a_derived_snapshot_is_a_flat_branch_whose_tag_is_in_the_graph(shared):
    service, forkd = shared
    result = service.execute("import leaf; leaf.VERSION", packages=["leaf"], **THERE)
    assert result.result == "'1.0'"
    query = f'SELECT ?tag {{ ?p :template ?tag ; :ofSnapshot/:id "{result.snapshot}" }}'
    (tag,) = column(service.client.sparql(query), "tag")
    assert tag in forkd.snapshots() and {"tag": tag, "mode": "full"} in sent(forkd, "/branch")


def test_the_probe_says_how_much_room_a_guest_has(shared):
    detail = shared[0].client.warm("firecracker")["rungs"]["firecracker"]["detail"]
    assert f"{psutil.virtual_memory().total >> 20} MiB of memory" in detail  # the stand-in's
    assert "MiB for packages" in detail


def test_the_stand_in_does_not_pass_for_a_virtual_machine(shared):
    refused = refusal(shared[0].execute, "", policy="strict")
    assert "firecracker: Point FORKD_URL at a real controller" in refused.fix


def test_if_the_controller_cannot_save_a_machine_the_branch_is_a_copy(shared):
    service, forkd = shared
    with service.client.workspace(**THERE) as workspace:
        workspace.execute("x = 7")
        forkd.fault("full", on="branch")
        with workspace.branch(1) as branches:
            forkd.heal()
            assert branches.method == "copy" and "is full" in branches.reason
            assert branches[0].execute("x").result == "7"
        assert workspace.execute("x").result == "7"
        installed = workspace.run("pip install leaf", timeout_s=30)  # which has to be heard
        assert installed.stdout == "Successfully installed leaf-1.0\n", installed
    wait_for(lambda: not forkd.sandboxes(), "the machines to be deleted")


def test_a_machine_that_dies_under_a_run_is_a_fault(shared):
    """The last on `shared`: it sets off a probe, which a later test's fault would fail."""
    service, forkd = shared
    with service.client.stream("import time; print(1); time.sleep(50)", **THERE) as events:
        next(events)
        for id in forkd.sandboxes():
            forkd.kill_vm(id)
        (result,) = (event for event in events if isinstance(event, Result))
    assert (result.status, result.stdout[:1]) == ("fault", "1")
    assert service.execute("2", **THERE).result == "2"
    wait_for(lambda: not forkd.sandboxes(), "the machines to be deleted")


def test_without_a_jail_in_the_guest_the_rung_is_not_confined(forkd, new_service):
    service = new_service(env=forkd.env, jail="none")
    state = service.client.warm("firecracker")["rungs"]["firecracker"]
    assert "Confined" not in state["capabilities"]
    assert "seccomp" in refusal(service.execute, "", **THERE).fix


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("FORKD_TOKEN", "wrong", "does not take our token"),
        ("FORKD_SNAPSHOT_TAG", "absent", "has no snapshot absent"),
        ("FORKD_SNAPSHOT_TAG", "../x", "is not a tag"),
        ("FORKD_URL", "somewhere", "is not an http or https address"),
    ],
)
async def test_a_wrong_variable_is_named(forkd, tmp_path, monkeypatch, variable, value, cause):
    for name, each in (forkd.env | {variable: value}).items():
        monkeypatch.setenv(name, each)
    rung = FirecrackerSandbox(RungSettings(sys.executable, tmp_path), WarmParentRegistry(1, 1))
    probe = await rung.probe()
    await rung.close()
    assert not probe.available and cause in probe.detail and variable in probe.detail + probe.fix
    assert not sent(forkd, "/sandboxes")


def test_each_fault_of_the_controller_gives_its_reason_and_leaks_nothing(forkd, new_service):
    service = new_service(env=forkd.env, vm_ahead=1)
    forkd.fault("late_ping")
    causes = {"dead": "cannot be reached", "wrong_token": "our token", "full": "answered 500"}
    for kind, cause in causes.items():
        service.client.warm("firecracker")
        service.client.reap()
        forkd.fault(kind)
        refused = refusal(service.execute, "", **THERE)
        assert refused.status == 503 and cause in refused.detail
        assert service.execute("1").result == "1"
        forkd.heal()
    service.client.warm("firecracker")
    assert service.execute("1", **THERE).result == "1"
    assert_nothing_is_left(service, forkd)


async def test_a_spawn_that_is_answered_too_late_is_deleted(forkd, own_fleet, monkeypatch):
    monkeypatch.setattr(fleet, "TIMEOUT_S", 0.2)
    forkd.fault("hang", on="spawn")
    with pytest.raises(Unavailable, match=r"spawned nothing in 0\.2 s"):
        await own_fleet.spawn(forkd.tag)
    await asyncio.to_thread(wait_for, forkd.requests, "the spawn to arrive")
    forkd.heal()
    await own_fleet.close()
    assert [each.method for each in forkd.requests()][:2] == ["POST", "DELETE"]
    assert forkd.sandboxes() == []


async def test_a_later_spawn_leaves_machines_that_were_asked_for_together_able_to_branch(
    forkd, own_fleet
):
    first, *others = await asyncio.gather(*(own_fleet.spawn(forkd.tag) for _ in range(3)))
    await own_fleet.controller.delete("sandboxes", first)
    await own_fleet.spawn(forkd.tag)
    tags = [await own_fleet.branch(id) for id in others]
    assert set(tags) < set(forkd.snapshots())


async def test_spawns_that_do_not_all_fit_are_served_as_far_as_they_do(tmp_path, monkeypatch):
    with StandIn(namespaces=3) as forkd:
        for name, value in forkd.env.items():
            monkeypatch.setenv(name, value)
        own = fleet.Fleet(Controller(), [tmp_path], 3600)
        spawns = (own.spawn(forkd.tag) for _ in range(5))
        outcomes = await asyncio.gather(*spawns, return_exceptions=True)
        await own.close()
    assert [isinstance(each, str) for each in outcomes] == [True] * 3 + [False] * 2


def test_with_no_free_namespace_waiting_children_give_way_and_workspaces_go_on(new_service):
    with StandIn(namespaces=3) as forkd:
        service = new_service(env=forkd.env)
        assert service.execute("1", **THERE).ok
        wait_for(lambda: len(forkd.sandboxes()) == 2, "two to be spawned ahead")
        workspaces = [
            service.client.workspace(imports=[m], **THERE) for m in ("csv", "zlib", "csv")
        ]
        for _ in range(3):
            refused = refusal(service.execute, "", **THERE)
            assert refused.code == "rung_full" and "netns-setup.sh" in refused.fix
        forkd.fault("dead", on="version")
        forkd.fault("dead", on="list")
        service.client.reap(idle_s=1000)  # whose sweep fails, and then so does the probe
        wait_for(lambda: not service.client.status()["rungs"]["firecracker"]["available"], "that")
        assert [each.execute("1").result for each in workspaces] == ["1"] * 3
        forkd.heal()
        assert_nothing_is_left(service, forkd)


def test_the_sweep_finds_what_a_killed_service_made_and_nothing_else(forkd, new_service):
    service = new_service(env=forkd.env)
    headers = {"Authorization": f"Bearer {forkd.token}"}
    order = {"snapshot_tag": forkd.tag, "per_child_netns": True}
    with httpx.Client(headers=headers, timeout=60, trust_env=False) as http:
        (foreign,) = http.post(f"{forkd.url}/v1/sandboxes", json=order).json()
    service.client.workspace(**THERE)
    wait_for(lambda: len(forkd.sandboxes()) == 4, "two to be spawned ahead")
    service.stop(signal.SIGKILL)
    assert len(forkd.sandboxes()) == 4 and len(forkd.snapshots()) == 2
    service.start()
    left = ([foreign["id"]], [forkd.tag])
    wait_for(lambda: (forkd.sandboxes(), forkd.snapshots()) == left, "the sweep")
