"""The guests' interpreter: which files it needs, and what it can import."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution
from pathlib import Path

from ..guest.system import surroundings
from ..protocol import SetupError

OLDEST = (3, 10)
_DESCRIBE_SELF = """
import json, site, sys
print(json.dumps({
    "executable": sys.executable, "version": sys.version, "release": sys.version_info[:2],
    "prefixes": [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix],
    "path": [entry for entry in sys.path if entry], "built_in": sys.builtin_module_names,
    "user_base": site.USER_BASE if site.USER_SITE in sys.path else None,
}))
"""
_ABOUT_PROCESSOR = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# They say where libraries are or what the processor can do, and hold nothing private.
_PASSED_ON = ("LD_LIBRARY_PATH", *_ABOUT_PROCESSOR)


@dataclass(frozen=True)
class Interpreter:
    """A Python installation on this host, as it described itself to `inspect`."""

    executable: str
    version: str
    release: Sequence[int]
    prefixes: Sequence[str]
    path: Sequence[str]
    built_in: Sequence[str]
    user_base: str | None

    @cached_property
    def env(self) -> dict[str, str]:
        """The environment variables that the interpreter needs in order to start."""
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        env["PATH"] = surroundings.search_path(self.executable)
        return env | ({"PYTHONUSERBASE": self.user_base} if self.user_base else {})

    @cached_property
    def emulated_env(self) -> dict[str, str]:
        """`env` for an emulated processor, which may lack the instructions of this host's."""
        return {name: value for name, value in self.env.items() if name not in _ABOUT_PROCESSOR}

    @cached_property
    def readable(self) -> list[str]:
        """The paths that a jail must let the interpreter read."""
        libraries = self.env.get("LD_LIBRARY_PATH", "").split(":")
        others = [*self.path, *libraries, self.executable]
        return surroundings.readable(self.prefixes, self.release, others)

    def distributions(self) -> dict[str, str]:
        """Return the version of each installed distribution, by name."""
        found: dict[str, str] = {}
        for directory in self.path:
            found = distributions_in(directory) | found
        return found

    def fingerprint(self) -> str:
        """Return a hash that changes when the interpreter or any installed package does."""
        records = [
            _modified(f"{directory}/{name}/RECORD")
            for directory in filter(os.path.isdir, self.path)
            for name in sorted(os.listdir(directory))
            if name.endswith(".dist-info")
        ]
        content = repr((self.version, self.path, _modified(self.executable), records))
        return hashlib.sha256(content.encode()).hexdigest()

    def likeness(self) -> str:
        """Return a hash of Python's and the packages' versions, for comparing two machines."""
        content = repr((self.version.split()[0], sorted(self.distributions().items())))
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def stamp(self) -> list[int]:
        """Return modification times that change whenever the fingerprint may, and cost less."""
        return [_modified(path) for path in (self.executable, *self.path)]

    def package_stamp(self) -> list[int]:
        """Return the part of the stamp that an installer changes, cheaply enough for each run."""
        return [_modified(folder) for folder in self._package_folders]

    @cached_property
    def _package_folders(self) -> list[str]:
        return [each for each in self.path if each.endswith("-packages") or distributions_in(each)]

    def has_module(self, name: str, layer: str | None = None) -> bool:
        """Say whether a module is installed, from file names alone: only guests import."""
        if name in self.built_in:
            return True
        *packages, last = name.split(".")
        for directory in (layer, *self.path) if layer else self.path:
            folder = Path(directory, *packages)
            try:
                names = os.listdir(folder)
            except (OSError, ValueError):
                continue
            if f"{last}.py" in names or (last in names and (folder / last).is_dir()):
                return True
            if any(each.startswith(f"{last}.") and each.endswith(".so") for each in names):
                return True
        return False


def distributions_in(directory: str) -> dict[str, str]:
    """Return the version of each distribution in `directory`, from its metadata folder's name."""
    found = {}
    for entry in os.listdir(directory) if os.path.isdir(directory) else ():
        stem, _, kind = entry.rpartition(".")
        name, _, version = stem.partition("-")
        if kind == "egg-info" and not version:  # as `setup.py develop` and some of Debian's have
            version = str(Distribution.at(Path(directory, entry)).metadata.json.get("version", ""))
        if kind in ("dist-info", "egg-info") and version:
            found[name.lower().replace("_", "-").replace(".", "-")] = version.partition("-")[0]
    return found


def _modified(path: str) -> int:
    """Return a path's modification time in nanoseconds, or 0 if it is missing."""
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


_inspected: dict[str, Interpreter] = {}


def inspect(python: str, afresh: bool = False) -> Interpreter:
    """Run `python` once to learn about it. Raises SetupError if guests cannot use it.

    While one thread asks `afresh`, others get the old answer and need not wait.
    """
    if afresh or python not in _inspected:
        _inspected[python] = _ask(python)
    return _inspected[python]


def _ask(python: str) -> Interpreter:
    fix = "Give --python the path of a CPython, 3.10 or later."
    program = shutil.which(python)
    if program is None:
        raise SetupError(f"The guests' interpreter {python} was not found, or cannot be run.", fix)
    kept = (*_PASSED_ON, "HOME", "PATH", "PYENV_VERSION")
    try:
        answer = subprocess.run(
            [os.path.abspath(program), "-c", _DESCRIBE_SELF],
            env={name: os.environ[name] for name in kept if name in os.environ},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        )
        interpreter = Interpreter(**json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise SetupError(f"{python} did not answer as a Python interpreter.", fix) from None
    if tuple(interpreter.release) < OLDEST:
        raise SetupError(f"{python} is Python {interpreter.version.split()[0]}.", fix)
    return interpreter
