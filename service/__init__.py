"""The service: the only part that knows both the graph and the sandboxes.

    executor     the request path: plan, wait for a turn, dispatch, record; `runs` is one request
    router       which rung, by SPARQL; `demands` reads what code needs, with `portability`
    health       each rung's reward and availability
    planner      which snapshot, with `matching`; `analysis` finds the code's imports
    queue        whose turn it is; `batch` feeds it many
    snapshots    making, warming, revoking and deleting them; see `recipes`, and `archive` on disk
    layers       their packages, which `installer` gets with uv
    guests       what the guests' interpreter can import
    growth       snapshots that the tree adds by itself
    workspaces   children that stay, each a `workspace`, with its `additions` of packages
    branching    one workspace into several; `points` says how long its branch points live
    helpers      the functions that guests may call, with `llm`
    skills       skill folders, read once for all agents
    editing      changes to the ontology
    permits      what a principal may do; with `tokens`, its `visits` under way, and the `audit` log
    metrics      figures for Prometheus
    rungs        finding and probing the rungs; `hosting` sizes them, and `cluster/` has many nodes'
    operations   status, warm and reap; `sweep` finds orphans; `doctor` checks the host
    core         puts these together; `upkeep` repeats its chores
    settings, state, logs, problems, messages, reading, replies   what it is told, keeps and says
    rest/, mcp/, console/, server, embedded, cli/                 the ways in

It may import every other part.
"""
