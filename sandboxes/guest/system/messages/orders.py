"""Messages from the service to the launcher, a spawner or a warden."""

from typing import Any, Literal, TypedDict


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


# To the launcher, and to a spawner.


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


# To a warden, which passes each job on to its child.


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
    """Stay as a workspace, with the socket for its sessions (`sessions`) passed last.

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
    settings: list[dict[str, str]]  # to save: the rows of process_settings.rq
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
