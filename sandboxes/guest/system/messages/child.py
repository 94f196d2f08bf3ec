"""Messages between a warden and its child."""

from typing import Literal, TypedDict

from .answers import DataFrame, ErrorText, RefusedFrame, StaleMark, VarFrame, WasmDoubt
from .orders import JobFrame, OpenFrame, SetUpFrame
from .sessions import VariablesFrame

# From a warden to its child. What it sends the parent is no frame: see `forking.fork_loop`.


class EnterFrame(TypedDict):
    """Enter a cell. `fds` names the descriptors that are passed, in order."""

    op: Literal["enter"]
    home: str
    sealed: bool
    touch: bool  # a `touch` frame will follow
    fds: list[str]


class PromptFrame(TypedDict):
    """Touch the pages listed in the blob; send the final value; fork for the socket passed."""

    op: Literal["touch", "describe", "serve"]


ToChild = EnterFrame | JobFrame | SetUpFrame | OpenFrame | PromptFrame

# From a child to its warden, and from the first child to the launcher.


class HelloFrame(TypedDict):
    """The child has entered its jail."""

    op: Literal["hello"]
    pid: int  # for a host whose kernel does not name the sender


class FailedFrame(TypedDict):
    """The child could not be forked or jailed."""

    op: Literal["failed"]
    message: str


class ImportingFrame(TypedDict):
    """A warm-up is about to import this module or, with None, to run setup code."""

    op: Literal["importing"]
    module: str | None


class _Outcome(TypedDict, total=False):
    completed: bool
    result: str | None
    error: ErrorText
    describe: bool  # it has a final value or figures to send, if it is asked


class EndedFrame(_Outcome):
    """The snippet's last statement has run. Its threads and exit handlers may go on."""

    op: Literal["ended"]


class _ExitDetails(WasmDoubt, StaleMark, total=False):
    code: int
    memory: bool  # wasm ran out of it
    trap: str  # why wasmtime stopped the instance


class ExitFrame(_ExitDetails):
    """The job is over, and the child is waiting for its warden."""

    op: Literal["exit"]


class DescribedFrame(TypedDict):
    """The repr of the final value. Figures follow as `output`, and then `rested`."""

    op: Literal["described"]
    result: str | None


class WarmedFrame(TypedDict):
    """The child is fit to be a parent."""

    op: Literal["warmed"]
    modules: list[str]
    hidden: list[str]  # the modules that it holds out of `sys.modules`
    consulted: list[str]  # the environment variables that their imports may have read
    import_ms: dict[str, float]


class _LeftOut(TypedDict, total=False):
    too_large: bool  # the final value's rich forms did not fit in a frame


class NoticeFrame(_LeftOut):
    """`describe` has been answered; or, to the launcher, the seccomp listener is passed."""

    op: Literal["rested", "listener"]


FromChild = (
    HelloFrame
    | FailedFrame
    | ImportingFrame
    | EndedFrame
    | ExitFrame
    | DescribedFrame
    | WarmedFrame
    | RefusedFrame
    | VarFrame
    | DataFrame
    | NoticeFrame
    | VariablesFrame
)
