"""Python values as JSON and back, for the smolagents executor. A copy runs in its workspace.

A scalar stands for itself, and all else is `[tag, *parts]`. What is decoded may have been written
by untrusted code, so a tag picks only from the builders here. None of them unpickles, evaluates,
parses a file format, or allocates by a size that the data does not bear out.
"""

import dataclasses
import datetime as dt
import math
import re
import sys
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib import import_module
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

# Those whose bytes are plain data. An object array's are pointers.
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUmM]\d{1,9}(\[\w+\])?")
_PANDAS_DTYPE = re.compile(r"str|string|boolean|(U?Int|Float)\d\d?")
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, or_repr: bool = False) -> Any:
    """Return a value as JSON data.

    A part that cannot cross raises TypeError, or with `or_repr` goes as its repr.
    """
    try:
        return _encode(value, or_repr)
    except RecursionError:
        if or_repr:
            return repr(value)
        raise TypeError("a value that holds itself cannot enter or leave the sandbox") from None


def decode(node: Any, or_repr: bool = False) -> Any:
    """Return the value that `encode` was given.

    A part whose library is missing here raises ImportError, or with `or_repr` is its repr.
    """
    if node is None or isinstance(node, bool | int | float | str):
        return node
    tag, *parts = node
    if tag == "needs library":
        try:
            return decode(parts[0])
        except ImportError:
            if or_repr:
                return str(parts[1])
            raise
    if tag not in _BUILDERS:
        raise ValueError(f"{str(tag)[:100]!r} is not a kind of value")
    return _BUILDERS[tag](*(decode(part, or_repr) for part in parts))


