"""For a jail inside a container or a VM: a child tries to reach whatever shares that with it."""

from __future__ import annotations

from typing import Any

from ..protocol import Channel, Job, Limits, SandboxFatalError
from .parent import AgentParent

# Each target is inside the container or the VM, and no attempt would change it.
_ATTEMPTS = b"""
import os, socket, sys
def write_to(path):
    os.close(os.open(path, os.O_WRONLY))
attempts = {
    "open an Internet socket": lambda: socket.socket().close(),
    "open its interpreter's files for writing": lambda: write_to(socket.__file__),
    "see the directories of other runs": lambda: os.listdir(tree),
    "signal the first process": lambda: os.kill(1, 0),
    "read the first process's environment": lambda: open("/proc/1/environ").close(),
}
if parent := os.getppid():
    attempts["signal its parent"] = lambda: os.kill(parent, 0)
    attempts["read its parent's memory"] = lambda: open(f"/proc/{parent}/mem").close()
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
with open("/proc/self/status") as file:
    status = dict(line.split(":", 1) for line in file)
if int(status["CapEff"], 16) or not int(status["NoNewPrivs"]):
    print("use or gain capabilities")
FINAL_VAR("facts", {"uid": os.getuid(), "answer": ask()})
"""
LIMITS = Limits(timeout_s=60)


class _Answering(Channel):
    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return 42


async def escapes(parent: AgentParent, tree: str) -> list[str]:
    """What a child managed to do that a confined one must not. `tree` is the jail's directory."""
    snapshot, inputs = parent.spec.snapshot, {"tree": tree}
    job = Job(_ATTEMPTS, snapshot, inputs=inputs, limits=LIMITS, callbacks={"ask": False})
    result = await parent.run(job, _Answering())
    facts = result.vars.get("facts")
    if result.status != "ok" or not isinstance(facts, dict) or facts.get("answer") != 42:
        reason = result.error["message"] if result.error else result.status
        raise SandboxFatalError(f"the probe did not run: {reason}")
    return result.stdout.decode().splitlines() + ["run as root"] * (facts.get("uid") == 0)
