"""The functions that a save's pickles call, to make values that pickle has no rule for."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from importlib import import_module
from types import CodeType
from typing import Any


def closed_file(name: object, is_text: bool) -> Any:
    """Return a closed file object, such as a `with` block leaves. The file is not touched."""
    raw = io.FileIO(os.devnull)
    raw.name = name
    file = io.TextIOWrapper(raw, encoding="utf-8") if is_text else io.BufferedReader(raw)
    file.close()
    return file


def cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Return a function under `functools.lru_cache`, with an empty cache."""
    return functools.lru_cache(**parameters)(function)


def array_view(kind: type, owner: Any, offset: int, layout: tuple[Any, ...], writable: bool) -> Any:
    """Return an array that shares the memory of `owner`. `layout` is shape, type and strides."""
    shape, dtype, strides = layout
    view = kind(shape, dtype, owner.ravel("K"), offset, strides)
    view.flags.writeable = writable
    return view


def code_in_file(path: str, *fields: Any) -> CodeType:
    """Return a code object with the name of its file, which cloudpickle leaves out of `fields`."""
    return CodeType(*fields).replace(co_filename=path)


def attribute(module: str, name: str) -> Any:
    """Return what a module has under a name."""
    return getattr(import_module(module), name)


def log_handler(kind: Any) -> Any:
    """Return a handler of `logging` that has its lock, and waits for its other attributes."""
    handler = kind.__new__(kind)
    import_module("logging").Handler.__init__(handler)
    return handler


def from_source(source: str, module: str, values: Any) -> Any:
    """Run statements as if in a module, with `values` as `_values_`. Return their `made`."""
    names = {"__name__": module, "_values_": values}
    exec(source, names)
    return names["made"]


def type_parameter(alias: Any, place: int) -> Any:
    """Return one of a generic alias's type parameters."""
    return alias.__type_params__[place]
