"""The rungs: each takes a job and runs it in a fresh child of a warm parent.

Start at `protocol`, which is what a rung implements, then `forkable` and `registry`, which keep the
parents. `agent/` is the service's side of `guest/`, which `processes/` starts on this host.

This part knows no RDF and no web framework, and imports no other part of warmgraph.
"""
