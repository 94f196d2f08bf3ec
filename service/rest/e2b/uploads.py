"""The files in the body of an upload, which is raw, compressed or multipart. None is held whole."""

import zlib
from collections.abc import AsyncIterator
from typing import Literal

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header
from starlette.requests import Request

from .wire import malformed

Chunks = AsyncIterator[bytes]
_Event = tuple[Literal["header", "data", "end"], bytes]

_PIECE = 1 << 18
_LONGEST_HEADERS = 64 << 10
_GZIP = 16 + zlib.MAX_WBITS


async def uploaded_files(request: Request) -> AsyncIterator[tuple[str, Chunks]]:
    """Yield each file's path and content. The content must be read before the next is asked for."""
    chunks: Chunks = request.stream()
    if request.headers.get("content-encoding") == "gzip":
        chunks = _decompressed(chunks)
    path = request.query_params.get("path")
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        if not path:
            raise malformed("The upload has no `path`")
        yield path, chunks
        return
    events = _multipart_events(chunks, options.get(b"boundary", b""))
    async for _, disposition in events:
        name = parse_options_header(disposition)[1].get(b"filename", b"").decode(errors="replace")
        if not (path or name):
            raise malformed("A part of the upload has no file name")
        yield path or name.replace("%22", '"'), _content(events)


async def _content(events: AsyncIterator[_Event]) -> Chunks:
    async for kind, data in events:
        if kind == "end":
            return
        yield data


async def _multipart_events(chunks: Chunks, boundary: bytes) -> AsyncIterator[_Event]:
    """Yield for each part its Content-Disposition as `header`, its `data`, and then `end`."""
    events: list[_Event] = []
    headers = bytearray()

    def add_to_headers(data: bytes) -> None:
        headers.extend(data)
        if len(headers) > _LONGEST_HEADERS:
            raise malformed("The headers of a part of the upload are too long")

    def end_headers() -> None:
        lines = bytes(headers).split(b"\n")
        named = (each for each in lines if each.lower().startswith(b"content-disposition"))
        events.append(("header", next(named, b"")))
        headers.clear()

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: add_to_headers(data[start:end]),
                "on_header_value": lambda data, start, end: add_to_headers(data[start:end]),
                "on_header_end": lambda: add_to_headers(b"\n"),
                "on_headers_finished": end_headers,
                "on_part_data": lambda data, start, end: events.append(("data", data[start:end])),
                "on_part_end": lambda: events.append(("end", b"")),
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            for event in events:
                yield event
            events.clear()
    except FormParserError as cause:
        raise malformed(f"The upload is not multipart: {cause}") from None
    if parser.state != MultipartState.END:
        raise malformed("The upload is cut short")


async def _decompressed(chunks: Chunks) -> Chunks:
    """Yield a gzip stream's content in pieces of bounded size, however well it is compressed."""
    decompressor = zlib.decompressobj(_GZIP)
    try:
        async for chunk in chunks:
            while piece := decompressor.decompress(chunk, _PIECE):
                yield piece
                chunk = decompressor.unconsumed_tail
            if decompressor.unused_data:
                raise malformed("The upload goes on after the end of its gzip stream")
    except zlib.error as cause:
        raise malformed(f"The upload is not gzip: {cause}") from None
    if not decompressor.eof:
        raise malformed("The upload is cut short")
