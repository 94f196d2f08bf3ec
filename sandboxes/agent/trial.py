"""Tests the jail inside a container or a VM, by having a child try to reach outside it."""

from __future__ import annotations

from ..protocol import Echo, Job, Limits
from .facilities import probe_failure
from .parent import AgentParent

# Each target is inside the container or the VM, and no attempt would change it.
_ATTEMPTS = b"""
import os, socket
def write_to(path):
    os.close(os.open(path, os.O_WRONLY))
attempts = {
    "open its interpreter's files for writing": lambda: write_to(socket.__file__),
    "signal the first process": lambda: os.kill(1, 0),
    "read the first process's environment": lambda: open("/proc/1/environ").close(),
}
if (above := os.path.abspath("../..")) != "/":  # in namespaces a run's own is the only one
    attempts["see the directories of other runs"] = lambda: os.listdir(above)
    attempts["open an Internet socket"] = lambda: socket.socket().close()
elif attempting and open("/proc/net/route").readlines()[1:]:
    print("find a route beyond its loopback")
if parent := os.getppid():
    attempts["signal its parent"] = lambda: os.kill(parent, 0)
    attempts["read its parent's memory"] = lambda: open(f"/proc/{parent}/mem").close()
for name, attempt in attempts.items() if attempting else ():
    try:
        attempt()
        print(name)
    except OSError:
        pass
with open("/proc/self/status") as file:
    status = dict(line.split(":", 1) for line in file)
if int(status["CapEff"], 16) or not int(status["NoNewPrivs"]):
    print("use or gain capabilities")
FINAL_VAR("facts", {"uid": os.getuid(), "answer": ask(42)})
"""
_LIMITS = Limits(timeout_s=60)
AS_ROOT = "run as root"


async def escapes(parent: AgentParent, attempting: bool = True) -> list[str]:
    """Run the attempts in a child, and return what it did that a confined one must not."""
    snapshot = parent.spec.snapshot
    inputs = {"attempting": attempting}
    job = Job(_ATTEMPTS, snapshot, inputs=inputs, limits=_LIMITS, callbacks={"ask": False})
    result = await parent.run(job, Echo())
    facts = result.vars.get("facts")
    if result.status != "ok" or not isinstance(facts, dict) or facts.get("answer") != 42:
        raise probe_failure(result)
    succeeded = result.stdout.decode().splitlines()
    return [*succeeded, AS_ROOT] if facts.get("uid") == 0 else succeeded
