"""cloudpickle's pickler, with the rules that keep a restored namespace true to the old one."""

from __future__ import annotations

import functools
import io
import logging
import os
import pickle
import sys
from _blake2 import blake2b
from collections.abc import Callable, Mapping
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from . import rebuilding
from .sections import Abandoned, extend_time_limit, time_limit
from .type_syntax import TypeReducer

cloudpickle: Any = import_module(".cloudpickle", __package__)  # which the service has added

STALL_S = 5
_STALLED = f"its pickling made no progress for {STALL_S} s"
_FRAME_BYTES = 1 << 17  # pickle writes its frames at about half of this
_HAS_LAZY_ANNOTATIONS = sys.version_info >= (3, 14)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_AGENT = "_warmgraph."  # how the names of its modules begin
_CachedFunction = type(functools.lru_cache(len))

# A kind, and how the new interpreter finds the object. For bytes, see `sharing.string_references`.
Reference = tuple[Any, ...] | bytes
NAMESPACE: Reference = ("namespace",)


class VariablePickler(cloudpickle.Pickler):
    """Pickles the objects in `references`, by their id, as those references.

    `views` has the arrays, by their id, that are to share the memory of another.
    """

    def __init__(
        self, write: Callable[[Any], None], references: Mapping[int, Reference], views: Any
    ) -> None:
        super().__init__(_Sink(write), protocol=5)
        self._references = references
        self._views = views
        self._types = TypeReducer()
        self.keeps_file_names = True  # of code, by which tracebacks and `inspect` find its source

    def persistent_id(self, value: object) -> Reference | None:
        return self._references.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._views:
            owner = self._views[id(value)]
            offset = _address(value) - _address(owner)
            layout = value.shape, value.dtype, value.strides
            return rebuilding.array_view, (kind, owner, offset, layout, value.flags.writeable)
        if kind in _FILES and value is not sys.stdout and value is not sys.stderr:
            return _reduce_file(value)
        if kind.__module__ == "typing" and (reduced := self._types.reduce(value)):
            return reduced
        if issubclass(kind, logging.Handler) and not _has_own_pickling(kind):
            return _reduce_handler(value)
        if issubclass(kind, tuple) and _has_only_own_constructor(kind):
            return value.__reduce_ex__(1)  # later protocols guess the constructor's arguments
        if kind is _CachedFunction and value.__module__ == "__main__":
            return rebuilding.cached_function, (value.__wrapped__, value.cache_parameters())
        if kind is CodeType and self.keeps_file_names:
            _, fields = self.dispatch_table[CodeType](value)
            return rebuilding.code_in_file, (value.co_filename, *fields)
        if kind is FunctionType and (holder := _module_patched_with(value)):
            return rebuilding.attribute, (holder, value.__name__)
        if _HAS_LAZY_ANNOTATIONS and kind is FunctionType and value.__module__ == "__main__":
            value = _with_annotations(value)
        reduced = super().reducer_override(value)
        if _HAS_LAZY_ANNOTATIONS and issubclass(kind, type) and reduced is not NotImplemented:
            _keep_annotations(value, reduced)
        return self._complete_function(value, reduced) if kind is FunctionType else reduced

    def _complete_function(self, function: Any, reduced: Any) -> Any:
        """Add a function's live globals and its type parameters to cloudpickle's reduction."""
        home = self._references.get(id(function.__globals__))
        if reduced is NotImplemented:
            if home != NAMESPACE:
                return reduced
            reduced = self._dynamic_function_reduce(function)  # a call has put it in a module
        make, (code, names, *others), (attributes, slots), *rest = reduced
        if home and home[0] in ("namespace", "globals"):
            names = function.__globals__  # cloudpickle would give it a copy of those that it names
            slots = slots | {"__globals__": {}, "_cloudpickle_submodules": []}
        if parameters := getattr(function, "__type_params__", ()):
            slots = slots | {"__type_params__": parameters}
        return make, (code, names, *others), (attributes, slots), *rest

    def dump_in_time(self, value: object) -> None:
        """Pickle a value. Raises Abandoned if that stalls."""
        with time_limit(STALL_S, _STALLED):
            self.dump(value)

    def parts(self) -> list[Any]:
        """Return the objects that have been pickled, in the order in which they were met."""
        return [part for _, part in sorted(self.memo.copy().values(), key=lambda each: each[0])]


