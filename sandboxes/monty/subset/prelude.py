"""Functions in Monty's own Python that repaired code calls. A run is fed only those that it needs.

They can call the host, as `ask` with one of "call", "var" and "doubt". The allow-list refuses
names that start with two underscores, so the code itself reaches none of this.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from ...guest.snippet.values import LARGEST_VALUE
from ...guest.system.frames import LONGEST_TEXT

PREFIX = "__wg_"
ASK = f"{PREFIX}ask"

# `$name` is a part, and brings that part with it.
_PARTS = {
    "ask": "",
    "tools": "import itertools as $tools",
    "json": "import json as $json",
    # Monty's own zip, map and so on make lists, but its itertools are lazy.
    "flat": """
def $flat(lists):
    return $tools.chain.from_iterable(lists)
""",
    "zip": """
def $zip(*sources):
    end = $zip
    return $tools.takewhile(lambda row: end not in row, $tools.zip_longest(*sources, fillvalue=end))
""",
    "map": """
def $map(function, items, *others):
    return $tools.starmap(function, $zip(items, *others) if others else $tools.zip_longest(items))
""",
    "filter": """
def $filter(test, items):
    return $tools.filterfalse(lambda item: not (item if test is None else test(item)), items)
""",
    "enumerate": """
def $enumerate(items, start=0):
    if not isinstance(start, int):
        raise TypeError(f"'{type(start).__name__}' object cannot be interpreted as an integer")
    numbers = $tools.count(int(start))
    return $tools.starmap(lambda item: (next(numbers), item), $tools.zip_longest(items))
""",
    "reversed": """
def $reversed(items):
    if isinstance(items, list):
        places = $tools.takewhile(lambda at: at < len(items), range(len(items) - 1, -1, -1))
        return $tools.starmap(lambda at: items[at], $tools.zip_longest(places))
    if isinstance(items, dict):
        $ask("doubt", "it reverses a dict", "")
        return list(items)[::-1]
    return items[::-1]
""",
    # Monty adds floats as CPython does from 3.12 on, with compensation.
    "sum": """
def $sum(items, /, start=0):
    if isinstance(start, str):
        raise TypeError("sum() can't sum strings [use ''.join(seq) instead]")
    if isinstance(items, range) and isinstance(start, int) and items:
        return start + (items[0] + items[-1]) * len(items) // 2
    for item in items:
        start = start + item
    return start
""",
    "formattable": """
def $formattable(value):
    if isinstance(value, (str, int, float)):
        return value
    raise TypeError(f"unsupported format string passed to {type(value).__name__}.__format__")
""",
    "sliceable": """
def $sliceable(value):
    if isinstance(value, dict):
        raise TypeError("unhashable type: 'slice'")
    return value
""",
    "raised": "$raised = [None]",
    "own": """
def $own(error):
    $raised[0] = (type(error), str(error))
    return error
""",
    # An error may be caught if CPython would raise it too, and read if in the same words.
    "caught": """
def $caught(error, is_read):
    kind, text = type(error), str(error)
    if kind is ValueError:
        is_right = text.isascii() and "\\\\" not in text and len(text) < 200 and text.startswith(
            ("invalid literal for int() with base 10", "could not convert string to float")
        )
    elif kind is KeyError:
        is_right = not is_read and "slice(" not in text
    else:
        is_right = not is_read or text in ("list index out of range", "pop from empty list")
    if not is_right and $raised[0] != (kind, text):
        $ask("doubt", f"it catches {kind.__name__}: {text[:100]}", "")
""",
    "result": f"""
def $result(value):
    try:
        text = None if value is None else f"{{value!r}}"
    except ValueError:
        return None
    if text and len(text) > {LONGEST_TEXT}:
        return text[:{LONGEST_TEXT // 2}] + " … " + text[-{LONGEST_TEXT // 2}:]
    return text
""",
    "encode": f"""
def $encode(value, taker):
    try:
        text = $json.dumps(value, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as cause:
        kind = TypeError if isinstance(cause, TypeError) else ValueError
        why = str(cause).replace("Object of type", "a").replace(" JSON serializable", "")
        raise kind(f"{{taker}} takes only JSON values ({{why}}). Convert it to plain data")
    if len(text) > {LARGEST_VALUE}:
        raise ValueError(
            f"{{taker}} takes at most {LARGEST_VALUE} bytes of JSON, and was given {{len(text)}}"
        )
    return text
""",
    "FINAL_VAR": """
def $FINAL_VAR(name, value):
    if not isinstance(name, str) or len(name) > 1000:
        raise TypeError("FINAL_VAR takes a name and a value, as in FINAL_VAR('answer', 42)")
    $ask("var", name, $encode(value, "FINAL_VAR"))
""",
}
_CALLBACK = """
def {name}(*args, **kwargs):
    return $ask("call", "{name}", $encode([args, kwargs], "{name}"))
"""
_MENTION = re.compile(r"\$(\w+)")


def prelude_for(parts: Collection[str], callbacks: Collection[str]) -> str:
    """Return the source of these parts and callbacks, with all that they call in turn."""
    texts = [_CALLBACK.format(name=name) for name in callbacks]
    waiting, seen = [*parts, *_MENTION.findall("".join(texts))], set()
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            texts.append(_PARTS[part])
            waiting += _MENTION.findall(_PARTS[part])
    return "\n".join(texts).replace("$", PREFIX)
