"""The functions, methods and modules that code on Monty may use, and how it may call them."""

from __future__ import annotations

import re
from typing import NamedTuple

# Values that differ from CPython's in some way, and so may stand only where that cannot be seen.
# A place in the code accepts a union of these. Any place accepts a plain value.
PLAIN = 0
LAZY = 1  # zip(), map() and the like, which must be used up where they are made
GENERATOR = 2
SET = 4  # Monty's keep insertion order
SHUFFLED = 8  # list(a_set)
VIEW = 16  # d.keys(), whose operators make sets
FUNCTION = 32  # a built-in, or one that is made more than once: Monty's copies are all equal
TYPE = 64
ERROR = 128  # a caught exception, of which only the text is right
ITEMS = LAZY | VIEW
STREAM = ITEMS | GENERATOR
SHOWN = VIEW | TYPE | ERROR

MISPLACED = {
    LAZY: "an iterator that is not used up on the spot",
    GENERATOR: "a generator expression that is not used up on the spot",
    SET: "a set whose order could be seen",
    SHUFFLED: "a set whose order could be seen",
    VIEW: "a view of a dict that is kept or combined",
    FUNCTION: "a built-in or inner function used as a value",
    TYPE: "a type used as a value",
    ERROR: "an exception used for more than its text",
}
ANY_NUMBER = 255


class Signature(NamedTuple):
    """How code may call one built-in, method or member of a module."""

    most: int  # positional arguments
    keywords: tuple[str, ...] = ()
    first: int = PLAIN  # what the first argument may be
    rest: int = PLAIN
    gives: int = PLAIN
    drains: bool = False  # takes all of its first argument before it looks at any
    receiver: int = PLAIN


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    """Give each of the space-separated names the same signature."""
    return dict.fromkeys(names.split(), signature)


BUILTINS = {
    **_each("abs bin chr float hex oct ord repr", Signature(1)),
    **_each("divmod format", Signature(2)),
    **_each("all any", Signature(1, first=STREAM)),
    **_each("list tuple", Signature(1, first=STREAM, drains=True)),
    **_each("max min", Signature(ANY_NUMBER, ("key", "default"), STREAM | SET)),
    **_each("pow range", Signature(3)),
    "bool": Signature(1, first=SET),
    "dict": Signature(1, first=STREAM),
    "enumerate": Signature(2, ("start",), ITEMS, gives=LAZY),
    "filter": Signature(2, (), FUNCTION, ITEMS, LAZY),
    "int": Signature(2, ("base",)),
    "isinstance": Signature(2, rest=TYPE),
    "len": Signature(1, first=SET | SHUFFLED | VIEW),
    "map": Signature(ANY_NUMBER, (), FUNCTION, VIEW, LAZY),
    "print": Signature(ANY_NUMBER, ("sep", "end", "flush"), SHOWN, SHOWN),
    "reversed": Signature(1, gives=LAZY),
    "round": Signature(2, ("ndigits",)),
    "set": Signature(1, first=STREAM | SET, gives=SET),
    "sorted": Signature(1, ("key", "reverse"), STREAM | SET | SHUFFLED, drains=True),
    "str": Signature(1, first=SHOWN),
    "sum": Signature(2, ("start",), STREAM),
    "type": Signature(1, gives=TYPE),
    "zip": Signature(ANY_NUMBER, (), VIEW, VIEW, LAZY),
    "FINAL_VAR": Signature(2, ("name", "value")),
}
TYPES = frozenset(("bool", "dict", "float", "int", "list", "set", "str", "tuple"))
# As the function of map(), or as a key. Each takes one plain value and gives one.
KEYS = frozenset((*TYPES - {"set"}, "abs", "bin", "chr", "len", "max", "min", "ord", "repr", "sum"))

