"""The service: the only part that knows both the graph and the sandboxes.

Start at `execution/executor.py`, which is the request path, and `app.py`, which wires it. It may
import every other part. Its own folders import one way, each only from those named before it:
schema, access, rungs, callbacks, network, snapshots, languages, planning, execution, workspaces,
advisories, operations, cluster, then `app.py`, and last the ways in (console, mcp, rest, cli).
"""
