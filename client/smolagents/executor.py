"""The smolagents executor.

One callback carries every tool, so that neither their names nor their number are bound by the rules
for callbacks. Its messages go in pieces, so that a value may be larger than one call takes.
"""

import atexit
import inspect
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from threading import Lock, Thread
from typing import Any, Self, Unpack

from ..bodies import WorkspaceFields
from ..clients import Client
from ..errors import Refused, WarmgraphError
from ..outputs import picture_of, text_of
from ..results import Result
from ..workspaces import ENDED_CODES, Workspace
from . import values
from .in_workspace import install
from .values import decode, encode

try:
    import PIL.Image
    from smolagents.default_tools import FinalAnswerTool
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
    from smolagents.utils import truncate_content
except ModuleNotFoundError as missing:
    if (missing.name or "").partition(".")[0] not in ("smolagents", "PIL"):
        raise
    advice = "WarmgraphExecutor needs smolagents. In the checkout, run: pip install '.[smolagents]'"
    raise ModuleNotFoundError(advice, name="smolagents") from None

Tools = Mapping[str, Callable[..., Any]]

_STEP_S = 300
_LONGEST_STEP_S = 600  # the service's limit
_PIECE = 1 << 20  # well within a callback's 4 MiB, even with every character escaped
_LARGEST_VARIABLES = 100 << 20  # a run's callbacks carry 256 MiB in all
_MOST_PICTURES = 8
_MOST_PIXELS = 25_000_000
_STATE_IS_GONE = (
    "The variables, imports and files of earlier steps are gone, so make again what you need. "
    "The tools and the task's own variables are still there."
)
_VARIABLES_ARE_GONE = (
    "The variables and imports of earlier steps are gone, so make again what you need. "
    "Their files, the tools and the task's own variables are still there."
)


