"""Builds `__main__` in a process that `multiprocessing` has spawned. See `notebook.spawning`."""

from __future__ import annotations

import linecache
import marshal
import os
import pickle
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from multiprocessing import spawn
from types import ModuleType
from typing import Any


def build_main(plan: dict[str, Any]) -> None:
    """Replace `__main__` with a module that has what `plan` describes."""
    spawn.prepare(plan["surroundings"])
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    main.__file__ = plan["file"]
    for path, lines in plan["sources"].items():
        linecache.cache[path] = (0, None, lines, path)
    for code, is_setup in plan["scripts"]:
        with ExitStack() as muting:
            if is_setup:  # what it prints is no part of a run's output
                nowhere = muting.enter_context(open(os.devnull, "w"))
                muting.enter_context(redirect_stdout(nowhere))
                muting.enter_context(redirect_stderr(nowhere))
            exec(marshal.loads(code), vars(main))
    _define(plan["values"], plan["statements"], vars(main))
    for name, attribute, pickled in plan["attributes"]:
        with suppress(Exception):  # such as an enum's member
            setattr(vars(main)[name], attribute, pickle.loads(pickled))
    _pass_on(plan)


def _define(values: list[Any], statements: list[Any], namespace: dict[str, Any]) -> None:
    """Load the values and run the statements. Each may need others, so failures are repeated."""
    pending = [(name, data, False) for name, data in values]
    pending += [(name, data, True) for name, data in statements]
    while True:
        failures = {}
        for step in pending:
            name, data, is_statement = step
            try:
                if is_statement:
                    exec(marshal.loads(data), namespace)
                else:
                    namespace[name] = pickle.loads(data)
            except Exception as error:
                failures[step] = error
        if len(failures) == len(pending):
            break
        pending = list(failures)
    for (name, _, _), error in failures.items():
        print(f"A spawned process goes without {name}: {error!r}", file=sys.stderr)


def _pass_on(plan: dict[str, Any]) -> None:
    """Have the processes that this one spawns build the same `__main__`."""
    original = spawn.get_preparation_data

    class Starter:
        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (plan["program"], {"plan": plan})

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        data.pop("init_main_from_path", None)
        return data | {"main": Starter()}

    spawn.get_preparation_data = get_preparation_data
