"""Noticing a change in the guests' interpreter."""

import asyncio

from support.wheels import Interpreter
from warmgraph.service.rungs.interpreter import GuestPython

# Run as the interpreter starts. It makes a file, and waits up to 20 s for that to be removed.
HOLD = """
import os, time
open({held!r}, "w").close()
deadline = time.monotonic() + 20
while os.path.exists({held!r}) and time.monotonic() < deadline:
    time.sleep(0.01)
"""


async def test_a_changed_interpreter_is_inspected_while_the_loop_goes_on(tmp_path):
    guests = GuestPython(Interpreter(tmp_path / "venv").python)
    held = tmp_path / "held"
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "leaf-1.0.dist-info").mkdir()
    (site / "leaf.py").write_text(HOLD.format(held=str(held)))
    (site / "leaf.pth").write_text("import leaf")
    asking = asyncio.create_task(guests.has_changed())
    while not held.exists() and not asking.done():
        await asyncio.sleep(0.01)
    assert not asking.done()
    held.unlink()
    assert await asking
    assert guests.has_module("leaf")
