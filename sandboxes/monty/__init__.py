"""The `monty` rung: pydantic-monty, for the part of Python where it gives CPython's answer.

Start at `sandbox.py`. `subset/` decides which code fits, and repairs it. pydantic_monty is imported
only once a worker is needed, so this loads without the extra.
"""

from .sandbox import MontySandbox

__all__ = ["MontySandbox"]
