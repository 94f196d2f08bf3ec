"""Receives the frames that a caller sends on a WebSocket."""

import asyncio

from fastapi import WebSocket, WebSocketDisconnect

from ..access.buffers import UNCOUNTED_BYTES
from ..schema.refusals import Refusal
from .bodies import charge

_FIRST_FRAME_S = 30


async def receive_frame(socket: WebSocket) -> bytes:
    """Return the next frame, text or binary, as bytes. Raises WebSocketDisconnect."""
    event = await socket.receive()
    if event["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return event.get("bytes") or (event.get("text") or "").encode()


async def receive_first_frame(socket: WebSocket, fix: str) -> bytes:
    """Return a stream's first frame, and count it in the budget until the stream ends.

    If none comes in time, raise a Refusal with `fix`, which says what to send.
    """
    try:
        frame = await asyncio.wait_for(receive_frame(socket), _FIRST_FRAME_S)
    except TimeoutError:
        raise Refusal("no_request", f"No frame came within {_FIRST_FRAME_S} s.", fix) from None
    if len(frame) > UNCOUNTED_BYTES:
        charge(socket, len(frame))
    return frame
