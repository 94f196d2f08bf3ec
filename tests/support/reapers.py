"""`warmgraph`, with a short maximum age and only some of its reapers. The product has no such flag.

Run as a script. CAP_S is the age, REAPERS names those that work, RAISING those that raise, and
LABEL replaces the labels, so that no other test's service sweeps up what this one leaves.
"""

import os
import sys

ALL = ("self", "registry", "sweep")
# With no reaper at all, what a test has started still ends after this long.
_BOUND_S = 55


def under(cap_s, label, reapers=ALL, raising=(), env=None):
    """Arguments for `RunningService`."""
    variables = {"CAP_S": cap_s, "LABEL": label, "REAPERS": " ".join(reapers)}
    variables["RAISING"] = " ".join(raising)
    return {"command": (sys.executable, "-P", __file__), "env": variables | (env or {})}


def _prepare(cap_s, label, reapers, raising):
    from warmgraph.sandboxes import forkable, registry
    from warmgraph.sandboxes.agent.parent import AgentParent
    from warmgraph.sandboxes.container import containers
    from warmgraph.sandboxes.guest.system import command
    from warmgraph.sandboxes.host import orphans
    from warmgraph.service.operations.sweep import Sweep
    from warmgraph.service.workspaces.manager import Workspaces

    # A run's wait for a core shrinks with the age, or no parent would be young enough to lend.
    scale, longest_wait_s = cap_s / registry.MAX_AGE_S, forkable.longest_wait_s
    forkable.longest_wait_s = lambda timeout_s: scale * longest_wait_s(timeout_s)
    registry.MAX_AGE_S = cap_s
    containers.LABEL, orphans.OWNER = label, label.upper()

    async def nothing(_):
        pass

    async def fail(_):
        raise RuntimeError("this reaper is broken")

    if "self" not in reapers:
        # The container outlives the agent too, spinning, as one with a stuck process would.
        stuck = ["sh", "-c", '"$@"; while :; do :; done', "sh"]
        expiring, warm = command.expiring, AgentParent.warm.__func__
        command.expiring = lambda argv, _: expiring([*stuck * ("-I" in argv), *argv], _BOUND_S)
        AgentParent.warm = classmethod(
            lambda cls, spec, cells, base, limits, _, *more: warm(
                cls, spec, cells, base, limits, _BOUND_S, *more
            )
        )
    if "registry" not in reapers:
        registry.WarmParentRegistry.reap = lambda _: None
    if "sweep" not in reapers:
        Sweep.everything = nothing
    for name, (kind, method) in {
        "registry": (registry.WarmParentRegistry, "reap"),
        "sweep": (Sweep, "everything"),
        "workspaces": (Workspaces, "reap"),
    }.items():
        if name in raising:
            setattr(kind, method, (lambda _: 1 / 0) if name == "registry" else fail)


if __name__ == "__main__":
    from warmgraph.service.cli import main

    given = os.environ
    _prepare(float(given["CAP_S"]), given["LABEL"], given["REAPERS"].split(), given["RAISING"])
    main()
