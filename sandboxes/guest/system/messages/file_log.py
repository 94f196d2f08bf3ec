"""Messages between the service and a workspace's warden, for saving files (`saved_files`)."""

from typing import Literal, TypedDict

# A trial is not stored, so the next scan has its changes again.
ScanKind = Literal["trial", "routine", "thorough", "whole"]
# To undo is to replay only over the entries that have changed since the first replay.
ReplayKind = Literal["replay", "undo"]


class ScanFrame(TypedDict):
    """Begin a log of the files that have changed or, if it is to be whole, of all of them."""

    op: Literal["scan"]
    kind: ScanKind


class LogPromptFrame(TypedDict):
    """Send more of that log; or apply the part of a log in the blob, which is empty at the end."""

    op: Literal["more", "replay", "undo"]


class LogPartFrame(TypedDict):
    """The answer to each of those, with any part of the log in the blob."""

    op: Literal["log_part"]
    total_bytes: int | None  # of all the files, once the log is complete
    too_deep: str | None  # how the path of a directory that it leaves out begins, in quotes
    failure: str | None


ToFileLog = ScanFrame | LogPromptFrame
