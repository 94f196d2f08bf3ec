"""The head of the agent's one-file script: loads the modules that `agent.bundle` appends."""

import sys


def _modules_at_start_up() -> set[str]:
    """Return the modules that a script would find loaded. Call it before any import."""
    names = list(sys.modules)
    if "site" in names:  # a module moves to the end once loaded; from 3.13 `-c` adds `linecache`
        del names[names.index("site") + 1 :]
    # `site` imports `pwd` only because the agent has no HOME yet, but a .pth file may need it too.
    if not any("pwd" in getattr(sys.modules[name], "__dict__", ()) for name in names):
        return set(names) - {"pwd"}
    return set(names)


AT_START_UP = _modules_at_start_up()

PACKAGE = "_warmgraph"
# The module whose `main` starts each role.
_FIRST_MODULES = {
    "launch": "launcher",
    "resume": "launcher",
    "vm_init": "vm.init",
    "vm_eval": "vm.eval_transport",
}
# The modules' sources; the cache tag and version of the service's interpreter; and its bytecode.
PACKED = b""
# `shutil` would load these, and their libraries' 20 mappings would slow every fork.
_UNWANTED = ("bz2", "lzma")
_FIRST_ARENA_BYTES = 12 << 20  # for the agent, and a root snapshot's imports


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
    import binascii
    import builtins
    import marshal
    import zlib
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    own_builtins = dict(vars(builtins))
    packed = binascii.a2b_base64(globals().pop("PACKED"))
    sources, version, compiled = marshal.loads(zlib.decompress(packed))
    if version != (sys.implementation.cache_tag, sys.hexversion):
        compiled.clear()
    packages = {name.rpartition(".")[0] for name in sources}

    class Importer:
        """Finds and loads the modules in `sources`."""

        def find_spec(self: Any, name: str, *_: object) -> ModuleSpec | None:
            if name in _UNWANTED:
                raise ImportError(name)
            if name not in sources:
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
                code = compile(sources[name], f"<{name}>", "exec", dont_inherit=True)
            exec(code, vars(module))

    importer: Any = Importer()
    sys.meta_path.insert(0, importer)
    if role == "launch":
        import_module(f"{PACKAGE}.guest.system.arenas").reserve(_FIRST_ARENA_BYTES)
    first = import_module(f"{PACKAGE}.guest.{_FIRST_MODULES[role]}")
    os.register_at_fork = register_at_fork
    if script_module := sys.modules.get(f"{PACKAGE}.guest.snippet.script"):
        script_module.AT_START_UP.update(AT_START_UP)
    del sys.meta_path[0]
    for name in sources:
        sys.modules.pop(name, None)
    sources.clear()
    compiled.clear()
    sys.path[:] = path
    return first.main(script, role, fd)
