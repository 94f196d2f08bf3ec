"""An ontology means the same in any syntax, with any line ends, and split over several files."""

import json
import socket

import pytest
from support.manual import example
from warmgraph.kg import OntologyError, format_of
from warmgraph.kg.checker import syntax
from warmgraph.kg.checker.document import Document
from warmgraph.kg.checker.main import check
from warmgraph.kg.core.formats import JSON_LD, N_TRIPLES, RDF_XML, TURTLE

PREFIXES = "@prefix : <urn:warmgraph:> . @prefix owl: <http://www.w3.org/2002/07/owl#> .\n"
OVERLAY = f"""{PREFIXES}<> a owl:Ontology ; owl:imports :release .
<#sales> a :Principal ; :name "sales" ; :may :Execute ; :maxTimeoutS 20.5 .
[] a :PackageBan ; :requirement "six<1.16" .
:rates a :WarmSnapshot ; :name "rates" ; :derivedFrom :base ; :setup '''A = 1
B = "\\r"''' .
"""
RDF = 'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:w="urn:warmgraph:"'


@pytest.fixture(scope="module")
def overlay():
    return check(OVERLAY)


def refusal(text, imported=None):
    with pytest.raises(OntologyError) as caught:
        check(text, imported)
    return caught.value


@pytest.mark.parametrize("kind", [RDF_XML, JSON_LD, N_TRIPLES])
@pytest.mark.slow
def test_another_syntax_means_the_same(overlay, kind):
    text = syntax.write(Document(OVERLAY).graph, kind)
    report = check("\ufeff" + text.replace("\n", "\r\n"))
    assert (report["facts"], report["snapshots"]) == (overlay["facts"], overlay["snapshots"])
    assert format_of(report["converted"] or text) == TURTLE


@pytest.mark.parametrize("newline", ["\r\n", "\r"], ids=["crlf", "cr"])
def test_line_ends_do_not_reach_setup_code(newline):
    graph = Document(OVERLAY.replace("\n", newline)).graph
    assert 'A = 1\nB = "\r"' in map(str, graph.objects())


def test_relative_iris_are_the_same_in_each_syntax(overlay):
    xml = f'<rdf:RDF {RDF}><w:Principal rdf:about="#sales"/></rdf:RDF>'
    linked = json.dumps({"@id": "#sales", "@type": "urn:warmgraph:Principal"})
    for text in (xml, linked):
        assert list(map(str, Document(text).graph.subjects())) == [overlay["principals"]["sales"]]
    assert overlay["principals"]["sales"] == "urn:warmgraph-file:#sales"


def test_json_ld_keeps_named_graphs_and_plain_numbers():
    inner = {"@id": "urn:warmgraph:agent", "maxTimeoutS": 20.5}
    document = {"@context": {"@vocab": "urn:warmgraph:"}, "@id": "urn:g", "@graph": [inner]}
    (value,) = Document(json.dumps(document)).graph.objects()
    assert value.n3().startswith('"20.5"^^') and value.datatype.endswith("#decimal")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"@id": "urn:a",\n "b" 1}', "Line 2, column 6: The ontology is not valid JSON-LD"),
        ('{"@id": "urn:a", "maxQueued": 1}', '"maxQueued", which its @context does not define'),
        (
            f"<rdf:RDF {RDF}>\n<w:Policy></rdf:RDF>",
            "Line 2, column 13: The ontology is not valid RDF",
        ),
    ],
)
def test_a_mistake_names_its_syntax(text, message):
    assert message in str(refusal(text))


def test_nothing_is_fetched_or_opened(tmp_path):
    (tmp_path / "context.jsonld").write_text('{"@context": {"@vocab": "urn:warmgraph:"}}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        for address in (url, (tmp_path / "context.jsonld").as_uri()):
            scoped = {"a": {"@id": "urn:a", "@context": address}}
            for context in (address, [{}, [address]], {"@import": address}, scoped):
                text = json.dumps({"@graph": [{"@context": context, "a": {"name": "x"}}]})
                assert "none is ever fetched" in refusal(text).detail
            doctype = f'<!DOCTYPE r [<!ENTITY e SYSTEM "{address}">]>'
            xml = f"{doctype}<rdf:RDF {RDF}><w:Policy><w:name>&e;</w:name></w:Policy></rdf:RDF>"
            assert "external entity" in refusal(xml).detail
        (fault,) = check(f"{OVERLAY}<> owl:imports <{url}> .")["faults"]
        assert "not a local file" in fault[0]
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_imports_are_asked_for_by_their_paths_from_the_ontologys_folder():
    text = f"{PREFIXES}<> owl:imports <a/my%20teams.ttl>, <../up.ttl>, <file:///etc/x.ttl>, <> ."
    assert check(text) == {"needs": ["../up.ttl", "/etc/x.ttl", "a/my teams.ttl"]}
    nested = f"{PREFIXES}<> owl:imports <my%20teams.ttl>, <b.ttl>, <../c.ttl> ."
    imported = {"../up.ttl": "", "/etc/x.ttl": "", "a/my teams.ttl": nested}
    assert check(text, imported) == {"needs": ["a/b.ttl", "c.ttl"]}


def test_an_imported_file_counts_and_has_its_own_blank_nodes():
    ban = PREFIXES + '_:b a :PackageBan ; :name "{0}" ; :requirement "{0}" .'
    report = check(
        ban.format("a") + "<> owl:imports :release, <b.ttl> .", {"b.ttl": ban.format("b")}
    )
    assert report["bans"] == ["a", "b"]


@pytest.mark.parametrize("mistake", [":x a :Polcy .", ":x a a ."])
def test_a_mistake_in_an_imported_file_is_placed_there(mistake):
    error = refusal(f"{OVERLAY}<> owl:imports <teams.ttl> .", {"teams.ttl": PREFIXES + mistake})
    assert error.detail.startswith("In teams.ttl, line 2, column 6: ") and error.line is None


@pytest.mark.slow
def test_the_manuals_overlay_is_valid():
    report = check(example("ontology-overlay"), {"teams.ttl": ""})
    assert report["omissions"] == [":trusted"]
    assert report["facts"][":qemu"][":enabled"] == ["false"]


def test_a_file_that_imports_the_release_states_only_its_own_decisions(overlay, shipped):
    assert overlay["omissions"] == []
    assert overlay["policies"] == shipped.policies
