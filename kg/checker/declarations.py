"""Reads the tree of snapshots out of an ontology, and checks it."""

from collections import defaultdict, deque

from rdflib import PROV, RDF, Literal, URIRef
from rdflib.term import Node

from ..core.errors import OntologyError
from ..core.model import MAX_DEPTH, ROOT_NAME, Recipe
from ..core.ontology import Declaration
from ..core.requirements import is_plain_requirement
from .document import WG, Document, show

_NOT_ON_THE_ROOT = (WG.package, WG.setup, WG.policy, WG.madeAtRunTime)
_IN_A_DECLARATION = (
    *(WG.name, WG.derivedFrom, WG.imports, WG.package, WG.setup, WG.keepWarm),
    *(WG.madeAtRunTime, WG.resolved, WG.file, WG.policyName, WG.madeBy, WG.revoked),
)


def read_snapshots(document: Document, names: dict[str, str]) -> list[Declaration]:
    """Return the declared snapshots, parents first. `names` has the IRI for each one's name."""
    graph = document.graph
    root = _root(document, names)
    children: defaultdict[Node | None, list[Node]] = defaultdict(list)
    subjects = sorted(graph.subjects(RDF.type, WG.WarmSnapshot), key=lambda s: (s != root, str(s)))
    for subject in subjects:
        children[graph.value(subject, WG.derivedFrom)].append(subject)

    found: dict[Node, Declaration] = {}
    waiting: deque[tuple[Node, Declaration | None, int]] = deque(
        (subject, None, 0) for subject in children[None]
    )
    while waiting:
        subject, parent, depth = waiting.popleft()
        declaration = found[subject] = _read(document, subject, parent)
        # An export may hold an earlier root, which its run-time descendants still stand on.
        if parent is None and subject != root and not declaration.exported:
            raise document.refuse(
                f'{show(subject)} has no parent, and only "{ROOT_NAME}" may be the root.',
                f"Add `:derivedFrom {show(root)}`, or name another parent.",
                subject,
            )
        if depth > MAX_DEPTH:
            detail = f"{show(subject)} has more than {MAX_DEPTH} ancestors."
            raise document.refuse(detail, "Merge some steps of the chain.", subject)
        waiting.extend((child, declaration, depth + 1) for child in children[subject])
    for subject in subjects:
        if subject not in found:
            raise _cycle(document, subject)
    return list(found.values())


def strip_snapshots(document: Document) -> None:
    """Drop what the declarations carry: the service writes it back, one node for each id."""
    graph = document.graph
    subjects = set(graph.subjects(RDF.type, WG.WarmSnapshot))
    for subject in subjects:
        for prop, value in list(graph.predicate_objects(subject)):
            if (
                prop in _IN_A_DECLARATION
                or (prop == RDF.type and value in (WG.WarmSnapshot, PROV.Entity))
                or (prop == PROV.wasDerivedFrom and value in subjects)
            ):
                graph.remove((subject, prop, value))


def _root(document: Document, names: dict[str, str]) -> URIRef:
    """Return the root snapshot. Refuse one that is missing, or has more than imports."""
    if ROOT_NAME not in names:
        raise OntologyError(
            f'The ontology has no root snapshot named "{ROOT_NAME}".',
            f'Add `:base a :WarmSnapshot ; :name "{ROOT_NAME}" .`',
        )
    root = URIRef(names[ROOT_NAME])
    if (root, WG.derivedFrom, None) in document.graph:
        raise _cycle(document, root)
    for prop in _NOT_ON_THE_ROOT:
        if (root, prop, None) in document.graph:
            raise document.refuse(
                f"The root {show(root)} has {show(prop)}, but it serves every request.",
                f"Keep only :imports there. Put {show(prop)} on a snapshot derived from it.",
                root,
                prop,
            )
    return root


def _cycle(document: Document, start: Node) -> OntologyError:
    """Build the refusal for a snapshot whose ancestors form a cycle, or a root with a parent."""
    path: dict[Node, None] = {}
    step: Node | None = start
    while step is not None and step not in path:
        path[step] = None
        step = document.graph.value(step, WG.derivedFrom)
    if step is None:
        detail = f'{show(start)} is named "{ROOT_NAME}", so it is the root, but it has a parent.'
        return document.refuse(detail, "Remove its :derivedFrom.", start, WG.derivedFrom)
    loop = list(path)[list(path).index(step) :]
    return document.refuse(
        f"Snapshots form a cycle: {' -> '.join(map(show, [*loop[:20], step]))}.",
        "Change one :derivedFrom, so that every chain ends at the root.",
        step,
        WG.derivedFrom,
    )


def _read(document: Document, subject: Node, parent: Declaration | None) -> Declaration:
    """Read and check one snapshot's declaration."""
    graph = document.graph

    def texts(prop: URIRef) -> tuple[str, ...]:
        return tuple(sorted(str(value) for value in graph.objects(subject, prop)))

    def flag(prop: URIRef) -> bool:
        return (subject, prop, Literal(True)) in graph

    def refuse(prop: URIRef, value: str, problem: str, fix: str) -> OntologyError:
        detail = f"{show(subject)} has {show(prop)} {show(Literal(value))}, {problem}."
        return document.refuse(detail, fix, subject, prop)

    exported = flag(WG.madeAtRunTime)
    for module in texts(WG.imports):
        if not all(part.isidentifier() for part in module.split(".")):
            fix = 'Write one dotted name in each string, as in "os.path", "csv".'
            raise refuse(WG.imports, module, "which is not a module's name", fix)
    for package in texts(WG.package):
        if not is_plain_requirement(package, extras=exported):
            fix = (
                'Write a name and version specifiers, such as "six>=1.16": no URL, path or option.'
            )
            raise refuse(WG.package, package, "which is not a plain requirement", fix)
    entries = (entry.partition(" ") for entry in texts(WG.file))
    files = tuple((path, digest) for digest, _, path in entries)
    for path, _ in files:
        if "\0" in path or {"", ".."} & set(path.split("/")):
            fix = "Use a relative path with no `..` in it."
            raise refuse(WG.file, path, "which leaves the work directory", fix)

    own = graph.value(subject, WG.policy)
    policy = graph.value(own, WG.name) if own else graph.value(subject, WG.policyName)
    inherited = parent.policy if parent else None
    if policy and inherited and str(policy) != inherited:
        fix = "Remove it, or derive from a snapshot that has no policy."
        raise refuse(WG.policy, str(policy), f'but inherits "{inherited}"', fix)

    pins = (pin.partition("==") for pin in texts(WG.resolved))
    recipe = Recipe(
        imports=texts(WG.imports),
        packages=texts(WG.package),
        resolved=tuple((name, version) for name, _, version in pins),
        setup="".join(texts(WG.setup)),
        files=files,
        owner="".join(texts(WG.madeBy)),
    )
    return Declaration(
        iri=str(subject),
        names=texts(WG.name),
        parent=parent.iri if parent else None,
        recipe=recipe.canonical(),
        policy=str(policy) if policy else inherited,
        keep_warm=flag(WG.keepWarm),
        exported=exported,
        revoked=flag(WG.revoked),
        requirements=tuple(sorted({*recipe.packages, *(parent.requirements if parent else ())})),
    )
