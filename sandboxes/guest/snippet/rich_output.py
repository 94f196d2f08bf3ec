"""Rich results: MIME bundles of values, and matplotlib's figures as PNG."""

from __future__ import annotations

import sys
from _thread import _count as other_threads
from binascii import b2a_base64
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, suppress
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from io import BytesIO, StringIO
from sys import modules
from typing import Any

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
_DRAWN = "_drawn_for_outputs"

show: Callable[[Bundle], None] = lambda _: None  # noqa: E731  (the bridge sets it)
_call = 0
_shown: list[Any] = []


def begin_call() -> None:
    """In a workspace, where a figure that an earlier call gave can be asked for again."""
    global _call
    _call += 1


@interrupts.allowed
def bundle_of(value: Any, text: str | None) -> Bundle:
    """`text` is its repr. A form that fails is left out, as in a notebook."""
    bundle: Bundle = {"text/plain": text or ""}
    if is_figure(value):
        return bundle | _draw(value)
    for method, kind in () if isinstance(value, type) else _FORMS.items():
        with suppress(Exception):
            form = getattr(value, method)()
            form = form[0] if isinstance(form, tuple) else form  # with metadata
            if isinstance(form, (bytes, str)):
                bundle[kind] = form if isinstance(form, str) else _base64(form)
    return bundle


def is_figure(value: Any) -> bool:
    figures: Any = modules.get("matplotlib.figure")
    return figures is not None and isinstance(value, figures.Figure)


def unshown_figures() -> list[Any]:
    """Those that are open, and have changed since they were last drawn."""
    helpers: Any = modules.get("matplotlib._pylab_helpers")
    if helpers is None:
        return []
    with suppress(Exception):
        managers = sorted(helpers.Gcf.get_all_fig_managers(), key=lambda manager: manager.num)
        return [each.canvas.figure for each in managers if is_unshown(each.canvas.figure)]
    return []


def is_unshown(figure: Any) -> bool:
    return figure.stale or not getattr(figure, _DRAWN, False)


def show_figure(figure: Any) -> None:
    """After the code has ended, when an interrupt costs only the picture."""
    with suppress(KeyboardInterrupt):
        _show_once(figure)


def _show_once(figure: Any) -> None:
    """Saving a figure marks it as changed, so it is the picture that is compared."""
    before = getattr(figure, _DRAWN, None)
    try:
        if figure.stale or not before or before[0] != _call:
            bundle = _draw(figure)
            if getattr(figure, _DRAWN) != before:
                show(bundle)
    except Exception as error:
        figure.stale = False
        setattr(figure, _DRAWN, (_call, None))
        if before != (_call, None):
            cause = f"{type(error).__name__}: {str(error).strip()[:2000]}"
            show({"text/plain": f"A figure could not be drawn. {cause}"})


def close_shown() -> None:
    """After a workspace's call, as in a notebook, or the next plot would be drawn over this one."""
    while _shown:
        with suppress(Exception):
            modules["matplotlib._pylab_helpers"].Gcf.destroy_fig(_shown.pop())


def catch_show() -> None:
    """With no screen `show` does nothing, and a figure may be cleared or closed right after it."""
    if _MANAGERS in modules:
        _wrap_show(modules[_MANAGERS])
    elif _Watcher not in sys.meta_path:
        watcher: Any = _Watcher
        sys.meta_path.insert(0, watcher)


class _Watcher:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MANAGERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        watcher: Any = cls
        sys.meta_path.remove(watcher)
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_wrap(module: Any) -> None:
            del loader.exec_module
            load(module)
            _wrap_show(module)

        loader.exec_module = load_and_wrap
        return spec


def _wrap_show(module: Any) -> None:
    original = module.FigureManagerBase.show
    if not hasattr(original, "__wrapped__"):

        @wraps(original)
        def show_and_keep(manager: Any) -> None:
            if is_unshown(manager.canvas.figure):
                _show_once(manager.canvas.figure)
            if _call:
                _shown.append(manager.canvas.figure)
            original(manager)

        module.FigureManagerBase.show = show_and_keep


@interrupts.allowed
def _draw(figure: Any) -> Bundle:
    picture = BytesIO()
    # Plain Python would not have drawn it, or warned. But other threads' words must not be lost.
    with nullcontext() if other_threads() else redirect_stderr(StringIO()):
        figure.savefig(picture, format="png")
    figure.stale = False
    setattr(figure, _DRAWN, (_call, hash(picture.getvalue())))
    return {"image/png": _base64(picture.getvalue())}


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()
