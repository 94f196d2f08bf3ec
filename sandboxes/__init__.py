"""The execution layer: given a job and a rung, run it in a fresh child of a warm parent.

    protocol    jobs, results, and the `Sandbox` that every rung is
    verdicts    the status and the words for each ending
    forkable    `ForkableSandbox`: borrow or derive a parent, then fork it
    registry    the pool of warm parents
    tasks       for those that no one may wait for
    workspaces  the further protocol of a rung whose children can stay
    monty/, wasm/, forkserver, container/, forkd/, qemu/, local   the rungs
    machines/   what the two virtual-machine rungs share
    agent/      the service's side of the guest agent, for any rung that runs it
    host/       this machine: its interpreter, our directories, starting and probing a jail
    guest/      the agent itself
    jail/       what confines it

It knows no RDF and no web framework, and imports no other part of warmgraph.
"""
