"""The program to which pip hands its arguments, as it would to the interpreter in PIP_PYTHON.

In a workspace, `install` gets packages from the service. The two exchange files in the directory
that holds this package, and `service.workspaces.pip_requests` is the other end:

1. This writes `request`, and then a byte to the warden's FIFO. The warden tells the service.
2. The service delivers the packages, and writes `reply-ID`.

What it installs from the workspace's own files, it first names to the service in the same way. The
service refuses a banned version, and records the others.

Every other command, and any in a one-shot run, goes back to pip, with no index.
"""

from __future__ import annotations

import argparse
import codecs
import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from importlib import import_module, metadata
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from .package_merging import ARRIVED, PACKAGES, merge, merge_arrivals

_FOLDER = Path(__file__).parents[1]
_FIFO = _FOLDER.parent / "pip-wanted"
_PACKAGES = _FOLDER.parent / "home" / PACKAGES
_WAIT_S = 1800
_ONE_SHOT = (
    "ERROR: A one-shot run cannot install from an index. Name what it needs in the request's "
    '`packages`, as in packages=["tabulate"], or use a workspace, where `pip install` works.'
)
_NO_UNINSTALL = "A workspace keeps its packages. To replace one, install another version of it."
_WITHOUT_EFFECT = (
    *("--user", "--break-system-packages", "--disable-pip-version-check", "--no-cache-dir"),
    *("--no-cache", "--no-input", "--no-color", "--no-warn-script-location", "--no-warn-conflicts"),
    *("--force-reinstall", "--ignore-installed", "-I", "--prefer-binary", "--no-build-isolation"),
    *("--no-compile", "--compile", "--use-pep517", "--no-python-version-warning", "--isolated"),
)
_VALUES_WITHOUT_EFFECT = (
    *("--progress-bar", "--root-user-action", "--timeout", "--default-timeout", "--retries"),
    *("--cache-dir", "--trusted-host", "--upgrade-strategy", "--only-binary", "--exists-action"),
)
_NAMED_FILE = re.compile(r"(.+?)-(\d[^-]*)(?:-.+\.whl|\.tar\.gz|\.zip)")
_OTHER_PLACE = re.compile(r"--(prefix|root)(=|$)")
_ASK_BACKEND = """
import pkgutil, sys
name, hook, answer, *sys.path[:1] = sys.argv[1:]
backend = pkgutil.resolve_name(name)
with open(answer, "w") as file:
    file.write("\\n".join(getattr(backend, hook, list)()))
"""


def main() -> None:
    """Take the path of pip's own program, or `-` for this interpreter's, and pip's arguments."""
    runner, *arguments = sys.argv[1:]
    pip = RealPip(runner)
    command = _command_in(arguments)
    asks_for_help = not {"-h", "--help"}.isdisjoint(arguments)
    if command == "uninstall" and not (pip.venv or asks_for_help) and _FIFO.exists():
        _fail(_NO_UNINSTALL)
    if command != "install" or asks_for_help:
        sys.exit(pip.run(arguments))
    if not _FIFO.exists():
        sys.exit(pip.run(arguments) and _ONE_SHOT)
    arguments.remove("install")
    try:
        Installation(pip, _parse(arguments)).run(arguments)
    except OSError as cause:
        _fail(str(cause))


def _command_in(arguments: list[str]) -> str:
    """Return the first word that is not an option or its value, as in `--timeout 60 install`."""
    for before, word in pairwise(["", *arguments]):
        if not word.startswith("-") and before not in _VALUES_WITHOUT_EFFECT:
            return word
    return ""


