"""Stand-ins that report the calls of a function, and are taken out again afterwards."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import getitem
from types import FunctionType, MethodType
from typing import Any

# Is called in the function's place, with the function and then its arguments.
Listener = Callable[..., Any]


class Spy:
    """Calls a function through its listener, if it has one, and otherwise passes for it."""

    def __init__(self, original: Any, listener: Listener | None = None) -> None:
        self.__wrapped__ = original
        self.listener = listener

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.listener is None:
            return self.__wrapped__(*args, **kwargs)
        return self.listener(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: object, _: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, FunctionType)
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == unwrapped(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, _: object) -> Any:
        return getitem, ((self.__wrapped__,), 0)


def unwrapped(value: Any) -> Any:
    """Return the function for which a spy stands, or any other value as it is."""
    while type(value) is Spy:
        value = value.__wrapped__
    return value


class Spies:
    """A set of spies, with every module variable that has held one."""

    def __init__(self) -> None:
        self._spies: dict[Any, Spy] = {}  # by the original
        self._namespaces: dict[int, dict[str, Any]] = {}  # by id
        self._variables: dict[tuple[int, str], Spy] = {}
        self.are_installed = False

    @contextmanager
    def installed(self, listeners: list[tuple[Any, str, Listener]]) -> Iterator[None]:
        """Spy on each module's named function during the block, also under its other names."""
        for module, name, listener in listeners:
            original = getattr(module, name)
            spy = self._spies.setdefault(original, Spy(original))
            spy.listener = listener
            self._remember(vars(module), name, spy)
        for (key, name), spy in self._variables.items():
            if self._namespaces[key].get(name) is spy.__wrapped__:
                self._namespaces[key][name] = spy
        self.are_installed = True
        try:
            yield
        finally:
            self.are_installed = False
            self._remove()

    def _remember(self, namespace: dict[str, Any], name: str, spy: Spy) -> None:
        self._namespaces[id(namespace)] = namespace
        self._variables[id(namespace), name] = spy

    def _remove(self) -> None:
        """Put the functions back wherever an import has stored a spy. Any that is left is inert."""
        for spy in self._spies.values():
            spy.listener = None
        holders = gc.get_referrers(*self._spies.values())
        for holder in [*holders, *self._namespaces.values()]:  # the collector omits frozen ones
            if type(holder) is dict and holder is not self._spies and holder is not self._variables:
                self._restore_values(holder)
        for function in gc.get_referrers(*(each for each in holders if type(each) is tuple)):
            if type(function) is FunctionType and function.__defaults__:
                function.__defaults__ = tuple(map(unwrapped, function.__defaults__))

    def _restore_values(self, namespace: dict[Any, Any]) -> None:
        """Replace our spies among a dict's values, and remember those of a module."""
        for name, value in list(namespace.items()):
            if type(value) is Spy and self._spies.get(value.__wrapped__) is value:
                namespace[name] = value.__wrapped__
                if "__spec__" in namespace:
                    self._remember(namespace, name, value)
