"""Gives a `__main__` to the processes that `multiprocessing` starts by `spawn` or `forkserver`.

Python runs the main script again in each. After setup code, the setup and main.py are run again in
just that way. A workspace's calls are not, since they may have done anything. Instead, the
statements that define its functions and classes are run, and the globals that those mention are
pickled. `programs.spawned_main` is the other end.
"""

from __future__ import annotations

import ast
import linecache
import marshal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .. import programs
from ..snippet import compiling, script
from .sources import SourceFiles

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


class _Binding(NamedTuple):
    """A statement at the top level of a file, which binds a global."""

    path: str
    statement: ast.stmt


class _MainBuilder:
    """An object that builds `__main__` in the process that unpickles it."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._plan["program"], {"plan": self._plan})


def patch_spawn(sources: SourceFiles, spawn: Any) -> None:
    """Have `multiprocessing.spawn` send a `_MainBuilder` in place of the path of a script."""
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        if path := data.pop("init_main_from_path", None):
            surroundings = {key: data[key] for key in ("name", "sys_path", "sys_argv", "dir")}
            data["main"] = _MainBuilder(
                _plan(sources) | {"file": path, "surroundings": surroundings}
            )
        return data

    spawn.get_preparation_data = get_preparation_data


def _plan(sources: SourceFiles) -> dict[str, Any]:
    """Return what `programs.spawned_main` needs in order to build `__main__`."""
    paths = sources.newest_last()
    plan: dict[str, Any] = {key: [] for key in ("scripts", "values", "statements", "attributes")}
    plan["program"] = f"{programs.TEXTS['spawned_main']}\nbuild_main(plan)"
    plan["sources"] = {path: linecache.getlines(path) for path in paths}
    if sources.call_count:
        _add_definitions(plan, _bindings(sources, paths))
    else:
        for path in paths:
            code = compile(sources.text(path), path, "exec", dont_inherit=True)
            plan["scripts"].append((marshal.dumps(code), path != script.main_path()))
    return plan


def _add_definitions(plan: dict[str, Any], bindings: dict[str, list[_Binding]]) -> None:
    """Add the functions and classes of `__main__` to a plan, with the globals that they mention."""
    namespace = dict(vars(sys.modules["__main__"]))
    wanted = [name for name in bindings if _is_defined_here(name, namespace.get(name))]
    for name in wanted:  # which grows
        value = namespace[name]
        if not _is_defined_here(name, value) and (pickled := _pickled(value)):
            plan["values"].append((name, pickled))
            continue
        for path, statement in _statements_for(value, bindings.get(name, [])):
            module = ast.Module([statement], [])
            with suppress(SyntaxError):  # such as an `await`
                code = compile(module, path, "exec", compiling.future_flags, dont_inherit=True)
                plan["statements"].append((name, marshal.dumps(code)))
            mentioned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            wanted += sorted((mentioned & namespace.keys()) - {*wanted, "__name__", "__builtins__"})
        plan["attributes"] += [(name, *each) for each in _changeable_attributes(value)]


def _is_defined_here(name: str, value: Any) -> bool:
    """Return whether a value is a function or class that pickle would look up under `name`."""
    with suppress(Exception):
        return callable(value) and value.__module__ == "__main__" and value.__name__ == name
    return False


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):
        return import_module("pickle").dumps(value, -1)
    return None


def _statements_for(value: Any, bindings: list[_Binding]) -> list[_Binding]:
    """Return the statements that make a value again, if running them can do no harm."""
    if isinstance(value, ModuleType):  # `import a.b` and `import a.c` both bind `a`
        return [each for each in bindings if isinstance(each.statement, _IMPORTS)]
    if type(value) is FunctionType:  # the last `def` may be in a branch that was not taken
        code = value.__code__
        for path, statement in bindings:
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            if path == code.co_filename and code.co_firstlineno in lines:
                return [_Binding(path, statement)]
    # Making a file object again, for one, could empty its file.
    is_harmless = callable(value) or type(value).__module__ == "_thread"
    return bindings[-1:] if is_harmless else []


def _changeable_attributes(value: Any) -> Iterator[tuple[str, bytes]]:
    """Yield a class's data, or a function's defaults, which its statement may not give again."""
    if type(value) is FunctionType:
        found = {name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__")}
    elif isinstance(value, type):
        found = {
            name: each
            for name, each in vars(value).items()
            if not name.endswith("_") and not hasattr(type(each), "__get__")
        }
    else:
        return
    for name, each in found.items():
        if pickled := _pickled(each):
            yield name, pickled


def _bindings(sources: SourceFiles, paths: list[str]) -> dict[str, list[_Binding]]:
    """Return, for each global, the statements that bind it, oldest first."""
    found: dict[str, list[_Binding]] = {}
    for path in paths:
        with suppress(SyntaxError, ValueError):  # a call that never ran
            for name, statement in _bound_in(ast.parse(sources.text(path))):
                found.setdefault(name, []).append(_Binding(path, statement))
    return found


def _bound_in(block: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each name that a block defines, imports or assigns to, with that statement."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, _DEFINITIONS):
            yield node.name, node
        elif isinstance(node, _IMPORTS):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], node
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from _assigned(target, node.value, node)
        elif not isinstance(node, ast.expr):
            yield from _bound_in(node)


def _assigned(
    target: ast.expr, value: ast.expr | None, place: ast.stmt
) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each name in an assignment's target, with a statement that assigns to it alone."""
    if isinstance(target, ast.Name) and value:
        yield target.id, ast.copy_location(ast.Assign([target], value), place)
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for one_target, one_value in zip(target.elts, value.elts, strict=False):
            yield from _assigned(one_target, one_value, place)