class WarmgraphExecutor(PythonExecutor):
    """Runs one agent's steps in a workspace, which lasts from the first run until `cleanup()`.

    Without a `client` it makes its own, from `url` and `token` as `Client` does. `timeout_s` bounds
    a step, with the time spent in its tools. The other keywords go to `Client.workspace`.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        timeout_s: float | None = None,
        max_print_outputs_length: int = 50_000,
        **workspace: Unpack[WorkspaceFields],
    ) -> None:
        if client is not None and not isinstance(client, Client):
            raise TypeError("`client` takes a blocking Client. Give an address as `url=`.")
        if client is not None and (url or token):
            raise TypeError("Give either `client`, or `url` and `token`.")
        if timeout_s is not None and not 0 < timeout_s <= _LONGEST_STEP_S:
            raise ValueError(f"`timeout_s` must be above 0 and at most {_LONGEST_STEP_S}.")
        self.state = {"_print_outputs": ""}  # where the agent looks for the logs of a failed step
        self.pictures: list[PIL.Image.Image] = []  # those that the last step showed
        self._client, self._url, self._token, self._fields = client, url, token, workspace
        self._timeout_s, self._longest_logs = timeout_s, max_print_outputs_length
        self._tools: Tools = {"final_answer": FinalAnswerTool()}
        self._variables: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}
        self._owned: _OwnedWorkspace | None = None
        self._notice = ""
        self._steps = 0
        self._unattached: list[PIL.Image.Image] = []
        self._busy = Lock()

    @property
    def workspace(self) -> Workspace:
        """The workspace in which the next step will run, for moving files in and out."""
        if self._owned:
            with self._forgetting_if_ended():
                self._owned.workspace.info()
        return self._open()

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Set variables for the next step. Raises TypeError for a value that cannot be sent."""
        encoded = {}
        for name, value in variables.items():
            try:
                encoded[name] = encode(value)
            except TypeError as cause:
                raise TypeError(f"The variable {name!r} cannot be sent: {cause}.") from None
        if len(json.dumps(encoded)) > _LARGEST_VARIABLES:
            raise ValueError(
                f"The variables take more than {_LARGEST_VARIABLES >> 20} MiB. "
                "Send a file with `executor.workspace.upload_from`, or use a snapshot."
            )
        with self._exclusively():
            self._variables |= encoded
            self._unsent |= encoded

    def send_tools(self, tools: Tools) -> None:
        """Let the steps call these tools, which run in this process, and open the workspace."""
        with self._exclusively():
            self._tools = {"final_answer": FinalAnswerTool(), **tools}
            # From here a failure reaches the caller of `run`. From a step it reaches the model.
            _ = self.workspace

    def __call__(self, code_action: str) -> CodeOutput:
        """Run one step, and return its value and logs. Raises InterpreterError if it fails."""
        with self._exclusively():
            self.state["_print_outputs"] = ""
            self.pictures = []
            self._steps += 1
            with self._forgetting_if_ended():
                return self._conclude(*self._run(code_action))
            return self._conclude(*self._run(code_action))  # it was refused, so nothing has run

    def attach_pictures(self, step: Any) -> None:
        """Give the model the pictures that a step showed. Put this in `step_callbacks`."""
        pictures, self._unattached = self._unattached, []
        if pictures:
            step.observations_images = [*(step.observations_images or ()), *pictures]

    def cleanup(self) -> None:
        """End the workspace. A later run opens another."""
        self._notice = ""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cleanup()

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        # Waiting would hang a managed agent, since the step that called it has the workspace.
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("This executor is running a step. Give each agent one of its own.")
        try:
            yield
        finally:
            self._busy.release()

    @contextmanager
    def _forgetting_if_ended(self) -> Iterator[None]:
        """If the block finds that the workspace has ended, drop it and note that for the model."""
        try:
            yield
        except Refused as refusal:
            if refusal.code not in ENDED_CODES:
                raise
            self._release()
            self._notice = f"{refusal.detail} This step ran in a new one. {_STATE_IS_GONE}\n"

    def _open(self) -> Workspace:
        """Return the workspace, which is opened and prepared if there is none."""
        if self._owned is None:
            with ExitStack() as stack:
                client = self._client or stack.enter_context(Client(self._url, self._token))
                quota = client.whoami()["quotas"]["maxTimeoutS"] or _STEP_S
                self._timeout_s = self._timeout_s or min(_STEP_S, quota)
                workspace = stack.enter_context(client.workspace(**self._fields))
                if not (result := workspace.execute(_installer())).ok:
                    detail = f"The workspace could not be prepared: {_why_it_ended(result)}"
                    raise WarmgraphError(detail, "Check its `snapshot` and `memory_mb`.")
                self._owned = _OwnedWorkspace(self, workspace, stack.pop_all())
            self._unsent = dict(self._variables)
        return self._owned.workspace

    def _release(self) -> None:
        owned, self._owned = self._owned, None
        if owned:
            owned.end()

    def _run(self, code: str) -> tuple[Result, "_Step"]:
        workspace = self._open()
        step = _Step(self._tools, self._unsent)
        call = f"_warmgraph_step({code!a}, {self._steps}, {list(self._tools)!a})"
        callbacks = {"_warmgraph_host": step.exchange}
        timeout_s = self._timeout_s or _STEP_S
        result = workspace.execute(call, callbacks=callbacks, timeout_s=timeout_s)
        if _lacks_installation(result):
            if result.state_lost:
                self._notice += f"The interpreter ended before this step. {_VARIABLES_ARE_GONE}\n"
                step = _Step(self._tools, self._variables)
            elif dropped := [name for name in result.dropped if name not in self._tools]:
                self._notice += f"The workspace was paused, and lost: {', '.join(dropped)}.\n"
            call = f"{_installer()}\n{call}"
            result = workspace.execute(call, callbacks=callbacks, timeout_s=timeout_s)
        if "has_variables" in result.vars:  # or the step was cut short as it set them
            self._unsent = {}
        return result, step

    def _conclude(self, result: Result, step: "_Step") -> CodeOutput:
        """Turn a step's result into what smolagents expects, or raise InterpreterError."""
        shown = "".join(f"{self._take_output(bundle)}\n" for bundle in result.outputs)
        self._unattached = self.pictures
        logs = truncate_content(result.stdout + result.stderr + shown, self._longest_logs)
        if result.truncated:
            logs += "\n[The step wrote more than the sandbox keeps, and the rest was dropped.]\n"
        logs = self.state["_print_outputs"] = self._notice + logs
        self._notice = ""
        if result.state_lost:
            self._unsent = dict(self._variables)
        if step.answers:  # which stands, whatever became of the step afterwards
            if result.state_lost:
                self._notice = f"The interpreter ended in the step before. {_VARIABLES_ARE_GONE}\n"
            return CodeOutput(step.answers[0], logs, is_final_answer=True)
        problems = [truncate_content(str(result.vars["error"]))] if "error" in result.vars else []
        if not result.ok:
            problems.append(f"The step was stopped. {_why_it_ended(result)}")
        if result.status == "timeout":
            problems.append("Time spent in tools counts too. Do less in one step.")
        if result.state_lost:
            problems.append(f"The next step will run in a new interpreter. {_VARIABLES_ARE_GONE}")
        if problems:
            raise InterpreterError("\n".join(problems))
        return CodeOutput(decode(result.vars.get("value")), logs, is_final_answer=False)

    def _take_output(self, bundle: dict[str, Any]) -> str:
        """Return the text for one of a step's outputs, and keep it if it is a picture."""
        if (picture := picture_of(bundle)) and len(self.pictures) < _MOST_PICTURES:
            with suppress(Exception):  # it is the guest's, and may be damaged in any way
                image = PIL.Image.open(BytesIO(picture.data), formats=["PNG", "JPEG"])
                if image.width * image.height <= _MOST_PIXELS:
                    self.pictures.append(image.convert("RGB"))
                    return f"[The step showed a picture of {image.width} by {image.height} pixels.]"
        return text_of(bundle)


