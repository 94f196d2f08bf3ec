"""Messages between the service and the first process of a virtual machine."""

from typing import Literal, TypedDict


class LineDataFrame(TypedDict):
    """Bytes for one of the multiplexed sockets. With `end` it has closed."""

    op: Literal["data", "end"]
    line: int
    passed: list[int | str]  # for each descriptor, a new line's number or a directory's path


class LinePaceFrame(TypedDict):
    """A paced line has room for `size` more bytes; or its socket has no more to send."""

    op: Literal["room", "shut"]
    line: int
    size: int


class LineAcceptedFrame(TypedDict):
    """The port for the proxy, on `line`, has taken a connection, which is the paced line `new`."""

    op: Literal["accepted"]
    line: int
    new: int


class VmLaunchFrame(TypedDict):
    """Start the launcher, with its link on a new line."""

    op: Literal["launch"]
    line: int
    namespaces: bool
    landlock: bool
    readable: list[str]
    env: dict[str, str]
    disk_bytes: int


class ReidentifyFrame(TypedDict):
    """Make this copy of a saved machine unique. The blob is entropy."""

    op: Literal["reidentify"]
    id: str
    hostname: str
    time: float


class VmPromptFrame(TypedDict):
    """Describe the machine; unpack part of an archive; end the archive; get ready to be saved."""

    op: Literal["facts", "archive_part", "unpack", "rest"]


class _VmAnswerDetails(TypedDict, total=False):
    failure: str
    path: str  # for `unpack`. The rest are for `facts`.
    boot_id: str
    memory_mb: int
    free_tmp_mb: int
    landlock: int
    release: list[int]
    installed: list[str]
    modules: list[str]


class VmAnswerFrame(_VmAnswerDetails):
    """The answer to each order for the machine, in turn."""

    op: Literal["answer"]


ToVm = VmLaunchFrame | ReidentifyFrame | VmPromptFrame
VmMessage = LineDataFrame | LinePaceFrame | LineAcceptedFrame | ToVm | VmAnswerFrame
