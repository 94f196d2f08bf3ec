"""Runs the steps of a smolagents `CodeAgent` in a workspace, and its tools in this process.

    CodeAgent(tools=[...], model=..., executor=WarmgraphExecutor())

`executor` is this process's side. `in_workspace` and `values` are sent to the workspace as source.
"""

from .executor import WarmgraphExecutor

__all__ = ["WarmgraphExecutor"]