class _OwnedWorkspace:
    """Ends a workspace even without `cleanup()`, which users of the local executor never call."""

    def __init__(self, owner: object, workspace: Workspace, stack: ExitStack) -> None:
        self.workspace = workspace
        self._stack = stack
        self._pid = os.getpid()
        # In a thread, since the collector may interrupt one that holds the client's locks.
        self._finalizer = weakref.finalize(owner, lambda: Thread(target=self.end).start())
        self._finalizer.atexit = False
        atexit.register(self.end)

    def end(self) -> None:
        """Delete the workspace, unless this process is a fork of the one that opened it."""
        self._finalizer.detach()
        atexit.unregister(self.end)
        if os.getpid() == self._pid:
            # If the service is out of reach or the client closed, its retention will end it.
            with suppress(WarmgraphError, RuntimeError):
                self._stack.close()


class _Step:
    """Serves the tools and variables of one step, so that a late tool cannot answer the next."""

    def __init__(self, tools: Tools, variables: dict[str, Any]) -> None:
        self._tools, self._variables = tools, variables
        self._questions: dict[int, list[str]] = {}
        self._replies: dict[int, list[str]] = {}
        self.answers: list[Any] = []

    def exchange(self, ticket: int, piece: str, has_more: bool) -> tuple[str, bool]:
        """Take a piece of a request, or give one of its reply, with whether more will follow."""
        if ticket not in self._replies:
            self._questions.setdefault(ticket, []).append(piece)
            if has_more:
                return "", True
            text = json.dumps(self._reply(*json.loads("".join(self._questions.pop(ticket)))))
            self._replies[ticket] = [text[n : n + _PIECE] for n in range(0, len(text), _PIECE)]
        piece, *rest = self._replies.pop(ticket)
        if rest:
            self._replies[ticket] = rest
        return piece, bool(rest)

    def _reply(self, name: str | None, arguments: Any) -> dict[str, Any]:
        """Call a tool and return its encoded answer. With no name, return the variables."""
        if name is None:
            return self._variables
        if self.answers:
            return {"stop": True}
        if name not in self._tools:
            raise NameError(f"the agent has no tool named {name!r}")
        args, kwargs = decode(arguments, or_repr=name == "final_answer")
        value = self._tools[name](*args, **kwargs)
        if name != "final_answer":
            return {"value": encode(value, or_repr=True)}
        self.answers.append(value)
        return {"stop": True}


def _why_it_ended(result: Result) -> str:
    if result.error:
        return truncate_content(f"{result.error['type']}: {result.error['message']}")
    return f"Its process ended with exit code {result.exit_code}."


def _lacks_installation(result: Result) -> bool:
    """Whether a step did not begin because the workspace has a new interpreter."""
    if not result.error or "has_variables" in result.vars:
        return False
    return result.error["type"] == "NameError" and "_warmgraph_step" in result.error["message"]


def _installer() -> str:
    """Return code that installs the workspace's side, out of sight of the model's globals."""
    parts = inspect.getsource(values), inspect.getsource(install)
    source = "\n".join([*parts, f"install({_PIECE})"])
    return f"exec(compile({source!a}, '<executor>', 'exec'), {{'__name__': 'executor'}})"
