"""A program that builds one component. It takes its order on stdin, and ends when that closes.

It prints JSON lines of a `kind` and a `text`: `stage` as it goes, and then `built`, `failed`, or
`unfit` where the packages are to blame.
"""

from __future__ import annotations

import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from ..guest.system import folders
from ..guest.system.frames import Message
from ..jail.plan import MAX_FILES
from . import cache, engine, recipe

_NICENESS = 10
_LONGEST_S = 900
_LOOK_EVERY_S = 0.25
_MOST_DISK_BYTES = 512 << 20
_COMPONENTIZE = "import sys, componentize_py; sys.exit(componentize_py.script())"


class BuildFailed(Exception):
    """The build failed. `kind` is `unfit` if the packages are to blame, and otherwise `failed`."""

    def __init__(self, reason: str, by_packages: bool) -> None:
        super().__init__(reason)
        self.kind = "unfit" if by_packages else "failed"


def _report(kind: str, text: str = "") -> None:
    """Print one line for the service."""
    print(json.dumps({"kind": kind, "text": text}), flush=True)


def build(order: Message) -> None:
    """Build the component into the cache, unless another service builds it first."""
    folder = Path(order["cache"])
    stage = Path(order["stage"])
    key = order["key"]
    with open(folder / f"{key}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _report("stage", "waiting for another service's build")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if cache.find(folder, key):
            return
        _report("stage", "step 1 of 2, initialising CPython")
        _lay_out(stage, order)
        _componentize(stage, order)
        _report("stage", "step 2 of 2, compiling to native code")
        cache.store(folder, key, engine.compile_component(stage / "rung.wasm"))
        cache.prune(folder, {key, order["root"]})


def _lay_out(stage: Path, order: Message) -> None:
    """Write the interface, our sources and the packages into the build directory."""
    for name in ("tmp", "venv/lib/python/site-packages"):
        (stage / name).mkdir(parents=True)
    (stage / "rung.wit").write_text(recipe.WORLD)
    for name, source in recipe.sources().items():
        (path := stage / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    if order["imports"]:
        (stage / "app/imports.json").write_text(json.dumps(order["imports"]))
        # Packed, because componentize-py obeys any configuration file that it finds among them.
        with zipfile.ZipFile(stage / "app/site.zip", "w", strict_timestamps=False) as archive:
            for path in Path(order["site"]).rglob("*"):
                archive.write(path, path.relative_to(order["site"]))


def _componentize(stage: Path, order: Message) -> None:
    """Run componentize-py, within limits. The app sees only the stage's `app` and `tmp`."""
    command = ["-d", "rung.wit", "-w", "rung", "componentize", "-p", "app", "-o", "rung.wasm"]
    # With no virtual environment named, it would let the guest write to the host's packages.
    env = os.environ | {"TMPDIR": f"{stage}/tmp", "VIRTUAL_ENV": f"{stage}/venv", "PATH": ""}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(stage / "log", "wb") as log:
        tool = psutil.Popen(
            [sys.executable, "-P", "-c", _COMPONENTIZE, *command, recipe.APP],
            cwd=stage,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    deadline = monotonic() + _LONGEST_S
    is_importing = False
    while (code := _wait(tool)) is None:
        if not is_importing and (stage / "app/importing").exists():
            is_importing = True
            deadline = monotonic() + order["timeout_s"]
        if monotonic() > deadline:
            raise BuildFailed("the imports took too long", by_packages=is_importing)
        if order["imports"] and _is_over_limits(tool, stage, order["memory_bytes"]):
            raise BuildFailed("the imports took too much memory or disk", by_packages=True)
    if code:
        lines = [line.strip() for line in (stage / "log").read_text(errors="replace").splitlines()]
        for line in lines:  # the tool's log is the only way out of the component that it builds
            if reason := line.partition("unfit: ")[2]:
                raise BuildFailed(reason, by_packages=True)
        said = " ".join(filter(None, lines))[-500:]
        has_imported = is_importing or (stage / "app/importing").exists()
        raise BuildFailed(f"componentize-py ended with {code}: {said}", by_packages=has_imported)


def _wait(tool: psutil.Popen) -> int | None:
    """Wait briefly for the tool, and return its exit code if it has ended."""
    with suppress(psutil.TimeoutExpired):
        return tool.wait(_LOOK_EVERY_S)
    return None


def _is_over_limits(tool: psutil.Popen, stage: Path, memory_bytes: int) -> bool:
    """Return whether the packages' imports have taken too much memory or disk."""
    used = 0
    with suppress(psutil.Error, OSError):
        if tool.memory_info().rss > memory_bytes:
            return True
        for entry in os.scandir(f"/proc/{tool.pid}/fd"):  # those that no directory lists
            status = entry.stat()
            used += 0 if status.st_nlink else status.st_blocks * 512
    top = os.open(stage, os.O_RDONLY)
    try:
        for count, (parts, _, status) in enumerate(folders.walk(top)):
            used += status.st_blocks * 512
            if count > MAX_FILES or len(parts) > folders.MAX_DEPTH:
                return True
    finally:
        os.close(top)
    return used > _MOST_DISK_BYTES


def _end_with_the_service() -> None:
    """Kill this process group when stdin closes."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Read the order, build, and print the outcome."""
    order = json.loads(sys.stdin.readline())
    os.nice(_NICENESS)
    threading.Thread(target=_end_with_the_service, daemon=True).start()
    try:
        build(order)
        kind, text = "built", ""
    except BuildFailed as failure:
        kind, text = failure.kind, str(failure)
    except Exception as cause:
        kind, text = "failed", repr(cause)
    with suppress(OSError):
        _report(kind, text)
    os.killpg(0, signal.SIGKILL)  # the tool too, if it is still going


if __name__ == "__main__":
    main()
