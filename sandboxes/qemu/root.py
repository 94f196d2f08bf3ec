"""The guests' root file system: a copy of the interpreter, its packages and what is mounted."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shutil
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..host import orphans
from ..host.interpreter import Interpreter
from ..jail import view
from ..protocol import Unavailable
from .tools import INSTALL, Tools

_PROGRAMS = """
    sh bash env echo cat ls sleep true false printf test pwd mkdir rm rmdir cp mv ln touch chmod
    head tail wc sort uniq cut tr tee yes seq date id uname hostname timeout nohup kill grep sed
    find xargs tar gzip dd du df stat basename dirname readlink sha256sum
"""
_DATA = (
    *("/usr/lib/locale/C.utf8", "/usr/share/zoneinfo", "/bin/sh"),
    *(f"/etc/{name}" for name in ("ld.so.cache", "localtime", "mime.types", "os-release")),
    *(f"/etc/{name}" for name in ("services", "protocols")),
)
# Wheels may take these for granted, and the C library loads some by itself.
_BESIDE_LIBC = re.compile(r"lib(stdc\+\+|gcc_s|z|m|mvec|dl|rt|util|pthread|resolv|anl)\.so\.\d+")
_NOT_THE_LIBRARY = re.compile(r"test|idlelib|site-packages|dist-packages|config-.*")
_MOUNT_POINTS = ("proc", "sys", "dev", "run")
# By way of tar, since mksquashfs takes minutes over a long list of names. Nothing is compressed,
# which an emulated processor would have to undo in every child.
_PACK = """
set -o pipefail
tar --create --null --no-recursion --hard-dereference --ignore-failed-read --files-from=- |
    "$1" - "$2" -tar -noappend -quiet -no-progress -exit-on-error \\
        -noI -noD -noF -no-xattrs -no-duplicates -all-root
"""


def key(interpreter: Interpreter, mounts: Sequence[Path]) -> str:
    """Return `SOURCE-CONTENT`: hashes of the paths that the root is made from, and of their state.

    It blocks.
    """
    source = hashlib.sha256(os.fsencode(f"{interpreter.executable} {mounts}"))
    digest = hashlib.sha256(f"{interpreter.fingerprint()} {_PROGRAMS} {_DATA}".encode())
    for path in _walk([*map(os.path.realpath, mounts)]):
        with suppress(OSError):
            status = os.lstat(path)
            digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}\0"))
    return f"{source.hexdigest()[:8]}-{digest.hexdigest()[:24]}"


async def build(tools: Tools, interpreter: Interpreter, mounts: Sequence[Path], to: Path) -> None:
    """Write the root file system to `to`, as a squashfs image, with the libraries that it needs."""
    wanted = [*interpreter.path, *_DATA, *map(str, mounts), interpreter.executable]
    wanted += filter(None, (shutil.which(n, path="/usr/bin:/bin") for n in _PROGRAMS.split()))
    wanted += [f"{prefix}/pyvenv.cfg" for prefix in interpreter.prefixes]
    wanted += map(str, Path(interpreter.executable).parent.glob("python*"))
    wanted.append("/etc/python{}.{}".format(*interpreter.release))
    files = await asyncio.to_thread(_listing, wanted)
    native = [path for path in files if path.endswith(".so") or "/bin/" in path]
    _, output = await _run_on_paths(["xargs", "-0", "ldd"], native, interpreter.env)
    libraries = set(re.findall(r"(/\S+) \(0x", output))
    for libc in [Path(path) for path in libraries if "/libc.so" in path]:
        libraries |= {str(p) for p in libc.parent.iterdir() if _BESIDE_LIBC.fullmatch(p.name)}
    files |= await asyncio.to_thread(_listing, libraries)
    names = [*(f"/{name}" for name in _MOUNT_POINTS), *sorted(files)]
    code, output = await _run_on_paths(
        ["bash", "-c", _PACK, "pack", tools.mksquashfs, str(to)], names, {}
    )
    if code:
        fix = f"Check the free space under {to.parent}. It needs squashfs-tools 4.5. {INSTALL}"
        raise Unavailable(f"the guests' root could not be made: {output.strip()[-500:]}", fix)


def _listing(paths: Iterable[str]) -> set[str]:
    """Return every file under `paths`, and each symbolic link on the way to one."""
    links: dict[str, str] = {}
    found: set[str] = set()
    for path in paths:  # one by one, since site-packages may lie in a library that leaves it out
        targets, on_the_way = view.resolved([path])
        links |= on_the_way
        found.update(_walk(targets))
    return {path for path in (*found, *links) if path.split("/")[1] not in _MOUNT_POINTS}


def _walk(tops: list[str]) -> Iterator[str]:
    """Yield every path under `tops`, less the parts of Python's library that guests never use."""
    for top in tops:
        yield top
        for folder, folders, files in os.walk(top):
            if folder == top and "os.py" in files:
                folders[:] = [name for name in folders if not _NOT_THE_LIBRARY.fullmatch(name)]
            names = (name for name in sorted(folders + files) if ".opt-" not in name)
            yield from (f"{folder}/{name}" for name in names)


async def _run_on_paths(
    command: list[str], names: list[str], env: dict[str, str]
) -> tuple[int, str]:
    """Run a command with `names` on stdin, NUL-separated, and return its exit code and output."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command,
        env={"PATH": os.defpath, **env, **orphans.label()},
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = await process.communicate(b"".join(os.fsencode(n) + b"\0" for n in names))
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    return await process.wait(), output.decode(errors="replace")
