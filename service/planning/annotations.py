"""Finds an annotation whose meaning depends on the version of Python."""

import ast
import builtins
import typing
from collections.abc import Collection, Iterator

_BUILTINS = frozenset(vars(builtins))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def early_annotation(tree: ast.Module, given: Collection[str]) -> str | None:
    """Return a name that an annotation uses before it is bound. Only from 3.14 is that no error."""
    return next(_early_names(tree.body, {*given, *_BUILTINS}), None)


def _early_names(body: list[ast.stmt], bound: set[str]) -> Iterator[str]:
    """Yield the names that annotations in `body` use before they are bound. `bound` grows."""
    for statement in body:
        match statement:
            case ast.ImportFrom(module="__future__"):
                if any(alias.name == "annotations" for alias in statement.names):
                    return
            case ast.ImportFrom(module="typing", names=[ast.alias(name="*")]):
                bound.update(typing.__all__)
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                bound.update(alias.asname or alias.name.partition(".")[0] for alias in names)
            case ast.Assign(targets=targets):
                bound.update(each.id for each in targets if isinstance(each, ast.Name))
            case ast.AnnAssign():
                yield from _unbound_names(statement.annotation, bound)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                for each in ast.walk(statement.args):
                    if isinstance(each, ast.arg):
                        yield from _unbound_names(each.annotation, bound)
                yield from _unbound_names(statement.returns, bound)
        for field in ("body", "orelse", "finalbody"):
            if inner := getattr(statement, field, None):
                yield from _early_names(inner, {*bound})
        if isinstance(statement, (ast.ClassDef, *_FUNCTIONS)):
            bound.add(statement.name)


def _unbound_names(annotation: ast.expr | None, bound: Collection[str]) -> Iterator[str]:
    """Yield the names in an annotation that are not in `bound`."""
    for node in ast.walk(annotation) if annotation else ():
        if isinstance(node, ast.Name) and node.id not in bound:
            yield node.id
