"""Works out what an ontology that was written for an earlier release gets from this one.

`ontology/release_N.ttl` has the statements that release N shipped. What the shipped ontology has
beyond those is new to a file that says `:writtenFor N`.
"""

from rdflib import RDF, RDFS, SH, Graph, Literal
from rdflib.term import Node

from ..core.ontology import shipped_text
from .document import WG, Document, show
from .imports import imports_the_release
from .reasoning import VOCABULARY


def earlier_release(document: Document, release: Graph) -> Graph:
    """Return the statements of the release that the file was written for: by default the first.

    For a file that imports the release there are none, so that it gets every statement.
    """
    current = int(str(release.value(WG.thisFile, WG.writtenFor)))
    claims = list(document.graph.subject_objects(WG.writtenFor))
    subject, number = claims[0] if claims else (WG.thisFile, Literal(1))
    if len(claims) > 1 or number not in [Literal(each + 1) for each in range(current)]:
        raise document.refuse(
            f"The ontology has :writtenFor {show(number)}, and must name one known release.",
            f"Give it once, as a number from 1 to {current}. A higher one needs a newer warmgraph.",
            subject,
            WG.writtenFor,
        )
    if imports_the_release(document):
        return Graph()
    if number == Literal(current):
        return release
    return Document(shipped_text(f"release_{number}.ttl")).graph


def additions(document: Document, release: Graph, earlier: Graph, shapes: Graph) -> Graph:
    """Return the statements added since `earlier` that go against nothing the operator decided."""
    stated = document.graph
    withheld_terms, withheld_statements = _withheld(document, release)
    # The vocabulary comes with `reasoning.definitions`.
    terms = {term for term, kind in release.subject_objects(RDF.type) if kind not in VOCABULARY}
    old_terms = set(earlier.subjects(RDF.type))
    new_terms = terms - old_terms - {WG.thisFile}

    built_in = set(release.subjects(RDF.type, WG.Capability))
    built_in.update(release.subjects(RDF.type, WG.Permission))
    deleted = (terms & old_terms) - built_in - set(stated.subjects(RDF.type))
    left_out = withheld_terms | deleted | {t for t in new_terms if _is_taken(t, release, stated)}
    # A new term comes whole or not at all: a policy less one requirement would be a weaker one.
    while more := {t for t in new_terms - left_out if left_out & set(release.objects(t))}:
        left_out |= more

    single_valued = {shapes.value(each, SH.path) for each in shapes.subjects(SH.maxCount)}
    single_valued |= {RDFS.label, RDFS.comment}
    added = Graph()
    for subject, prop, value in release - earlier - withheld_statements:
        if subject not in terms or subject == WG.thisFile or {subject, value} & left_out:
            continue
        is_old_wording = subject in old_terms and prop in (RDFS.label, RDFS.comment)
        has_value = (subject, prop, None) in stated or (subject, prop, None) in earlier
        if not is_old_wording and not (prop in single_valued and has_value):
            added.add((subject, prop, value))
    return added


def drop_redefined_terms(document: Document, release: Graph) -> None:
    """Take from the release each term of the history that the file has defined for its own use.

    The first release let a file define any term that was free, such as :source.
    """
    stated = document.graph
    for term in list(release.subjects(RDFS.isDefinedBy, WG.history)):
        if (term, RDF.type, None) in stated and (term, WG.computed, None) not in stated:
            release.remove((term, None, None))


def summary(added: Graph) -> list[str]:
    """Return each new term's name, and in full each statement about another term."""
    new_terms = set(added.subjects(RDF.type))
    others = (" ".join(map(show, triple)) for triple in added if triple[0] not in new_terms)
    return [*sorted(map(show, new_terms)), *sorted(others)]


def omissions(graph: Graph, release: Graph) -> list[str]:
    """Return the release's terms that an ontology lacks, and the capabilities that its rungs do."""
    terms = set(release.subjects(RDF.type)) - {WG.thisFile}
    missing = terms - set(graph.subjects(RDF.type))
    capabilities = (
        " ".join(map(show, triple))
        for triple in release.triples((None, WG.hasCapability, None))
        if triple not in graph and triple[0] not in missing
    )
    return [*sorted(map(show, missing)), *sorted(capabilities)]


def _withheld(document: Document, release: Graph) -> tuple[set[Node], Graph]:
    """Return the terms and the statements that the file :withholds. Refuse a misspelt one."""
    graph = document.graph
    terms: set[Node] = set()
    statements = Graph()
    for holder, item in graph.subject_objects(WG.withholds):
        subject = graph.value(item, RDF.subject)
        prop = graph.value(item, RDF.predicate)
        value = graph.value(item, RDF.object)
        if subject and prop and value is not None and (subject, prop, value) in release:
            statements.add((subject, prop, value))
        elif (item, RDF.type, None) in release:
            terms.add(item)
        else:
            raise document.refuse(
                f"{show(item)} is withheld, but is no term or statement of this release.",
                "Name one that `warmgraph doctor` lists. Write a statement as "
                "[ rdf:subject ... ; rdf:predicate ... ; rdf:object ... ].",
                holder,
                WG.withholds,
            )
    return terms, statements


def _is_taken(term: Node, release: Graph, stated: Graph) -> bool:
    """Return whether the file has a thing of its own with a new term's IRI, or kind and name."""
    kind = release.value(term, RDF.type)
    namesakes = (
        own for name in release.objects(term, WG.name) for own in stated.subjects(WG.name, name)
    )
    return (term, RDF.type, None) in stated or any(
        (own, RDF.type, kind) in stated for own in namesakes
    )
