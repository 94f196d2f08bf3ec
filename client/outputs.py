"""Turns a reply's MIME bundles into what a language model can take: text, and pictures."""

import json
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any, NamedTuple

_SIGNATURES = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8"}
_TEXT_FORMS = ("text/markdown", "text/latex", "text/csv")
_LONGEST_HTML = 200_000
_LINE_TAGS = ("tr", "p", "div", "br", "li", "h1", "h2", "h3", "h4", "h5", "h6", "caption")
# Plain text that says nothing: a default `repr`, Altair's, or none at all.
_is_placeholder = re.compile(r"<[^\n]*>|alt\.\w+\(\.\.\.\)|").fullmatch


class Picture(NamedTuple):
    """A PNG or a JPEG."""

    mime_type: str
    data: bytes


def picture_in(data: bytes) -> Picture | None:
    """Return these bytes as a picture, if they begin as one does."""
    kinds = (kind for kind, signature in _SIGNATURES.items() if data.startswith(signature))
    return next((Picture(kind, data) for kind in kinds), None)


def picture_of(bundle: Mapping[str, Any]) -> Picture | None:
    """Return a bundle's PNG or JPEG, if it is one. An invalid one may fail a whole conversation."""
    for kind in _SIGNATURES:
        with suppress(KeyError, ValueError, TypeError):
            if picture := picture_in(b64decode(bundle[kind])):
                return picture
    return None


def text_of(bundle: Mapping[str, Any]) -> str:
    """Return the most useful text of a bundle, or a note if it has none."""
    texts = {kind: form for kind, form in bundle.items() if isinstance(form, str)}
    plain, html = texts.get("text/plain", ""), texts.get("text/html", "")
    if any("plotly" in kind or "vega" in kind for kind in bundle) or "vega-embed" in html:
        return "[An interactive chart is not shown. Draw with matplotlib to see a picture.]"
    if "<table" in html and " ... " in plain:  # pandas fits that to 80 columns
        return _html_as_text(html)
    if not _is_placeholder(plain):
        return plain
    if "application/json" in bundle:
        return json.dumps(bundle["application/json"], ensure_ascii=False)
    others = [texts.get(kind) for kind in _TEXT_FORMS]
    if text := next(filter(None, others), None) or _html_as_text(html):
        return text
    if kinds := sorted(bundle.keys() - {"text/plain"}):
        return f"[An output of type {', '.join(kinds)} is not shown.]"
    return plain


def _html_as_text(html: str) -> str:
    parser = _VisibleText()
    with suppress(AssertionError):  # which older parsers raise for some declarations
        parser.feed(html[:_LONGEST_HTML])
        parser.close()
    lines = (" ".join(line.split()) for line in "".join(parser.pieces).split("\n"))
    return "\n".join(filter(None, lines))


class _VisibleText(HTMLParser):
    """Collects a page's text, with a line for each row of a table and `|` before each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_hidden = tag in ("script", "style")
        if tag in _LINE_TAGS:
            self.pieces.append("\n")
        elif tag in ("td", "th"):
            self.pieces.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        if tag in _LINE_TAGS:
            self.pieces.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.pieces.append(data.replace("\n", " "))
