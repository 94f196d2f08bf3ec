"""Builds a guest's initramfs: drivers, the agent, and a script that mounts the root."""

from __future__ import annotations

import gzip
import lzma
import re
import shlex
import stat
import subprocess
from pathlib import Path

from ..agent import bundle
from ..guest.system import command
from ..jail.cgroups import CONTROLLERS
from ..protocol import Unavailable
from .tools import Tools

_DRIVERS = ("virtio_pci", "virtio_blk", "virtio_console", "virtio_balloon", "squashfs")
_INIT = """#!/busybox sh
set -e
/busybox mount -t devtmpfs dev /dev
for module in /modules/*.ko; do [ ! -e $module ] || /busybox insmod $module; done
for try in $(/busybox seq 500); do
    [ -e /dev/vda ] && [ -e /dev/vport*p1 ] && break || /busybox usleep 20000
done
/busybox mount -t squashfs -o ro /dev/vda /new
exec 3</agent 4<>$(echo /dev/vport*p1)
/busybox mount --move /dev /new/dev
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sys /new/sys
/busybox mount -t tmpfs run /new/run
/busybox mount -t tmpfs groups /new/sys/fs/cgroup
for name in {controllers}; do
    /busybox mkdir /new/sys/fs/cgroup/$name
    /busybox mount -t cgroup -o $name $name /new/sys/fs/cgroup/$name || true
done
export TMPDIR=/run {variables}
exec /busybox switch_root /new {agent}
"""


def build(tools: Tools, python: str, env: dict[str, str]) -> bytes:
    """Return an initramfs that starts the agent on `python`, as a cpio archive. It blocks."""
    script = _INIT.format(
        controllers=" ".join(CONTROLLERS),
        variables=shlex.join(f"{name}={value}" for name, value in env.items()),
        agent=shlex.join(command.start_agent(python, 3, "vm_init", 4)),
    )
    return archive(tools, _DRIVERS, {"init": script.encode(), "agent": bundle.script()})


def archive(tools: Tools, drivers: tuple[str, ...], programs: dict[str, bytes]) -> bytes:
    """Return a cpio archive of busybox, these programs, and the drivers in their loading order."""
    files = {**programs, "busybox": tools.busybox.read_bytes()}
    for number, module in enumerate(_modules(tools.modules, drivers).values()):
        files[f"modules/{number:02}.ko"] = module
    entries = [_entry(name, stat.S_IFDIR, b"") for name in ("dev", "new", "modules")]
    entries += [_entry(name, stat.S_IFREG, content) for name, content in files.items()]
    return b"".join([*entries, _entry("TRAILER!!!", 0, b"")])


def _modules(folder: Path | None, drivers: tuple[str, ...]) -> dict[str, bytes]:
    """Return the kernel modules that a guest needs, by name, each after its dependencies.

    One that is not in `folder` is taken to be built in.
    """
    found = folder.rglob("*.ko*") if folder else ()
    paths = {path.name.partition(".")[0].replace("-", "_"): path for path in found}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in paths and name not in ordered:
            content = _unpacked(paths[name])
            needs = re.search(rb"\0depends=([^\0]*)", content)
            for each in needs[1].decode().replace("-", "_").split(",") if needs else ():
                add(each)
            ordered[name] = content

    for name in drivers:
        add(name)
    return ordered


def _unpacked(path: Path) -> bytes:
    """Return the content of a kernel module, which may be compressed."""
    if path.suffix == ".zst":
        try:
            return subprocess.run(["zstd", "-dc", path], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise Unavailable(
                f"{path} cannot be unpacked", "Run `sudo apt install zstd`."
            ) from None
    unpack = {".xz": lzma.decompress, ".gz": gzip.decompress}.get(path.suffix, bytes)
    return unpack(path.read_bytes())


def _entry(name: str, kind: int, content: bytes) -> bytes:
    """Return one archive member in cpio's "newc" format, the one that the kernel reads."""
    fields = (0, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    head = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (head, content))
