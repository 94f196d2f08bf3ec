"""The execution layer on the nodes of a Ray cluster. Ray is the extra `ray`.

The service itself is the *front*, and runs no code. Start at `rungs`, which is all that the rest of
the service sees, then `remote_rung` and `node`. Each node runs one `actor`. Only `members` imports
Ray, and this file imports nothing.
"""
