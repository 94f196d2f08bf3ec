"""The statements that fit."""

from __future__ import annotations

import ast
from collections.abc import Collection

from . import allowed
from .allowed import ERROR, FUNCTION, ITEMS, PLAIN, SET, STREAM
from .annotations import check_annotation
from .expressions import DEEPEST, Expressions, is_set, unlisted
from .names import CALLBACK, Names, misfit_at
from .repairs import Repairs

_IMPORTABLE = frozenset((*allowed.MEMBERS, *allowed.CONSTANTS, *allowed.GENERICS))


def check(
    tree: ast.Module, inputs: Collection[str], callbacks: Collection[str], streams: bool = False
) -> Repairs:
    """Return the places to repair before Monty runs the code, or raise Misfit.

    Less fits in a run that calls back or streams, since it may not be able to move to another rung.
    """
    names = Names(inputs, callbacks)
    expressions = Expressions(names, bool(callbacks) or streams)
    _Statements(names, expressions).block(tree.body)
    names.confirm()
    return expressions.repairs


class _Statements:
    """Checks statements against the subset. Each method raises Misfit for one that is outside."""

    def __init__(self, names: Names, expressions: Expressions) -> None:
        self._names, self._values = names, expressions

    def block(self, body: list[ast.stmt], may_repeat: bool = False) -> None:
        """Check a list of statements. `may_repeat` is for the body of a loop or a function."""
        values = self._values
        before = values.may_repeat
        values.may_repeat |= may_repeat
        values.depth += 1
        for node in body:
            if values.depth > DEEPEST:
                raise misfit_at(node, "code that is nested too deeply")
            self._statement(node, is_certain=values.depth == 1)
        values.depth -= 1
        values.may_repeat = before

    def _statement(self, node: ast.stmt, is_certain: bool) -> None:
        values = self._values
        match node:
            case ast.Expr(value) | ast.Return(value):
                values.check(value)
            case ast.Assign(targets, value):
                self._assignment(targets, value, is_certain)
            case ast.AnnAssign(ast.Name() as target, annotation, ast.expr() as value):
                self._assignment([target], value, is_certain)
                check_annotation(annotation, self._names)
            case ast.AnnAssign():
                raise misfit_at(node, "an annotation without a name and a value")
            case ast.AugAssign(target, op, value) if not isinstance(op, ast.MatMult):
                if isinstance(target, ast.Name):
                    values.check(target)
                values.check(value)
                values.target(target)
            case ast.Assert(test, message):
                values.check(test, SET)
                values.check(message)
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                before = values.may_repeat
                values.may_repeat |= isinstance(node, ast.While)
                values.check(test, SET)
                self.block(body)
                self.block(orelse)
                values.may_repeat = before
            case ast.For(target, items, body, orelse):
                values.check(items, ITEMS)
                values.target(target)
                self.block(body, may_repeat=True)
                self.block(orelse)
            case ast.FunctionDef():
                self._function(node, is_certain)
            case ast.Pass() | ast.Break() | ast.Continue():
                pass
            case ast.Global() | ast.Nonlocal():
                self._names.declare(node)
            case ast.Import() | ast.ImportFrom():
                self._import(node, is_certain)
            case ast.Raise():
                self._raise(node)
            case ast.Try():
                self._try(node)
            case _:
                raise unlisted(node)

    def _assignment(self, targets: list[ast.expr], value: ast.expr, is_certain: bool) -> None:
        kind = accepted = PLAIN
        match targets:
            case [ast.Name()] if is_set(value):
                kind = accepted = SET
            case [ast.Name()] if isinstance(value, ast.Lambda) and self._values.may_repeat:
                kind = accepted = FUNCTION
            case [ast.Tuple() | ast.List()]:
                accepted = ITEMS if self._values.may_have_effects else STREAM
        self._values.check(value, accepted)
        for target in targets:
            self._values.target(target, kind, is_certain)

    def _function(self, node: ast.FunctionDef, is_certain: bool) -> None:
        if node.decorator_list or getattr(node, "type_params", None):
            raise misfit_at(node, "a decorator" if node.decorator_list else "type parameters")
        parameters = self._values.parameters(node)
        for annotation in (*(parameter.annotation for parameter in parameters), node.returns):
            check_annotation(annotation, self._names)
        kind = FUNCTION if self._values.may_repeat else PLAIN
        self._names.bind(node, node.name, kind=kind, is_certain=is_certain)
        self._names.enter()
        for parameter in parameters:
            self._names.bind(parameter, parameter.arg)
        self.block(node.body, may_repeat=True)
        self._names.leave()

    def _import(self, node: ast.Import | ast.ImportFrom, is_certain: bool) -> None:
        prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = prefix + alias.name
            if name == "__future__.annotations" and not alias.asname:
                continue
            if name not in (_IMPORTABLE if prefix else allowed.MODULES) or name == "__future__":
                raise misfit_at(node, f"an import of {name}")
            # Monty would not notice an annotation that names what was never imported.
            if name.startswith("typing") and not is_certain:
                raise misfit_at(node, "an import of typing below the top level")
            self._names.bind(node, alias.asname or alias.name, name, is_certain=is_certain)

    def _raise(self, node: ast.Raise) -> None:
        match node.exc:
            case _ if node.cause:
                raise misfit_at(node, "`raise ... from`")
            case None:
                return
            case ast.Name() as kind:
                self._exception(kind, allowed.EXCEPTIONS, "raises")
            case ast.Call(kind, ([] | [ast.Constant(str()) | ast.JoinedStr()]) as message, []):
                self._exception(kind, allowed.EXCEPTIONS, "raises")
                self._values.check(message[0] if message else None)
            case _:
                raise misfit_at(node, "an exception that is given more than a literal message")
        self._values.repairs.raises.append(node)

    def _exception(self, node: ast.expr, listed: Collection[str], verb: str) -> None:
        """Raise Misfit unless an expression names one of the `listed` exceptions."""
        if not isinstance(node, ast.Name) or self._names.use(node) not in listed:
            raise misfit_at(node, f"code that {verb} {getattr(node, 'id', 'what it works out')}")

    def _try(self, node: ast.Try) -> None:
        if node.finalbody:
            raise misfit_at(node, "`finally`")
        self.block(node.body)
        only_calls_back = all(map(self._is_only_a_callback, node.body))
        if only_calls_back:
            listed = allowed.EXCEPTIONS
        elif self._values.may_have_effects:
            # After an effect, a doubtful error can no longer move the run to another rung.
            listed = allowed.CATCHABLE
        else:
            listed = allowed.CATCHABLE_WITHOUT_CALLBACKS
        for handler in node.handlers:
            caught = handler.type
            if caught is None and not only_calls_back:
                raise misfit_at(handler, "code that catches everything")
            for kind in caught.elts if isinstance(caught, ast.Tuple) else filter(None, [caught]):
                self._exception(kind, listed, "catches")
            if handler.name:
                if self._values.may_have_effects and not only_calls_back:
                    raise misfit_at(
                        handler, "a named exception of its own, in a run that calls back or streams"
                    )
                self._names.bind(handler, handler.name, kind=ERROR)
            if not self._values.may_have_effects:
                self._values.repairs.handlers.append(handler)
            self.block(handler.body)
        self.block(node.orelse)

    def _is_only_a_callback(self, node: ast.stmt) -> bool:
        """Return whether nothing but a callback can fail in a statement."""
        match node:
            case ast.Expr(value) | ast.Return(value) | ast.Assign([ast.Name()], value):
                waiting = [value]
            case _:
                return False
        while waiting:
            match waiting.pop():
                case None | ast.Constant() | ast.Name():
                    pass
                case ast.List(parts) | ast.Tuple(parts):
                    waiting += parts
                case ast.Dict(keys, parts) if all(isinstance(key, ast.Constant) for key in keys):
                    waiting += parts
                case ast.Call(ast.Name(name), parts, keywords) if all(k.arg for k in keywords):
                    meaning = self._names.meaning(name)
                    if meaning != CALLBACK and (meaning != "print" or keywords):
                        return False
                    waiting += (*parts, *(keyword.value for keyword in keywords))
                case _:
                    return False
        return self._values.may_have_effects
