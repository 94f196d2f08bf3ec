"""Edits to code that fits, at the few places where Monty alone would give another answer."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from .prelude import PREFIX

_REPLACED = frozenset(("enumerate", "filter", "map", "reversed", "sum", "zip", "FINAL_VAR"))


@dataclass
class Repairs:
    """The places to edit, noted while code is checked. Only `apply` changes the tree."""

    builtins: list[ast.Name] = field(default_factory=list)
    generators: list[ast.Call] = field(default_factory=list)  # whose first argument is one
    fields: list[ast.FormattedValue] = field(default_factory=list)
    slices: list[ast.Subscript] = field(default_factory=list)
    handlers: list[ast.ExceptHandler] = field(default_factory=list)
    raises: list[ast.Raise] = field(default_factory=list)
    callbacks: set[str] = field(default_factory=set)
    _needed: set[str] = field(default_factory=set)

    def note_builtin(self, node: ast.Name, meaning: str | None = None) -> None:
        """Note a use of a built-in, if the prelude has a replacement for it."""
        if (meaning or node.id) in _REPLACED:
            self.builtins.append(node)

    def apply(self, tree: ast.Module, sums_plainly: bool) -> set[str]:
        """Edit the tree. Return the parts of the prelude that it now calls: none if unchanged."""
        for name in self.builtins:
            if name.id != "sum" or sums_plainly:
                name.id = self._helper(name.id).id
        for formatted in self.fields:
            formatted.value = self._call("formattable", formatted.value)
        for subscript in self.slices:
            subscript.value = self._call("sliceable", subscript.value)
        for handler in self.handlers:
            is_read = ast.Constant(handler.name is not None)
            handler.name = handler.name or f"{PREFIX}error"
            vetting = ast.Expr(self._call("caught", ast.Name(handler.name, ast.Load()), is_read))
            handler.body.insert(0, ast.copy_location(vetting, handler))
        for statement in self.raises if self.handlers else ():
            if isinstance(statement.exc, ast.Name):
                statement.exc = ast.Call(statement.exc, [], [])
            if statement.exc:
                statement.exc = self._call("own", statement.exc)
        for call in self.generators:  # inner ones come first
            if isinstance(generator := call.args[0], ast.GeneratorExp):
                call.args[0] = self._lazily(generator.elt, generator.generators)
        match tree.body[-1:]:
            case [ast.Expr(ast.Call(ast.Name("print")))]:
                pass
            case [ast.Expr(value) as last]:
                last.value = self._call("result", value)
        return self._needed

    def _helper(self, name: str) -> ast.Name:
        """Return the name of a function of the prelude, and note that it is needed."""
        self._needed.add(name)
        return ast.Name(PREFIX + name, ast.Load())

    def _call(self, name: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self._helper(name), list(arguments), [])

    def _lazily(self, element: ast.expr, clauses: list[ast.comprehension]) -> ast.expr:
        """Rewrite a generator expression to give one item at a time. Monty would make a list."""
        first, *others = clauses
        if isinstance(first.target, ast.Name) and not first.ifs and not others:
            return self._map(first.target.id, element, first.iter)
        item = f"{PREFIX}item"
        just_the_item = ast.Tuple([ast.Name(item, ast.Load())], ast.Load())
        once = [ast.comprehension(first.target, just_the_item, first.ifs, 0)]
        if others:
            inner = ast.ListComp(self._lazily(element, others), once)
            return self._call("flat", self._call("flat", self._map(item, inner, first.iter)))
        return self._call("flat", self._map(item, ast.ListComp(element, once), first.iter))

    def _map(self, parameter: str, body: ast.expr, items: ast.expr) -> ast.expr:
        return self._call("map", _function(parameter, body), items)


def _function(parameter: str, body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(parameter)], None, [], [], None, []), body)
