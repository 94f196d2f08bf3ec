"""The `monty` rung: pydantic-monty, for the part of Python where it gives CPython's answer.

What fits     subset (the question), statements, expressions, annotations (the rules),
              names (what each name means), allowed (the tables), parsing (safe among threads)
What is run   program (source to text), repairs (edits to the tree), prelude (what they call)
Running it    sandbox (the rung), workers, run, calls, output, tells, errors

pydantic_monty is imported only once a worker is needed, so this loads without the extra.
"""

from .sandbox import MontySandbox

__all__ = ["MontySandbox"]
