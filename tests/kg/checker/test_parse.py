import os
import pickle
import subprocess
import sys

import pytest
from warmgraph.kg import KnowledgeGraph, Ontology, OntologyError, shipped_text
from warmgraph.kg.core import ontology

MINIMAL = """
PREFIX : <urn:warmgraph:>
:default a :Policy ; :name "default" ; :requires :Confined .
:local a :Rung ; :name "local" ; :rank 1.5 ; :hasCapability :Confined, :NativeRuntime .
:base a :WarmSnapshot ; :name "base" .
"""


def test_a_bom_and_crlf_are_fine_and_kept(shipped):
    text = "\ufeff" + shipped_text().replace("\n", "\r\n")
    parsed = Ontology.parse(text.encode())
    assert parsed.text == text
    assert parsed.snapshots == shipped.snapshots
    assert parsed.etag != shipped.etag


def test_an_ontology_and_its_refusal_can_be_pickled(shipped):
    assert pickle.loads(pickle.dumps(shipped)) == shipped
    with pytest.raises(OntologyError) as caught:
        Ontology.parse("\n  nonsense")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.detail, copy.line, copy.column) == (caught.value.detail, 2, 3)


def test_bytes_that_are_not_utf8_are_placed():
    with pytest.raises(OntologyError, match="not UTF-8") as caught:
        Ontology.parse(b"# one\n# t\xff")
    assert (caught.value.line, caught.value.column) == (2, 4)


def test_definitions_and_probing_come_from_the_release():
    graph = KnowledgeGraph(Ontology.parse(MINIMAL))
    graph.routes.set_probe("local", True, frozenset({"NativeRuntime", "ThirdPartyLibraries"}))
    [rung] = graph.routes.rungs()
    assert (rung.rank, rung.capabilities) == (1.5, ("NativeRuntime", "ThirdPartyLibraries"))


def test_turtle_that_crashes_the_parser_is_refused():
    nested = "<<( :a :b " * 100_000 + ":c" + " )>>" * 100_000
    with pytest.raises(OntologyError, match=r"crashed its checker|triple term"):
        Ontology.parse(f"{MINIMAL} :a :b {nested} .")


def test_a_check_that_takes_too_long_is_stopped():
    chain = "".join(f":c{i} a :Capability ; :implies :c{(i + 1) % 999} .\n" for i in range(999))
    with pytest.raises(OntologyError, match=r"took over 0\.5 s"):
        Ontology.parse(MINIMAL + chain, timeout=0.5)


def test_the_cache_spares_the_check_and_survives_damage(tmp_path, monkeypatch):
    first = Ontology.parse(MINIMAL, tmp_path / "new")
    [entry] = (tmp_path / "new").iterdir()
    entry.write_text('{"cut')
    assert Ontology.parse(MINIMAL, tmp_path / "new") == first
    monkeypatch.setattr(ontology, "_check", lambda *_: pytest.fail("checked again"))
    assert Ontology.parse(MINIMAL, tmp_path / "new") == first


def test_a_full_cache_keeps_the_text_that_is_in_use(tmp_path):
    Ontology.parse(MINIMAL, tmp_path)
    [entry] = tmp_path.iterdir()
    os.utime(entry, (0, 0))
    for number in range(1, 20):
        (tried := tmp_path / f"ontology-{number}.json").touch()
        os.utime(tried, (number, number))
    Ontology.parse(MINIMAL, tmp_path)
    Ontology.parse(f"{MINIMAL}# edited", tmp_path)
    assert entry.exists()
    assert not (tmp_path / "ontology-1.json").exists()


def test_a_cache_that_cannot_be_written_is_ignored(tmp_path):
    (tmp_path / "file").touch()
    assert Ontology.parse(MINIMAL, tmp_path / "file" / "cache").text == MINIMAL


@pytest.mark.slow
def test_the_reasoners_stay_out_of_the_callers_process():
    code = (
        "import sys; from warmgraph.kg import *; KnowledgeGraph(Ontology.parse(shipped_text()));"
        "print([name for name in ('rdflib', 'owlrl', 'pyshacl') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
