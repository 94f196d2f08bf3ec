"""The wasm rung's builds and cache. The root comes from the user's cache, and one test bakes."""

import asyncio
import fcntl
import os
import random
import shutil
import subprocess
import sys
import zipfile
from ast import literal_eval

import psutil
import pytest
from support.needs import NEEDS_WASM
from support.services import is_alive, wait_for
from support.wasm import (
    BASE,
    children,
    eventually,
    opened,
    run,
)
from support.wheels import build_wheel
from warmgraph.sandboxes.protocol import (
    MIB,
    Blueprint,
    NotStarted,
    Unfit,
)
from warmgraph.sandboxes.wasm import cache, recipe

pytestmark = NEEDS_WASM


def test_the_service_never_imports_wasmtime(root, tmp_path):
    code = f"""
import asyncio, pathlib, sys
from warmgraph.sandboxes.protocol import *
from warmgraph.sandboxes.wasm import WasmSandbox
async def main():
    settings = RungSettings(sys.executable, pathlib.Path({str(tmp_path)!r}))
    assert (await WasmSandbox(settings, None).probe()).available
    assert "wasmtime" not in sys.modules
    sys.modules["wasmtime"] = None
    print((await WasmSandbox(settings, None).probe()).fix)
asyncio.run(main())
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said.stdout == "pip install '.[wasm]' in the checkout\n", said.stderr


async def test_a_build_starts_only_when_asked_and_ends_on_close(own_cache, tmp_path):
    others = children("builder")
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        assert "not built yet" in rung.build_status(BASE)
        assert (await rung.probe()).available
        assert children("builder") == others
        rung.start_build(BASE)
        assert "is being built" in rung.build_status(BASE)
        await eventually(lambda: "step 1 of 2" in rung.build_status(BASE), "the first step")
        (builder,) = {*children("builder")} - {*others}
        assert builder.nice() > psutil.Process().nice()
        (tool,) = await eventually(builder.children, "componentize-py")
    wait_for(lambda: not is_alive(builder) and not is_alive(tool), "the build to end")
    assert [*own_cache.glob("*.cwasm"), *(tmp_path / "scratch").iterdir()] == []


@pytest.mark.parametrize("program", ["builder", "spawner"])
def test_its_processes_die_with_the_service(program, root, own_cache, tmp_path):
    folder = own_cache.parent if program == "builder" else root.parents[1]
    code = f"""
import asyncio, sys
from pathlib import Path
from warmgraph.sandboxes.protocol import *
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.sandboxes.wasm import WasmSandbox
class Told(Channel):
    def sleeping(self, asleep): print(flush=True)
