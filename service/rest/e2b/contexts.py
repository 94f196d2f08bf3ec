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

# These run in the guest, with the globals that `Contexts.enter` gives them. Most sandboxes never
# need the second, and are spared compiling it.
_ENTER = """
import os, sys
main = vars(sys.modules["__main__"])
if "__e2b" not in main:
    os.chdir(home)
    main["__e2b"] = {"current": "default", "directories": {}, "env": {}}
state = main["__e2b"]
if "" not in sys.path:
    sys.path.insert(0, "")
if sys.excepthook is sys.__excepthook__:
    sys.excepthook = lambda *_: None  # an error is an event of its own, and not in stderr
if context != state["current"] or forget or env or state["env"]:
    exec(switch)
"""
# Each variable of a context that is not in use stays a global under another name, so that pausing
# and branching treat it as any other. `%reset` spares names that begin with two underscores.
_SWITCH = """
def prefix(context):
    return f"__e2b {context}: "
def take(context):
    names = [name for name in main if name.startswith(prefix(context))]
    return {name.removeprefix(prefix(context)): main.pop(name) for name in names}
if context != state["current"] or forget:
    directories = state["directories"]
    try:
        directories[state["current"]] = os.getcwd()
    except FileNotFoundError:
        pass
    directories.pop(forget, None)
    os.makedirs(directories.setdefault(context, cwd), exist_ok=True)
    os.chdir(directories[context])
    for name in list(main):
        if not (name.startswith("__e2b") or name[:2] == name[-2:] == "__"):
            main[prefix(state["current"]) + name] = main.pop(name)
    if forget:
        take(forget)
    main.update(take(context))
    state["current"] = context
for name, earlier in state["env"].items():
    if earlier is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = earlier
state["env"] = {name: os.environ.get(name) for name in env}
os.environ.update(env)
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
        if not (env or forget) and self._state.entered == self._state_key(id):
            return []
        self._state.entered = None
        cwd = self.all()[self.require(id)]
        given = {"context": id, "cwd": cwd, "env": dict(env), "forget": forget}
        given |= {"home": HOME, "switch": _SWITCH}
        code = f"__import__('builtins').exec({_ENTER!r}, {given!a})"
        call = validate({"code": code, "labels": self._sandbox.note["metadata"]}, CallRequest)
        executor = self._service.workspace_executor
        reply = await executor.execute(self._sandbox.id, call, self._principal)
        if reply["status"] != "ok":
            cause = reply["error"]["message"] if reply["error"] else reply["status"]
            detail = f"The context {id} cannot be entered: {cause}."
            raise Refusal("call_declined", detail, "Check its `cwd`, or restart it.")
        if not env:
            self._state.entered = self._state_key(id)
        return reply.get("notices", [])

    def _state_key(self, id: str) -> tuple[object, ...]:
        """Return a value that changes when the context, the process or its interpreter does."""
        workspace = self._sandbox.workspace
        process = ref(workspace.resident) if workspace.resident else object()
        return id, process, workspace.losses
