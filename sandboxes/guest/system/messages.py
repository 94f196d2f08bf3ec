"""Every message that the service and the agent's processes exchange, by sender and receiver.

A frame is one message and a blob of bytes (`frames`). One run, with optional frames in brackets:

    service                     warden                      child
       |                          |-- fork --> parent ~~~~~~> |    forked ahead of the request
       |                          |-- enter, [touch] -------> |
       | <-- ready ---------------| <-- hello ----------------|
       |-- [file] [stdin] run --> |                           |
       | <-- start ---------------|-- run ------------------> |    never sent again after `start`
       | <-- [stdout] [stderr] ---| <-- (pipes) --------------|
       | <-- [output] ------------| <-- [var] [output] -------|
       |                          | <-- ended, exit ----------|
       | <-- [file] --------------|-- [describe] -----------> |
       | <-- [var] result --------| <-- [described, rested] --|

A warm-up sends `warm` in place of `run`, and ends in `warmed`. A workspace begins with `open`.

The agent imports this module only under TYPE_CHECKING, so it costs a child nothing. The service
checks what a warden sends against it (`agent.validation`). A child runs a caller's code and can
send anything, so a warden checks each field that it takes from one.
"""

from typing import Any, Literal, TypedDict

from .session_messages import SessionMessage, VariablesFrame


class JobLimits(TypedDict):
    """The fields of `protocol.Limits`."""

    timeout_s: float
    cpu_s: float | None
    memory_bytes: int
    processes: int
    output_bytes: int
    fetch_bytes: int
    calls: int
    has_large_stack: bool


class ErrorText(TypedDict):
    """An exception, as text."""

    type: str
    message: str
    traceback: str


# From the service to the launcher, and to a warden whose child has become a parent.


class LaunchFrame(TypedDict):
    """Start a tree of processes. `plan` has the fields of `jail.plan.Plan`."""

    op: Literal["launch"]
    plan: dict[str, Any]


class _EachChild(TypedDict, total=False):
    setup: "SetUpFrame"  # what each child of the cell does before it is ready


class NewCellFrame(_EachChild):
    """Fork a warden for the socket that is passed. A sealed child can never become a parent."""

    op: Literal["cell"]
    sealed: bool


# From the service to a warden. It passes each job on to its child.


class FileFrame(TypedDict):
    """A file of the work directory, in the blob. A warden sends one back in chunks."""

    op: Literal["file"]
    path: str


class StdinFrame(TypedDict):
    """The next job's standard input, in the blob."""

    op: Literal["stdin"]


class PortFrame(TypedDict):
    """Open the proxy's port for the next job, and pass its listener on the socket that is passed.

    The blob is the operator's CA bundle, if there is one.
    """

    op: Literal["port"]


class OpenPortFrame(TypedDict):
    """The same as an order for a workspace, which answers it."""

    op: Literal["open_port"]


class _WithNetwork(TypedDict, total=False):
    proxy_variables: dict[str, str]  # set in the child, but for those that it has already


class CancelFrame(TypedDict):
    """End the job that is running."""

    op: Literal["cancel"]


class SnippetFields(_WithNetwork):
    """What `run` and `call` share. A socket is passed with them if there are callbacks."""

    env: dict[str, str]
    inputs: str  # as JSON, which only the child parses, or empty
    callbacks: dict[str, bool]  # name -> whether it is awaited
    stream: bool
    fetch: list[str]
    limits: JobLimits
    may_show: bool  # code other than the blob's may draw a figure


class _MayRunPip(TypedDict, total=False):
    may_run_pip: bool  # its code or its files have that word


class RunFrame(SnippetFields, _MayRunPip):
    """Run the blob as main.py, and end."""

    op: Literal["run"]
    imports: list[str]  # those of a named snapshot, which come before the code
    shadowed: list[str]  # modules in sight, as after setup code, that the job's files replace
    args: list[str]  # for `sys.argv[1:]`
    restart: bool  # it needs a new interpreter
    may_start_again: bool  # it can have no effect outside its cell, so it may end as `stale`


class RandomSourceFields(TypedDict):
    """The fields of `protocol.RandomSource`."""

    module: str
    generators: str
    system_seeded: str
    state: str
    first_state: str
    reseed: str
    watch: str


class ForkRuleFields(TypedDict):
    """The fields of `protocol.ForkRule`."""

    library: str
    module: str
    pools: str
    before: str
    after: str
    threads_in: str
    survives: bool
    remedy: str


class WarmStep(TypedDict):
    """What one snapshot adds to its ancestor."""

    id: str
    imports: list[str]
    setup: str
    is_hidden: bool  # its imports stay out of sight until a program asks for them


class WarmFrame(_WithNetwork):
    """Do these steps, and become a parent."""

    op: Literal["warm"]
    steps: list[WarmStep]
    random_sources: list[RandomSourceFields]
    fork_rules: list[ForkRuleFields]
    layer: str | None
    has_files: bool
    max_age_s: float
    limits: JobLimits