METHODS = {
    **_each("lower upper title capitalize swapcase casefold splitlines", Signature(0)),
    **_each("isalpha isalnum isascii isdecimal isdigit isnumeric isspace", Signature(0)),
    **_each("islower isupper istitle isidentifier", Signature(0)),
    **_each("copy popitem reverse bit_length bit_count", Signature(0)),
    **_each("strip lstrip rstrip removeprefix removesuffix partition rpartition", Signature(1)),
    **_each("append zfill", Signature(1)),
    **_each("center ljust rjust get insert pop setdefault", Signature(2)),
    **_each("count find rfind index rindex startswith endswith replace", Signature(3)),
    **_each("split rsplit", Signature(2, ("sep", "maxsplit"))),
    **_each("keys values items", Signature(0, gives=VIEW)),
    **_each("add discard remove", Signature(1, receiver=SET)),
    "clear": Signature(0, receiver=SET),
    "extend": Signature(1),
    "join": Signature(1, first=STREAM, drains=True),
    "sort": Signature(0, ("key", "reverse")),
    "update": Signature(1),
}

MEMBERS = {
    **_each("math.sqrt math.isqrt math.floor math.ceil math.trunc math.fabs", Signature(1)),
    **_each("math.exp math.expm1 math.log2 math.log10 math.log1p math.factorial", Signature(1)),
    **_each("math.sin math.cos math.tan math.asin math.acos math.atan", Signature(1)),
    **_each("math.sinh math.cosh math.tanh math.degrees math.radians math.modf", Signature(1)),
    **_each("math.isnan math.isinf math.isfinite", Signature(1)),
    **_each("math.log math.pow math.atan2 math.hypot math.dist math.fmod", Signature(2)),
    **_each("math.copysign math.comb", Signature(2)),
    **_each("math.gcd math.lcm", Signature(ANY_NUMBER)),
    **_each("math.fsum math.prod", Signature(1, first=STREAM)),
    "math.isclose": Signature(2, ("rel_tol", "abs_tol")),
    "json.dumps": Signature(1, ("indent", "sort_keys", "separators", "ensure_ascii")),
    "json.loads": Signature(1),
}
CONSTANTS = frozenset(("math.pi", "math.e", "math.tau", "math.inf"))
# For annotations only. How many parameters each takes: None for any number.
GENERICS: dict[str, int | None] = {
    **{f"typing.{name}": 1 for name in ("List", "Set", "Optional", "Iterable", "Sequence")},
    "typing.Dict": 2,
    "typing.Mapping": 2,
    "typing.Tuple": None,
    "typing.Union": None,
    "typing.Any": 0,
    "list": None,
    "dict": None,
    "set": None,
    "tuple": None,
    **dict.fromkeys(("bool", "bytes", "float", "int", "object", "str"), 0),
}
MODULES = frozenset(("__future__", "json", "math", "typing"))

# Monty reports what it lacks as a TypeError, an AttributeError and so on, so code may catch only
# these, and prelude.py checks each one that is caught.
CATCHABLE = frozenset(("AssertionError", "IndexError", "KeyError", "ZeroDivisionError"))
CATCHABLE_WITHOUT_CALLBACKS = CATCHABLE | {"ValueError"}
EXCEPTIONS = CATCHABLE_WITHOUT_CALLBACKS | {
    *("ArithmeticError", "AttributeError", "Exception", "FileNotFoundError", "LookupError"),
    *("NotImplementedError", "OSError", "OverflowError", "PermissionError", "RuntimeError"),
    *("TimeoutError", "TypeError"),
}

# The repairs share the code's globals, and need these to be the built-in ones.
RELIED_ON = frozenset(
    (*EXCEPTIONS, "dict", "float", "int", "isinstance", "len", "list", "next", "range", "str")
) | {"print", "tuple", "type", "FINAL_VAR"}

_SPEC = r"([\w *.#=-]?[<>^=])?[-+ ]?#?\d{0,4}[,_]?(\.\d{1,3})?"
FORMAT_SPEC = re.compile(_SPEC + "[sbdoxXeEfFgG%]?", re.ASCII)
# Monty pads None or a list where CPython refuses, unless the spec says that it is for a number.
NUMBER_SPEC = re.compile(f"({_SPEC}[bdoxXeEfFgG%])?", re.ASCII)
