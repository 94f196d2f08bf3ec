"""A workspace interpreter's side of saving and loading its variables, directory and environment."""

from __future__ import annotations

import builtins
import json
import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..forking.inherited_state import InheritedState
from ..snippet import script
from ..snippet.warden_client import WardenClient
from ..system import proxy_variables

if TYPE_CHECKING:
    from ..system.messages.child import FromChild
    from ..system.messages.orders import SaveOrLoadFrame

_PACKAGE = "_warmgraph_variables"


class SavedState:
    """Saves and loads `__main__`. It is forked with the workspace, so branches share its start."""

    def __init__(self, warden: WardenClient, inherited: InheritedState) -> None:
        self._warden = warden
        self._inherited = inherited
        self._from_snapshot: dict[str, Any] | None = None

    def note_snapshot(self) -> None:
        """Remember the variables that the snapshot has, before the first call can change them."""
        if self._from_snapshot is None:
            self._from_snapshot = dict(_namespace())

    def start_afresh(self) -> None:
        """Keep only the snapshot's variables, and not those of a branch point."""
        namespace = _namespace()
        own = {name: namespace[name] for name in ("__file__", "__loader__") if name in namespace}
        namespace.clear()
        namespace.update(self._from_snapshot or {}, **own)

    def serve(self, job: SaveOrLoadFrame, modules: bytes, fd: int) -> FromChild:
        """Do one job with the save on the socket `fd`. Returns the frame that ends the job."""
        try:
            with _importable(job["sources"], modules if job["version"] == sys.hexversion else b""):
                if job["action"] == "digest":
                    values = _import("snapshot_values").SnapshotValues
                    report = values(
                        _namespace(), self._from_snapshot, script.work_directory()
                    ).digests()
                elif job["action"] == "save":
                    report = self._save(job, fd)
                else:
                    report = self._load(fd, job["env"])
        except BaseException as cause:
            return {"op": "refused", "message": f"{type(cause).__name__}: {cause}"}
        else:
            self._warden.send({"op": "var", "name": "report"}, json.dumps(report).encode())
            return {"op": "exit", "code": 0}
        finally:
            os.close(fd)

    def _save(self, job: SaveOrLoadFrame, fd: int) -> dict[str, str]:
        open_files = self._open_files()
        proxy_variables.forget(environment := dict(os.environ))
        header = {
            "python": sys.implementation.cache_tag,
            "work": script.work_directory(),
            "directory": _current_directory(),
            "environment": environment,
            "path": [entry for entry in sys.path if isinstance(entry, str)],
            "positions": open_files.positions(),
        }
        open_files.flush()
        extras = self._inherited.notebook.saved_state() | self._inherited.randomness.saved_state()
        # Before pickling imports modules of its own, which the program has not configured.
        settings = [each for each in job["settings"] if sys.modules.get(each["module"])]
        saving = _import("saving").Saving(_namespace(), self._from_snapshot, self._announce)
        with open(fd, "wb", closefd=False) as stream:
            return saving.write(stream, job | {"settings": settings}, header, extras)

    def _load(self, fd: int, env: dict[str, str]) -> dict[str, str]:
        module = _import("loading")
        loading = module.Loading(_namespace(), self._from_snapshot, self._announce)
        with open(fd, "rb", closefd=False) as stream:
            header = module.read_header(stream)
            if header["python"] != sys.implementation.cache_tag:  # its functions are bytecode
                raise ValueError(f"it was made by {header['python']}, another version of Python")
            _restore_surroundings(header)
            script.set_environment(env)
            self._inherited.notebook.packages.refresh()
            path, environment, directory = sys.path[:], dict(os.environ), _current_directory()
            dropped = loading.read(stream, header, script.work_directory())
        if header["modules"]:  # whose code has run again, and may have changed these
            sys.path[:] = path
            _replace_environment(environment)
            with suppress(OSError):
                os.chdir(directory)
        open_files = self._open_files()
        open_files.flush()  # now, so that the service can undo what importing has written
        open_files.restore(header["positions"])
        self._inherited.randomness.restore(loading.extras)
        self._inherited.notebook.restore(loading.extras)
        return dropped

    def _open_files(self) -> Any:
        work = script.work_directory()
        return _import("open_files").OpenFiles(work, self._inherited.file_objects)

    def _announce(self, name: str) -> None:
        """Tell the warden which variable is next, so that it can be named if the process dies."""
        self._warden.send({"op": "importing", "module": name})


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _current_directory() -> str:
    with suppress(OSError):
        return os.getcwd()
    return script.work_directory()


def _restore_surroundings(header: dict[str, Any]) -> None:
    """Set the environment, `sys.path` and the directory. The cell may have another path by now."""
    old, new = os.path.dirname(header["work"]), os.path.dirname(script.work_directory())

    def moved(text: str) -> str:
        return text.replace(f"{old}/", f"{new}/")

    _replace_environment({name: moved(value) for name, value in header["environment"].items()})
    saved = [moved(entry) for entry in header["path"]]
    # On another node, the interpreter's own directories may be elsewhere.
    lost = [entry for entry in saved if not os.path.exists(entry)]
    sys.path[:] = saved + [entry for entry in sys.path if lost and entry not in saved]
    sys.path_importer_cache.pop(script.work_directory(), None)
    with suppress(OSError):
        os.chdir(moved(header["directory"]))


def _replace_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    script.set_environment(environment)


def _import(name: str) -> Any:
    return import_module(f"{_PACKAGE}.{name}")


class _Finder:
    """Finds and loads the modules that the service has sent."""

    def __init__(self, sources: dict[str, str], compiled: dict[str, bytes]) -> None:
        self._sources = sources
        self._compiled = compiled

    def find_spec(self: Any, name: str, *_: object) -> ModuleSpec | None:
        if name.partition(".")[0] != _PACKAGE:
            return None
        return ModuleSpec(name, self, is_package=name == _PACKAGE)

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if not (name := module.__name__.partition(".")[2]):
            return
        if name in self._compiled:
            code = marshal.loads(self._compiled[name])
        else:
            code = compile(self._sources[name], f"<{name}>", "exec", dont_inherit=True)
        if name == "cloudpickle":  # it gives its own to each function that it loads
            vars(module)["__builtins__"] = vars(builtins)
        # A file such as the program's own uuid.py must not stand in for the standard library.
        path = sys.path[:]
        sys.path[:] = [entry for entry in path if entry not in ("", script.work_directory())]
        try:
            exec(code, vars(module))
        finally:
            sys.path[:] = path


@contextmanager
def _importable(sources: dict[str, str], compiled: bytes) -> Iterator[None]:
    """Let a block import the package `variables`, and take it out of sight afterwards."""
    finder: Any = _Finder(sources, marshal.loads(compiled) if compiled else {})
    sys.meta_path.append(finder)  # ahead of the others, it would make preloaded modules stale
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in ["", *(f".{each}" for each in sources)]:
            sys.modules.pop(_PACKAGE + name, None)
