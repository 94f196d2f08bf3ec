"""What a request needs of a rung: capabilities, each with the reason, and modules.

It errs towards needing more, since the native interpreter gives the right answer to anything.
"""

import ast
import re
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

from ...sandboxes.monty.subset.check import misfit
from ...sandboxes.monty.subset.parsing import parse
from ..schema.requests import ExecuteRequest, source_bytes
from .portability import (
    BY_MEMBER,
    BY_MODULE,
    BY_NAME,
    BY_TEXT,
    HOST_PATH,
    NATIVE,
    READ_BY_THE_INTERPRETER,
    early_annotation,
)

# Reading code holds up the service, and what is longer than this gains little from a light rung.
_LONGEST = 32 * 1024
_DEEPEST = 40
_BRACKETS = re.compile(rb"[][(){}]")

_MOST_MODULES = 20
# What the parser would warn of is an error for this file name, and for no other.
_FILE = "<read ahead>"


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
    for name in filter(READ_BY_THE_INTERPRETER.fullmatch, request.env):
        demands.add(NATIVE, f"it sets {name}")
    sources = {path: file.content for path, file in request.files.items() if path.endswith(".py")}
    sources["main.py"] = source_bytes(request.code)
    own = {path.partition("/")[0].removesuffix(".py") for path in sources}
    for module in request.imports:
        _note_import(module, own, demands)
    if sum(map(len, sources.values())) > _LONGEST or len(sources) > _MOST_MODULES:
        return demands.add(NATIVE, "the code is too long to be read ahead")
    warnings.filterwarnings("error", module=_FILE)
    for path, source in sources.items():
        try:
            _read(source, path == "main.py", request, own, demands)
        except (SyntaxError, ValueError, RecursionError, MemoryError, Warning):
            demands.add(NATIVE, f"{path} does not parse cleanly, or nests deeply")


def _read(
    source: bytes, is_main: bool, request: ExecuteRequest, own: Collection[str], demands: Demands
) -> None:
    _check_depth(source)
    tree = parse(source, _FILE)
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
    for name in sorted(names & BY_NAME.keys()):
        demands.add(BY_NAME[name], f"the code uses {name}")
    tops = {each.partition(".")[0] for each in imported}
    for module, members, capability in BY_MEMBER:
        for name in sorted(filter(members.fullmatch, names)) if module in tops else ():
            demands.add(capability, f"the code uses {module}.{name}")
    for module, pattern in BY_TEXT:
        for text in filter(pattern.search, texts) if module in tops else ():
            demands.add(NATIVE, f"the code may give {text[:60]!r} to {module}")
    if name := early_annotation(tree, request.inputs):
        demands.add(NATIVE, f"an annotation has {name} before it is defined")
    if names & {"exec", "eval"} and any("import" in text for text in texts):
        demands.add("ThirdPartyLibraries", "the code may import from a string")
    for path in filter(HOST_PATH.match, texts):
        demands.add(NATIVE, f"the code names the path {path[:60]!r}")
    may_fit = is_main and "FullLanguage" not in demands.capabilities
    if may_fit and (why := misfit(tree, request.inputs, request.callbacks)):
        demands.add("FullLanguage", why)


def _note_import(module: str, own: Collection[str], demands: Demands) -> None:
    top = module.partition(".")[0]
    if top in own or top in demands.baked:
        demands.add("FullLanguage", f"it imports {top}")
    elif top in BY_MODULE:
        demands.add(BY_MODULE[top], f"it imports {top}")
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
