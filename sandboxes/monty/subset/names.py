"""What each name in the code means: a variable, a built-in, a callback or an import."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Collection

from .allowed import MISPLACED, PLAIN, RELIED_ON

# A meaning is one of these, the name of a built-in or of a module, or "module.member".
VARIABLE, CALLBACK = "<variable>", "<callback>"
_BUILT_IN = frozenset((*vars(builtins), "FINAL_VAR", "CallbackError", "display")) - {"_"}


class Misfit(Exception):
    """Why the code must stay off Monty."""


def misfit_at(node: ast.AST, what: str) -> Misfit:
    """Build the Misfit "line N has `what`"."""
    return Misfit(f"line {getattr(node, 'lineno', 1)} has {what[:100]}")


class Scope:
    """The names that a module, function, lambda or comprehension binds."""

    def __init__(self, outer: Scope | None, first_use: int = 0) -> None:
        self.outer, self.first_use = outer, first_use
        self.meanings: dict[str, str] = {}
        self.kinds: dict[str, int] = {}  # what a variable may hold, beyond plain values
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()


class Names:
    """Tracks what each name has meant so far. `confirm` checks that nothing later changed that."""

    def __init__(self, inputs: Collection[str], callbacks: Collection[str]) -> None:
        self.module = self.scope = Scope(None)
        self._callbacks = frozenset(callbacks)
        self._uses: list[tuple[ast.Name, Scope, str, int]] = []
        self._last_use: dict[str, int] = {}
        for name in inputs:
            if name in RELIED_ON or not _is_plain_name(name):
                raise Misfit(f"it has an input named {name[:60]!r}")
            self.module.meanings[name] = VARIABLE
        for name in callbacks:
            if name in _BUILT_IN or name in inputs or not _is_plain_name(name):
                raise Misfit(f"it has a callback named {name[:60]!r}")

    def enter(self) -> None:
        """Open an inner scope."""
        self.scope = Scope(self.scope, len(self._uses))

    def leave(self) -> None:
        """Return to the outer scope."""
        self.scope = self.scope.outer or self.module

    def meaning(self, name: str) -> str:
        """Return what a name means in the current scope."""
        return self._meaning(name, self._owner(name, self.scope))

    def use(self, node: ast.Name, accepted: int = PLAIN) -> str:
        """Record a read of a name, where the `accepted` kinds fit, and return its meaning."""
        meaning = self.meaning(node.id)
        self._last_use[node.id] = len(self._uses)
        self._uses.append((node, self.scope, meaning, accepted))
        return meaning

    def was_used_here(self, name: str) -> bool:
        """Return whether a name has been read since the current scope was opened."""
        return self._last_use.get(name, -1) >= self.scope.first_use

    def bind(
        self,
        node: ast.AST,
        name: str,
        meaning: str = VARIABLE,
        kind: int = PLAIN,
        is_certain: bool = False,
    ) -> None:
        """Record that a name is bound, or raise Misfit.

        `is_certain` says that no later line can run unless this one has.
        """
        scope = self.module if name in self.scope.globals else self.scope
        if name.startswith("__"):
            raise misfit_at(node, f"the name {name}")
        if name in scope.nonlocals:
            if kind or meaning != VARIABLE:
                raise misfit_at(node, MISPLACED.get(kind, "an import into an outer function"))
            return
        if scope is self.module and name not in scope.meanings:
            # Until it is bound, such a name still means the built-in.
            hides = name in _BUILT_IN or name in self._callbacks
            if name in RELIED_ON or (hides and not is_certain):
                raise misfit_at(node, f"a global named {name}")
        if scope.meanings.setdefault(name, meaning) != meaning:
            raise misfit_at(node, f"a second meaning for the name {name}")
        if kind and scope.kinds.setdefault(name, kind) != kind:
            raise misfit_at(node, MISPLACED[kind])

    def declare(self, node: ast.Global | ast.Nonlocal) -> None:
        """Record a `global` or `nonlocal` statement."""
        if self.scope is self.module:
            raise misfit_at(node, "a declaration outside a function")
        for name in node.names:
            if isinstance(node, ast.Global):
                self.scope.globals.add(name)
            elif self.meaning(name) == VARIABLE:
                self.scope.nonlocals.add(name)
            else:
                raise misfit_at(node, f"a second meaning for the name {name}")

    def confirm(self) -> None:
        """Check every recorded read again, now that all bindings are known."""
        for node, scope, meaning, accepted in self._uses:
            owner = self._owner(node.id, scope)
            if self._meaning(node.id, owner) != meaning:
                raise misfit_at(node, f"the name {node.id} before it is bound")
            if owner is None and meaning == VARIABLE:
                raise misfit_at(node, f"the unknown name {node.id}")
            if owner and (kind := owner.kinds.get(node.id, PLAIN)) & ~accepted:
                raise misfit_at(node, MISPLACED[kind])

    def _owner(self, name: str, scope: Scope | None) -> Scope | None:
        """Return the scope that binds a name, or None."""
        while scope and name not in scope.meanings:
            scope = self.module if name in scope.globals else scope.outer
        return scope

    def _meaning(self, name: str, owner: Scope | None) -> str:
        if owner:
            return owner.meanings[name]
        if name in self._callbacks:
            return CALLBACK
        return name if name in _BUILT_IN else VARIABLE


def _is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.startswith("__")
