"""The annotations that fit. Monty evaluates none, so they are those that CPython cannot fail on."""

from __future__ import annotations

import ast

from .allowed import GENERICS
from .names import Names, misfit_at

_DEEPEST = 10


def check_annotation(node: ast.expr | None, names: Names) -> None:
    """Raise Misfit unless an annotation is a string or a well-formed plain type."""
    match node:
        case None | ast.Constant(str()):
            pass
        case _:
            _check(node, names, 0)


def _check(node: ast.expr, names: Names, depth: int) -> None:
    """Check one part of an annotation, and the parts inside it."""
    match node:
        case _ if depth > _DEEPEST:
            raise misfit_at(node, "an annotation that is nested too deeply")
        case ast.Constant(None):
            return
        case ast.BinOp(left, ast.BitOr(), right) if not isinstance(left, ast.Constant):
            parts = [left, right]
        case ast.Subscript(generic, inside):
            name = _type_named(generic, names)
            parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            if not parts or GENERICS[name] not in (None, len(parts)):
                raise misfit_at(node, "an annotation with the wrong number of parameters")
            match name, parts:
                case "tuple" | "typing.Tuple", [item, ast.Constant(value)] if value is ...:
                    parts = [item]
        case _:
            if _type_named(node, names) in ("typing.Optional", "typing.Union"):
                raise misfit_at(node, "an annotation with the wrong number of parameters")
            return
    for part in parts:
        _check(part, names, depth + 1)


def _type_named(node: ast.expr, names: Names) -> str:
    """Return the listed type that an expression names, or raise Misfit."""
    match node:
        case ast.Name() if (name := names.use(node)) in GENERICS:
            return name
        case ast.Attribute(ast.Name() as module, member) if (
            name := f"{names.use(module)}.{member}"
        ) in GENERICS:
            return name
    raise misfit_at(node, "an annotation that is not a plain type")
