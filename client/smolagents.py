"""Runs the steps of a smolagents `CodeAgent` in a workspace, and its tools in this process.

    CodeAgent(tools=[...], model=..., executor=WarmgraphExecutor())

One callback carries every tool, so that neither their names nor their number are bound by the
rules for callbacks. Its messages go in pieces, so that a value may be larger than one call takes.
"""

import atexit
import inspect
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from threading import Lock, Thread
from typing import Any, Self, Unpack

from . import smolagents_values
from .bodies import WorkspaceFields
from .clients import Client
from .errors import Refused, WarmgraphError
from .results import Result
from .smolagents_values import decode, encode
from .workspaces import ENDED_CODES, Workspace

try:
    from smolagents.default_tools import FinalAnswerTool
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
    from smolagents.utils import truncate_content
except ModuleNotFoundError as missing:
    if (missing.name or "").partition(".")[0] != "smolagents":
        raise
    advice = "WarmgraphExecutor needs smolagents. Run: pip install 'warmgraph[smolagents]'"
    raise ModuleNotFoundError(advice, name="smolagents") from None

Tools = Mapping[str, Callable[..., Any]]

_STEP_S = 300
_LONGEST_STEP_S = 600  # the service's limit
_PIECE = 1 << 20  # well within a callback's 4 MiB, even with every character escaped
_LARGEST_VARIABLES = 100 << 20  # a run's callbacks carry 256 MiB in all
_STARTING_OVER = (
    "The variables, imports and files of earlier steps are gone, so make again what you need. "
    "The tools and the task's own variables are still there."
)


