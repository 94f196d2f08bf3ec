"""The part of Python for which Monty gives CPython's answer."""

import ast
from collections.abc import Collection

from .names import Misfit
from .statements import check


def misfit(tree: ast.Module, inputs: Collection[str], callbacks: Collection[str]) -> str | None:
    """What keeps the code off Monty, such as "line 3 has a class". None if it fits.

    Only CPython's compiler can say whether the tree is valid and free of warnings.
    """
    try:
        check(tree, inputs, callbacks)
    except Misfit as reason:
        return str(reason)
    return None
