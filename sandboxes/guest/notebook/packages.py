"""The directory of a workspace's added packages, and the way from pip to `programs.pip_front`."""

from __future__ import annotations

import os
import site
import sys
from contextlib import suppress
from time import time_ns

from .. import programs
from ..preloading.handover import Preloads
from ..programs.package_merging import ARRIVED, PACKAGES, merge_arrivals
from ..snippet import script

_LAUNCHER = """#!/bin/sh
exec {python} -I -B -c 'import sys; sys.path.insert(0, sys.argv.pop(1))
from programs.pip_front import main; main()' "${{0%/*}}" "$@"
"""


def pip_launcher() -> str:
    """Return the path of the program that takes pip's arguments, after a `-`."""
    return f"{os.path.dirname(script.work_directory())}/pip/python"


def redirect_pip(preloads: Preloads) -> None:
    """Have any pip in this cell hand its arguments to `programs.pip_front`.

    Its files lie beside the cell's directories, so they are neither saved nor copied to a branch.
    """
    folder = os.path.dirname(pip_launcher())
    python = "'{}'".format(sys.executable.replace("'", "'\\''"))
    files = {
        f"programs/{name}.py": programs.TEXTS[name] for name in ("pip_front", "package_merging")
    }
    with suppress(OSError):  # on a full disk, pip says that it cannot find the launcher
        os.makedirs(f"{folder}/programs", exist_ok=True)
        for name, text in (files | {"python": _LAUNCHER.format(python=python)}).items():
            fd = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755)
            with open(fd, "wb") as file:
                file.write(text.encode())
    preloads.set_own_variable("PIP_PYTHON", pip_launcher())


class AddedPackages:
    """One directory, on every path from the start, so that a running shell sees what is added."""

    def __init__(self) -> None:
        self._folder = ""
        self._changed_ns = 0
        self._pth_files: set[str] = set()

    def open(self, preloads: Preloads) -> None:
        """Put the directory ahead of all other packages, for this process and those it starts."""
        self._folder = folder = f"{script.home_directory()}/{PACKAGES}"
        with suppress(OSError):
            os.mkdir(folder)
        if folder not in sys.path:
            layers = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            others = (
                n for n, at in enumerate(sys.path) if at.endswith("-packages") or at in layers
            )
            sys.path.insert(next(others, len(sys.path)), folder)
        for name, entry in (("PYTHONPATH", folder), ("PATH", f"{folder}/bin")):
            if entry not in (entries := os.environ.get(name, "").split(os.pathsep)):
                preloads.set_own_variable(name, os.pathsep.join(filter(None, [entry, *entries])))

    def add(self, directory: str) -> None:
        """Move a directory of packages in."""
        os.makedirs(self._folder, exist_ok=True)
        os.rename(directory, f"{self._folder}/{ARRIVED}{time_ns()}")
        self._merge_and_activate()

    def refresh(self) -> None:
        """Merge what pip has added since the last look, even if that pip was cut short."""
        with suppress(OSError):
            if os.stat(self._folder).st_mtime_ns != self._changed_ns:
                self._merge_and_activate()

    def _merge_and_activate(self) -> None:
        """Merge what has arrived, and run each .pth file that is new."""
        merge_arrivals(self._folder)
        self._changed_ns = os.stat(self._folder).st_mtime_ns
        sys.path_importer_cache.pop(self._folder, None)
        for name in sorted(os.listdir(self._folder)):
            if name.endswith(".pth") and name not in self._pth_files:
                self._pth_files.add(name)
                with suppress(Exception):
                    site.addpackage(self._folder, name, None)
