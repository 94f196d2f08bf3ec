"""The expressions that fit, and what each may be given."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Sequence
from string import Formatter

from . import allowed
from .allowed import FUNCTION, GENERATOR, ITEMS, PLAIN, SET, SHOWN, SHUFFLED, STREAM, TYPE, VIEW
from .names import CALLBACK, VARIABLE, Misfit, Names, misfit_at
from .repairs import Repairs

DEEPEST = 60
_SET_OPERATORS = (ast.Sub, ast.BitOr, ast.BitAnd, ast.BitXor)
_NAN = re.compile(r"(?<![a-z])nan(?![a-z])", re.IGNORECASE)
# Letters whose case changed between the Unicode versions of CPython and of Monty.
_RECASED = "\u019b\u0264\u10fc\ua7d3\ua7d5\ua7f2\ua7f3\ua7f4\uab69"
_WORDS = {"ClassDef": "a class", "Delete": "`del`", "YieldFrom": "`yield`", "TryStar": "`except*`"}


def unlisted(node: ast.AST) -> Misfit:
    """Build the Misfit for a kind of syntax that the subset does not have."""
    name = type(node).__name__
    return misfit_at(node, _WORDS.get(name, "`async`" if "Async" in name else f"`{name.lower()}`"))


def is_set(node: ast.expr) -> bool:
    """Return whether an expression plainly makes a set."""
    while isinstance(node, ast.BinOp):
        node = node.left
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(ast.Name("set")):
            return True
    return False


class Expressions:
    """Checks expressions against the subset, and notes the repairs that they need."""

    def __init__(self, names: Names, may_have_effects: bool) -> None:
        self.names, self.may_have_effects = names, may_have_effects
        self.repairs = Repairs()
        self.depth = 0
        self.may_repeat = False  # in a loop or a function
        self._is_nested = False  # in a lambda, a comprehension or a default
        self._is_called_back = False  # by one of Monty's built-ins

    def check(self, node: ast.expr | None, accepted: int = PLAIN) -> None:
        """Raise Misfit unless an expression fits, and is plain or of an `accepted` kind."""
        if node is None:
            return
        self.depth += 1
        if self.depth > DEEPEST:
            raise misfit_at(node, "code that is nested too deeply")
        if (kind := self._kind_of(node, accepted)) & ~accepted:
            raise misfit_at(node, allowed.MISPLACED[kind])
        self.depth -= 1

    def target(self, node: ast.expr, kind: int = PLAIN, is_certain: bool = False) -> None:
        """Check what an assignment or a loop assigns to, and bind its names."""
        waiting = [node]
        while waiting:
            match part := waiting.pop():
                case ast.Name(name) if self._is_nested and self.names.was_used_here(name):
                    raise misfit_at(part, f"a clause that binds {name} after another has read it")
                case ast.Name(name):
                    self.names.bind(part, name, kind=kind, is_certain=is_certain)
                case ast.Tuple(parts) | ast.List(parts):
                    waiting += parts
                case ast.Starred(inner):
                    waiting.append(inner)
                case ast.Subscript(_, index) if not self._is_nested:
                    self.check(part)
                    if isinstance(index, ast.Slice):
                        self.repairs.slices.append(part)
                case _:
                    raise misfit_at(part, "an assignment to an attribute, or in a comprehension")

    def parameters(self, node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
        """Check a function's defaults, and return its parameters."""
        given = node.args
        if given.posonlyargs and given.kwarg:
            raise misfit_at(node, "positional-only parameters beside `**`")
        was_nested, self._is_nested = self._is_nested, True
        self._each([*given.defaults, *given.kw_defaults])
        self._is_nested = was_nested
        every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        return [parameter for parameter in every if parameter]

    def _each(self, nodes: Sequence[ast.expr | None], accepted: int = PLAIN) -> None:
        """Check each of several expressions, starred ones included."""
        for node in nodes:
            if isinstance(node, ast.Starred):
                self.check(node.value, STREAM)
            else:
                self.check(node, accepted)

    def _kind_of(self, node: ast.expr, accepted: int) -> int:
        """Check an expression's parts, and return the kind of value that it gives."""
        match node:
            case ast.Constant():
                _check_constant(node)
            case ast.Name():
                return self._name(node, accepted)
            case ast.Call():
                return self._call(node, accepted)
            case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
                self._each((left, right), accepted & SET if isinstance(op, _SET_OPERATORS) else 0)
            case ast.Compare():
                self._comparison(node)
            case ast.List(items) | ast.Tuple(items):
                self._each(items, accepted & TYPE)
            case ast.Subscript(value, index):
                self._each((value, index))
            case ast.Slice(lower, upper, step):
                self._each((lower, upper, step))
            case ast.UnaryOp(op, operand):
                self.check(operand, SET if isinstance(op, ast.Not) else PLAIN)
            case ast.BoolOp(_, values):
                self._each(values, accepted & SET)
            case ast.IfExp(test, body, orelse):
                self.check(test, SET)
                self._each((body, orelse))
            case ast.Dict(keys, values):
                self._each([*keys, *values])
            case ast.Set(items):
                self._each(items)
                return SET
            case ast.JoinedStr(parts):
                self._each(parts)
            case ast.FormattedValue():
                self._field(node)
            case ast.ListComp() | ast.DictComp():
                self._comprehension(node)
            case ast.SetComp():
                self._comprehension(node)
                return SET
            case ast.GeneratorExp():
                self._comprehension(node)
                return GENERATOR
            case ast.Lambda():
                self._lambda(node)
                return FUNCTION if self.may_repeat or self._is_nested else PLAIN
            case ast.NamedExpr(target, value) if not self._is_nested:
                self.check(value)
                self.target(target)
            case ast.NamedExpr():
                raise misfit_at(node, "`:=` in a comprehension, a lambda or a default")
            case ast.Attribute(ast.Call(ast.Name("type")) as value, "__name__"):
                self.check(value, TYPE)
            case ast.Attribute(_, name):
                if self._member(node) not in allowed.CONSTANTS:
                    raise misfit_at(node, f"the attribute .{name}")
            case _:
                raise unlisted(node)
        return PLAIN

    def _member(self, node: ast.Attribute) -> str | None:
        """Return "module.member" for an attribute of an imported module, or else None."""
        if (
            isinstance(node.value, ast.Name)
            and self.names.meaning(node.value.id) in allowed.MODULES
        ):
            return f"{self.names.use(node.value)}.{node.attr}"
        return None

    def _name(self, node: ast.Name, accepted: int) -> int:
        """Check a name that is read, and return the kind of its value."""
        meaning = self.names.use(node, accepted)
        if meaning in (VARIABLE, "__name__") or meaning in allowed.CONSTANTS:
            return PLAIN
        if meaning in allowed.KEYS and accepted & FUNCTION:
            self.repairs.note_builtin(node)
            return FUNCTION
        if meaning in allowed.TYPES:
            return TYPE
        raise misfit_at(node, f"{node.id} as a value")

    def _comparison(self, node: ast.Compare) -> None:
        self.check(node.left, SET | TYPE)
        for left, op, right in zip([node.left, *node.comparators], node.ops, node.comparators):  # noqa: B905
            if isinstance(op, ast.Is | ast.IsNot) and not any(map(self._is_unique, (left, right))):
                raise misfit_at(node, "`is` between values that may be copies")
            is_search = isinstance(op, ast.In | ast.NotIn) and right is node.comparators[-1]
            self.check(right, SET | TYPE | (VIEW if is_search else PLAIN))

    def _is_unique(self, node: ast.expr) -> bool:
        """Return whether an expression is a singleton or a type, so that `is` is safe on it."""
        match node:
            case ast.Constant(None | True | False):
                return True
            case ast.Name(name):
                return self.names.meaning(name) in allowed.TYPES
            case ast.Call(ast.Name("type")):
                return self.names.meaning("type") == "type"
        return False

    def _field(self, node: ast.FormattedValue) -> None:
        """Check one field of an f-string."""
        is_text = node.conversion in (-1, ord("s")) and not node.format_spec
        self.check(node.value, SHOWN if is_text else PLAIN)
        if isinstance(node.format_spec, ast.JoinedStr):
            self.check(node.format_spec)
            parts = node.format_spec.values
            spec = "".join(str(p.value) if isinstance(p, ast.Constant) else "1" for p in parts)
            if not allowed.FORMAT_SPEC.fullmatch(spec):
                raise misfit_at(node, f"the format {spec!r}")
            if node.conversion == -1 and not allowed.NUMBER_SPEC.fullmatch(spec):
                self.repairs.fields.append(node)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> None:
        was_nested, self._is_nested = self._is_nested, True
        self.depth += len(node.generators)
        for clause in node.generators:
            if clause.is_async:
                raise misfit_at(node, "`async`")
            self.check(clause.iter, ITEMS)
            if clause is node.generators[0]:
                self.names.enter()
            self.target(clause.target)
            self._each(clause.ifs, SET)
        self._each((node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,))
        self.names.leave()
        self.depth -= len(node.generators)
        self._is_nested = was_nested

    def _lambda(self, node: ast.Lambda) -> None:
        parameters = self.parameters(node)
        was_nested, self._is_nested = self._is_nested, True
        self.names.enter()
        for parameter in parameters:
            self.names.bind(parameter, parameter.arg)
        self.check(node.body)
        self.names.leave()
        self._is_nested = was_nested

    def _call(self, node: ast.Call, accepted: int) -> int:
        """Check a call, and return the kind of value that it gives."""
        # CPython spreads a lone `*items` after it has worked out the keywords, and Monty before.
        if any(isinstance(argument, ast.Starred) for argument in node.args) and not all(
            isinstance(keyword.value, ast.Constant | ast.Name) for keyword in node.keywords
        ):
            raise misfit_at(node, "`*` beside a keyword that is worked out in the call")
        match node.func:
            case ast.Name() as callee:
                name = self.names.use(callee, FUNCTION)
                if name in (VARIABLE, CALLBACK):
                    return self._own_call(node, callee.id if name == CALLBACK else None)
                signature = allowed.BUILTINS.get(name) or allowed.MEMBERS.get(name)
                if signature:
                    self.repairs.note_builtin(callee, name)
            case ast.Attribute(ast.Constant(str(template)) as receiver, "format"):
                self.check(receiver)
                _check_template(node, template)
                return self._plain_arguments(node)
            case ast.Attribute(receiver, method) as callee:
                if name := self._member(callee):
                    signature = allowed.MEMBERS.get(name)
                elif signature := allowed.METHODS.get(method):
                    self.check(receiver, signature.receiver)
                name = name or f".{method}"
            case callee:
                self.check(callee, FUNCTION)
                return self._own_call(node, None)
        if signature is None:
            raise misfit_at(node, f"a call of {name}()")
        self._check_call(node, name)
        return self._listed_call(node, name, signature, accepted)

    def _own_call(self, node: ast.Call, callback: str | None) -> int:
        """Check a call of the code's own function, or of a callback."""
        # From there Monty cannot call the host, and can recurse only a dozen levels.
        if self._is_called_back and self.may_have_effects:
            raise misfit_at(
                node,
                "a call in a key or generator expression, in a run that calls back or streams",
            )
        if callback:
            self.repairs.callbacks.add(callback)
        return self._plain_arguments(node)

    def _plain_arguments(self, node: ast.Call) -> int:
        self._each([*node.args, *(keyword.value for keyword in node.keywords)])
        return PLAIN

    def _check_call(self, node: ast.Call, name: str) -> None:
        """Refuse the particular uses of format, pow and FINAL_VAR that Monty gets wrong."""
        match name, node.args:
            case "format", [_, ast.Constant(str(spec))] if allowed.NUMBER_SPEC.fullmatch(spec):
                pass
            case "format", _:
                raise misfit_at(node, "a format that is not a literal one for numbers")
            case "pow", [_, _, _] if self.may_have_effects:  # Monty has no modular inverse
                raise misfit_at(node, "pow() with a modulus, in a run that calls back or streams")
            case "FINAL_VAR", _ if self._is_called_back:
                raise misfit_at(node, "FINAL_VAR inside a key or a generator expression")

    def _listed_call(
        self, node: ast.Call, name: str, signature: allowed.Signature, accepted: int
    ) -> int:
        """Check a call against its signature in the allow-list, and return its kind."""
        is_spread = any(isinstance(argument, ast.Starred) for argument in node.args)
        if len(node.args) > signature.most or (is_spread and signature.most < allowed.ANY_NUMBER):
            raise misfit_at(node, f"{name}() with such arguments")
        first, rest, gives = signature.first, signature.rest, signature.gives
        for keyword in node.keywords:
            if keyword.arg not in signature.keywords and name != "dict":
                raise misfit_at(node, f"{name}() with {keyword.arg or '**'}=")
            if keyword.arg == "key" and name != "dict":
                self._called_back(keyword.value, FUNCTION)
                first &= STREAM  # the order of a set would settle ties
            elif keyword.arg == "reverse" and name != "dict" and not _is_bool(keyword.value):
                raise misfit_at(node, "reverse= with what may not be a bool")
            else:
                self.check(keyword.value)
        if name in ("max", "min") and len(node.args) > 1:
            first = PLAIN
        elif name == "map" and len(node.args) == 2:
            rest = ITEMS
        elif name == "list" and accepted & SHUFFLED:
            first, gives = first | SET, SHUFFLED
        match node.args:
            case [ast.GeneratorExp() as generator, *_] if not signature.drains:
                self._called_back(generator, first)
                self.repairs.generators.append(node)
            case [function, *_] if first & FUNCTION:
                self._called_back(function, first)
            case _:
                self._each(node.args[:1], first)
        self._each(node.args[1:], rest)
        return gives

    def _called_back(self, node: ast.expr, accepted: int) -> None:
        """Check a function or generator expression that one of Monty's built-ins will call."""
        is_known = isinstance(node, ast.Lambda | ast.GeneratorExp | ast.Constant) or (
            isinstance(node, ast.Name) and self.names.meaning(node.id) != VARIABLE
        )
        if self.may_have_effects and not is_known:
            raise misfit_at(
                node,
                "a function of its own given to a built-in, in a run that calls back or streams",
            )
        before, self._is_called_back = self._is_called_back, True
        self.check(node, accepted)
        self._is_called_back = before


