"""The qemu rung under emulation: its children, its templates on disk, and its faults."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from support.answers import column, refusal
from support.manual import example, shell
from support.online import rung_with_way_out
from support.rungs import require
from support.services import RunningService, is_alive, wait_for
from warmgraph.client import Result
from warmgraph.sandboxes.host.interpreter import inspect
from warmgraph.sandboxes.protocol import Blueprint, RungSettings
from warmgraph.sandboxes.qemu import QemuSandbox, tools
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.service.state import cache_directory

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

QEMU = os.environ.get("WARMGRAPH_QEMU") or "qemu-system-x86_64"
IN_A_VM = {"rung": "qemu"}
STORE = cache_directory() / "qemu"
SELF = """
import os, random, socket, time
FINAL_VAR("own", [socket.gethostname(), random.random(), os.urandom(8).hex()])
FINAL_VAR("clock", time.time())
FINAL_VAR("kernel", os.uname().release)
"""


@pytest.fixture(scope="module")
def service(internet):
    env = internet.env | {"OPENBLAS_CORETYPE": os.environ.get("OPENBLAS_CORETYPE", "Haswell")}
    # With no growth, since a template that is being made has a machine that is no child.
    with RunningService(qemu=QEMU, vm_ahead=0, grow=0, env=env) as running:
        require(running, "qemu")
        yield running


def machines(service):
    def is_machine(process):
        with suppress(psutil.NoSuchProcess):
            return "qemu" in process.name() and is_alive(process)

    return list(filter(is_machine, service.descendants()))


def template_of(service, snapshot):
    query = f'SELECT ?t {{ ?p :template ?t ; :ofSnapshot/(:name|:id) "{snapshot}" }}'
    (key,) = column(service.client.sparql(query), "t")
    return key


def qemu_without(option, folder):
    """A QEMU that fails when it is given this option."""
    refusing = f'case " $* " in *" {option} "*) echo "no {option} here"; exit 1;; esac'
    (program := folder / "qemu").write_text(f'#!/bin/sh\n{refusing}\nexec {QEMU} "$@"\n')
    program.chmod(0o755)
    return program


def test_children_differ_and_agree_with_the_hosts_clock(service):
    began = time.time()
    first, second = (service.execute(SELF, **IN_A_VM).vars for _ in range(2))
    assert all(ours != theirs for ours, theirs in zip(first["own"], second["own"], strict=True))
    # A child's clock lags by the time that it took to be told. A template's would by far more.
    assert began - 2 < first["clock"] < second["clock"] < time.time() + 1
    assert first["kernel"] != os.uname().release


def test_numpy_is_not_told_to_use_instructions_that_only_the_host_has(service):
    code = "import numpy; float(numpy.ones(2) @ numpy.ones(2))"
    assert service.execute(code, timeout_s=120, **IN_A_VM).result == "2.0"


def test_children_cannot_see_each_others_files_and_have_no_network_device(service):
    look = "import os; os.listdir() + os.listdir('/tmp')"
    with service.client.workspace(**IN_A_VM) as first:
        first.execute("for path in 'mine', '/tmp/mine': open(path, 'w').close()")
        assert first.execute(look).result.count("mine") == 2
        assert "mine" not in service.execute(look, **IN_A_VM).result
        wait_for(lambda: len(machines(service)) == 1, "the run's machine to end")
        options = " ".join(machines(service)[0].cmdline())
        assert "-nic none" in options and "share=off" in options


def test_a_way_out_crosses_the_serial_port(service, internet):
    assert rung_with_way_out(service, internet, "SeparateKernel") == "qemu"


def test_strict_is_refused_with_the_fixes_of_both_rungs(service):
    refused = refusal(service.execute, "", policy="strict")
    assert "No rung offers HardwareIsolation" in refused.detail
    assert "FORKD_URL" in refused.fix and "WARMGRAPH_KVM" in refused.fix
    assert service.execute("", requires=["SeparateKernel"]).rung == "qemu"


def test_the_manuals_example_runs(service, tmp_path):
    assert shell(example("qemu-run"), tmp_path, service)[0].isdigit()


def test_a_derived_template_is_the_pages_that_differ_and_an_edge(service):
    snapshot = service.execute("", imports=["csv"], **IN_A_VM).snapshot
    folder = STORE / template_of(service, snapshot)
    edges = []
    while edge := json.loads((folder / "manifest.json").read_text())["parent"]:
        edges.append(folder)
        folder = STORE / edge[0]
    assert [each.name for each in edges[1:]] == [template_of(service, "base")]
    assert (edges[0] / "pages").stat().st_size < (folder / "pages").stat().st_size / 4
    for each in (*edges, folder):
        assert service.token.encode() not in (each / "pages").read_bytes()


def test_a_template_with_setup_code_is_never_stored(service):
    snapshot = service.client.create_snapshot(setup="KEY = 'secret'")["id"]
    assert service.execute("KEY", snapshot=snapshot, **IN_A_VM).result == "'secret'"
    assert not (STORE / template_of(service, snapshot)).exists()


def test_freed_memory_goes_back_to_the_host_and_the_template_stays_whole(service):
    wait_for(lambda: not machines(service), "earlier machines to end")
    with service.client.workspace(**IN_A_VM) as workspace:
        (machine,) = machines(service)
        assert workspace.execute("held = b'x' * (256 << 20)").ok
        before = machine.memory_info().rss
        workspace.execute("del held")
        wait_for(lambda: machine.memory_info().rss < before - (128 << 20), "the balloon", 60)
    assert service.execute("import json; json.dumps([1])", **IN_A_VM).result == "'[1]'"


def test_a_machine_killed_under_a_run_is_a_fault_with_the_output_so_far(service):
    wait_for(lambda: not machines(service), "earlier machines to end")
    with service.client.stream("import time; print(1); time.sleep(50)", **IN_A_VM) as events:
        next(events)
        machines(service)[0].kill()
        (result,) = (event for event in events if isinstance(event, Result))
    assert (result.status, result.stdout[:1]) == ("fault", "1")
    assert "machine" in result.error["message"]
    assert service.execute("print(2)", **IN_A_VM).stdout == "2\n"


def stale(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").unlink()  # which is a link to the real one
    (folder / "manifest.json").write_text(json.dumps(manifest | {"parent": ["other", "0"]}))


def damaged(folder):
    pages = bytearray((folder / "pages").read_bytes())
    pages[len(pages) // 2] ^= 1
    (folder / "pages").unlink()
    (folder / "pages").write_bytes(pages)


@pytest.mark.parametrize("harm", [damaged, stale])
def test_a_bad_template_is_named_and_made_again_from_its_parent_with_no_boot(
    service, new_service, tmp_path, harm
):
    copy = tmp_path / "warmgraph" / "qemu"
    copy.parent.mkdir()
    skip = shutil.ignore_patterns(".draft-*")
    try:
        shutil.copytree(STORE, copy, ignore=skip, copy_function=os.link)
    except shutil.Error:  # on another file system
        shutil.copytree(STORE, copy, ignore=skip, dirs_exist_ok=True)
    harm(folder := copy / template_of(service, "base"))
    never_boots = qemu_without("-kernel", tmp_path)
    other = new_service(qemu=never_boots, vm_ahead=0, env={"XDG_CACHE_HOME": tmp_path})
    assert other.execute("print(1)", **IN_A_VM).stdout == "1\n"
    assert f"{folder} is {harm.__name__}" in other.log()
    assert (folder / "pages").stat().st_mtime > (STORE / folder.name / "pages").stat().st_mtime
    assert not list(copy.glob(".draft-*"))
    shutil.rmtree(copy)


async def test_each_part_of_the_machine_is_in_a_templates_key(service, tmp_path):
    plain = RungSettings(sys.executable, tmp_path, cache=cache_directory(), qemu=QEMU)
    found = tools.find(plain)
    (kernel := tmp_path / "kernel").write_bytes(found.kernel.read_bytes() + b"\0")
    (newer := tmp_path / "qemu").write_text("#!/bin/sh\necho QEMU emulator version 99\n")
    newer.chmod(0o755)

    async def key(found=found, **changes):
        rung = QemuSandbox(replace(plain, **changes), WarmParentRegistry(1, 1))
        await rung.equip(found, inspect(sys.executable))
        return rung.warm_spec(Blueprint("base")).key

    keys = [await key(), await key(qemu_cpus=2), await key(qemu_memory_mb=512), await key(kvm=True)]
    keys += [await key(replace(found, kernel=kernel)), await key(replace(found, qemu=str(newer)))]
    assert len(set(keys)) == len(keys) and await key() == keys[0]


def test_guests_are_booted_in_full_where_none_can_be_restored(service, new_service, tmp_path):
    other = new_service(qemu=qemu_without("-incoming", tmp_path), vm_ahead=0)
    assert other.execute("print(1)", **IN_A_VM).stdout == "1\n"
    (check,) = (each for each in other.client.doctor()["checks"] if each["name"] == "qemu_restore")
    assert check["status"] == "warn" and "no -incoming here" in check["detail"]
    assert "Branching" not in other.client.status()["rungs"]["qemu"]["capabilities"]


def test_no_qemu_outlives_a_killed_service(service, new_service):
    other = new_service(qemu=QEMU, vm_ahead=1)
    other.client.workspace(**IN_A_VM).execute("import os\nif not os.fork():\n  while True: pass")
    running = wait_for(lambda: len(found := machines(other)) == 2 and found, "one restored ahead")
    try:
        other.stop(signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, running)), "the machines to end", 10)
    finally:
        for machine in filter(is_alive, running):
            machine.kill()


def test_what_the_rung_lacks_is_named_with_the_command_that_installs_it(new_service):
    state = new_service().client.status()["rungs"]["qemu"]
    assert not state["available"] and "no-qemu is not installed" in state["detail"]
    assert "apt install qemu-system-x86" in state["fix"]
