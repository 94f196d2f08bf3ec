"""What a component is made from, and the key that changes whenever any of that does."""

from __future__ import annotations

import hashlib
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

WORLD = """
package warmgraph:rung;
world rung {
    import job: func() -> string;
    import tell: func(frame: string);
    import listen: func(seconds: f64) -> string;
    import cpu: func() -> f64;
    export arrive: func();
    export run: func();
    export describe: func();
}
"""
APP = "_warmgraph_app"
SITE = "/0/site-packages"  # where a guest sees the baked packages, as in `inside.baking`
# Compiled code depends on these. Epochs would slow every loop, and a worker is killed instead.
ENGINE_SETTINGS = {"epoch_interruption": False, "memory_init_cow": True}
# The modules of the guest agent that the component holds too.
_SHARED = (
    "cpython.py",
    "snippet/*.py",
    "system/__init__.py",
    "system/frames.py",
    "system/signals.py",
)


@dataclass(frozen=True)
class ComponentRecipe:
    """The packages that a component holds, and its key in the cache."""

    key: str
    imports: tuple[str, ...] = ()  # third-party, so none for the root
    site: str | None = None  # a copy of their files


@cache
def sources() -> dict[str, bytes]:
    """Return our code that goes into a component, by its path in the build directory."""
    inside = Path(__file__).with_name("inside")
    guest = inside.parents[1] / "guest"
    found = {f"_agent/{part}__init__.py": b"" for part in ("", "guest/", "wasm/")}
    for path in sorted(path for pattern in _SHARED for path in guest.glob(pattern)):
        found[f"_agent/guest/{path.relative_to(guest)}"] = path.read_bytes()
    found |= {f"_agent/wasm/inside/{p.name}": p.read_bytes() for p in sorted(inside.glob("*.py"))}
    found[f"{APP}.py"] = found.pop("_agent/wasm/inside/app.py")
    return found


@cache
def root() -> ComponentRecipe:
    """Return the recipe of the component that has no packages."""
    tools = version("wasmtime"), version("componentize-py")
    return ComponentRecipe(key_of(WORLD, sources(), tools, ENGINE_SETTINGS, _processor()))


def key_of(*content: object) -> str:
    """Return a short hash of the arguments."""
    return hashlib.sha256(repr(content).encode()).hexdigest()[:24]


def _processor() -> tuple[str, ...]:
    """Describe this machine's processor, since the compiler uses every instruction that it has."""
    features = ""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.system(), platform.machine(), features
