"""A full disk is a clear error. Each disk is a small tmpfs, in a mount namespace of its own."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.answers import column
from support.needs import lacking
from support.services import WARMGRAPH, clean_environment, wait_for
from warmgraph.client import Refused

UNSHARE = ("unshare", "--mount", *(() if os.geteuid() == 0 else ("--map-root-user",)))


@pytest.fixture(autouse=True, scope="module")
def may_mount():
    trial = [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        lacking("this user may not make a mount namespace")


def with_small_disk(directory, full=False):
    """The command `warmgraph`, for which `directory` holds 4 MiB."""
    script = f"mkdir -p {directory} && mount -t tmpfs -o size=4m tmpfs {directory}"
    if full:
        script += f" && head -c 4194304 /dev/zero > {directory}/filler"
    return (*UNSHARE, "sh", "-c", f'{script} && exec "$@"', "sh", WARMGRAPH)


def seen_by(service, directory):
    return Path(f"/proc/{service.process.pid}/root{directory}")


def fill(service, directory):
    wait_for(lambda: shutil.disk_usage(seen_by(service, directory)).free > 3 << 20, "room")
    filler = seen_by(service, directory) / "filler"
    with pytest.raises(OSError) as full:
        filler.write_bytes(bytes(5 << 20))
    assert full.value.errno == errno.ENOSPC
    return filler


def assert_disk_full(call, *arguments, **fields):
    with pytest.raises(Refused) as caught:
        call(*arguments, **fields)
    refusal = caught.value
    assert (refusal.status, refusal.code, refusal.retry_after) == (503, "disk_full", 5), refusal
    assert "Free some space" in refusal.fix


@pytest.mark.slow
def test_run_is_refused_until_there_is_room_for_its_files(new_service):
    # Only this jail keeps a run's files on the host's disk.
    service = new_service(command=with_small_disk("tmp"), jail="landlock")
    assert_disk_full(service.execute, "print(1)", files={"large": bytes(5 << 20)})
    wait_for(lambda: shutil.disk_usage(seen_by(service, service.tmp_dir)).free, "its removal")
    result = service.execute("open('large', 'wb').write(bytes(5 << 20))")
    assert "No space left on device" in result.stderr

    filler = fill(service, service.tmp_dir)
    for _ in range(5):
        assert_disk_full(service.execute, "print(1)", files={"data": bytes(1 << 20)})
    filler.unlink()
    assert service.execute("print(1)").stdout == "1\n"


@pytest.mark.slow
def test_upload_that_the_hosts_disk_refuses_is_not_blamed_on_the_workspace(new_service):
    service = new_service(command=with_small_disk("tmp"), jail="landlock")
    with service.client.workspace() as workspace:
        filler = fill(service, service.tmp_dir)
        assert_disk_full(workspace.upload, "small", bytes(10_000))
        assert_disk_full(workspace.execute, "", files={"small": bytes(10_000)})
        filler.unlink()
        workspace.upload("small", bytes(10_000))


@pytest.mark.slow
def test_files_under_a_tmpdir_in_memory_count_as_a_runs_memory(new_service):
    service = new_service(command=with_small_disk("tmp"), jail="landlock", cgroups=0)
    code = "import time; held = b'x' * 6 * 2**20; time.sleep(0.3)"
    assert service.execute(code, memory_mb=9).ok
    writing = "for _ in range(56): open('own', 'ab', 0).write(b'x' * 2**16)\n"
    waiting = "; time.sleep(20)"  # for the next walk over its files, which a busy host delays
    assert service.execute(writing + code + waiting, memory_mb=9, timeout_s=30).status == "memory"


@pytest.mark.slow
def test_snapshot_that_cannot_be_stored_is_not_made(new_service):
    service = new_service(command=with_small_disk("state/snapshots"))
    filler = fill(service, service.state_dir / "snapshots")
    assert_disk_full(service.client.create_snapshot, "rates", setup="RATE = 1")
    assert "rates" not in [snapshot["name"] for snapshot in service.client.snapshots()]
    assert os.listdir(filler.parent) == ["filler"]
    assert service.execute("print(1)").stdout == "1\n"
    filler.unlink()
    assert service.client.create_snapshot("rates", setup="RATE = 1")["live"]


@pytest.mark.slow
def test_runs_go_on_when_the_history_cannot_be_written(new_service):
    service = new_service(command=with_small_disk("state/history"))
    filler = fill(service, service.state_dir / "history")
    labels = {f"key{number}": "x" * 200 for number in range(16)}
    ids = {service.execute("1", labels=labels).id for _ in range(30)}
    answer = service.client.query("recent")
    assert set(column(answer, "execution")) == ids
    assert "only in memory: No space left on device" in answer["warnings"][0]
    assert service.client.sparql("ASK { :history :gap ?gap }")["boolean"]
    filler.unlink()
    answer = service.client.query("recent")  # There is room for the journal, but for no index.
    assert set(column(answer, "execution")) == ids and "only in memory" not in str(answer)
    assert "index cannot be used: No space left" in service.log()


@pytest.mark.parametrize("arguments", [["serve", "--port", "0"], ["token"]])
@pytest.mark.slow
def test_command_on_a_full_disk_says_so(arguments, tmp_path):
    program = with_small_disk("state", full=True)
    done = subprocess.run(
        [*program, *arguments, "--state-dir", "state"],
        cwd=tmp_path,
        env=clean_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert done.returncode == 2, done.stderr
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
