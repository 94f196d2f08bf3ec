"""Messages between the service and the wasm rung's processes."""

from typing import Literal, TypedDict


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


WasmMessage = LoadFrame | LoadedFrame | DamagedFrame | RunnerPromptFrame
