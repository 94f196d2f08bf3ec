"""Finds statements that are well formed, and cannot or may not do what their author meant."""

import re
import warnings

from packaging.requirements import Requirement
from rdflib import OWL, RDF, Graph, Literal

from ..core.errors import OntologyError
from ..core.requirements import meant_requirement
from ..core.terms import NS, local_name
from .document import WG, Document, show

# These have terms such as foaf:name and dcterms:requires, which no one takes for ours.
_WELL_KNOWN = re.compile(r"https?://(www\.)?(w3\.org|purl\.org|xmlns\.com|schema\.org)/")


def empty_bans(document: Document) -> list[OntologyError]:
    """Return an error for each ban that no version can match."""
    return [
        document.refuse(
            f"The ban {show(requirement)} can match no version: a comma means `and`.",
            'Give each version or range a string of its own, as in "foo==1.0", "foo==1.1".',
            subject,
            WG.requirement,
        )
        for subject, requirement in sorted(document.graph.subject_objects(WG.requirement), key=str)
        if Requirement(str(requirement)).specifier.is_unsatisfiable()
    ]


def broken_setups(document: Document) -> list[OntologyError]:
    """Return an error for each declared :setup that this Python cannot compile."""
    found = []
    for subject, setup in sorted(document.graph.subject_objects(WG.setup), key=str):
        if (subject, WG.madeAtRunTime, None) in document.graph:  # it has been run
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(str(setup), "setup", "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            detail = f"The :setup of {show(subject)} is not valid Python: {error}."
            found.append(document.refuse(detail, "Correct the code.", subject, WG.setup))
    return found


def versions_in_names(document: Document) -> list[OntologyError]:
    """Return a warning for each ban whose package's name seems to end in a version."""
    return [
        document.refuse(
            f"The ban {show(requirement)} is read as the name of a package, with no version.",
            f'Did you mean "{meant}"?',
            subject,
            WG.requirement,
        )
        for subject, requirement in sorted(document.graph.subject_objects(WG.requirement), key=str)
        if (meant := meant_requirement(str(requirement)))
    ]


def borrowed_terms(document: Document, release: Graph) -> list[OntologyError]:
    """Return a warning for each class or property with a name of ours in another namespace."""
    kinds = (OWL.Class, OWL.ObjectProperty, OWL.DatatypeProperty)
    ours = {term for kind in kinds for term in release.subjects(RDF.type, kind)}
    ours -= set(release.subjects(WG.computed, Literal(True)))
    first_users = {}
    for subject, prop, value in sorted(document.graph, key=str):
        used = value if prop == RDF.type else prop
        is_foreign = not str(used).startswith(NS) and not _WELL_KNOWN.match(str(used))
        if is_foreign and WG[local_name(str(used))] in ours:
            first_users.setdefault(used, subject)
    return [
        document.refuse(
            f"{show(used)} is a term of your own, and has no effect on the service.",
            f"Did you mean :{local_name(str(used))}, where `:` is <{NS}>?",
            subject,
            used,
        )
        for used, subject in first_users.items()
    ]
