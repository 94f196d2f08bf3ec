"""Prepares the heap for its snapshot, so that an instance has few pages to copy."""

from __future__ import annotations

import gc
from contextlib import redirect_stderr
from io import StringIO

from ...guest.snippet import outcome
from ...guest.snippet.compiling import compile_script
from ...guest.snippet.statements import DEFAULT_HOOK

_LARGER_THAN_ANY_HOLE = 4 << 20
_PLUG_SIZES = (1 << 16, 1 << 12, 512, 128, 48, 16, 2)
_MOST_PLUGS = 100_000
_plugs: list[object] = [None] * _MOST_PLUGS


def warm_caches() -> None:
    """Compile code and report an error once, so that what those import or cache is in the heap."""
    compiled = compile_script(b"import json\ndef f(x): return json.loads(x)\nf('[')", "", False)
    try:
        exec(compiled.code, {})
    except ValueError as error:
        outcome.describe_error(error)
        with redirect_stderr(StringIO()):
            DEFAULT_HOOK(type(error), error, error.__traceback__)


def fill_holes() -> None:
    """Fill the allocator's free gaps, so that a snippet's objects lie side by side on new pages."""
    gc.collect()
    gc.freeze()
    top = id(bytes(_LARGER_THAN_ANY_HOLE))
    count = 0
    for size in _PLUG_SIZES:
        while count < _MOST_PLUGS and id(plug := bytes(size)) < top:
            _plugs[count] = plug
            count += 1
