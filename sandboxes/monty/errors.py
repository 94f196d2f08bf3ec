"""Describes how a run ended, as nearly as possible in a native guest's words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..guest.system.frames import clip
from ..protocol import Limits, SandboxResult
from ..verdicts import judge
from .program import MontyProgram
from .subset.prelude import PREFIX

if TYPE_CHECKING:
    from pydantic_monty import MontyRuntimeError, MontySyntaxError

_MOST_FRAMES = 50


def end_by_force(result: SandboxResult, ending: str, limits: Limits) -> None:
    """Set the status and error of a run that a limit, a cancel or Monty itself stopped."""
    result.status, result.error = judge(ending, None, limits)
    if result.status == "fault":  # it is no limit's name, but Monty's own reason
        result.status = "killed"
        result.error = {"type": "Stopped", "message": ending, "traceback": ""}
    result.exit_code = -9


def describe(
    failure: MontyRuntimeError | MontySyntaxError,
    program: MontyProgram,
    from_callback: tuple[str, BaseException] | None,
) -> dict[str, str]:
    """Return an exception's type, message and traceback, with the source's own lines."""
    error = failure.exception()
    kind, message = type(error).__name__, clip(failure.display("msg"))
    if kind == "KeyError":
        message = clip(str(error))
    if from_callback and (from_callback[0], str(from_callback[1])) == (kind, message):
        kind = type(from_callback[1]).__name__
    frames = failure.traceback()
    source, places = program.source.split("\n"), program.source_lines()
    lines = ["Traceback (most recent call last):"]
    for frame in frames[-_MOST_FRAMES:]:
        # The first frame is the code's own, and the prelude was fed under another name.
        if frame.filename == frames[0].filename and PREFIX not in (frame.function_name or ""):
            number = places.get(frame.line, frame.line)
            lines.append(f'  File "main.py", line {number}, in {frame.function_name or "<module>"}')
            lines += [f"    {line.strip()}" for line in source[number - 1 : number]]
    lines.append(f"{kind}: {message}\n" if message else f"{kind}\n")
    return {"type": kind, "message": message, "traceback": "\n".join(lines)}
