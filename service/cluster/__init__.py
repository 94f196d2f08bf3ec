"""The execution layer on the nodes of a Ray cluster. Ray is the extra `ray`.

The service itself is the *front*, and runs no code. Start at `rungs`, which is all that the rest of
the service sees, then `remote_rung` and `node`. Each node runs one `actor`, which hands calls to
`node_jobs` and `node_workspaces`. Only `members` imports Ray, and this file imports nothing.
"""