def _encode(value: Any, or_repr: bool) -> Any:
    value = _simplified(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return ["bytes", b64encode(bytes(value)).decode()]
    if parts := _standard_parts(value):
        return [_encode(part, or_repr) for part in parts]
    if parts := _library_parts(value):
        return ["needs library", [_encode(part, or_repr) for part in parts], repr(value)]
    if or_repr:
        return repr(value)
    kind = type(value).__name__
    raise TypeError(f"a value of type {kind} cannot enter or leave the sandbox. Use plain data")


def _is(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing it. An unloaded library has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _simplified(value: Any) -> Any:
    """Return what a value holds, if the other side may lack its class, or else the value."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if _is(value, "smolagents.agent_types", "AgentType"):
        return value.to_raw()
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if _is(value, "numpy", "generic") and value.dtype.kind not in "mM":
        return value.item()
    if _is(value, "numpy.ma", "MaskedArray"):
        return value.tolist()
    if _is(value, "pydantic", "BaseModel"):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Enum):
        return _simplified(value.value)
    if isinstance(value, PurePath):
        return str(value)
    return list(value) if isinstance(value, deque | KeysView | ValuesView | ItemsView) else value


def _standard_parts(value: Any) -> list[Any] | None:
    """Return the tag and parts of a value of a standard type, or None."""
    for tag, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [tag, *value]
    match value:
        case Mapping():
            return ["dict", *(part for pair in value.items() for part in pair)]
        case range() if not value[1_000_000:]:  # a short one. `len` overflows on a very long one.
            return ["list", *value]
        case complex():
            return ["complex", value.real, value.imag]
        case Fraction():
            return ["fraction", value.numerator, value.denominator]
        case Decimal():
            return ["decimal", str(value)]
        case UUID():
            return ["uuid", str(value)]
        case dt.datetime():
            return ["datetime", dt.datetime.isoformat(value), getattr(value.tzinfo, "key", None)]
        case dt.date():
            return ["date", value.isoformat()]
        case dt.time():
            return ["time", value.isoformat()]
        case dt.timedelta():
            return ["timedelta", value.days, value.seconds, value.microseconds]
    return None


def _library_parts(value: Any) -> list[Any] | None:
    """Return the tag and parts of a numpy, PIL or pandas value, or None."""
    if _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic"):
        if value.dtype.kind in "OT":
            return ["objects", value.shape, value.ravel().tolist()]
        if _NUMPY_DTYPE.fullmatch(value.dtype.str):
            return ["array", value.shape, value.dtype.str, value.tobytes()]
    elif _is(value, "PIL.Image", "Image"):
        if value.mode in ("P", "PA"):  # whose pixels mean nothing without the palette
            value = value.convert("RGBA" if value.has_transparency_data else "RGB")
        return ["image", value.mode, *value.size, value.tobytes()]
    elif _is(value, "pandas", "DataFrame"):
        columns = [_column_parts(column) for _, column in value.items()]
        return ["frame", value.index, value.columns, columns]
    elif _is(value, "pandas", "Series"):
        return ["series", value.index, value.name, _column_parts(value)]
    elif _is(value, "pandas", "Index"):
        levels = [_column_parts(value.get_level_values(n)) for n in range(value.nlevels)]
        return ["index", list(value.names), levels]
    elif _is(value, "pandas", "Interval"):
        return ["interval", value.left, value.right, value.closed]
    elif _is(value, "pandas", "Period"):
        return ["period", value.ordinal, value.freqstr]
    return None


def _column_parts(column: Any) -> list[Any]:
    """Return the kind and data of a pandas column, from which `_column` rebuilds it."""
    values, dtype = column.array, column.dtype
    if _is(dtype, "numpy", "dtype"):
        return ["numpy", column.to_numpy()]
    if dtype.name == "category":
        return ["category", values.codes, values.categories, values.ordered]
    if _is(dtype, "pandas", "DatetimeTZDtype"):
        zone = getattr(dtype.tz, "key", None) or dtype.tz.utcoffset(None) or dt.timedelta()
        return ["zoned", values.tz_convert(None).to_numpy(), zone]
    return [dtype.name, values.to_numpy(dtype=object, na_value=None).tolist()]


def _column(kind: str, values: Any, *details: Any) -> Any:
    pandas = import_module("pandas")
    if kind == "category":
        values = pandas.Categorical.from_codes(values, details[0], bool(details[1]))
    elif kind == "zoned":
        (zone,) = details
        zone = ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)
        values = pandas.DatetimeIndex(values, tz="UTC").tz_convert(zone)
    elif kind == "numpy":
        return pandas.Series(values, dtype=values.dtype)
    return pandas.Series(values, dtype=kind if _PANDAS_DTYPE.fullmatch(kind) else None)


def _index(names: list[Any], levels: list[Any]) -> Any:
    pandas = import_module("pandas")
    columns = [_column(*level) for level in levels]
    if len(columns) == 1:
        return pandas.Index(columns[0], name=names[0])
    return pandas.MultiIndex.from_arrays(columns, names=names)


def _series(index: Any, name: Any, column: Any) -> Any:
    series = _column(*column).set_axis(index)
    series.name = name
    return series


def _frame(index: Any, labels: Any, columns: list[Any]) -> Any:
    built = {place: _column(*column) for place, column in enumerate(columns)}
    if any(len(column) != len(index) for column in built.values()):
        raise ValueError("a column is not as long as its index")
    frame = import_module("pandas").DataFrame(built, index=range(len(index)))
    return frame.set_axis(index).set_axis(labels, axis="columns")


def _require(kind: type, *parts: Any) -> None:
    """Refuse parts of another type. Read as bytes, an object array would give its pointers."""
    if not all(isinstance(part, kind) for part in parts):
        raise ValueError(f"a part of a value is not of type {kind.__name__}")


def _bytes(text: str) -> bytes:
    _require(str, text)
    return b64decode(text)


def _fraction(numerator: int, denominator: int) -> Fraction:
    _require(int, numerator, denominator)  # given text, it would work out any power of ten
    return Fraction(numerator, denominator)


def _decimal(text: str) -> Decimal:
    if abs((number := Decimal(str(text))).adjusted()) > 10_000:  # `int` of it might never end
        raise ValueError("a Decimal's exponent is too large")
    return number


def _shaped(flat: Any, shape: tuple[int, ...]) -> Any:
    """Return a flat array in `shape`, unless that shape would be a way to waste time or memory."""
    _require(int, *shape)
    if min(shape, default=0) < 0:  # numpy would fill it in, unseen by the next check
        raise ValueError("an array has a negative length")
    if not flat.size and math.prod(filter(None, shape)) > 10_000_000:  # for any loop over it
        raise ValueError("an empty array is too long")
    return flat.reshape(shape)[()]


def _array(shape: tuple[int, ...], dtype: str, data: bytes) -> Any:
    _require(bytes, data)
    if not _NUMPY_DTYPE.fullmatch(dtype):
        raise ValueError(f"{dtype[:100]!r} is not a dtype of plain data")
    return _shaped(import_module("numpy").frombuffer(data, dtype).copy(), shape)


def _objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    _require(list, items)
    return _shaped(import_module("numpy").fromiter(items, object), shape)


def _image(mode: str, width: int, height: int, pixels: bytes) -> Any:
    _require(bytes, pixels)
    _require(int, width, height)
    if max(width, 1) * max(height, 1) > 8 * max(len(pixels), 1000):
        raise ValueError("an image has too few bytes for its size")
    return import_module("PIL.Image").frombytes(mode, (width, height), pixels)


def _datetime(text: str, zone: str | None) -> dt.datetime:
    moment = dt.datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


_BUILDERS: dict[str, Callable[..., Any]] = {
    **{tag: lambda *items, kind=kind: kind(items) for tag, kind in _CONTAINERS.items()},
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "bytes": _bytes,
    "complex": complex,
    "fraction": _fraction,
    "decimal": _decimal,
    "uuid": lambda text: UUID(text),
    "datetime": _datetime,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": dt.timedelta,
    "array": _array,
    "objects": _objects,
    "image": _image,
    "frame": _frame,
    "series": _series,
    "index": _index,
    "interval": lambda left, right, closed: import_module("pandas").Interval(left, right, closed),
    "period": lambda ordinal, freq: import_module("pandas").Period(ordinal=ordinal, freq=freq),
}