class RealPip:
    """The pip that was run, and the virtual environment that it is in, if the caller made one."""

    def __init__(self, runner: str) -> None:
        found = [path for path in Path(runner).parents if (path / "pyvenv.cfg").exists()]
        self.venv = found[0] if found and not found[0].samefile(sys.prefix) else None
        self.python = str(self.venv / "bin/python") if self.venv else sys.executable
        self.site = Path(runner).parents[1] if self.venv else None
        self._command = [self.python, *(["-m", "pip"] if runner == "-" else [runner])]

    def run(self, arguments: list[str]) -> int:
        """Run it with no index, and return its exit code."""
        settings = {"PIP_PYTHON": "", "PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        return subprocess.call([*self._command, *arguments], env=os.environ | settings)


class Installation:
    """One `pip install` in a workspace."""

    def __init__(self, pip: RealPip, options: argparse.Namespace) -> None:
        self._pip, self._options = pip, options
        self._target = options.target or pip.site  # or else the workspace's own packages

    def run(self, arguments: list[str]) -> None:
        """Install all that the arguments name."""
        options = self._options
        if options.no_index and (self._target or any(map(_OTHER_PLACE.match, arguments))):
            return self._install_directly(arguments)
        if options.no_index:
            return self._install_offline(arguments, [])
        if options.index:
            print("WARNING: Packages come from the service's own index.", file=sys.stderr)
        paths = [each for each in options.wanted if _is_path(each)]
        names = [each for each in options.wanted if not _is_path(each)]
        if not (options.wanted or options.editable or options.requirement):
            _fail("You must give at least one requirement to install.")
        if "pip" in names:  # which is only a front here
            names.remove("pip")
            self._say("Requirement already satisfied: pip")
        self._fetch(names, upgrade=options.upgrade, alone=options.no_deps)
        for path in paths:
            self._install_project(path, is_editable=False)
        for path in options.editable:
            self._install_project(path, is_editable=True)

    def _fetch(self, requirements: list[str], **fields: Any) -> None:
        """Have the service deliver packages, and put them in place."""
        if not requirements:
            return
        id = os.urandom(8).hex()
        reply = _ask_service(id, requirements=requirements, apart=bool(self._target), **fields)
        if not reply["installed"]:
            return self._say(f"Requirement already satisfied: {', '.join(requirements)}")
        self._place(_FOLDER / f"delivery-{id}" if self._target else None)
        self._say(f"Successfully installed {' '.join(reply['installed'])}")

    def _place(self, folder: Path | None) -> None:
        """Move a directory of packages to the target, and merge all that has arrived."""
        if not self._target:
            if folder:
                folder.rename(_PACKAGES / f"{ARRIVED}{time.time_ns()}")
            return merge_arrivals(str(_PACKAGES))
        assert folder
        if self._pip.venv and not self._options.target:
            for script in folder.glob("bin/*"):
                first, _, rest = (text := script.read_bytes()).partition(b"\n")
                if first.startswith(b"#!") and b"python" in first:
                    text = b"#!%b\n%b" % (os.fsencode(self._pip.python), rest)
                (placed := self._pip.venv / "bin" / script.name).write_bytes(text)
                placed.chmod(0o755)
        merge(str(folder), os.path.abspath(self._target))

    def _install_project(self, text: str, is_editable: bool) -> None:
        """Build and install a directory, an archive or a wheel here, with its dependencies."""
        path, _, extras = text.removesuffix("]").partition("[")
        if not os.path.exists(path):
            _fail(f"{text} is not here. A workspace installs names and its own files, not URLs.")
        if os.path.isfile(path) and (named := _NAMED_FILE.fullmatch(os.path.basename(path))):
            _declare([named.groups()], dry_run=True)  # so that no code of a banned archive runs
        if not path.endswith(".whl"):
            self._fetch_build_requirements(Path(path), is_editable)
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
        options += ["--quiet"] * self._options.quiet
        project = [*["--editable"] * is_editable, os.path.abspath(path)]
        self._install_offline([*options, *project], [*filter(None, extras.split(","))])

    def _fetch_build_requirements(self, project: Path, is_editable: bool) -> None:
        system = _build_system(project)
        self._fetch(system["requires"])
        if project.is_dir():
            hook = f"get_requires_for_build_{'editable' if is_editable else 'wheel'}"
            with tempfile.NamedTemporaryFile("r") as answer:
                asking = [system["build-backend"], hook, answer.name, *system["backend-path"]]
                command = [self._pip.python, "-c", _ASK_BACKEND, *asking]
                # If the backend fails here, the build will say why.
                subprocess.run(command, cwd=project, capture_output=True)
                self._fetch(answer.read().splitlines())

    def _install_offline(self, arguments: list[str], extras: list[str]) -> None:
        """Have pip itself install from the workspace's files, and fetch what those need."""
        with tempfile.TemporaryDirectory(dir=_FOLDER) as prefix:
            where = ["--prefix", prefix, "--no-warn-script-location", "--root-user-action=ignore"]
            arguments = [each for each in arguments if each != "--user"]
            if code := self._pip.run(["install", *where, *arguments]):
                sys.exit(code)
            for site in [*Path(prefix).glob("**/lib/python*/*-packages")][:1]:
                found = list(metadata.distributions(path=[str(site)]))
                if not (self._options.no_deps or self._options.no_index):
                    self._fetch([r for each in found for r in each.requires or ()], extras=extras)
                _declare([(each.name, each.version) for each in found], apart=bool(self._target))
                if (scripts := site.parents[2] / "bin").exists():
                    scripts.rename(site / "bin")
                self._place(site)

    def _install_directly(self, arguments: list[str]) -> None:
        """Have pip itself fill a directory from the workspace's files, if the service allows."""
        with tempfile.NamedTemporaryFile() as report:
            trial = ["install", *arguments, "--quiet", "--dry-run", "--report", report.name]
            if code := self._pip.run(trial):
                sys.exit(code)
            found = [each["metadata"] for each in json.load(report)["install"]]
        _declare([(each["name"], each["version"]) for each in found], apart=True)
        sys.exit(self._pip.run(["install", *arguments]))

    def _say(self, line: str) -> None:
        if not self._options.quiet:
            print(line, flush=True)


def _declare(own: list[tuple[str, ...]], **fields: bool) -> None:
    """Give the service the name and version of each distribution from the workspace's own files."""
    if own:
        _ask_service(os.urandom(8).hex(), own=own, **fields)


def _ask_service(id: str, **fields: Any) -> dict[str, Any]:
    """Send a request, after any other pip's, and return its reply. Exits if that is a refusal."""
    reply = _FOLDER / f"reply-{id}"
    with open(_FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (draft := _FOLDER / "draft").write_text(json.dumps({"id": id, **fields}))
        draft.rename(_FOLDER / "request")
        fifo = os.open(_FIFO, os.O_WRONLY | os.O_NONBLOCK)
        os.write(fifo, b"!")
        os.close(fifo)
        deadline = time.monotonic() + _WAIT_S
        while not reply.exists():
            if time.monotonic() > deadline:
                _fail("The service has not answered.")
            time.sleep(0.03)
    answer = json.loads(reply.read_bytes())
    reply.unlink()
    if "error" in answer:
        _fail(answer["error"])
    return answer


def _parse(arguments: list[str]) -> argparse.Namespace:
    """Read the arguments of `install`, with those in its requirements files."""
    parser = argparse.ArgumentParser("pip install", usage="%(prog)s [options] requirement ...")
    parser.add_argument("wanted", nargs="*")
    for names in (("-r", "--requirement"), ("-e", "--editable"), ("-f", "--find-links")):
        parser.add_argument(*names, action="append", default=[])
    parser.add_argument("-i", "--index-url", "--extra-index-url", dest="index")
    parser.add_argument("-t", "--target")
    parser.add_argument("-q", "--quiet", action="count", default=0)
    parser.add_argument("-v", "--verbose", action="count")
    for names in (("-U", "--upgrade"), ("--no-deps",), ("--no-index",), _WITHOUT_EFFECT):
        parser.add_argument(*names, action="store_true")
    parser.add_argument(*_VALUES_WITHOUT_EFFECT)
    parser.add_argument("--pre", action="store_true")  # or it would be short for --prefer-binary
    options, unknown = parser.parse_known_intermixed_args(arguments)
    for path in options.requirement:  # which grows
        for line in _lines_of(path):
            if not line.startswith("-"):
                options.wanted.append(line)
                continue
            inner, others = parser.parse_known_args(shlex.split(line))
            files = (os.path.normpath(Path(path).parent / each) for each in inner.requirement)
            options.requirement += [each for each in files if each not in options.requirement]
            options.editable += inner.editable
            options.index = options.index or inner.index
            options.pre |= inner.pre
            unknown += others
    if options.pre:
        unknown.append("--pre")
    if unknown and not options.no_index:
        _fail(f"In a workspace, pip install does not take {unknown[0]}.")
    return options


def _lines_of(path: str) -> list[str]:
    """Return the logical lines of a requirements file, without comments."""
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    text = re.sub(r"(?m)(^|\s)#.*", "", "\n".join(text.splitlines())).replace("\\\n", " ")
    if re.search(r"\s--hash[= ]", text):
        _fail(f"{path} has hashes, which a workspace's pip cannot check. Leave them out.")
    return [line.strip() for line in text.split("\n") if line.strip()]


def _is_path(text: str) -> bool:
    head = re.split(r"[\[;@]", text)[0].strip()
    return "/" in head or head.startswith(".") or head.endswith((".whl", ".tar.gz", ".zip"))


def _build_system(project: Path) -> dict[str, Any]:
    """Return a project's `build-system`, or what PEP 517 prescribes where it has none."""
    system = {
        "requires": ["setuptools>=40.8", "wheel"],
        "build-backend": "setuptools.build_meta:__legacy__",
        "backend-path": [],
    }
    if (file := project / "pyproject.toml").exists():
        toml = import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
        try:
            system |= toml.loads(file.read_text(encoding="utf-8")).get("build-system", {})
        except ValueError as cause:
            _fail(f"{file} cannot be read: {cause}")
    return system


def _fail(message: str) -> NoReturn:
    sys.exit(f"ERROR: {message}")
