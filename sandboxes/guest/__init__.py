"""The guest agent: everything that runs on the far side of a rung.

    launcher            starts a tree, then serves as its seccomp broker
    └─ warden           a small process that keeps one cell and speaks to the service
       ├─ child         runs one snippet, stays as a workspace, or warms up and becomes a parent
       └─ warden …      once that child is a parent: one for each of its children's cells

A parent forks each child straight into a waiting warden's cell, so a run costs one large fork.
Wardens never run a caller's code, and so they are the ones that enforce limits. Start reading at
`child/main.py` or `warden/main.py`. `system/messages/` lists the frames between them.

This part imports only the standard library and `..jail`, and runs on Python 3.10 and later. It is
sent as one script (`..agent.bundle`), with builtins of its own. Modules that run beside a snippet
bind what they need at import, because the snippet may replace anything in `os` or `sys`.
"""
