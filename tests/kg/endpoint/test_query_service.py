import asyncio
import socket
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest
from rdflib import Graph
from support.services import is_alive, until
from warmgraph.kg import QueryError, QueryService, Recipe

CROSS = "?a ?b ?c . ?d ?e ?f . ?g ?h ?i . ?j ?k ?l"
ENDLESS = f"SELECT (COUNT(*) AS ?n) {{ {CROSS} }}"
CONSTRUCT = "CONSTRUCT WHERE { :pandas :derivedFrom ?a }"
JSON, XML = "application/sparql-results+json", "application/sparql-results+xml"


async def code_of(queries, text, **options):
    with pytest.raises(QueryError) as caught:
        await queries.query(text, **options)
    return caught.value.code


def worker_of(parent):
    found = []
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):  # an earlier test's may be ending
            if "warmgraph.kg.query_worker.main" in child.cmdline():
                found.append(child)
    [worker] = found
    return worker


async def test_each_query_sees_every_change_before_it(graph, ask):
    query = '\ufeffSELECT ?state {\r\n?s :name "mine" ; :state ?state }'
    assert await ask(query) == []
    graph.add_snapshot("base", Recipe(imports=("csv",)), "mine")
    assert await ask(query) == [{"state": "ready"}]
    graph.tree.revoke("mine")
    assert await ask(query) == [{"state": "revoked"}]
    graph.remove_snapshot("mine")
    assert await ask(query) == []


async def test_a_control_character_leaves_an_answer_in_xml_well_formed(queries):
    _, body, *_ = await queries.query('SELECT ("a\\u001Bé" AS ?label) {}', accept=XML)
    assert ElementTree.fromstring(body).findtext(".//{*}literal") == "a\ufffdé"


async def test_a_worker_that_fell_far_behind_gets_a_new_copy(graph, ask):
    count = "SELECT (COUNT(*) AS ?n) { ?parent :loaded ?module }"
    assert await ask(count) == [{"n": "0"}]
    graph.parents.started("k", graph.snapshot("base").id, "local", map(str, range(50_000)), 1)
    assert await ask(count) == [{"n": str(50_000 + len(graph.snapshot("base").provides))}]


async def test_the_union_has_no_duplicates_and_graphs_can_be_chosen(ask):
    rows = await ask("SELECT * { ?s ?p ?o }")
    assert len(rows) == len(await ask("SELECT DISTINCT * { ?s ?p ?o }")) > 0
    ancestors = "SELECT ?from %s { :pandas :derivedFrom ?from }"
    direct = [{"from": "urn:warmgraph:numpy"}]
    assert len(await ask(ancestors % "", default_graphs=["urn:x-rdflib:default"])) == 2
    assert await ask(ancestors % "FROM :declared") == direct
    declared = ["urn:warmgraph:declared"]
    assert await ask(ancestors % "FROM :inferred", default_graphs=declared) == direct
    graphs = await ask("SELECT DISTINCT ?g { GRAPH ?g { ?s ?p ?o } }", named_graphs=declared)
    assert graphs == [{"g": declared[0]}]


async def test_formats_are_negotiated_for_each_query_form(queries):
    for accept, expected, start in [
        (None, JSON, b"{"),
        ("application/json", JSON, b"{"),
        (f"{XML}, application/rdf+xml", XML, b"<?xml"),
        ("*/*, text/csv", "text/csv", b"n\r\n"),
        ("text/csv;q=0, text/*", "text/tab-separated-values", b"?n\n"),
        (f"{JSON};q=0.5, {XML};q=0.9", XML, b"<?xml"),
    ]:
        media_type, body, _ = await queries.query("SELECT ?n { :base :name ?n }", accept)
        assert (media_type, body[: len(start)]) == (expected, start)
    for accept, expected in [
        ("*/*", "text/turtle"),
        ("application/turtle", "text/turtle"),
        (f"{XML}, application/rdf+xml", "application/rdf+xml"),
        ("application/n-triples", "application/n-triples"),
        ("application/ld+json", "application/ld+json"),
    ]:
        media_type, body, _ = await queries.query(CONSTRUCT, accept)
        assert (media_type, len(Graph().parse(data=body, format=media_type))) == (expected, 2)
    assert await code_of(queries, CONSTRUCT, accept="text/csv") == "not_acceptable"