settings = RungSettings(sys.executable, Path({str(tmp_path)!r}), cache=Path({str(folder)!r}))
job = Job(b"import time; time.sleep(50)", Blueprint("base"), limits=Limits(timeout_s=50))
asyncio.run(WasmSandbox(settings, WarmParentRegistry(8, 1 << 32)).execute(job, Told()))
"""
    with psutil.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as service:
        try:
            if program == "spawner":
                service.stdout.readline()
            wait_for(lambda: len(service.children(recursive=True)) > 1, "its processes")
            family = service.children(recursive=True)
        finally:
            service.kill()
    wait_for(lambda: not any(map(is_alive, family)), "them to end")


async def test_a_build_that_another_service_holds_is_waited_for(root, own_cache, tmp_path):
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        with open(own_cache / f"{recipe.root().key}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            running = asyncio.create_task(run(rung, "6 * 7"))
            await eventually(lambda: "another service" in rung.build_status(BASE), "it to wait")
            copied = shutil.copy(root, own_cache)
            inode = os.stat(copied).st_ino
        assert (await running).result == "42"
        assert rung.build_status(BASE) is None
        assert os.stat(copied).st_ino == inode


async def test_a_failed_build_makes_the_rung_unavailable(own_cache, tmp_path):
    (own_cache / f"{recipe.root().key}.lock").mkdir()
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        with pytest.raises(NotStarted, match="IsADirectoryError"):
            await run(rung, "1")
        probe = await rung.probe()
        assert not probe.available
        assert "could not be built" in probe.detail


@pytest.mark.parametrize("harm", ["a changed byte", "cut short", "writable by others"])
async def test_a_damaged_component_is_never_run(harm, root, own_cache, tmp_path):
    copied = own_cache / root.name
    shutil.copy(root, copied)
    with copied.open("r+b") as file:
        if harm == "a changed byte":
            byte = os.pread(file.fileno(), 1, 5 * MIB)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), 5 * MIB)
        elif harm == "cut short":
            file.truncate(MIB)
        else:
            copied.chmod(0o666)
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        running = asyncio.create_task(run(rung, "1"))
        await eventually(lambda: not copied.exists(), "its removal")
        assert "is being built" in rung.build_status(BASE)
        running.cancel()


async def test_a_cache_that_others_can_write_is_not_used(root, own_cache, tmp_path):
    shutil.copy(root, own_cache)
    own_cache.chmod(0o777)
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        assert "not built yet" in rung.build_status(BASE)


def test_the_cache_drops_the_least_recently_loaded(own_cache):
    paths = [cache.store(own_cache, key, bytes(100)) for key in ("root", "old", "new", "used")]
    for age, path in enumerate([paths[0], paths[3], paths[1], paths[2]]):
        os.utime(path, (age, age))
    with cache.checked(paths[3]):
        pass
    cache.prune(own_cache, {"root"}, most_bytes=300)
    assert [path.exists() for path in paths] == [True, False, True, True]


async def test_standard_imports_share_the_root(rung):
    child = Blueprint("child", BASE, imports=("sqlite3", "email.message"), layer="/unused")
    await run(rung, "1")
    assert rung.build_status(child) is None
    result = await run(rung, "import sqlite3, email.message", snapshot=child)
    assert (result.status, result.snapshot, result.warm_ms) == ("ok", "child", 0)


@pytest.mark.parametrize(
    "snapshot",
    [
        Blueprint("set-up", BASE, setup="x = 1"),
        Blueprint("heir", Blueprint("filed", BASE, files=(("a", "/unused"),))),
        Blueprint("point", BASE, captured=True),
        Blueprint("compiled", BASE, imports=("psutil",)),
        Blueprint("absent", BASE, imports=("no_such_package",)),
    ],
    ids=lambda snapshot: snapshot.id,
)
async def test_a_snapshot_that_cannot_be_baked_is_unfit(rung, snapshot):
    with pytest.raises(Unfit):
        await run(rung, "1", snapshot=snapshot)
    assert rung.build_status(snapshot) is None
    assert (await rung.probe()).available


async def test_a_package_is_baked_inside_wasm(own_cache, tmp_path):
    (secret := tmp_path / "secret").write_text("the host's")
    source = f"""
import os, random, sys
FRESH, CHOSEN = random.Random(), random.Random(7)
PLATFORM, MADE, MODE = sys.platform, os.urandom(8).hex(), os.environ.get("BAKED_MODE")
SAW = [os.path.exists(p) for p in ({str(secret)!r}, __file__[:-11] + "link.txt", "/1/pip")]
"""
    files = {
        "baked/__init__.py": source,
        "baked/late.py": "import pathlib\nTEXT = pathlib.Path(__file__).with_name('a').read_text()",
        "baked/a": "data",
        "baked/componentize-py.toml": "not a configuration",
    }
    with zipfile.ZipFile(build_wheel(tmp_path, "baked", "1.0", files)) as wheel:
        wheel.extractall(layer := tmp_path / "layer")
    (layer / "baked/link.txt").symlink_to(secret)
    snapshot = Blueprint("baked", BASE, imports=("baked",), layer=str(layer))
    code = (
        "import baked.late as late, baked\nprint(baked.PLATFORM, baked.SAW, late.TEXT)\nbaked.MADE"
    )
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        rung.start_build(snapshot)
        assert "with baked" in rung.build_status(snapshot)
        first = await run(rung, code, snapshot=snapshot)
        assert first.stdout == b"wasi [False, False, False] data\n"
        draw = "import baked\n[baked.FRESH.random(), baked.CHOSEN.random()]"
        one, other = [(await run(rung, draw, snapshot=snapshot)).result for _ in range(2)]
        fresh, chosen = zip(literal_eval(one), literal_eval(other), strict=True)
        assert fresh[0] != fresh[1]
        assert chosen == (random.Random(7).random(),) * 2
        changing = await run(rung, "import baked; open(baked.__file__, 'w')", snapshot=snapshot)
        assert changing.error["type"] == "PermissionError"
        with pytest.raises(Unfit, match="BAKED_MODE"):
            await run(rung, code, snapshot=snapshot, env={"BAKED_MODE": "1"})
    async with opened(tmp_path / "again", own_cache.parent) as rung:
        assert (await run(rung, code, snapshot=snapshot)).result == first.result
