"""What a notebook does before and after each call, and what it remembers between them."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..preloading.handover import Preloads
from ..programs import mentions_pip
from ..snippet import compiling, frameless, rich_output
from ..snippet.frameless import Steps
from ..snippet.warden_client import WardenClient
from . import ipython_display, spawning, syntax
from .figures import ShownFigures
from .magics import Magics
from .packages import AddedPackages, redirect_pip
from .sources import SourceFiles, as_main_file

# The last three final values, newest first. They are builtins, so a variable hides them.
_LAST_VALUES = ("_", "__", "___")
_BUILTINS = builtins.__dict__


class Notebook:
    """The state that setup code and a workspace's calls have beyond their variables."""

    def __init__(self, preloads: Preloads) -> None:
        self._preloads = preloads
        self._sources = SourceFiles()
        self.packages = AddedPackages()
        self._magics = Magics(self._sources, self.packages)
        self._figures = ShownFigures()
        self._last_values: dict[str, Any] = {}
        self._is_open = False

    @contextmanager
    def setup(self, snapshot: str, text: str) -> Iterator[str]:
        """Yield the path under which to compile a snapshot's setup code, and run it."""
        self._patch_for_sources()
        if mentions_pip(text.encode(errors="replace")):
            redirect_pip(self._preloads)
        path = self._sources.add(f"setup_{snapshot}", text)
        with as_main_file(path, text):
            yield path

    def open(self) -> None:
        """Make this process a workspace. A branch lacks only the files of pip's front."""
        redirect_pip(self._preloads)
        self.packages.open(self._preloads)
        if self._is_open:
            return
        self._is_open = True
        self._patch_for_sources()
        self._preloads.set_own_attribute(_BUILTINS, syntax.MAGICS, self._magics)
        if isinstance(getattr(_BUILTINS.get("display"), "__self__", None), WardenClient):
            # This one takes IPython's options.
            self._preloads.set_own_attribute(_BUILTINS, "display", ipython_display.display)
        rich_output.after_show = self._figures.close
        self._preloads.when_loaded("matplotlib.figure", self._figures.patch_savefig)
        for name in ipython_display.MODULES:
            self._preloads.when_loaded(name, ipython_display.patch)

    def _patch_for_sources(self) -> None:
        if not self._sources.paths:
            when_loaded = self._preloads.when_loaded
            when_loaded("inspect", partial(self._sources.patch_inspect, self._preloads))
            when_loaded("multiprocessing.spawn", partial(spawning.patch_spawn, self._sources))

    def reload_modules(self) -> Steps[BaseException | None]:
        """Under `%autoreload`, reload the modules that have changed. Returns any interrupt."""
        if not self._magics.reloader.is_on:
            return None
        return (yield from frameless.call(self._magics.reloader.reload_changed))

    @contextmanager
    def call(self, source: bytes) -> Iterator[tuple[bytes, str]]:
        """Yield a call's code as plain Python, and the path under which to compile and run it."""
        self.packages.refresh()
        text = syntax.translate(source.decode(errors="surrogateescape"))
        path = self._sources.add_call(text)
        with as_main_file(path, text):
            yield text.encode(errors="surrogateescape"), path
        with suppress(Exception):  # the code may have closed or replaced the streams
            self._magics.until_call_ends.close()
        if self._magics.reloader.is_on:
            self._magics.reloader.note_new_modules()

    def conclude(self, value: object) -> list[Any]:
        """Keep a call's final value as `_`, and return the figures that it leaves to be shown."""
        # `gettext.install` sets `_` too.
        if value is not None and _BUILTINS.get("_") is self._last_values.get("_"):
            values = value, *self._last_values.values()
            self._set_last_values(dict(zip(_LAST_VALUES, values, strict=False)))
        return self._figures.close_all()

    def _set_last_values(self, values: dict[str, Any]) -> None:
        self._last_values = values
        _BUILTINS.update(values)

    def saved_state(self) -> dict[str, Any]:
        """Return what `restore` needs. Any entry that cannot be pickled may be left out."""
        settings = {
            "future_flags": compiling.future_flags,
            "autoreload": self._magics.reloader.is_on,
        }
        return settings | self._last_values

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from an earlier interpreter's `saved_state`."""
        compiling.future_flags |= state.get("future_flags", 0)
        self._magics.reloader.is_on = state.get("autoreload", False)
        self._set_last_values({name: state[name] for name in _LAST_VALUES if name in state})
