"""Compiles a snippet as it is, but for keeping the value of a final expression."""

from __future__ import annotations
import __future__

import ast
from collections.abc import Sequence
from types import CodeType, TracebackType
from typing import NamedTuple

# Not an identifier, and set by the very last instruction, so no snippet can see it.
FINAL_VALUE = "<final value>"
_STORE = ast.Store()
_STICKY_FLAGS = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag

# Of the `__future__` imports in setup code and earlier calls, which hold for all that follows.
future_flags = 0


class CompiledScript(NamedTuple):
    """A snippet's code object, with the lines on which its last statement stands."""

    code: CodeType
    last_lines: range
    final_line: int = 1
    first_imports: Sequence[tuple[str, list[str]]] = ()  # see `_first_imports`

    def exited_in_last_statement(self, traceback: TracebackType | None) -> bool:
        """Return whether the last statement itself exited, as `sys.exit(main())` does."""
        if traceback is None or traceback.tb_lineno not in self.last_lines:
            return False
        inner = traceback.tb_next
        return inner is None or inner.tb_frame.f_globals.get("__name__") == "_sitebuiltins"


def keep_future_imports(code: CodeType) -> None:
    """Have all later code compiled with the `__future__` imports that this code has."""
    global future_flags
    future_flags |= code.co_flags & _STICKY_FLAGS


def compile_script(
    source: bytes, path: str, may_await: bool, must_await: bool = False
) -> CompiledScript:
    """Compile source so that a final expression is assigned to the global `FINAL_VALUE`.

    With `must_await` the code is a coroutine, even if it awaits nothing.
    """
    flags = future_flags | (ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if may_await else 0)
    try:
        tree = compile(source, path, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        first_imports = _first_imports(tree.body)
        last_lines = _last_lines(tree.body)
        final_line = tree.body[-1].lineno if tree.body else 1
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            place = vars(last)  # its position, once its value has been taken out
            value = place.pop("value")
            tree.body[-1] = ast.Assign([ast.Name(FINAL_VALUE, _STORE, **place)], value, **place)
        if must_await:
            tree.body += ast.parse("if 0: await 0").body
        code = compile(tree, path, "exec", flags, dont_inherit=True)
        return CompiledScript(code, last_lines, final_line, first_imports)
    except RecursionError:  # the compiler itself goes deeper than its trees of Python objects do
        return CompiledScript(compile(source, path, "exec", flags, dont_inherit=True), range(0))


def _first_imports(body: list[ast.stmt]) -> list[tuple[str, list[str]]]:
    """Return the modules that are imported before all else, each with the names taken from it."""
    found: list[tuple[str, list[str]]] = []
    for statement in body:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                found += _with_packages(alias.name, [])
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            found += _with_packages(statement.module, [alias.name for alias in statement.names])
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break
    return found


def _with_packages(module: str, taken: list[str]) -> list[tuple[str, list[str]]]:
    """Return a module after the packages that hold it, in the order of their imports."""
    package = module.rpartition(".")[0]
    return [*(_with_packages(package, []) if package else ()), (module, taken)]


def _last_lines(body: list[ast.stmt]) -> range:
    """Return the lines of a final expression or `raise`, also under an `if`, or an empty range."""
    while body and isinstance(last := body[-1], ast.If) and not last.orelse:
        body = last.body
    if not body or not isinstance(last := body[-1], (ast.Expr, ast.Raise)):
        return range(0)
    if len(body) > 1 and body[-2].end_lineno == last.lineno:  # a line cannot tell the two apart
        return range(0)
    return range(last.lineno, (last.end_lineno or last.lineno) + 1)
