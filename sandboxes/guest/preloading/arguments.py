"""Notices when an import uses the program's arguments. The others do not depend on them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import internals

# A request's `args` are added to these very lists. A program may put others in their place.
ARGV, _ORIG_ARGV = sys.argv, sys.orig_argv
# Every method of a list that can tell what it holds, or change that.
_METHODS = [
    *(name for name in vars(list) if not name.startswith("_")),
    *("__getitem__", "__setitem__", "__delitem__", "__len__", "__contains__", "__repr__"),
    *("__iter__", "__reversed__", "__add__", "__iadd__", "__mul__", "__rmul__", "__imul__"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
]


@contextmanager
def reporting_uses(report: Callable[[], None]) -> Iterator[None]:
    """Report each use that Python code makes of `sys.argv` or `sys.orig_argv` during the block."""

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            report()
            return method(*args, **kwargs)

        return call

    methods = {name: reporting(getattr(list, name)) for name in _METHODS}
    # Python asks this before the `__add__` of a plain list on the left, which would read unseen.
    methods["__radd__"] = reporting(lambda *_: NotImplemented)
    methods["__new__"] = lambda _, *items: list(*items)  # so that a copy is a plain list
    watched = type("list", (list,), {"__slots__": (), "__module__": "builtins", **methods})
    with internals.with_class(ARGV, watched), internals.with_class(_ORIG_ARGV, watched):
        yield
