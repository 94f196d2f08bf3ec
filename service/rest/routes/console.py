"""The console's static files. They hold no data, so they need no token."""

from functools import cache
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from ... import console

router = APIRouter(include_in_schema=False)

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "connect-src 'self'",
    # The sandboxed frame of a snippet's HTML inherits this policy, and such HTML styles itself.
    "style-src 'self' 'unsafe-inline'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser refuses to parse any string as markup, but for that frame's.
    "require-trusted-types-for 'script'",
    "trusted-types snippet-frame",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or a new release could meet the modules of an old one
}


@router.get("/")
async def page() -> Response:
    """Serve the console's page."""
    return await static_file("index.html")


@router.get("/console/{file}")
async def static_file(file: str) -> Response:
    """Serve one of the console's files."""
    if file not in _files():
        raise HTTPException(404)
    content, media_type = _files()[file]
    return Response(content, headers=_HEADERS, media_type=media_type)


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Return each file's content and media type by name, so that no request makes a path."""
    return {
        file.name: (file.read_bytes(), media_type)
        for file in resources.files(console).iterdir()
        if (media_type := _TYPES.get(PurePath(file.name).suffix))
    }
