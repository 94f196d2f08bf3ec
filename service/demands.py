"""What a request needs of a rung: capabilities, each with the reason, and modules.

It errs towards needing more, since the native interpreter gives the right answer to anything.
"""

import ast
import re
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

from ..sandboxes.monty.subset import misfit
from .messages import ExecuteRequest, source_bytes

# Reading code holds up the service, and what is longer than this gains little from a light rung.
_LONGEST = 32 * 1024
_DEEPEST = 40
_BRACKETS = re.compile(rb"[][(){}]")

_BY_MODULE = {
    **dict.fromkeys(("threading", "_thread", "concurrent"), "Threads"),
    **dict.fromkeys(("subprocess", "multiprocessing", "signal", "pty"), "Subprocesses"),
    # These import by names that cannot be read from the code.
    **dict.fromkeys(("importlib", "pkgutil", "runpy", "site"), "ThirdPartyLibraries"),
    **dict.fromkeys(("platform", "sysconfig"), "NativeRuntime"),
}
_BY_NAME = {
    **dict.fromkeys(("to_thread", "run_in_executor"), "Threads"),
    **dict.fromkeys(("create_subprocess_exec", "create_subprocess_shell"), "Subprocesses"),
    "__import__": "ThirdPartyLibraries",
}
# Members that a light rung lacks, or for which it would silently give another value.
_BY_MEMBER = {
    "os": (
        re.compile(r"system|popen|fork.*|exec[lv].*|(posix_)?spawn.*|kill.*|wait.*|pipe2?|getp+id"),
        "Subprocesses",
    ),
    "sys": (
        re.compile(r"maxsize|getsizeof|platform|(hex)?version.*|executable|\w+_info(?<!exc_info)"),
        "NativeRuntime",
    ),
}
_READ_BY_THE_INTERPRETER = re.compile(r"PYTHON.*|LC_.*|LANG|TZ")
_HOST_PATH = re.compile(r"/(s?bin|dev|etc|lib|opt|proc|sandbox|sys|usr|var)(/|$)")


@dataclass
class Demands:
    capabilities: dict[str, str] = field(default_factory=dict)  # name -> why
    modules: set[str] = field(default_factory=set)
    # Packages that the snapshot has imported, and that are Python alone.
    baked: frozenset[str] = frozenset()

    def add(self, capability: str, why: str) -> None:
        self.capabilities.setdefault(capability, why)


def read_demands(request: ExecuteRequest, demands: Demands) -> None:
    """Add to `demands`, which has those of the request's snapshot."""
    if request.stdin or request.stdin_base64 or request.files or request.fetch:
        demands.add("FileSystem", "it has files or standard input")
    if request.packages:
        demands.add("ThirdPartyLibraries", "it has packages")
    for name in filter(_READ_BY_THE_INTERPRETER.fullmatch, request.env):
        demands.add("NativeRuntime", f"it sets {name}")
    sources = {path: file.content for path, file in request.files.items() if path.endswith(".py")}
    sources["main.py"] = source_bytes(request.code)
    own = {path.partition("/")[0].removesuffix(".py") for path in sources}
    for module in request.imports:
        _note_import(module, own, demands)
    if sum(map(len, sources.values())) > _LONGEST:
        return demands.add("NativeRuntime", "the code is too long to be read ahead")
    for path, source in sources.items():
        with warnings.catch_warnings(action="error"):
            try:
                _read(source, path == "main.py", request, own, demands)
            except (SyntaxError, ValueError, RecursionError, MemoryError, Warning):
                demands.add("NativeRuntime", f"{path} does not compile cleanly, or nests deeply")


def _read(
    source: bytes, is_main: bool, request: ExecuteRequest, own: Collection[str], demands: Demands
) -> None:
    _check_depth(source)
    tree = ast.parse(source)
    names: set[str] = set()
    imported: set[str] = set()
    texts: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                names.add(name)
            case ast.Constant(value=str(text)):
                texts.append(text)
            case ast.Import():
                imported.update(alias.name for alias in node.names)
            case ast.ImportFrom(module=str(module), level=0):
                imported.add(module)
                names.update(alias.name for alias in node.names)
    for module in sorted(imported):
        _note_import(module, own, demands)
    for name in sorted(names & _BY_NAME.keys()):
        demands.add(_BY_NAME[name], f"the code uses {name}")
    for module in sorted({each.partition(".")[0] for each in imported} & _BY_MEMBER.keys()):
        members, capability = _BY_MEMBER[module]
        for name in sorted(filter(members.fullmatch, names)):
            demands.add(capability, f"the code uses {module}.{name}")
    if names & {"exec", "eval"} and any("import" in text for text in texts):
        demands.add("ThirdPartyLibraries", "the code may import from a string")
    for path in filter(_HOST_PATH.match, texts):
        demands.add("NativeRuntime", f"the code names the path {path[:60]!r}")
    if is_main and "FullLanguage" not in demands.capabilities:
        if why := misfit(tree, request.inputs, request.callbacks):
            demands.add("FullLanguage", why)
        else:  # some mistakes, and warnings, show only now
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if request.callbacks else 0
            compile(tree, "main.py", "exec", flags, dont_inherit=True)


def _note_import(module: str, own: Collection[str], demands: Demands) -> None:
    top = module.partition(".")[0]
    if top in own or top in demands.baked:
        demands.add("FullLanguage", f"it imports {top}")
    elif top in _BY_MODULE:
        demands.add(_BY_MODULE[top], f"it imports {top}")
    elif top in sys.stdlib_module_names:
        demands.modules.add(top)
    else:
        demands.add("ThirdPartyLibraries", f"it imports {top[:100]}")


def _check_depth(source: bytes) -> None:
    """Some releases of the parser take time that grows steeply with the depth of a mistake."""
    depth = 0
    for bracket in _BRACKETS.findall(source):
        depth = depth + 1 if bracket in b"([{" else max(depth - 1, 0)
        if depth > _DEEPEST:
            raise RecursionError