class Measure(NamedTuple):
    """The size of a value's pickle, its digest if that was asked for, and the objects in it."""

    size: int
    digest: str
    parts: list[Any]


def measure(
    value: object,
    references: Mapping[int, Reference],
    views: Any = (),
    most_bytes: float = float("inf"),
    with_digest: bool = False,
) -> Measure:
    """Pickle a value and keep none of the bytes. Raises whatever pickling it raises."""
    size = 0
    digest = blake2b(digest_size=16)

    def count(data: Any) -> None:
        nonlocal size
        size += len(data)
        if size > most_bytes:
            raise Abandoned("it is too large for the space that is left for saves")
        if with_digest:
            digest.update(data)

    pickler = VariablePickler(count, references, views)
    pickler.keeps_file_names = False  # since a digest must not depend on the cell's directory
    pickler.dump_in_time(value)
    return Measure(size, digest.hexdigest(), pickler.parts())


def digest_of(values: list[Any], references: Mapping[int, Reference], work: str) -> str:
    """Return a digest of some values that is the same in any cell, or "" if they have none."""
    digest = blake2b(digest_size=16)
    cell = os.fsencode(os.path.basename(os.path.dirname(work)))

    def add(data: Any) -> None:
        is_small = len(data) < _FRAME_BYTES
        digest.update(bytes(data).replace(cell, b"\xff" * len(cell)) if is_small else data)

    pickler = VariablePickler(add, references, ())
    pickler.keeps_file_names = False
    try:
        pickler.dump_in_time(values)
    except BaseException:
        return ""
    return digest.hexdigest()


class _Sink:
    """A file for a pickler. Each write counts as progress, and the time that it takes is free."""

    def __init__(self, write: Callable[[Any], None]) -> None:
        self._write = write

    def write(self, data: Any) -> None:
        extend_time_limit(0)
        if view := pickle.PickleBuffer(data).raw():
            self._write(view)
        extend_time_limit(STALL_S)


def _module_patched_with(function: FunctionType) -> str | None:
    """Return the module in which the agent has put a function of its own, as it does `display`."""
    if not str(function.__module__).startswith(_AGENT):
        return None
    for name, module in list(sys.modules.items()):
        if (
            name != "__main__"
            and getattr(module, "__dict__", {}).get(function.__name__) is function
        ):
            return name
    return None


def _reduce_file(file: Any) -> Any:
    if file.closed:
        return rebuilding.closed_file, (getattr(file, "name", None), hasattr(file, "encoding"))
    if file.writable():
        file.flush()  # so that the saved files have what was written
    raise Abandoned("it holds an open file")


def _has_own_pickling(kind: type) -> bool:
    names = ("__reduce__", "__reduce_ex__", "__getstate__")
    return any(getattr(kind, name, None) is not getattr(object, name, None) for name in names)


def _has_only_own_constructor(kind: Any) -> bool:
    """Return whether a tuple's subclass defines `__new__`, and does not say how to pickle it."""
    has_arguments = kind.__getnewargs__ is not vars(tuple)["__getnewargs__"]
    has_arguments |= hasattr(kind, "__getnewargs_ex__")
    return type(kind.__new__) is FunctionType and not has_arguments and not _has_own_pickling(kind)


def _reduce_handler(handler: Any) -> Any:
    """Leave out a log handler's lock. One with a file opens that again, to append, when needed."""
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler) and handler.stream:
        handler.flush()
        state |= {"stream": None, "mode": "a"}
    return rebuilding.log_handler, (type(handler),), state


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def _annotations(value: Any) -> dict[str, Any]:
    """Evaluate a function's or class's annotations, or give their text if a name is undefined."""
    try:
        return value.__annotations__
    except NameError:
        library = import_module("annotationlib")
        return library.get_annotations(value, format=library.Format.STRING)


def _with_annotations(function: Any) -> Any:
    """Return a copy of a function whose annotations cloudpickle can read."""
    code, closure = function.__code__, function.__closure__
    copy: Any = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__type_params__ = function.__type_params__
    copy.__annotations__ = _annotations(function)
    return copy


def _keep_annotations(kind: type, reduced: Any) -> None:
    """Add a class's annotations to its state, since cloudpickle drops the code that makes them."""
    if vars(kind).get("__annotate_func__") and len(reduced) > 2:
        attributes, _ = reduced[2]
        attributes["__annotations_cache__"] = _annotations(kind)
