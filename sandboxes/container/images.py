"""Container images: one made from the host's interpreter, or the operator's. Neither is pulled."""

from __future__ import annotations

import hashlib
import io
import json
import os
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..host.interpreter import OLDEST, Interpreter
from ..jail import view
from ..protocol import Unavailable
from .engine import ContainerEngine, NotInEngine

if TYPE_CHECKING:
    from .containers import Containers

_NOBODY = 65534
_REPOSITORY = "warmgraph-host"
# What guests read of the image only under Landlock alone. In namespaces the jail makes its own.
WITHOUT_NAMESPACES = ["/etc/passwd", "/etc/group", "/etc/hosts", "/home", "/mnt", "/workspace"]
_DESCRIBE_SELF = """
import glob, importlib.metadata, json, os, sys
names = {*sys.builtin_module_names}
for folder in filter(os.path.isdir, sys.path):
    names |= {name.partition(".")[0] for name in os.listdir(folder)}
print(json.dumps({
    "python": sys.executable, "release": sys.version_info[:2],
    "top": [
        path
        for folder in ("", "/var", "/home", "/home/user", "/mnt", "/mnt/data", "/workspace")
        for path in glob.glob(f"{folder}/*") + (glob.glob(f"{folder}/.*") if folder else [])
    ],
    "modules": sorted(filter(str.isidentifier, names)),
    "installed": sorted([str(d.name), str(d.version)] for d in importlib.metadata.distributions()),
}))
"""
# The jail has its own of these, or none. What an image has in the last five is shown in them.
_RUNTIME_FOLDERS = (
    *("/proc", "/sys", "/dev", "/run", "/tmp", "/sandbox"),
    *("/var", "/var/empty", "/var/lock", "/var/run", "/var/tmp"),
    *("/home", "/home/user", "/mnt", "/mnt/data", "/workspace"),
)
_IMAGE_FIX = (
    "Give --container-image one with CPython 3.10 or later as `python3`, and with `timeout`."
)


@dataclass(frozen=True)
class Image:
    """A container image, and what is needed to run the guest agent in it."""

    id: str
    python: str = "python3"
    release: Sequence[int] = ()
    mounts: Sequence[str] = ()  # host paths, shown read-only in the same place
    readable: Sequence[str] = ()  # what the jail inside lets guests read
    env: Mapping[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    modules: frozenset[str] | None = None  # None for the host interpreter's
    distributions: frozenset[tuple[str, str]] | None = None


def guest_user() -> tuple[int, int]:
    """Return the uid and gid for guests: ours, so that they read what we can, but never root."""
    return (os.geteuid(), os.getegid() or _NOBODY) if os.geteuid() else (_NOBODY, _NOBODY)


async def of_host(engine: ContainerEngine, interpreter: Interpreter, shown: Sequence[str]) -> Image:
    """Return an image that runs the host's interpreter, and import it if the engine lacks it.

    It holds a few links and an /etc/passwd. All the rest is mounted.
    """
    readable = [*interpreter.readable, *shown]
    mounts, links = view.resolved([path for path in readable if not path.startswith("/sys/")])
    content = _root_archive(view.links_outside(links, mounts))
    tag = hashlib.sha256(content).hexdigest()[:16]
    name = f"{_REPOSITORY}:{tag}"
    try:
        await engine.call(lambda api: api.inspect_image(name))
    except NotInEngine:
        # The tag goes in the name, since Podman ignores one that is given apart.
        await engine.call(lambda api: api.import_image_from_data(content, name))
    return Image(
        name,
        interpreter.executable,
        interpreter.release,
        mounts,
        readable,
        interpreter.env,
        f"{name} {interpreter.fingerprint()} {shown}",
    )


async def of_operator(
    engine: ContainerEngine, containers: Containers, name: str, shown: Sequence[str]
) -> Image:
    """Return the operator's image `name`, after asking the Python in it what it has.

    The image is held by its digest, so that moving the tag changes no parent under its key.
    """
    try:
        digest = (await engine.call(lambda api: api.inspect_image(name)))["Id"]
    except NotInEngine:
        fix = f"Run `docker pull {name}`, or correct --container-image."
        raise Unavailable(f"the container engine has no image {name}", fix) from None
    output = await containers.output_of(Image(digest), _DESCRIBE_SELF)
    try:
        found = json.loads(output.splitlines()[-1])
        release = tuple(found["release"])
    except (ValueError, IndexError, TypeError, KeyError):
        detail = f"Python did not run in the image {name}: {output.strip()[-500:]}"
        raise Unavailable(detail, _IMAGE_FIX) from None
    if release < OLDEST:
        raise Unavailable("the image {} has Python {}.{}".format(name, *release), _IMAGE_FIX)
    top = [each for each in found["top"] if each not in _RUNTIME_FOLDERS]
    return Image(
        digest,
        found["python"],
        release,
        shown,
        [*top, "/sys/devices/system/cpu", *shown],
        fingerprint=f"{digest} {found['installed']} {shown}",
        modules=frozenset(found["modules"]),
        distributions=frozenset((name, version) for name, version in found["installed"]),
    )


def _root_archive(links: Mapping[str, str]) -> bytes:
    """Return a tar archive of a root with only these symbolic links and the guests' user."""
    uid, gid = guest_user()
    files = {
        "/etc/passwd": f"sandbox:x:{uid}:{gid}::/nonexistent:/bin/sh\n".encode(),
        "/etc/group": f"sandbox:x:{gid}:\n".encode(),
    }
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        folders = {folder for path in (*files, *links) for folder in view.folders_above(path)}
        for path in sorted({*folders, *files, *links}):
            entry = tarfile.TarInfo(path.lstrip("/"))
            if path in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[path]
            elif path in folders:
                entry.type = tarfile.DIRTYPE
                entry.mode = 0o755
            entry.size = len(files.get(path, b""))
            archive.addfile(entry, io.BytesIO(files.get(path, b"")))
    return content.getvalue()
