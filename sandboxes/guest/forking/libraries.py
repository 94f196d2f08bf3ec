"""Follows the ontology's :ForkRule statements: stops libraries' pools, and starts them again."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from .. import cpython
from ..snippet.finalisers import FrozenObjects
from ..system import procfs
from . import mappings

if TYPE_CHECKING:
    from ..system.messages.orders import ForkRuleFields


_IS_COLLECTED = 1 << 14  # Py_TPFLAGS_HAVE_GC


class Libraries:
    """The rules for forking libraries, and what is to be started again after a fork."""

    def __init__(self, frozen: FrozenObjects) -> None:
        self.rules: list[ForkRuleFields] = []
        self._frozen = frozen
        # The collector lists no frozen object, so those that a rule has asked for are remembered.
        self._seen: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._after_fork: list[Callable[[], object]] = []

    def stop_pools(self) -> None:
        """Run each rule's :beforeFork. What one fails to stop is left for the checks to find."""
        for rule in self.rules:
            if rule["before"] and (not rule["module"] or sys.modules.get(rule["module"])):
                self._follow(rule)
        gc.collect()  # a pool that has been stopped may hold its pipes in a cycle
        _stop_multiprocessing_helpers()

    def restart_pools(self) -> None:
        """Run the :afterFork of each rule that stopped something, latest first."""
        while self._after_fork:
            self._after_fork.pop()()

    def rule_for_threads_in(self, library: str) -> ForkRuleFields | None:
        """Return the rule that describes the threads of a native library, if there is one."""
        return next(
            (rule for rule in self.rules if library and fnmatchcase(library, rule["threads_in"])),
            None,
        )

    def instances(self, kind: type) -> list[Any]:
        """Return the objects of a class, with those of a native one that the collector omits."""
        objects = gc.get_objects()
        if not kind.__flags__ & _IS_COLLECTED:
            objects = gc.get_referents(*objects, vars(sys.modules["__main__"]))
        objects += [*self._frozen.with_finalisers(), *self._seen.values()]
        kinds = {each for each in set(map(type, objects)) if kind in each.__mro__}
        found = {id(each): each for each in objects if type(each) in kinds}
        objects.clear()  # it may hold itself
        with suppress(TypeError):
            self._seen.update(found)
        return list(found.values())

    def _follow(self, rule: ForkRuleFields) -> None:
        """Run one rule's :beforeFork for each of its pools, and keep its :afterFork for later."""
        shared = {
            "module": sys.modules.get(rule["module"]),
            "instances": self.instances,
            "libraries": _loaded_libraries,
            "children": partial(procfs.children_of, os.getpid()),
        }
        with suppress(Exception):
            for pool in eval(rule["pools"], shared):
                with suppress(Exception):
                    names = shared | {"pool": pool}
                    after = compile(rule["after"], "<:afterFork>", "exec", dont_inherit=True)
                    exec(compile(rule["before"], "<:beforeFork>", "exec", dont_inherit=True), names)
                    if rule["after"]:
                        self._after_fork.append(partial(exec, after, names))


def _stop_multiprocessing_helpers() -> None:
    """End the fork server and the resource tracker, if nothing needs them. Both start on demand.

    The tracker waits for every process that it serves, and then removes their shared memory.
    """
    helpers = cpython.multiprocessing_helpers()
    if not helpers or procfs.names_in("/dev/shm"):
        return
    descendants = {child for pid in (os.getpid(), *helpers) for child in procfs.children_of(pid)}
    if descendants == helpers.keys():
        for stop in helpers.values():
            stop()


def _loaded_libraries(pattern: str) -> list[ctypes.CDLL]:
    """Return the native libraries in this process whose file names match a glob."""
    paths = {each.path for each in mappings.of_this_process()}
    matching = [path for path in paths if fnmatchcase(os.path.basename(path), pattern)]
    return [ctypes.CDLL(path, os.RTLD_NOLOAD) for path in sorted(matching)]
