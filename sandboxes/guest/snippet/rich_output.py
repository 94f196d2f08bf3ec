"""Rich results: MIME bundles of values, and matplotlib's figures as PNG."""

from __future__ import annotations

import sys
from binascii import b2a_base64
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, suppress
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from io import BytesIO, StringIO
from sys import modules
from typing import Any

from ..cpython import other_threads
from . import interrupts

Bundle = dict[str, Any]

_FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
}
_MANAGERS = "matplotlib.backend_bases"
_DRAWN = "_drawn_for_outputs"  # a figure's attribute: the call that drew it, and the PNG's hash

show: Callable[[Bundle], None] = lambda _: None  # noqa: E731  (WardenClient sets it)
_call_number = 0
_shown: list[Any] = []


def begin_call() -> None:
    """Count a new call of a workspace, which may show an earlier call's figure again."""
    global _call_number
    _call_number += 1


@interrupts.interruptible
def bundle_of(value: Any, text: str | None) -> Bundle:
    """Return a value's MIME bundle, with `text` as its repr. A form that fails is left out."""
    bundle: Bundle = {"text/plain": text or ""}
    if is_figure(value):
        return bundle | _draw(value)
    if isinstance(value, type):
        return bundle
    for method, kind in _FORMS.items():
        with suppress(Exception):
            form = getattr(value, method)()
            form = form[0] if isinstance(form, tuple) else form  # with metadata
            if isinstance(form, (bytes, str)):
                bundle[kind] = form if isinstance(form, str) else _base64(form)
    return bundle


def is_figure(value: Any) -> bool:
    """Return whether a value is a matplotlib figure, without importing matplotlib."""
    figures: Any = modules.get("matplotlib.figure")
    return figures is not None and isinstance(value, figures.Figure)


def unshown_figures() -> list[Any]:
    """Return pyplot's open figures that are new, or have changed since they were last drawn."""
    helpers: Any = modules.get("matplotlib._pylab_helpers")
    if helpers is None:
        return []
    with suppress(Exception):
        managers = sorted(helpers.Gcf.get_all_fig_managers(), key=lambda manager: manager.num)
        return [each.canvas.figure for each in managers if is_unshown(each.canvas.figure)]
    return []


def is_unshown(figure: Any) -> bool:
    """Return whether a figure is new, or has changed since it was last drawn."""
    return figure.stale or not getattr(figure, _DRAWN, False)


def show_figure(figure: Any) -> None:
    """Send a figure after the code has ended, when an interrupt costs only the picture."""
    with suppress(KeyboardInterrupt):
        _show_once(figure)


def _show_once(figure: Any) -> None:
    """Draw and send a figure, unless this call has already sent the same picture.

    Saving a figure marks it as changed, so it is the pictures that are compared.
    """
    before = getattr(figure, _DRAWN, None)
    try:
        if figure.stale or not before or before[0] != _call_number:
            bundle = _draw(figure)
            if getattr(figure, _DRAWN) != before:
                show(bundle)
    except Exception as error:
        figure.stale = False
        setattr(figure, _DRAWN, (_call_number, None))
        if before != (_call_number, None):
            cause = f"{type(error).__name__}: {str(error).strip()[:2000]}"
            show({"text/plain": f"A figure could not be drawn. {cause}"})


def close_shown() -> None:
    """Close the figures that a workspace's call showed, or the next plot would draw over them."""
    while _shown:
        with suppress(Exception):
            modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(_shown.pop())


def hook_show(find: Callable[[str], list[Any]]) -> None:
    """Make matplotlib's `show` send its figures, which may be cleared or closed right after it.

    `find` returns the modules of a name that are loaded, in the program's sight or not.
    """
    for module in find(_MANAGERS):
        _wrap_show(module)
    if _MANAGERS not in modules and _ShowHookFinder not in sys.meta_path:
        finder: Any = _ShowHookFinder
        sys.meta_path.insert(0, finder)


class _ShowHookFinder:
    """An import hook that wraps `show` when matplotlib is imported, and then removes itself."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return a spec that wraps `show` on loading, for the module that defines it alone."""
        if name != _MANAGERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        finder: Any = cls
        sys.meta_path.remove(finder)
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_wrap(module: Any) -> None:
            del loader.exec_module
            load(module)
            _wrap_show(module)

        loader.exec_module = load_and_wrap
        return spec


def _wrap_show(module: Any) -> None:
    """Replace `FigureManagerBase.show` with a version that first sends the figure."""
    original = module.FigureManagerBase.show
    if not hasattr(original, "__wrapped__"):

        @wraps(original)
        def show_and_keep(manager: Any) -> None:
            if is_unshown(manager.canvas.figure):
                _show_once(manager.canvas.figure)
            if _call_number:
                _shown.append(manager.canvas.figure)
            original(manager)

        module.FigureManagerBase.show = show_and_keep


@interrupts.interruptible
def _draw(figure: Any) -> Bundle:
    """Return a bundle with the figure as PNG, and record that it has been drawn."""
    picture = BytesIO()
    # Plain Python would not have drawn it, or warned. But other threads' words must not be lost.
    with nullcontext() if other_threads() else redirect_stderr(StringIO()):
        figure.savefig(picture, format="png")
    figure.stale = False
    setattr(figure, _DRAWN, (_call_number, hash(picture.getvalue())))
    return {"image/png": _base64(picture.getvalue())}


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()
