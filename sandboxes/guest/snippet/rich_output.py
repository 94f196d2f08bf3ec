"""Rich results: MIME bundles of values, matplotlib's figures as PNG, and plotly's as JSON."""

from __future__ import annotations

from binascii import b2a_base64
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, suppress
from functools import wraps
from io import BytesIO, StringIO
from sys import modules
from typing import Any

from ..cpython import other_threads
from ..system.frames import NO_LIMIT, from_json
from . import interrupts
from .values import to_json

Bundle = dict[str, Any]

_FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_pdf_": "application/pdf",
    "_repr_latex_": "text/latex",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
}
_PLOTLY = "application/vnd.plotly.v1+json"
_DRAWN = "_drawn_for_outputs"  # a figure's attribute: the call that drew it, and the PNG's hash

show: Callable[[Bundle], None] = lambda _: None  # noqa: E731  (WardenClient sets it)
after_show: Callable[[Any], None] = lambda _: None  # noqa: E731  (a workspace closes the figure)
_call_number = 0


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
    forms = {kind: _form(value, method) for method, kind in _FORMS.items()}
    if _is_plotly_figure(value):
        with suppress(Exception):
            forms[_PLOTLY] = from_json(value.to_json())
    elif isinstance(given := _form(value, "_repr_mimebundle_", include=None, exclude=None), dict):
        forms |= given
    return bundle | sendable(forms)


def _form(value: Any, method: str, **arguments: Any) -> Any:
    """Return what one of a value's `_repr_*_` methods gives, without metadata, or None."""
    with suppress(Exception):
        form = getattr(value, method)(**arguments)
        return form[0] if isinstance(form, tuple) else form
    return None


def sendable(forms: dict[Any, Any]) -> Bundle:
    """Return the forms that are text, bytes (as base64) or, under a type of JSON, strict JSON."""
    bundle = {}
    for kind, form in forms.items():
        with suppress(Exception):
            if kind.endswith("json") and isinstance(form, (dict, list)):
                to_json(form, "display", NO_LIMIT)
                bundle[kind] = form
            elif isinstance(form, (bytes, str)):
                bundle[kind] = form if isinstance(form, str) else _base64(form)
    return bundle


@interrupts.interruptible
def display(value: Any, text: str | None) -> None:
    """Send a value in every form that it offers. One with none may still display itself."""
    bundle = bundle_of(value, text)
    if len(bundle) == 1 and displays_itself(value):
        value._ipython_display_()
    else:
        show(bundle)


def displays_itself(value: Any) -> bool:
    """Return whether a value in a workspace has IPython's method for calling `display` itself."""
    return bool(_call_number) and callable(getattr(type(value), "_ipython_display_", None))


def _is_plotly_figure(value: Any) -> bool:
    figures: Any = modules.get("plotly.basedatatypes")
    return figures is not None and isinstance(value, figures.BaseFigure)


def is_figure(value: Any) -> bool:
    """Return whether a value is a matplotlib figure, without importing matplotlib."""
    figures: Any = modules.get("matplotlib.figure")
    return figures is not None and isinstance(value, figures.Figure)


def open_figures() -> list[Any]:
    """Return pyplot's figures, in order of their numbers."""
    helpers: Any = modules.get("matplotlib._pylab_helpers")
    if helpers is None:
        return []
    with suppress(Exception):
        managers = sorted(helpers.Gcf.get_all_fig_managers(), key=lambda manager: manager.num)
        return [each.canvas.figure for each in managers]
    return []


def unshown_figures() -> list[Any]:
    """Return pyplot's open figures that are new, or have changed since they were last drawn."""
    return [*filter(is_unshown, open_figures())]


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


def hook_show(when_loaded: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Make `show` send its figures, which may be cleared or closed right after it."""
    when_loaded("matplotlib.backend_bases", _wrap_show)
    when_loaded("plotly.io", _replace_plotly_show)


def _replace_plotly_show(module: Any) -> None:
    """Replace `plotly.io.show`, which would look for a browser or for IPython."""

    def show_as_json(fig: Any, renderer: object = None, validate: bool = True, **_: Any) -> None:
        figure = from_json(module.to_json(fig, validate))
        show({"text/plain": "<plotly Figure>", _PLOTLY: figure})

    module.show = show_as_json


def _wrap_show(module: Any) -> None:
    """Replace `FigureManagerBase.show` with a version that first sends the figure."""
    original = module.FigureManagerBase.show
    if not hasattr(original, "__wrapped__"):

        @wraps(original)
        def show_and_keep(manager: Any) -> None:
            if is_unshown(manager.canvas.figure):
                _show_once(manager.canvas.figure)
            original(manager)
            after_show(manager.canvas.figure)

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
