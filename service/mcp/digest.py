"""Shortens a run's reply for a language model, whose context is small."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress

from mcp_types import ContentBlock, ImageContent, TextContent

from ..schema.replies import ExecuteReply

MOST_CHARACTERS = 10_000  # of each part
_MOST_IMAGES = 8
_LARGEST_IMAGE = 3 << 20
_SIGNATURES = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8"}


def cut(text: str, most: int = MOST_CHARACTERS) -> str:
    """Shorten text to its start and its end, which is where an answer or an error is."""
    text = text.encode(errors="replace").decode()
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[… {len(text) - most} characters cut …]\n{text[-most // 2 :]}"


def of_run(reply: ExecuteReply, notes: list[str]) -> list[ContentBlock]:
    """Return a run's output, error and `notes` as one block of text, followed by its pictures."""
    images = list(_images(reply))
    parts = [cut(reply["stdout"]).removesuffix("\n")]
    parts += [f"[{name}]\n{cut(text)}" for name in ("stderr", "result") if (text := reply[name])]
    if reply["status"] != "ok":
        error = reply["error"] or {"message": f"exit code {reply['exit_code']}"}
        said = ": ".join(filter(None, (error.get("type"), error.get("message"))))
        notes = [f"{reply['status']}: {cut(said, 1000)}", *notes]
    if reply["truncated"]:
        notes.append("Some output was dropped at the service's limit.")
    if left_out := len(reply["outputs"]) - len(images[:_MOST_IMAGES]):
        notes.append(f"{left_out} rich outputs are not shown. Up to {_MOST_IMAGES} pictures are.")
    text = "\n".join([*filter(None, parts), *(f"[{note}]" for note in notes)])
    return [TextContent(text=text or "[no output]"), *images[:_MOST_IMAGES]]


def _images(reply: ExecuteReply) -> Iterator[ImageContent]:
    """Yield the valid PNG and JPEG outputs. An invalid one may fail a whole conversation."""
    for bundle in reply["outputs"]:
        for kind, signature in _SIGNATURES.items():
            with suppress(KeyError, ValueError, TypeError):
                data = b64decode(bundle[kind])
                if data.startswith(signature) and len(data) <= _LARGEST_IMAGE:
                    yield ImageContent(data=b64encode(data).decode(), mime_type=kind)
                    break
