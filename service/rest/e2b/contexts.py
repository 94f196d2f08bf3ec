"""A sandbox's contexts: sets of globals, each with its directory, in the one interpreter."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from ....kg import Principal
from ...app import Service
from ...schema.reading import validate
from ...schema.refusals import Refusal
from ...schema.requests import CallRequest
from ...workspaces.workspace import Workspace
from .sandboxes import HOME, E2bSandbox

DEFAULT_CONTEXT = "default"

# Runs in the guest, with the globals that `Contexts.enter` gives it. The contexts that are
# not in use are kept in a variable, so that pausing and branching keep them too.
_SWITCH = """
import os, sys
main = vars(sys.modules["__main__"])
state = main.setdefault("_e2b_state", {"current": None, "others": {}, "env": {}})
def take_globals():
    is_shared = lambda name: name == "_e2b_state" or name[:2] == name[-2:] == "__"
    return {name: main.pop(name) for name in list(main) if not is_shared(name)}
if forget is not None:
    state["others"].pop(forget, None)
    if forget == (state["current"] or "default"):
        take_globals()
        state["current"] = None
if state["current"] != context:
    variables, directory = state["others"].get(context, ({}, cwd))
    os.makedirs(directory, exist_ok=True)
    if state["current"] or context != "default":
        try:
            here = os.getcwd() if state["current"] else home
        except FileNotFoundError:
            here = home
        state["others"][state["current"] or "default"] = take_globals(), here
    os.chdir(directory)
    main.update(variables)
    state["others"].pop(context, None)
    state["current"] = context
for name, value in state["env"].items():
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})
state["env"] = {name: os.environ.get(name) for name in env}
os.environ.update(env)
if "" not in sys.path:
    sys.path.insert(0, "")
if sys.excepthook is sys.__excepthook__:
    sys.excepthook = lambda *_: None  # an error is an event of its own, and not in stderr
"""


@dataclass
class _InterpreterState:
    """The context that a workspace's interpreter was last left in, if that is known."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    entered: tuple[object, ...] | None = None


_STATES: WeakKeyDictionary[Workspace, _InterpreterState] = WeakKeyDictionary()


class Contexts:
    """Switches one sandbox between its contexts. Hold `lock` from a switch until a call ends."""

    def __init__(self, service: Service, sandbox: E2bSandbox, principal: Principal) -> None:
        self._service, self._sandbox, self._principal = service, sandbox, principal
        self._state = _STATES.setdefault(sandbox.workspace, _InterpreterState())
        self.lock = self._state.lock

    def all(self) -> dict[str, str]:
        """Return the directory in which each context began, by its id."""
        return {DEFAULT_CONTEXT: HOME} | self._sandbox.note["contexts"]

    def require(self, id: str) -> str:
        """Return the id, or refuse if no context has it."""
        if id not in self.all():
            detail = f"The sandbox has no context {id[:100]!r}."
            raise Refusal("unknown_context", detail, "`list_code_contexts()` lists them.")
        return id

    async def enter(self, id: str, env: Mapping[str, str], forget: str | None = None) -> list[str]:
        """Make a context the current one, with `env` set until the next switch.

        The variables of the context `forget` are dropped first. Returns any notices of what the
        workspace has lost since its last call.
        """
        if not (env or forget) and self._state.entered == self._mark(id):
            return []
        self._state.entered = None
        cwd = self.all()[self.require(id)]
        given = {"context": id, "cwd": cwd, "home": HOME, "env": dict(env), "forget": forget}
        code = f"__import__('builtins').exec({_SWITCH!r}, {given!a})"
        call = validate({"code": code, "labels": self._sandbox.note["metadata"]}, CallRequest)
        executor = self._service.workspace_executor
        reply = await executor.execute(self._sandbox.id, call, self._principal)
        if reply["status"] != "ok":
            cause = reply["error"]["message"] if reply["error"] else reply["status"]
            detail = f"The context {id} cannot be entered: {cause}."
            raise Refusal("call_declined", detail, "Check its `cwd`, or restart it.")
        if not env:
            self._state.entered = self._mark(id)
        return reply.get("notices", [])

    def _mark(self, id: str) -> tuple[object, ...]:
        """Return a value that differs once the context, the process or its interpreter does."""
        workspace = self._sandbox.workspace
        process = ref(workspace.resident) if workspace.resident else object()
        return id, process, workspace.losses
