"""How to pickle `type` aliases and type parameters, which pickle would only look up by name."""

from __future__ import annotations

import gc
import sys
from types import FunctionType
from typing import Any

from . import rebuilding

_STARS = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}
_ARGUMENTS = {"ParamSpecArgs": "args", "ParamSpecKwargs": "kwargs"}
_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance")


class TypeReducer:
    """Reduces the objects of `typing` for one pickler.

    One that Python's syntax made is made again from such syntax, whose values are read from a list
    only when they are first used. That list can therefore hold the object, as a recursive alias's
    does. Pickle finds such a cycle only if it is given the same list each time, so they are kept.
    """

    def __init__(self) -> None:
        self._reduced: dict[int, tuple[Any, Any]] = {}  # each with its object, to keep the id

    def reduce(self, value: Any) -> Any:
        """Return how to make an object of `typing`, or None to leave that to cloudpickle."""
        if id(value) not in self._reduced:
            self._reduced[id(value)] = value, self._work_out(value)
        return self._reduced[id(value)][1]

    def _work_out(self, value: Any) -> Any:
        kind = type(value).__name__
        if kind in _ARGUMENTS:
            return getattr, (value.__origin__, _ARGUMENTS[kind])
        if kind not in (*_STARS, "TypeAliasType", "NewType") or _is_importable(value):
            return None
        if kind == "TypeAliasType":
            return self._alias(value)
        if kind == "NewType":
            return _call(value, value.__supertype__)
        if sys.version_info >= (3, 12) and value.__module__ == "typing":  # as in `def f[T]`
            values: list[Any] = []
            source = f"def f[{_declaration(value, values)}](): pass\nmade = f.__type_params__[0]"
            return rebuilding.from_source, (source, "typing", values)
        options = {name: each for name in _OPTIONS if (each := getattr(value, f"__{name}__", None))}
        if _has_default(value):
            options["default"] = value.__default__
        elif kind == "TypeVar" and "infer_variance" not in options:
            return None
        return _call(value, *getattr(value, "__constraints__", ()), **options)

    def _alias(self, alias: Any) -> Any:
        parameters = alias.__type_params__
        if not any(type(each) is FunctionType for each in gc.get_referents(alias)):
            return _call(alias, alias.__value__, type_params=parameters)  # no statement made it
        values = [alias.__value__]
        declared = ", ".join(_declaration(each, values) for each in parameters)
        for place, each in enumerate(parameters):
            self._reduced[id(each)] = each, (rebuilding.type_parameter, (alias, place))
        name = alias.__name__
        source = f"type {name}{f'[{declared}]' if declared else ''} = _values_[0]\nmade = {name}"
        return rebuilding.from_source, (source, alias.__module__, values)


def _call(value: Any, *arguments: Any, **options: Any) -> Any:
    """Return how to make a value by calling its class, from its module, with its name first."""
    source = "made = _values_[0](*_values_[1], **_values_[2])"
    values = type(value), (value.__name__, *arguments), options
    return rebuilding.from_source, (source, value.__module__, values)


def _declaration(parameter: Any, values: list[Any]) -> str:
    """Return the source of a type parameter, and add its bound and default to `values`."""

    def source_of(value: Any) -> str:
        values.append(value)
        return f"_values_[{len(values) - 1}]"

    source = _STARS[type(parameter).__name__] + parameter.__name__
    if constraints := getattr(parameter, "__constraints__", ()):
        source += f": ({', '.join(map(source_of, constraints))},)"
    elif (bound := getattr(parameter, "__bound__", None)) is not None:
        source += f": {source_of(bound)}"
    if _has_default(parameter):
        source += f" = {source_of(parameter.__default__)}"
    return source


def _has_default(parameter: Any) -> bool:
    return sys.version_info >= (3, 13) and parameter.has_default()


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    return value.__module__ != "__main__" and getattr(module, value.__name__, None) is value
