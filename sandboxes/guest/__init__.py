"""The guest agent: everything that runs on the far side of a rung.

    launcher            starts a tree, then serves as its broker
    └─ warden           a small process that keeps one cell and speaks to the service
       ├─ guest         runs one snippet (`runner`), or warms up and becomes a parent (`parent`)
       └─ warden …      once the guest is a parent: one for each of its children's cells

In a virtual machine the launcher is started by the `porter`, through which the service reaches it.

A parent forks each child straight into a waiting warden's cell, so a run costs one large fork.
While it waits, the child takes the page faults that runs usually do (`working_set`).
Wardens never run a caller's code, and so they are the ones that enforce limits.

    starting      command, loader, launcher, surroundings
    a warden      warden, inmate, jobs, watch, meter, relay, fetch; keeper once its guest is a
                  parent, and lodging if its guest stays
    a guest       life, and then runner, parent or workspace
    a parent      warmup, rehearsal, huge_pages, heritage, randomness, working_set
    a snippet     script, compiling, statements, frameless, outcome, shutdown, mortals
    its builtins  bridge, callbacks, values, pictures
    a workspace   loop, interrupts
    a machine     porter, switchboard, mailbox, identity
    shared        frames, wire, folders, copying, procfs, pages

This part imports only the standard library and `..jail`, and runs on Python 3.10 and later. It is
sent as one script (`..agent.bundle`), with builtins of its own. Modules that run beside a snippet
bind what they need at import, because the snippet may replace anything in `os` or `sys`.
"""
