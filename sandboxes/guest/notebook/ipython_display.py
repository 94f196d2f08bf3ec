"""Sends what is given to `IPython.display` to a reply's `outputs`. IPython would print it."""

from __future__ import annotations

from typing import Any

from ..snippet import rich_output
from ..snippet.outcome import describe_value

# A preloaded module has copied the functions from the first of these already.
MODULES = ("IPython.core.display_functions", "IPython.core.display", "IPython.display")


class OutputHandle:
    """What `display` returns for a `display_id`. A reply cannot change, so an update is added."""

    def __init__(self, display_id: object) -> None:
        self.display_id = display_id

    def display(self, value: Any, **options: Any) -> None:
        display(value, **options)

    update = display


def display(
    *values: Any, raw: bool = False, display_id: object = None, **_: Any
) -> OutputHandle | None:
    """Add each value to `outputs`. With `raw`, each is a MIME bundle already."""
    for value in values:
        if raw:
            publish_display_data(value)
        else:
            rich_output.display(value, describe_value(value))
    return OutputHandle(display_id) if display_id else None


def publish_display_data(data: dict[str, Any], *_: Any, **__: Any) -> None:
    """Add a MIME bundle to `outputs`."""
    rich_output.show({"text/plain": ""} | rich_output.sendable(data))


def clear_output(wait: bool = False) -> None:
    """Do nothing, since output may have been streamed. IPython would print control codes."""


def patch(module: Any) -> None:
    """Put these functions in place of those that one of `MODULES` has."""
    for function in (display, publish_display_data, clear_output):
        if function.__name__ in vars(module):
            setattr(module, function.__name__, function)
