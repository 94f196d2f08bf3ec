"""What callers send. Each field is checked here, so that nothing further in has to."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from ...sandboxes.encoded import EncodedInputs
from .fields import (
    Arguments,
    Base64,
    Callback,
    Environment,
    Imports,
    Inputs,
    Labels,
    MemoryMb,
    Name,
    Packages,
    Text,
    at_most,
    decode_base64,
    read_as,
)
from .paths import relative_path
from .text import to_bytes

PYTHON = "python"
A_FILE = 'a file is {"text": …} or {"base64": …}'
MAIN_IS_TAKEN = "main.py is where `code` goes. Send it there, or rename the file"
ONE_STDIN = "give stdin or stdin_base64, not both"

_MOST_FILES = 10_000


class Message(BaseModel):
    """The base of every request model: no unknown fields, and no conversion between types."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    def compacted(self) -> Self:
        """Return an equivalent request that holds what is large in it only as bytes."""
        return self


class File(Message):
    """A file's content, as either `text` or `base64`."""

    text: str | None = None
    base64: str | None = None
    _content: bytes = PrivateAttr()

    @model_validator(mode="after")
    def _decode_content(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError(A_FILE)
        self._content = (
            decode_base64(self.base64 or "") if self.text is None else to_bytes(self.text)
        )
        return self

    @property
    def content(self) -> bytes:
        return self._content

    def compacted(self) -> Self:
        return self.model_copy(update={"text": None, "base64": None})


def _compacted_files(files: dict[str, File]) -> dict[str, File]:
    return {path: file.compacted() for path, file in files.items()}


def _check_file_paths(files: dict[str, File], given: ValidationInfo) -> dict[str, File]:
    """Return the files by their normalised paths, or raise ValueError if two paths clash."""
    placed = {relative_path(path): file for path, file in files.items()}
    if len(placed) < len(files):
        raise ValueError("two of the paths name the same file")
    if "main.py" in placed and given.data.get("language", PYTHON) == PYTHON:
        raise ValueError(MAIN_IS_TAKEN)
    # With "/" as the least character, what is inside a path sorts straight after it.
    for path, following in pairwise(sorted(p.replace("/", "\0") for p in {*placed, "main.py"})):
        if following.startswith(f"{path}\0"):
            shown = path[:200].replace("\0", "/")
            raise ValueError(f"{shown!r} is both a file and a directory")
    return placed


Files = Annotated[dict[str, File], at_most(_MOST_FILES), AfterValidator(_check_file_paths)]


class Placement(Message):
    """Where something runs, and what it is forked from."""

    snapshot: Name | None = Field(None, description="Name or id to fork from.")
    policy: Name = "default"
    requires: list[Name] = Field(default_factory=list, max_length=100)
    rung: Name | None = None


class StdinFields(Message):
    """A program's standard input, as text or as bytes."""

    stdin: Annotated[str | bytes, read_as(str)] = ""
    stdin_base64: Base64 | None = Field(None, description="In place of `stdin`, for bytes.")

    @model_validator(mode="after")
    def _check_one_stdin(self) -> Self:
        if self.stdin and self.stdin_base64 is not None:
            raise ValueError(ONE_STDIN)
        return self

    @property
    def stdin_bytes(self) -> bytes:
        """The standard input, from whichever field has it."""
        given = self.stdin if self.stdin_base64 is None else self.stdin_base64
        if isinstance(given, bytes):
            return given
        return to_bytes(given) if self.stdin_base64 is None else decode_base64(given)

    def compacted(self) -> Self:
        return self.model_copy(update=self._compacted_stdin())

    def _compacted_stdin(self) -> dict[str, Any]:
        if self.stdin or self.stdin_base64:
            return {"stdin" if self.stdin else "stdin_base64": self.stdin_bytes}
        return {}


class CallRequest(StdinFields):
    """Code to run in a workspace, with its input and limits."""

    code: str = Field(description="Run as `python main.py` would run it.", examples=["print(6*7)"])
    language: Name = Field(PYTHON, description="Or a :Language, such as bash or cpp.")
    inputs: Inputs = Field(default_factory=dict, description="Set as globals.")
    env: Environment = Field(default_factory=dict, description="Added to a minimal environment.")
    files: Files = Field(default_factory=dict, description="Placed in the work directory.")
    fetch: list[Annotated[str, AfterValidator(relative_path)]] = Field(
        default_factory=list, max_length=100, description="Globs of files to return."
    )
    imports: Imports = Field(default_factory=list, description="Modules to have warm.")
    packages: Packages = Field(default_factory=list, description="Installed as a cached layer.")
    timeout_s: float = Field(30, gt=0, le=600, description="Seconds, less any wait for a core.")
    cpu_limit_s: float | None = Field(None, gt=0, description="For the whole process tree.")
    compile_timeout_s: float = Field(30, gt=0, le=600, description="For a language's compiler.")
    memory_mb: MemoryMb = 1024
    callbacks: list[Callback] = Field(
        default_factory=list, max_length=100, description="The helpers that the code may call."
    )
    labels: Labels = Field(default_factory=dict)

    def compacted(self) -> Self:
        changes = self._compacted_stdin()
        if self.inputs and not isinstance(self.inputs, EncodedInputs):
            changes["inputs"] = EncodedInputs(self.inputs)
        if self.files:
            changes["files"] = _compacted_files(self.files)
        return self.model_copy(update=changes)


class ExecuteRequest(Placement, CallRequest):
    """Code to run in a fresh child, with its input, limits and placement."""

    args: Arguments = Field(default_factory=list, description="The program's `sys.argv[1:]`.")


class StreamOptions(Message):
    """What the first frame of a stream may have besides the body of `/execute`."""

    type: Literal["start"] = "start"
    workspace: Name | None = None
    serves: Annotated[dict[Callback, Literal["sync", "async"]], at_most(100)] = Field(
        default_factory=dict, description="The callbacks that are the caller's own."
    )


class BatchRequest(Message):
    """Many snippets to run."""

    items: list[Any] = Field(description="Bodies of `/execute`. One that is wrong fails alone.")
    defaults: dict[str, Any] = Field(
        default_factory=dict, description="Fields for each item that does not give them."
    )


class WorkspaceRequest(Placement):
    """A workspace to open."""

    imports: Imports = Field(default_factory=list, description="Modules to have warm.")
    packages: Packages = Field(default_factory=list, description="Installed as a cached layer.")
    env: Environment = Field(default_factory=dict, description="Added to a minimal environment.")
    memory_mb: MemoryMb = 1024
    idle_timeout_s: float = Field(1800, gt=0, description="It is paused after this long unused.")
    retention_s: float = Field(7 * 86400, gt=0, description="It is deleted once paused this long.")


class RollbackRequest(Message):
    """The branch point to which a workspace goes back."""

    snapshot: Name = Field(description="The `snapshot` of a branching's reply.")


class BranchRequest(Message):
    """How many branches to make of a workspace, and what they may lack."""

    count: int = Field(1, ge=1, le=256)
    allow_dropping: bool = Field(
        False, description="Accept a copy that lacks some variables, or the running commands."
    )


class OperationRequest(Message):
    """An operator's action on the rungs."""

    action: Literal["status", "reap", "warm"] = "status"
    rung: Name | None = Field(None, description="For `warm`.")
    idle_s: float = Field(0, ge=0, description="For `reap`: spare what was used this recently.")

    @model_validator(mode="after")
    def _check_rung(self) -> Self:
        if self.action == "warm" and not self.rung:
            raise ValueError('warm needs a rung, such as "forkserver"')
        if self.action == "reap" and self.rung:
            raise ValueError("reap acts on every rung, so leave `rung` out")
        return self


class TokenRequest(Message):
    """The principal for which to make a token."""

    principal: Name = Field(description="The name of one that the ontology declares.")
    expires_in_s: float | None = Field(
        None, gt=0, le=1e10, description="How long it works. Unless given, until it is revoked."
    )


class SnapshotRequest(Message):
    """The recipe of a new snapshot."""

    name: Name | None = None
    parent: Name | None = Field(None, description="Name or id. By default, `base`.")
    imports: Imports = Field(default_factory=list)
    packages: Packages = Field(default_factory=list)
    setup: Text = Field("", description="Run once for each parent. Children have its globals.")
    files: Files = Field(default_factory=dict)
    policy: Name | None = None

    def compacted(self) -> Self:
        return self.model_copy(update={"files": _compacted_files(self.files)})
