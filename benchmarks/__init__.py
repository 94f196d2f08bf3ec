"""Measurements of warmgraph beside its peers. `python -m benchmarks` lists them.

They time warmgraph as a user meets it, through its command and its HTTP routes, and print figures
and ratios. To add one, write a module with a `main(parser)`, and name it in `__main__`.
"""


class BenchmarkError(Exception):
    """Something went wrong that would make the figures meaningless."""
