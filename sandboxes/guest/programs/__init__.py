"""Programs that run in interpreters of their own inside a cell, and so are needed as text."""

# The source of each module of this package, by its name. `agent.bundle` fills it in.
TEXTS: dict[str, str] = {}
