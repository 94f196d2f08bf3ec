"""Closes a workspace's matplotlib figures once they are shown, so that the next starts clean."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import wraps
from sys import modules
from typing import Any
from weakref import WeakSet

from ..snippet import interrupts, rich_output


class ShownFigures:
    """The figures that have been shown and closed. Code that holds one can still use it."""

    def __init__(self) -> None:
        self._closed: WeakSet[Any] = WeakSet()
        self._last: Any = None

    def close(self, figure: Any) -> None:
        """Close a figure in pyplot, and remember it unless it is blank."""
        with suppress(Exception):
            modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(figure)
            if not _is_blank(figure):
                self._closed.add(figure)
                self._last = figure

    def close_all(self) -> list[Any]:
        """Close every open figure, as a call ends. Returns those that are new or have changed."""
        if "matplotlib._pylab_helpers" not in modules:
            return []
        for figure in rich_output.open_figures():
            self.close(figure)
        changed = [each for each in self._closed if rich_output.is_unshown(each)]
        return sorted((each for each in changed if not _is_blank(each)), key=lambda f: f.number)

    def patch_savefig(self, figures: Any) -> None:
        """Have `plt.savefig` save the figure that was just shown, and not a new, blank one."""
        original = figures.Figure.savefig

        @wraps(original)
        def savefig(figure: Any, *args: Any, **kwargs: Any) -> Any:
            is_callers = not interrupts.is_agent_frame(sys._getframe(1))
            if is_callers and self._last and _is_blank(figure) and hasattr(figure, "number"):
                figure = self._last
            was_shown = not rich_output.is_unshown(figure)
            try:
                return original(figure, *args, **kwargs)
            finally:
                if was_shown:  # saving marks it as changed
                    figure.stale = False

        figures.Figure.savefig = savefig


def _is_blank(figure: Any) -> bool:
    return len(figure.get_children()) == 1  # its background
