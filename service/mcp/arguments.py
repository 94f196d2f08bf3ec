"""The arguments of the tools. Their descriptions are what a model reads."""

from typing import Annotated

from pydantic import Field

from ..schema.fields import Name, Packages
from ..schema.requests import File, Message

NEW = "new"

_OpenWorkspace = Annotated[Name, Field(description="The id in an earlier reply.")]
_AnyWorkspace = Annotated[
    Name, Field(description=f'"{NEW}" at first, and after that the id in the reply.')
]
_Path = Annotated[
    str, Field(description="From the work directory, or absolute, as /tmp/a or /mnt/data/a.")
]
_MemoryMb = Annotated[
    int, Field(ge=8, description="The limit in MiB. A new workspace keeps it for its later calls.")
]


class RunPython(Message):
    """The arguments of `run_python`."""

    code: str = Field(description="A Python program. A final expression's value is shown.")
    workspace: Name | None = Field(
        None,
        description=f'To keep variables and files between calls: "{NEW}" at first, and after '
        "that the id in the reply. Without it each call starts afresh.",
    )
    close: bool = Field(False, description="End the workspace after this call.")
    stdin: str = ""
    packages: Packages = Field(default_factory=list, description='To install, as "tabulate>=0.9".')
    snapshot: Name | None = Field(None, description="To start from, if not in an open workspace.")
    timeout_s: float = Field(30, gt=0, le=600)
    memory_mb: _MemoryMb = 1024


class RunCode(RunPython):
    """The arguments of `run_code`."""

    code: str = Field(description="A whole program. In Java, its class is Main.")
    language: Name = Field(description="Such as bash, javascript, c, cpp, java or pytest.")


class RunCommand(Message):
    """The arguments of `run_command`."""

    command: str = Field(description="A line for bash.")
    workspace: _AnyWorkspace = NEW
    close: bool = Field(False, description="End the workspace after this command.")
    cwd: str = Field("", description="By default, the work directory. A `cd` does not last.")
    stdin: str = ""
    background: bool = Field(False, description="For a server: reply as soon as it has started.")
    timeout_s: float = Field(30, gt=0, le=3600, description="An hour in the background.")
    memory_mb: int = Field(1024, ge=8, description="The limit in MiB, for a new workspace.")


class CheckCommand(Message):
    """The arguments of `check_command`."""

    workspace: _OpenWorkspace
    id: Name = Field(description="The id that run_command gave.")
    wait_s: float = Field(0, ge=0, le=600, description="First wait this long for it to end.")
    stop: bool = Field(False, description="End it, with all that it has started.")


class WriteFile(File):
    """The arguments of `write_file`, with the content as either `text` or `base64`."""

    path: _Path
    workspace: _AnyWorkspace = NEW


class ReadFile(Message):
    """The arguments of `read_file`."""

    workspace: _OpenWorkspace
    path: _Path = "."
    offset: int = Field(0, ge=0, description="The character at which to go on in a long text.")
    whole: bool = Field(False, description="Give even a text as an attachment, and uncut.")


class Sparql(Message):
    """The arguments of `sparql`."""

    query: str = Field(description="The prefixes :, rdf, rdfs, owl, xsd and prov are predeclared.")
