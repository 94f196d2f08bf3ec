"""Messages from a warden to the service."""

from typing import Any, Literal, TypedDict

from .orders import FileFrame


class ErrorText(TypedDict):
    """An exception, as text."""

    type: str
    message: str
    traceback: str


class StatusFrame(TypedDict):
    """A child is being given its files, or is waiting; its job may have begun; it sleeps or not."""

    op: Literal["copying", "ready", "start", "asleep", "awake"]


class DataFrame(TypedDict):
    """The blob is a chunk of a stream or, for `output`, one displayed value as JSON."""

    op: Literal["stdout", "stderr", "output"]


class VarFrame(TypedDict):
    """The value given to FINAL_VAR, as JSON in the blob."""

    op: Literal["var"]
    name: str


class WasmDoubt(TypedDict, total=False):
    """Why a wasm run's result may not be native CPython's."""

    unfit: str  # the reason
    missing: str  # a module that was not found
    withheld: bool  # the traceback was not printed, in case another rung takes the job


class StaleMark(TypedDict, total=False):
    stale: bool  # the run stopped at an import that only a new interpreter can do as Python would


class ResultFrame(WasmDoubt, StaleMark):
    """How a job ended. `verdicts.judge` turns `ending` and `exit_code` into a status."""

    op: Literal["result"]
    ending: str
    exit_code: int | None
    completed: bool
    result: str | None
    error: ErrorText | None
    importing: str  # the module that a warm-up had reached
    truncated: bool
    omitted: dict[str, str]  # path -> why it was not fetched
    cpu_ms: float
    peak_memory_bytes: int | None
    held_bytes: int | None  # None unless the child is a workspace that has kept its state
    file_bytes: int


class BecameParentFrame(TypedDict):
    """The child is now a parent, whose pidfd is passed. `report` is its `warmed`, unchecked."""

    op: Literal["warmed"]
    depth: int
    report: dict[str, Any]


class DoneFrame(TypedDict):
    """A workspace has opened or taken a layer, and its files now take this much memory."""

    op: Literal["done"]
    file_bytes: int


class _RefusalDetails(TypedDict, total=False):
    fix: str
    errno: int | None
    has_interpreter: bool  # given only if the last was lost, for the reason in `message`, if any
    modules: list[str]  # for `use_layer`: those that are imported already


class RefusedFrame(_RefusalDetails):
    """A workspace is unchanged, and did not do as asked. A child also sends this to its warden."""

    op: Literal["refused"]
    message: str


class _FaultDetails(TypedDict, total=False):
    path: str  # of the job's file that could not be placed, if that is the cause


class FaultFrame(_FaultDetails):
    """The sender can serve no more."""

    op: Literal["fault"]
    message: str
    errno: int | None


AnswerFrame = ResultFrame | BecameParentFrame | DoneFrame | RefusedFrame
FromWarden = AnswerFrame | StatusFrame | DataFrame | VarFrame | FileFrame | FaultFrame
