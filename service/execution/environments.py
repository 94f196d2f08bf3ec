"""Works out every distribution that a run or a workspace could import, for the history."""

import sys
import time
from collections.abc import Iterable

from cachetools import LRUCache

from ...kg import Environment, KnowledgeGraph, Snapshot, Source
from ...kg.core.model import distribution_name
from ..rungs.interpreter import GuestPython
from ..rungs.protocol import Rungs
from .memo import Memo

Distribution = tuple[str, str, Source]  # a name, a version, and where it comes from

_NOTHING = Environment(())
# A folder's time has a coarse grain, so a listing made this soon after a change may miss the next.
_SETTLING_NS = 1_000_000_000


class Environments:
    """Gives runs and workspaces their environments. Where it cannot be sure, it lists too much."""

    def __init__(self, graph: KnowledgeGraph, rungs: Rungs, guests: GuestPython) -> None:
        self._graph = graph
        self._rungs = rungs
        self._guests = guests
        self._known = Memo[tuple[object, ...], Environment](1024)
        self._captured = LRUCache[str, Environment](10_000)
        self._stamp: list[int] | None = None
        self._installed = _NOTHING
        self._known_to_graph = graph.tree.interpreter

    def of(self, snapshot_id: str, rung: str, node: str | None = None) -> Environment:
        """Return the environment of a child of a snapshot, on a rung."""
        if snapshot_id in self._captured:
            return self.refreshed(self._captured[snapshot_id], rung, node)
        installed = self._installed_on(rung, node)
        if self._graph.tree.interpreter is not self._known_to_graph:
            self._known_to_graph = self._graph.tree.interpreter
            self._known.clear()
        key = (snapshot_id, rung, installed, self._graph.routes.edition)
        if (found := self._known.get(key)) is None:
            snapshot = self._graph.tree.find(snapshot_id)
            found = self._known[key] = self._of_snapshot(snapshot, rung, installed)
        return found

    def refreshed(self, environment: Environment, rung: str, node: str | None) -> Environment:
        """Return a running process's environment, with what the interpreter has gained since.

        It keeps the versions that have been replaced, since it may have imported them.
        """
        if environment is _NOTHING and not self._can_import_libraries(rung):
            return environment
        installed = self._installed_on(rung, node)
        key = (environment, installed)
        if (found := self._known.get(key)) is None:
            found = _combined(environment.held, installed.held)
            if found.held == environment.held:
                found = environment
            self._known[key] = found
        return found

    def capture(self, snapshot_id: str, environment: Environment) -> None:
        """Record the environment of the workspace from which a branch point was made."""
        self._captured[snapshot_id] = environment

    def _of_snapshot(self, snapshot: Snapshot, rung: str, installed: Environment) -> Environment:
        tops = {module.partition(".")[0] for module in snapshot.provides}
        has_libraries = not tops <= sys.stdlib_module_names
        if not self._can_import_libraries(rung) and not (
            has_libraries and "PurePythonLibraries" in self._graph.routes.shown(rung)
        ):
            return _NOTHING
        below = list(installed.held)
        if installed is self._installed and (has_libraries or snapshot.has_state):
            # Until the service has noticed an upgrade, the parent has the old version in memory.
            below += _with_source("interpreter", self._known_to_graph)
        return _combined(_with_source("layer", snapshot.holds), below)

    def _can_import_libraries(self, rung: str) -> bool:
        shown = self._graph.routes.shown(rung)
        return not shown or "ThirdPartyLibraries" in shown

    def _installed_on(self, rung: str, node: str | None) -> Environment:
        """Return what a rung's interpreter has now: the same object, until that changes."""
        if own := self._rungs.own_distributions(rung, node):
            if (found := self._known.get(own)) is None:
                found = self._known[own] = Environment(tuple(sorted(_with_source(*own))))
            return found
        interpreter = self._guests.interpreter
        stamp = interpreter.package_stamp()
        if stamp != self._stamp:
            held = tuple(sorted(_with_source("interpreter", interpreter.distributions().items())))
            if held != self._installed.held:
                self._installed = Environment(held)
            is_settled = abs(time.time_ns() - max(stamp, default=0)) > _SETTLING_NS
            self._stamp = stamp if is_settled else None
        return self._installed


def with_added(
    environment: Environment, pins: Iterable[tuple[str, str]], replaces: bool = True
) -> Environment:
    """Return a workspace's environment with these packages, which may replace any that it had.

    Those that are in a directory of their own are never replaced.
    """
    added = _with_source("workspace", pins)
    names = {name for name, _, _ in added if replaces}
    kept = [each for each in environment.held if each[0] not in names or each[2] == "directory"]
    return Environment(tuple(sorted({*added, *kept})))


def with_apart(environment: Environment, pins: Iterable[tuple[str, str]]) -> Environment:
    """Return a workspace's environment with packages that pip has put in a directory of their own.

    That is a `--target` or a virtual environment, so they hide no other version.
    """
    return Environment(tuple(sorted({*environment.held, *_with_source("directory", pins)})))


def held_apart(environment: Environment) -> list[tuple[str, str]]:
    """Return the names and versions that `with_apart` has added."""
    return [(name, version) for name, version, source in environment.held if source == "directory"]


def _combined(first: Iterable[Distribution], below: Iterable[Distribution]) -> Environment:
    """Return all of `first`, and those from `below` that no layer or workspace hides."""
    held = set(first)
    hidden = {name for name, _, source in held if source in ("layer", "workspace")}
    held.update(each for each in below if each[0] not in hidden)
    return Environment(tuple(sorted(held)))


def _with_source(source: Source, pins: Iterable[tuple[str, str]]) -> list[Distribution]:
    return [(distribution_name(name), version, source) for name, version in pins]
