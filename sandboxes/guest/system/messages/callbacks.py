"""Messages between a child and the service, on the socket for callbacks."""

from typing import Literal, TypedDict


class CallbackFrame(TypedDict):
    """Call a function of the host. The blob is `[args, kwargs]` as JSON."""

    op: Literal["call"]
    id: int
    name: str


class _Raised(TypedDict, total=False):
    error: str  # the name of an exception's class
    message: str


class ReturnFrame(_Raised):
    """What a callback raised, or else its value as JSON in the blob."""

    op: Literal["return"]
    id: int


class ClosedFrame(TypedDict):
    """No more callbacks will be served."""

    op: Literal["closed"]
    message: str


CallbackMessage = CallbackFrame | ReturnFrame | ClosedFrame