class WarmgraphExecutor(PythonExecutor):
    """For one agent. Its workspace opens at the first run, and lasts until `cleanup()`.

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
        self._client, self._url, self._token, self._fields = client, url, token, workspace
        self._timeout_s, self._longest_logs = timeout_s, max_print_outputs_length
        self._tools: Tools = {"final_answer": FinalAnswerTool()}
        self._variables: dict[str, Any] = {}
        self._unsent: dict[str, Any] = {}
        self._lease: _Lease | None = None
        self._notice = ""
        self._steps = 0
        self._busy = Lock()

    @property
    def workspace(self) -> Workspace:
        """The one in which the next step will run, to move files in and out."""
        if self._lease:
            with self._noticing_its_end():
                self._lease.workspace.info()
        return self._open()

    def send_variables(self, variables: dict[str, Any]) -> None:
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
        with self._alone():
            self._variables |= encoded
            self._unsent |= encoded

    def send_tools(self, tools: Tools) -> None:
        with self._alone():
            self._tools = {"final_answer": FinalAnswerTool(), **tools}
            # From here a failure reaches the caller of `run`. From a step it reaches the model.
            _ = self.workspace

    def __call__(self, code_action: str) -> CodeOutput:
        with self._alone():
            self.state["_print_outputs"] = ""
            self._steps += 1
            with self._noticing_its_end():
                return self._conclude(*self._run(code_action))
            return self._conclude(*self._run(code_action))  # it was refused, so nothing has run

    def cleanup(self) -> None:
        """End the workspace. A later run opens another."""
        self._notice = ""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cleanup()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        # Waiting would hang a managed agent, since the step that called it has the workspace.
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("This executor is running a step. Give each agent one of its own.")
        try:
            yield
        finally:
            self._busy.release()

    @contextmanager
    def _noticing_its_end(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            if refusal.code not in ENDED_CODES:
                raise
            self._release()
            self._notice = f"{refusal.detail} This step ran in a new one. {_STARTING_OVER}\n"

    def _open(self) -> Workspace:
        if self._lease is None:
            with ExitStack() as stack:
                client = self._client or stack.enter_context(Client(self._url, self._token))
                quota = client.whoami()["quotas"]["maxTimeoutS"] or _STEP_S
                self._timeout_s = self._timeout_s or min(_STEP_S, quota)
                workspace = stack.enter_context(client.workspace(**self._fields))
                if not (result := workspace.execute(_installer())).ok:
                    detail = f"The workspace could not be prepared: {_ending(result)}"
                    raise WarmgraphError(detail, "Check its `snapshot` and `memory_mb`.")
                self._lease = _Lease(self, workspace, stack.pop_all())
            self._unsent = dict(self._variables)
        return self._lease.workspace

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.end()

    def _run(self, code: str) -> tuple[Result, "_Step"]:
        workspace = self._open()
        step = _Step(self._tools, self._unsent)
        call = f"_warmgraph_step({code!a}, {self._steps}, {list(self._tools)!a})"
        callbacks = {"_warmgraph_host": step.exchange}
        result = workspace.execute(call, callbacks=callbacks, timeout_s=self._timeout_s or _STEP_S)
        if "has_variables" in result.vars:  # or the step was cut short as it set them
            self._unsent = {}
        return result, step

    def _conclude(self, result: Result, step: "_Step") -> CodeOutput:
        logs = truncate_content(result.stdout + result.stderr, self._longest_logs)
        if result.truncated:
            logs += "\n[The step wrote more than the sandbox keeps, and the rest was dropped.]\n"
        logs = self.state["_print_outputs"] = self._notice + logs
        self._notice = ""
        if result.state_lost:
            self._release()
        if step.answers:  # which stands, whatever became of the step afterwards
            if result.state_lost:
                self._notice = f"The workspace ended in the step before. {_STARTING_OVER}\n"
            return CodeOutput(step.answers[0], logs, is_final_answer=True)
        said = [truncate_content(str(result.vars["error"]))] if "error" in result.vars else []
        if not result.ok:
            said.append(f"The step was stopped. {_ending(result)}")
        if result.status == "timeout":
            said.append("Time spent in tools counts too. Do less in one step.")
        if result.state_lost:
            said.append(f"The next step will run in a new workspace. {_STARTING_OVER}")
        if said:
            raise InterpreterError("\n".join(said))
        return CodeOutput(decode(result.vars.get("value")), logs, is_final_answer=False)


class _Lease:
    """Ends a workspace even without `cleanup()`, which users of the local executor never call."""

    def __init__(self, owner: object, workspace: Workspace, stack: ExitStack) -> None:
        self.workspace, self._stack, self._pid = workspace, stack, os.getpid()
        # In a thread, since the collector may interrupt one that holds the client's locks.
        self._finalizer = weakref.finalize(owner, lambda: Thread(target=self.end).start())
        self._finalizer.atexit = False
        atexit.register(self.end)

    def end(self) -> None:
        self._finalizer.detach()
        atexit.unregister(self.end)
        if os.getpid() == self._pid:
            # If the service is out of reach or the client closed, the idle timeout will end it.
            with suppress(WarmgraphError, RuntimeError):
                self._stack.close()


class _Step:
    """This side of one step. A tool that outlasts its step can thus not answer for the next."""

    def __init__(self, tools: Tools, variables: dict[str, Any]) -> None:
        self._tools, self._variables = tools, variables
        self._questions: dict[int, list[str]] = {}
        self._replies: dict[int, list[str]] = {}
        self.answers: list[Any] = []

    def exchange(self, ticket: int, piece: str, has_more: bool) -> tuple[str, bool]:
        """Takes the pieces of a question, and then gives those of its reply."""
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


def _ending(result: Result) -> str:
    if result.error:
        return truncate_content(f"{result.error['type']}: {result.error['message']}")
    return f"Its process ended with exit code {result.exit_code}."


def _installer() -> str:
    """In a namespace of its own, so that the model's code finds none of it among its globals."""
    parts = inspect.getsource(smolagents_values), inspect.getsource(_install)
    source = "\n".join([*parts, f"_install({_PIECE})"])
    return f"exec(compile({source!a}, '<executor>', 'exec'), {{'__name__': 'executor'}})"