async def test_bad_queries_are_refused_by_name(queries):
    with pytest.raises(QueryError, match="line 2, column"):
        await queries.query("SELECT * {\n ?s ?p }")
    for text, code in [
        ("", "query_syntax"),
        ("INSERT DATA { :local :offers :Confined }", "update_refused"),
        ("drop all", "update_refused"),
        ("ASK { FILTER (:unknown(1)) }", "query_failed"),
        ("ASK { FILTER " + "(" * 100_000 + "1" + ")" * 100_000 + "}", "query_too_complex"),
        ("#" * 2_000_000, "query_too_large"),
    ]:
        assert await code_of(queries, text) == code
    assert await code_of(queries, "ASK {}", default_graphs=["not an iri"]) == "invalid_graph"


async def test_no_query_reaches_the_network(queries, ask):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        for text, code in [
            (f"SELECT * {{ SERVICE <{url}> {{ ?s ?p ?o }} }}", "service_refused"),
            (f"ASK {{ ?a ?b trueSeRvIcESILENT<{url}>{{ ?s ?p ?o }} }}", "service_refused"),
            (f"ASK {{ \\u0053ERVICE <{url}> {{ ?s ?p ?o }} }}", "query_syntax"),
            (f"LOAD <{url}>", "update_refused"),
        ]:
            assert await code_of(queries, text) == code
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert await ask('SELECT ("SERVICE" AS ?service) {} # service') == [{"service": "SERVICE"}]


@pytest.mark.parametrize(
    ("limit", "text", "code"),
    [
        ({"deadline_s": 0.3}, ENDLESS, "query_timeout"),
        ({"max_result_bytes": 100_000}, f"SELECT * {{ {CROSS} }}", "result_too_large"),
        pytest.param(
            {"memory_bytes": 32 << 20},
            f"SELECT * {{ {CROSS} }} ORDER BY ?a",
            "query_memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"),
        ),
    ],
    ids=["time", "result", "memory"],
)
async def test_a_cross_product_meets_a_limit_and_the_next_query_works(
    graph, journal, limit, text, code
):
    # A query has a low priority, so on a busy machine it could meet the deadline before its limit.
    queries = QueryService(graph, journal, **{"deadline_s": 50} | limit)
    try:
        assert await code_of(queries, text) == code
        queries._limits["seconds"] = 50
        assert b"true" in (await queries.query("ASK { :base ?p ?o }"))[1]
    finally:
        await queries.close()


async def test_a_slow_query_blocks_no_other_and_ends_when_abandoned(graph, journal):
    queries = QueryService(graph, journal, deadline_s=50)
    try:
        slow = asyncio.create_task(queries.query(ENDLESS))
        await asyncio.sleep(0)
        await queries.query("ASK {}")
        [child] = worker_of(psutil.Process()).children()
        assert not slow.done()
        slow.cancel()
        await until(lambda: not is_alive(child))
    finally:
        await queries.close()


async def test_a_query_whose_process_is_killed_is_not_blamed(queries):
    slow = asyncio.create_task(code_of(queries, ENDLESS))
    await asyncio.sleep(0)
    await queries.query("ASK {}")
    [child] = worker_of(psutil.Process()).children()
    child.kill()
    assert await slow == "query_worker_lost"


async def test_a_killed_worker_is_replaced(queries):
    slow = asyncio.create_task(code_of(queries, ENDLESS))
    await asyncio.sleep(0)
    await queries.query("ASK {}")
    worker = worker_of(psutil.Process())
    [child] = worker.children()
    worker.kill()
    assert await slow == "query_worker_lost"
    await until(lambda: not is_alive(child))
    assert b"true" in (await queries.query("ASK { :base ?p ?o }"))[1]


async def test_the_worker_and_its_queries_die_with_the_service(tmp_path):
    program = f"""if True:
        import asyncio, pathlib
        from warmgraph.kg import *
        async def main():
            graph = KnowledgeGraph(Ontology.parse(shipped_text()))
            queries = QueryService(graph, Journal(pathlib.Path({str(tmp_path)!r})), deadline_s=50)
            slow = asyncio.create_task(queries.query({ENDLESS!r}))
            await asyncio.sleep(0)
            await queries.query("ASK {{}}")
            print(flush=True)
            await slow
        asyncio.run(main())
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as service:
        service.stdout.readline()
        family = psutil.Process(service.pid).children(recursive=True)
        service.kill()
    assert len(family) == 2
    await until(lambda: not any(map(is_alive, family)))
