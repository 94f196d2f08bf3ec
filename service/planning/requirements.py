"""Reads a request, without running it, for the capabilities and modules that it needs of a rung.

What a module or a name needs is in the ontology, as :CodeRule. What a rung's subset of Python
excludes is for that rung to say. The reading errs towards needing more, since the native
interpreter gives the right answer to anything.
"""

import ast
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from ...kg import CodeRule
from ...sandboxes.encoded import EncodedInputs
from ...sandboxes.parsing import parse
from ...sandboxes.protocol import Sandbox
from ..schema.requests import ExecuteRequest
from ..schema.text import source_bytes
from .annotations import early_annotation

NATIVE_RUNTIME = "NativeRuntime"

# Reading code holds up the service, and what is longer than this gains little from a light rung.
_MAX_BYTES = 32 * 1024
_MAX_FILES = 20
_MAX_DEPTH = 40
_BRACKETS = re.compile(rb"[][(){}]")
# What the parser would warn of is an error for this file name, and for no other.
_FILE = "<read ahead>"


@dataclass
class Requirements:
    """What a request needs of a rung."""

    capabilities: dict[str, str] = field(default_factory=dict)  # name -> why
    modules: set[str] = field(default_factory=set)  # of the standard library
    # Packages that the snapshot has imported, and that are Python alone.
    preloaded: frozenset[str] = frozenset()

    def add(self, capability: str, why: str) -> None:
        """Require a capability. The first reason given for it is kept."""
        self.capabilities.setdefault(capability, why)


@dataclass
class _Mentions:
    """The modules that a file imports, the names and attributes that it uses, and its strings."""

    imports: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)


def installed_rung_classes() -> dict[str, type[Sandbox]]:
    """Load each installed rung's class, by name. One that fails is reported where it is probed."""
    classes = {}
    for point in entry_points(group="warmgraph.rungs"):
        with suppress(Exception):
            if issubclass(loaded := point.load(), Sandbox):
                classes[point.name] = loaded
    return classes


def read_requirements(
    request: ExecuteRequest,
    rules: Sequence[CodeRule],
    rungs: Collection[type[Sandbox]],
    found: Requirements,
) -> None:
    """Add what the request's fields and code need to `found`, which has its snapshot's needs."""
    if request.stdin or request.stdin_base64 or request.files or request.fetch:
        found.add("FileSystem", "it has files or standard input")
    if request.args:
        found.add(NATIVE_RUNTIME, "it has arguments")
    if request.packages:
        found.add("ThirdPartyLibraries", "it has packages")
    for name in request.env:
        for rule in rules:
            if rule.variable and rule.variable.fullmatch(name):
                found.add(rule.capability, f"it sets {name}")
    sources = {path: file.content for path, file in request.files.items() if path.endswith(".py")}
    sources["main.py"] = source_bytes(request.code)
    own = {path.partition("/")[0].removesuffix(".py") for path in sources}
    for module in request.imports:
        _add_import(module.partition(".")[0], own, rules, found)
    if sum(map(len, sources.values())) > _MAX_BYTES or len(sources) > _MAX_FILES:
        return found.add(NATIVE_RUNTIME, "the code is too long to be read ahead")
    if isinstance(request.inputs, EncodedInputs) and not request.inputs.has_names_at_hand:
        return found.add(NATIVE_RUNTIME, "its inputs are too many to be read ahead")
    warnings.filterwarnings("error", module=_FILE)
    for path, source in sources.items():
        try:
            _check_depth(source)
            tree = parse(source, _FILE)
            _add_mentions(_mentions(tree), own, rules, found)
            if name := early_annotation(tree, request.inputs):
                found.add(NATIVE_RUNTIME, f"an annotation has {name} before it is defined")
            if path == "main.py" and "FullLanguage" not in found.capabilities:
                for rung in rungs:
                    if why := rung.misfit(tree, request.inputs, request.callbacks):
                        found.add("FullLanguage", why)
        except (SyntaxError, ValueError, RecursionError, MemoryError, Warning):
            found.add(NATIVE_RUNTIME, f"{path} does not parse cleanly, or nests deeply")


def _mentions(tree: ast.Module) -> _Mentions:
    """Collect a file's top-level imports, its names and its strings."""
    mentions = _Mentions()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                mentions.names.add(name)
            case ast.Constant(value=str(text)):
                mentions.texts.append(text)
            case ast.Import():
                mentions.imports.update(alias.name.partition(".")[0] for alias in node.names)
            case ast.ImportFrom(module=str(module), level=0):
                mentions.imports.add(module.partition(".")[0])
                mentions.names.update(alias.name for alias in node.names)
    return mentions


def _add_mentions(
    mentions: _Mentions, own: Collection[str], rules: Sequence[CodeRule], found: Requirements
) -> None:
    """Add what a file needs by its imports, and by the rules on names and strings."""
    for module in sorted(mentions.imports):
        _add_import(module, own, rules, found)
    for rule in rules:
        if (rule.name or rule.text) and (why := _why_met(rule, mentions)):
            found.add(rule.capability, why)


def _why_met(rule: CodeRule, mentions: _Mentions) -> str | None:
    """Say how a file meets a rule on names or strings. Return None if it does not."""
    used = []
    if rule.imports:
        if not (modules := rule.imports & mentions.imports):
            return None
        used.append(min(modules))
    if rule.name:
        if not (name := min(filter(rule.name.fullmatch, mentions.names), default=None)):
            return None
        used.append(name)
    if not rule.text:
        return f"the code uses {'.'.join(used)}"
    if (text := next(filter(rule.text.search, mentions.texts), None)) is None:
        return None
    if used:
        return f"the code may give {text[:60]!r} to {'.'.join(used)}"
    return f"the code names the {'path' if text.startswith('/') else 'string'} {text[:60]!r}"


def _add_import(
    module: str, own: Collection[str], rules: Sequence[CodeRule], found: Requirements
) -> None:
    """Add what importing a top-level module needs. `own` has the request's own modules."""
    why = f"it imports {module[:100]}"
    if module in own:
        return found.add("FullLanguage", why)
    met = [rule for rule in rules if module in rule.imports and not (rule.name or rule.text)]
    for rule in met:
        found.add(rule.capability, why)
    if module in found.preloaded:
        found.add("FullLanguage", why)
    elif module not in sys.stdlib_module_names:
        found.add("ThirdPartyLibraries", why)
    elif not met:  # a rule's capability takes the place of the check on :hasModule
        found.modules.add(module)


def _check_depth(source: bytes) -> None:
    """Raise RecursionError for deeply nested brackets.

    Some releases of the parser take time that grows steeply with the depth of a mistake.
    """
    depth = 0
    for bracket in _BRACKETS.findall(source):
        depth = depth + 1 if bracket in b"([{" else max(depth - 1, 0)
        if depth > _MAX_DEPTH:
            raise RecursionError
