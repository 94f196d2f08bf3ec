"""The service: the only part that knows both the graph and the sandboxes.

    executor     the request path: plan, wait for a turn, dispatch, record
    planner      which rung and which snapshot, by SPARQL; `analysis` finds what code needs
    queue        whose turn it is
    snapshots    making, warming, revoking and deleting them; `layers` installs their packages
    growth       snapshots that the tree adds by itself
    editing      changes to the ontology
    rungs        finding and probing the rungs
    core         puts these together, and keeps house
    settings, state, problems, messages   what it is told, keeps, refuses and exchanges
    rest/, server, embedded, cli/         the ways in

It may import every other part.
"""