def _is_bool(node: ast.expr) -> bool:
    """Return whether an expression is sure to give a bool."""
    match node:
        case ast.Constant(True | False) | ast.Compare() | ast.UnaryOp(ast.Not()):
            return True
    return False


def _check_constant(node: ast.Constant) -> None:
    """Raise Misfit for a literal that Monty treats differently."""
    match node.value:
        case str(text):
            if _NAN.search(text):  # in a container, Monty's NaNs are all equal
                raise misfit_at(node, "a NaN")
            for character in () if text.isascii() else set(text):
                if unicodedata.category(character) in ("Cs", "Cn") or character in _RECASED:
                    raise misfit_at(node, f"the character {character!a}")
        case None | int() | float():
            pass
        case other:
            raise misfit_at(node, f"a literal of type {type(other).__name__}")


def _check_template(node: ast.Call, template: str) -> None:
    """Raise Misfit for a `str.format` template with more than plain fields."""
    try:
        fields = list(Formatter().parse(template))
    except ValueError:
        raise misfit_at(node, "a template that is not valid") from None
    for _, field, spec, conversion in fields:
        specs = allowed.FORMAT_SPEC if conversion else allowed.NUMBER_SPEC
        if not re.fullmatch(r"\w*", field or "", re.ASCII) or not specs.fullmatch(spec or ""):
            raise misfit_at(node, "a template with more than plain fields and formats for numbers")
