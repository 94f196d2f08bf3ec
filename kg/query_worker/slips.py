"""Warnings for the slips that give a valid query an empty answer, which reads as an all-clear."""

import re

from pyoxigraph import NamedNode, Store

from ..core.errors import closest
from ..core.library import OPAQUE
from ..core.model import distribution_name
from ..core.requirements import meant_requirement
from ..core.terms import NS, literal, term

_TOKEN = re.compile(
    rf"""(?<![\w:-]):name\s+["'](?P<name>[\w.-]+)["']|{OPAQUE}"""
    r"|(?<![\w:-]):(?P<term>[A-Za-z]\w*)(?![\w:\\%-]|\.\w)",
    re.DOTALL,
)
_OTHER_PREFIX = re.compile(rf"(?i)\bprefix\s*:\s*<(?!{NS}>)")
_GRAPHS = ("declared", "release", "runtime", "inferred", "history")
_MOST = 5


def likely_slips(store: Store, text: str) -> list[str]:
    """Return a sentence for each unknown term, and each package's name not in normal form."""
    if _OTHER_PREFIX.search(text):
        return []
    tokens = list(_TOKEN.finditer(text))
    found = []
    for name in dict.fromkeys(token["name"] for token in tokens if token["name"]):
        normal = distribution_name(name)
        if normal != name and _is_name(store, normal) and not _is_name(store, name):
            found.append(f'Nothing has the :name "{name}". A distribution\'s is "{normal}".')
    for name in dict.fromkeys(token["term"] for token in tokens if token["term"]):
        if len(found) < _MOST and name not in _GRAPHS and not _is_used(store, NamedNode(NS + name)):
            labelled = store.quads_for_pattern(None, term("rdfs:label"), None)
            terms = (str(quad.subject).strip("<>").removeprefix(NS) for quad in labelled)
            is_class = name[0].isupper()
            guess = closest(name, (each for each in terms if each[:1].isupper() == is_class))
            hint = f" Did you mean :{guess}?" if guess else ""
            found.append(f"The graph has no term :{name[:100]}.{hint}")
    return found[:_MOST]


def unknown_package(store: Store, package: str) -> list[str]:
    """Return a sentence if no distribution in the graph has this name, or else nothing."""
    name = distribution_name(package)
    if _is_distribution(store, name):
        return []
    hint = "Check that it is the name that pip takes, and not a module's."
    if meant := meant_requirement(package):
        hint = f'Did you mean "{meant}"?'
    return [f'No distribution named "{name[:100]}" is on record, in any version. {hint}']


def _is_distribution(store: Store, name: str) -> bool:
    named = store.quads_for_pattern(None, term(":name"), literal(name))
    return any(list(store.quads_for_pattern(q.subject, term(":version"), None)) for q in named)


def _is_name(store: Store, name: str) -> bool:
    return next(store.quads_for_pattern(None, term(":name"), literal(name)), None) is not None


def _is_used(store: Store, node: NamedNode) -> bool:
    patterns = [(node, None, None), (None, node, None), (None, None, node)]
    return any(next(store.quads_for_pattern(*each), None) is not None for each in patterns)
