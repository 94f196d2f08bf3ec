"""Turns a job into the text that Monty runs, or raises Unfit with the reason."""

from __future__ import annotations

import ast
import json
import warnings
from dataclasses import dataclass
from importlib.util import decode_source

from ..encoded import EncodedInputs
from ..parsing import parse
from ..protocol import MIB, Job, Unfit
from .subset.names import Misfit
from .subset.prelude import prelude_for
from .subset.statements import check

_LONGEST_CODE = 32 * 1024
_LARGEST_INPUTS = MIB  # they are converted on the event loop
_FILE = "<for monty>"


@dataclass(frozen=True)
class MontyProgram:
    """A job's code, checked and repaired for Monty."""

    source: str
    tree: ast.Module  # repaired, with the lines of `source`
    text: str
    prelude: str
    has_result: bool

    @property
    def has_powers(self) -> bool:
        """Whether it may spend long in a single operation on huge integers."""
        return any(sign in self.text for sign in ("**", "<<", "pow", "factorial", "comb"))

    def source_lines(self) -> dict[int, int]:
        """Map each line of `text` to the line of `source` on which its statement starts."""
        if self.text is self.source:
            return {}
        ours, theirs = (
            [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
            for tree in (parse(self.text), self.tree)
        )
        return {new.lineno: old.lineno for new, old in zip(ours, theirs, strict=False)}


def program_for(job: Job, sums_plainly: bool) -> MontyProgram:
    """Check and repair a job's code, or raise Unfit.

    `sums_plainly` says that the guests' CPython adds floats without compensation.
    """
    if why := _obstacle_besides_code(job):
        raise Unfit(f"Monty cannot run a job that {why}")
    # What CPython would warn of is an error here. The filter is for this file name alone.
    warnings.filterwarnings("error", module=_FILE)
    try:
        source = decode_source(job.code)
        tree = parse(source, _FILE)
        repairs = check(tree, job.inputs, job.callbacks, job.stream)
        compile(tree, _FILE, "exec", dont_inherit=True)
        parts = repairs.apply(tree, sums_plainly)
        text = ast.unparse(tree) if parts else source
    except Misfit as reason:
        raise Unfit(f"the code does not fit Monty: {reason}") from None
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as cause:
        raise Unfit(f"the code does not compile cleanly: {cause}") from None
    for name in repairs.callbacks:
        if job.callbacks[name]:
            raise Unfit(f"Monty cannot run a job whose callback {name} is to be awaited")
    return MontyProgram(
        source, tree, text, prelude_for(parts, repairs.callbacks), "result" in parts
    )


def _obstacle_besides_code(job: Job) -> str | None:
    """Return what keeps a job off Monty apart from its code, or None."""
    if job.stdin or job.files or job.fetch:
        return "has standard input or files"
    if not job.snapshot.is_pure:
        return "starts from a snapshot with state"
    if any(name.startswith(("PYTHON", "LC_", "LANG")) for name in job.env):
        return "configures the interpreter"
    if len(job.code) > _LONGEST_CODE:
        return f"has more than {_LONGEST_CODE} bytes of code"
    if isinstance(job.inputs, EncodedInputs) and job.inputs.size > _LARGEST_INPUTS:
        return f"has more than {_LARGEST_INPUTS} bytes of inputs"
    try:
        inputs = dict(job.inputs)
        text = json.dumps(inputs, allow_nan=False, ensure_ascii=False) if inputs else ""
        if len(text.encode()) > _LARGEST_INPUTS:
            return f"has more than {_LARGEST_INPUTS} bytes of inputs"
    except (TypeError, ValueError, RecursionError):
        return "has a NaN, a lone surrogate or very deep nesting in its inputs"
    return None
