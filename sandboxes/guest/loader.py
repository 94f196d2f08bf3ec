"""The head of the agent's one-file script: loads the modules that `agent.bundle` appends."""

import sys

# Before anything else is imported. `site` needs `pwd` only because the agent has no HOME yet.
AT_START_UP = set(sys.modules) - {"pwd"}

PACKAGE = "_warmgraph"
# The module whose `main` starts each role.
_FIRST_MODULES = {
    "launch": "launcher",
    "resume": "launcher",
    "vm_init": "vm.init",
    "vm_eval": "vm.eval_transport",
}
SOURCES: dict[str, str] = {}
# The same, compiled by the service, under its interpreter's cache tag and version.
COMPILED: dict[tuple[str | None, int], dict[str, bytes]] = {}


def start(script: bytes, role: str, fd: int) -> object:
    """Import the agent's modules and call the `main` of `role`.

    The modules get builtins of their own and are left out of `sys.modules`, so that a snippet can
    neither see nor break them.
    """
    path = sys.path[:]
    # Not the work directory: its files belong to the snippet.
    sys.path[:] = filter(None, path)
    import os

    # The agent's copies of `random` and `threading` are private, and need no upkeep after a fork.
    register_at_fork = os.register_at_fork
    os.register_at_fork = lambda **_: None
    import builtins
    import marshal
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    own_builtins = dict(vars(builtins))
    compiled = COMPILED.pop((sys.implementation.cache_tag, sys.hexversion), {})
    packages = {name.rpartition(".")[0] for name in SOURCES}

    class Importer:
        """Finds and loads the modules in `SOURCES`."""

        def find_spec(self: Any, name: str, *_: object) -> ModuleSpec | None:
            if name not in SOURCES:
                return None
            return ModuleSpec(name, self, is_package=name in packages)

        def create_module(self, _: ModuleSpec) -> None:
            return None

        def exec_module(self, module: ModuleType) -> None:
            name = module.__name__
            vars(module)["__builtins__"] = own_builtins
            if name in compiled:
                code = marshal.loads(compiled[name])
            else:
                code = compile(SOURCES[name], f"<{name}>", "exec", dont_inherit=True)
            exec(code, vars(module))

    importer: Any = Importer()
    sys.meta_path.insert(0, importer)
    first = import_module(f"{PACKAGE}.guest.{_FIRST_MODULES[role]}")
    os.register_at_fork = register_at_fork
    if script_module := sys.modules.get(f"{PACKAGE}.guest.snippet.script"):
        script_module.AT_START_UP.update(AT_START_UP)
    del sys.meta_path[0]
    for name in SOURCES:
        sys.modules.pop(name, None)
    SOURCES.clear()
    compiled.clear()
    sys.path[:] = path
    return first.main(script, role, fd)
