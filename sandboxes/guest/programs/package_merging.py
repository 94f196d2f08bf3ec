"""Moves newly installed packages into a directory that may hold other versions of them.

Both the agent and `pip_front` use it, so it imports only what the agent has loaded anyway.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from contextlib import suppress

# In the home directory: all that has been added to a workspace, by `packages` or by pip.
PACKAGES = ".packages"
# In there: the start of the name of a directory that has arrived whole, and is yet to be merged.
ARRIVED = ".arrived-"
# Python reads no .pth files from PYTHONPATH, and an editable install is one.
_SITE_CUSTOMIZE = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"


def merge_arrivals(packages: str) -> None:
    """Merge each directory that has arrived in a workspace's `PACKAGES`, oldest first."""
    lock = os.open(packages, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in sorted(os.listdir(packages)):
            if name.startswith(ARRIVED):
                merge(f"{packages}/{name}", packages)
        if any(name.endswith(".pth") for name in os.listdir(packages)):
            with suppress(FileExistsError), open(f"{packages}/sitecustomize.py", "x") as file:
                file.write(_SITE_CUSTOMIZE)
    finally:
        os.close(lock)


def merge(source: str, target: str) -> None:
    """Move all of `source` into `target`, in place of the distributions of the same names."""
    os.makedirs(target, exist_ok=True)
    replaced = _distributions(source)
    for name, metadata in _distributions(target).items():
        if name in replaced:
            _uninstall(metadata, target)
    _move(source, target)


def _distributions(folder: str) -> dict[str, str]:
    """Return the path of each distribution's metadata, by its normalised name."""
    return {
        re.sub(r"[_.]+", "_", name.partition("-")[0]).lower(): f"{folder}/{name}"
        for name in os.listdir(folder)
        if name.endswith(".dist-info")
    }


def _uninstall(metadata: str, folder: str) -> None:
    """Remove the files that a distribution lists, and the directories that this leaves empty."""
    paths = []
    with suppress(FileNotFoundError), open(f"{metadata}/RECORD", encoding="utf-8") as record:
        paths = [line.rsplit(",", 2)[0].strip('"') for line in record]
    shutil.rmtree(metadata)
    for path in (os.path.normpath(f"{folder}/{path}") for path in paths):
        if path.startswith(f"{folder}/"):
            above = os.path.dirname(path)
            with suppress(OSError):
                os.unlink(path)
            shutil.rmtree(f"{above}/__pycache__", ignore_errors=True)
            with suppress(OSError):
                while above != folder:
                    os.rmdir(above)
                    above = os.path.dirname(above)


def _move(source: str, target: str) -> None:
    """Move a directory's entries, and merge those that both have, as a namespace package's."""
    for name in os.listdir(source):
        old, new = f"{target}/{name}", f"{source}/{name}"
        if os.path.isdir(old) and os.path.isdir(new):
            _move(new, old)
        else:
            shutil.move(new, old)
    os.rmdir(source)
