"""`ast.parse` for a process with threads. In CPython 3.11, two at once can end in SystemError."""

import ast
from threading import Lock

_one_at_a_time = Lock()


def parse(source: str | bytes, name: str = "<unknown>") -> ast.Module:
    with _one_at_a_time:
        return ast.parse(source, name)
