"""Shortens a run's reply or a file for a language model, whose context is small."""

import mimetypes
from base64 import b64encode
from contextlib import suppress
from urllib.parse import quote

from mcp_types import (
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    TextContent,
)

from ...client.outputs import Picture, picture_in, picture_of, text_of
from ..schema.paths import EntryReply
from ..schema.replies import ExecuteReply

MOST_CHARACTERS = 10_000  # of each part
_MOST_IMAGES = 8
_MOST_TEXTS = 50
_LARGEST_IMAGE = 3 << 20
_PAGE = 20_000  # characters of a file


def cut(text: str, most: int = MOST_CHARACTERS) -> str:
    """Shorten text to its start and its end, which is where an answer or an error is."""
    text = text.encode(errors="replace").decode()
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[… {len(text) - most} characters cut …]\n{text[-most // 2 :]}"


def of_text(text: str, *notes: str, is_error: bool = False) -> CallToolResult:
    """Return a result of one block of text, with each note on a line after it."""
    lines = filter(None, [text.encode(errors="replace").decode(), *(f"[{n}]" for n in notes)])
    shown = TextContent(text="\n".join(lines) or "[no output]")
    return CallToolResult(content=[shown], is_error=is_error)


def printed(stdout: str, stderr: str) -> list[str]:
    """Return the parts that show a program's output."""
    parts = []
    if shown := cut(stdout).removesuffix("\n"):
        parts.append(shown)
    if stderr:
        parts.append(f"[stderr]\n{cut(stderr)}")
    return parts


def of_run(reply: ExecuteReply, *further_notes: str) -> CallToolResult:
    """Return a run's output, error and notes as one block of text, followed by its pictures."""
    pictures, others = [], []
    for bundle in reply["outputs"]:
        if (picture := picture_of(bundle)) and len(picture.data) <= _LARGEST_IMAGE:
            pictures.append(picture)
        else:
            others.append(bundle)
    texts, value = [text_of(bundle) for bundle in others[:_MOST_TEXTS]], reply["result"]
    if 0 < len(others) <= _MOST_TEXTS and value and others[-1].get("text/plain") == value:
        value = texts.pop()
    parts = printed(reply["stdout"], reply["stderr"])
    named = {"displayed": "\n".join(texts), "result": value}
    parts += [f"[{name}]\n{cut(text)}" for name, text in named.items() if text]
    notes = []
    if reply["status"] != "ok":
        error = reply["error"] or {"message": f"exit code {reply['exit_code']}"}
        said = ": ".join(filter(None, (error.get("type"), error.get("message"))))
        notes.append(f"{reply['status']}: {cut(said, 1000)}")
    if dropped := reply.get("dropped"):
        notes.append(f"These variables were lost in a pause: {cut(', '.join(dropped), 1000)}.")
    if reply["truncated"]:
        notes.append("Some output was dropped at the service's limit.")
    notes += [f"refused: {each['reason']}" for each in reply.get("refused", [])[:_MOST_TEXTS]]
    if left_out := len(pictures[_MOST_IMAGES:]) + len(others[_MOST_TEXTS:]):
        notes.append(f"{left_out} more outputs are not shown. Up to {_MOST_IMAGES} pictures are.")
    result = of_text("\n".join(parts), *notes, *further_notes, is_error=reply["status"] != "ok")
    result.content += map(_image, pictures[:_MOST_IMAGES])
    return result


def of_directory(entries: list[EntryReply]) -> CallToolResult:
    """Return a listing, with a line for each entry."""
    lines = (f"{each['type']:9} {each['size']:>10} {each['path']}" for each in entries)
    return of_text(cut("\n".join(lines), _PAGE) or "[an empty directory]")


def of_file(address: str, path: str, content: bytes, offset: int, whole: bool) -> CallToolResult:
    """Return a file as a page of text or a picture, or else as an attachment for the host."""
    if not whole and (picture := picture_in(content)) and len(content) <= _LARGEST_IMAGE:
        return CallToolResult(content=[_image(picture)])
    if not whole and b"\0" not in content and not content.startswith(b"%PDF-"):
        with suppress(UnicodeDecodeError):
            text, end = content.decode(), offset + _PAGE
            more = [f"It has {len(text)} characters. Go on with offset {end}."]
            return of_text(text[offset:end], *(more if len(text) > end else []))
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    attached = BlobResourceContents(
        uri=f"{address}?path={quote(path, errors='surrogateescape')}",
        mime_type=kind,
        blob=b64encode(content).decode(),
    )
    result = of_text(f"The file is attached: {len(content)} bytes of {kind}.")
    result.content.append(EmbeddedResource(resource=attached))
    return result


def _image(picture: Picture) -> ImageContent:
    return ImageContent(data=b64encode(picture.data).decode(), mime_type=picture.mime_type)
