"""The runs that the soak sends, and what each must answer. Every one prints its number first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MISBEHAVE_EVERY = 50


@dataclass(frozen=True)
class Kind:
    """One kind of run: its code, and how it must end."""

    name: str
    code: str
    status: str = "ok"
    limits: Mapping[str, float] = field(default_factory=dict)
    floods: bool = False

    def request(self, number: int) -> dict[str, Any]:
        """Return the request for the run with this number."""
        return {"code": f"print({number}, flush=True)\n{self.code}\n", **self.limits}

    def flaw_in(self, number: int, reply: Mapping[str, Any]) -> str | None:
        """Return what is wrong with a reply, if anything. A `fault` may lack its output's end."""
        echo, stdout = f"{number}\n", reply["stdout"]
        if self.floods:
            stdout = stdout.rstrip("y")
        cut_short = reply["status"] == "fault"
        if not (echo.startswith(stdout) if cut_short else stdout == echo):
            return f"printed {stdout[:40]!r}, with status {reply['status']}"
        if not cut_short and (reply["status"], reply["truncated"]) != (self.status, self.floods):
            return (
                f"status {reply['status']} and truncated {reply['truncated']}, not {self.status} "
                f"and {self.floods}: {reply['stderr'][-200:]!r}"
            )
        return None


PLAIN = Kind("plain", "")
NUMPY = Kind("numpy", "import numpy\nassert numpy.arange(4).sum() == 6")
PANDAS = Kind("pandas", "import pandas\nassert pandas.Series([1, 2]).sum() == 3")
WELL_BEHAVED = (PLAIN, NUMPY, PANDAS)

# Each soon ends by itself, in case the limit that it runs into does not hold.
MISBEHAVING = (
    Kind("raises", "raise RuntimeError('on purpose')", "error"),
    Kind("exits abruptly", "import os\nos._exit(3)", "error"),
    Kind("kills itself", "import os\nos.kill(os.getpid(), 15)", "killed"),
    # By its CPU time, since a timeout leaves out the waits for a core.
    Kind(
        "spins",
        "import time\nwhile time.process_time() < 20: pass",
        "timeout",
        {"timeout_s": 1},
    ),
    Kind(
        "will not be interrupted",
        "import time\nfor _ in range(20):\n    try: time.sleep(1)\n    except BaseException: pass",
        "timeout",
        {"timeout_s": 1},
    ),
    Kind(
        "hogs memory",
        "import time\nhoard = b'x' * (128 * 2**20)\ntime.sleep(20)",
        "memory",
        {"memory_mb": 32},
    ),
    Kind("floods its output", "for _ in range(96): print('y' * 2**16, end='')", floods=True),
    Kind(
        "leaves processes",
        "import os, time\nfor _ in range(4):\n"
        "    if os.fork() == 0: os.setsid(); time.sleep(30); os._exit(0)",
    ),
    Kind(
        "leaves files",
        "import os\nos.makedirs('a/b/c')\nopen('a/b/c/junk', 'wb').write(bytes(2**20))",
    ),
)


def kind_of(number: int) -> Kind:
    """Return the kind of the run with this number."""
    turn, place = divmod(number, MISBEHAVE_EVERY)
    if place == MISBEHAVE_EVERY - 1:
        return MISBEHAVING[turn % len(MISBEHAVING)]
    # A few use other snapshots, so that there is a tree of parents to kill.
    return {10: NUMPY, 20: PANDAS, 30: NUMPY, 40: PANDAS}.get(place, PLAIN)