class SetUpFrame(TypedDict):
    """Do these steps, whose result cannot be forked, and then wait for a job."""

    op: Literal["set_up"]
    steps: list[WarmStep]
    limits: JobLimits


class _Replacement(TypedDict, total=False):
    is_replacement: bool  # from the warden, for an interpreter that takes the place of a lost one


class OpenFrame(_Replacement):
    """Stay as a workspace, with the socket for its sessions (`session_messages`) passed last.

    The messages from here to `CopyLayerFrame` are for a workspace.
    """

    op: Literal["open"]
    imports: list[str]  # as in `run`
    env: dict[str, str]
    max_age_s: float
    limits: JobLimits


class CallFrame(SnippetFields):
    """Run code and keep its state. The blob is the code, followed by its standard input."""

    op: Literal["call"]
    code_bytes: int


class UseLayerFrame(TypedDict):
    """Put a copied layer on `sys.path`. It is refused if any of `modules` is imported already."""

    op: Literal["use_layer"]
    name: str | None
    modules: list[str]
    limits: JobLimits


class _Strays(TypedDict, total=False):
    strays: list[int]  # from the warden: other processes, which the child has to end or refuse for


VariablesAction = Literal["digest", "save", "load"]


class SaveOrLoadFrame(TypedDict):
    """Save or load the variables on the socket that is passed, or digest the snapshot's.

    The blob is the bytecode of `sources`, for this `version` of Python. The report is a `var`.
    """

    op: Literal["save_or_load"]
    action: VariablesAction
    sources: dict[str, str]
    version: int
    digests: dict[str, str]  # to save: of the snapshot's large values, as a new child has them
    most_bytes: int  # to save
    env: dict[str, str]  # to load: set on top of the saved environment
    limits: JobLimits


class FreezeFrame(_Strays):
    """Become the parent of branches."""

    op: Literal["freeze"]
    limits: JobLimits


class CopyLayerFrame(TypedDict):
    """Copy the directory of packages that is passed into the workspace's home."""

    op: Literal["layer"]
    name: str


JobFrame = RunFrame | WarmFrame | CallFrame | UseLayerFrame | SaveOrLoadFrame | FreezeFrame
OrderFrame = JobFrame | OpenPortFrame | OpenFrame | CopyLayerFrame
ToWarden = OrderFrame | FileFrame | StdinFrame | PortFrame | CancelFrame

# From a warden to the service.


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


class _Stale(TypedDict, total=False):
    stale: bool  # the run stopped at an import that only a new interpreter can do as Python would


class ResultFrame(WasmDoubt, _Stale):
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


class _ExitDetails(WasmDoubt, _Stale, total=False):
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

# Between the service and a workspace's warden, on the socket for saving files (`saved_files`).

ScanKind = Literal["routine", "thorough", "whole"]


class ScanFrame(TypedDict):
    """Begin a log of the files that have changed or, if it is to be whole, of all of them."""

    op: Literal["scan"]
    kind: ScanKind


class LogPromptFrame(TypedDict):
    """Send more of that log; or apply the part of a log in the blob, which is empty at the end."""

    op: Literal["more", "replay"]


class LogPartFrame(TypedDict):
    """The answer to each of those, with any part of the log in the blob."""

    op: Literal["log_part"]
    total_bytes: int | None  # of all the files, once the log is complete
    too_deep: str | None  # how the path of a directory that it leaves out begins, in quotes
    failure: str | None


ToFileLog = ScanFrame | LogPromptFrame

# Between a child and the service, on the socket for callbacks.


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


# Between the service and the wasm rung's processes.


class LoadFrame(TypedDict):
    """Load a component. The spawner then answers each `cell` with a warden."""

    op: Literal["load"]
    component: str
    directory: str
    max_age_s: float
    disk_bytes: int
    mounts: dict[str, str]  # the guest's path -> the host's
    unseen: list[str]  # the mounts that a native guest has, and WASI cannot show


class LoadedFrame(TypedDict):
    """The component is loaded."""

    op: Literal["loaded"]
    heap_bytes: int


class DamagedFrame(TypedDict):
    """The component's file has to be built again."""

    op: Literal["damaged"]
    message: str


class RunnerPromptFrame(TypedDict):
    """From a warden to its runner: make a new instance; or run the job that it has taken."""

    op: Literal["renew", "go"]


# Between the service and the first process of a virtual machine.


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

    op: Literal["facts", "parcel_part", "unpack", "rest"]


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

_Agent = LaunchFrame | NewCellFrame | ToWarden | FromWarden | ToChild | FromChild
_Wasm = LoadFrame | LoadedFrame | DamagedFrame | RunnerPromptFrame
AnyMessage = (
    _Agent
    | ToFileLog
    | LogPartFrame
    | CallbackFrame
    | ReturnFrame
    | ClosedFrame
    | _Wasm
    | LineDataFrame
    | LinePaceFrame
    | LineAcceptedFrame
    | ToVm
    | VmAnswerFrame
    | SessionMessage
)