def _install(piece_size: int) -> None:
    """The workspace's side. It is sent as source, and can use only `smolagents_values`."""
    import ast
    import builtins
    import itertools
    import json
    import linecache
    import sys
    import traceback
    import unicodedata

    everywhere, tickets = builtins.__dict__, itertools.count()

    class FinalAnswer(BaseException):
        pass

    def ask(name: str | None, arguments: Any) -> dict[str, Any]:
        text, ticket, pieces = json.dumps([name, arguments]), next(tickets), []
        starts, has_more = iter(range(0, len(text), piece_size)), True
        while has_more:
            end = next(starts, len(text)) + piece_size
            try:
                host = everywhere["_warmgraph_host"]
                piece, has_more = host(ticket, text[end - piece_size : end], end < len(text))
            except BaseException as error:
                error.__traceback__ = None  # the frames below are not the model's concern
                raise
            pieces.append(piece)
        return json.loads("".join(pieces))

    def stand_in(name: str) -> Callable[..., Any]:
        def tool(*args: Any, **kwargs: Any) -> Any:
            reply = ask(name, encode((args, kwargs), or_repr=name == "final_answer"))
            if "stop" in reply:
                raise FinalAnswer
            return decode(reply["value"], or_repr=True)

        tool.__name__ = tool.__qualname__ = name
        return tool

    def evaluate(code: str, file: str, namespace: dict[str, Any]) -> Any:
        linecache.cache[file] = len(code), None, [f"{line}\n" for line in code.split("\n")], file
        tree: Any = compile(code, file, "exec", ast.PyCF_ONLY_AST)
        for node in ast.walk(tree):
            if isinstance(node, ast.Try) and node.handlers:  # so that a bare `except:` passes it on
                guard = ast.ExceptHandler(ast.Name("_FinalAnswer", ast.Load()), None, [ast.Raise()])
                node.handlers.insert(0, ast.fix_missing_locations(ast.copy_location(guard, node)))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        final = compile(ast.Expression(last.value), file, "eval") if last else "None"
        exec(compile(tree, file, "exec"), namespace)
        return eval(final, namespace)

    def clip(text: str) -> str:
        return text if len(text) <= 100_000 else f"{text[:50_000]} … {text[-50_000:]}"

    def shown(value: Any) -> Any:
        """The agent shows only its `str`, so only small, plain data goes as itself."""
        try:
            text = clip(str(value))
        except Exception:  # the step itself has succeeded
            return object.__repr__(value)
        is_plain = value is None or type(value) in (bool, int, float, list, tuple, set, dict)
        if is_plain and len(text) <= 20_000:
            try:
                return encode(ast.literal_eval(text))
            except (ValueError, SyntaxError, TypeError):
                pass
        return text

    def described(error: BaseException) -> str:
        waiting: list[Any] = [report := traceback.TracebackException.from_exception(error)]
        for each in waiting:
            each.stack[:] = [frame for frame in each.stack if frame.filename != "<executor>"]
            grouped = getattr(each, "exceptions", None) or ()  # Python 3.10 has no groups
            waiting += filter(None, [each.__cause__, each.__context__, *grouped])
        return clip("".join(report.format()).rstrip())

    def step(code: str, number: int, tools: list[str]) -> None:
        namespace, tell = vars(sys.modules["__main__"]), everywhere["FINAL_VAR"]
        for name, node in ask(None, None).items():
            try:
                namespace[name] = decode(node)
            except Exception as error:
                print(f"The variable {name} could not be set: {error}", file=sys.stderr)
        tell("has_variables", True)
        # For each step, in case the last one assigned to a tool's name. Python normalises names.
        namespace.update({unicodedata.normalize("NFKC", name): stand_in(name) for name in tools})
        try:
            tell("value", shown(evaluate(code, f"<step {number}>", namespace)))
        except FinalAnswer:
            pass
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code not in (None, 0):
                tell("error", described(error))

    everywhere.update(_warmgraph_step=step, _FinalAnswer=FinalAnswer)
