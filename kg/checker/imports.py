"""Follows owl:imports. This process opens no file: its caller is asked for each text."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from rdflib import OWL, URIRef
from rdflib.term import Node

from ..core.errors import OntologyError
from .document import WG, Document, show
from .syntax import RELATIVE


def include_imports(document: Document, texts: Mapping[str, str]) -> list[str]:
    """Add the imported files to the document. Return the names of those that `texts` lacks."""
    included = {""}
    while True:
        named = {_file_name(target) for target in document.graph.objects(None, OWL.imports)}
        wanted = sorted(name for name in named - included if name)
        if missing := [name for name in wanted if name not in texts]:
            return missing
        if not wanted:
            return []
        for name in wanted:
            document.include(name, texts[name])
            included.add(name)


def imports_the_release(document: Document) -> bool:
    """Return whether the file builds on the shipped ontology, and is not a copy of it."""
    return (None, OWL.imports, WG.release) in document.graph


def remote_imports(document: Document) -> list[OntologyError]:
    """Return an error for each import of something that is not a local file."""
    return [
        document.refuse(
            f"owl:imports names {show(target)}, which is not a local file. Nothing is fetched.",
            "Save a copy beside the ontology, and write its name as in `owl:imports <teams.ttl>`.",
            subject,
            OWL.imports,
        )
        for subject, target in sorted(document.graph.subject_objects(OWL.imports), key=str)
        if _file_name(target) is None and target != WG.release
    ]


def _file_name(target: Node) -> str | None:
    """Return an import's path, absolute or relative to the ontology's folder, or None."""
    if not isinstance(target, URIRef):
        return None
    iri = str(target).partition("#")[0]
    if iri.startswith(RELATIVE):
        return unquote(iri.removeprefix(RELATIVE))
    local = re.fullmatch(r"file:(?://|//localhost)?(/[^/].*)", iri)
    return unquote(local[1]) if local else None
