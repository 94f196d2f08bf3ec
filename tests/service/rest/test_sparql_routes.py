"""SPARQL over HTTP, as the protocol has it and as real clients speak it."""

import json
from importlib.metadata import version

import pytest
import rdflib
from rdflib.plugins.stores.sparqlstore import SPARQLStore
from rdflib.query import Result
from SPARQLWrapper import JSON, POST, SPARQLWrapper
from support.answers import column, printed, refusal, rows
from support.services import RunningService, in_background

ANCESTORS = """SELECT ?name WHERE { ?s :name "plotting" ; :derivedFrom ?a .
    ?a :name ?name ; :depth ?depth } ORDER BY DESC(?depth)"""
LINEAGE = ["pandas", "numpy", "base"]
PARENT = 'CONSTRUCT { ?s :parent ?p } WHERE { ?s :name "numpy" ; :parent ?p }'
OURS = rdflib.Namespace("urn:warmgraph:")
DIRECT = {"Content-Type": "application/sparql-query"}


@pytest.fixture(scope="module")
def service():
    with RunningService() as started:
        yield started


@pytest.mark.parametrize(
    "sent",
    [
        {"method": "GET", "params": {"query": ANCESTORS, "format": "ignored"}},
        {"method": "POST", "data": {"query": ANCESTORS}},
        {"method": "POST", "content": ANCESTORS, "headers": DIRECT},
        {
            "method": "POST",
            "content": "\ufeff" + ANCESTORS.replace("\n", "\r\n"),
            "headers": DIRECT,
        },
    ],
    ids=["url", "form", "direct", "bom and crlf"],
)
def test_each_request_form_gets_the_answer(service, sent):
    assert column(service.http.request(url="/sparql", **sent).json(), "name") == LINEAGE


@pytest.mark.parametrize(
    "media_type",
    [
        "application/sparql-results+xml",
        "application/sparql-results+json",
        "text/csv",
        "text/tab-separated-values",
    ],
)
def test_a_table_comes_in_the_format_asked_for(service, media_type, tmp_path):
    reply = service.http.get("/sparql", params={"query": ANCESTORS}, headers={"Accept": media_type})
    assert reply.headers["Content-Type"].partition(";")[0] == media_type
    (tmp_path / "answer").write_bytes(reply.content)
    with (tmp_path / "answer").open("rb") as answer:
        assert [str(row[0]) for row in Result.parse(answer, content_type=media_type)] == LINEAGE


@pytest.mark.parametrize(
    "media_type",
    ["text/turtle", "application/rdf+xml", "application/n-triples", "application/ld+json"],
)
def test_a_graph_comes_in_the_format_asked_for(service, media_type):
    reply = service.http.get("/sparql", params={"query": PARENT}, headers={"Accept": media_type})
    assert reply.headers["Content-Type"].partition(";")[0] == media_type
    graph = rdflib.Graph().parse(data=reply.text, format=media_type)
    assert list(graph) == [(OURS.numpy, OURS.parent, OURS.base)]


def test_sparqlwrapper_gets_the_lineage(service):
    wrapper = SPARQLWrapper(f"{service.url}/sparql")
    wrapper.setCredentials("anyone", service.token)
    wrapper.setQuery(ANCESTORS)
    literals = wrapper.queryAndConvert().getElementsByTagName("literal")
    assert [node.firstChild.data for node in literals] == LINEAGE
    wrapper.setQuery(PARENT)
    assert list(wrapper.queryAndConvert()) == [(OURS.numpy, OURS.parent, OURS.base)]
    wrapper.setQuery(ANCESTORS)
    wrapper.setMethod(POST)
    wrapper.setReturnFormat(JSON)
    assert column(wrapper.queryAndConvert(), "name") == LINEAGE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [rdflib.Graph, rdflib.Dataset])
def test_rdflibs_store_gets_the_lineage(service, kind):
    graph = kind(SPARQLStore(f"{service.url}/sparql", auth=("anyone", service.token)))
    assert [str(row[0]) for row in graph.query(ANCESTORS)] == LINEAGE
    assert sorted(graph.objects(OURS.plotting, OURS.derivedFrom)) == sorted(
        OURS[n] for n in LINEAGE
    )


def test_a_query_sees_each_acknowledged_change(service):
    states = 'SELECT ?state WHERE { ?s :name "fleeting" ; :state ?state }'
    client = service.client
    for change, expected in [
        (lambda name: client.create_snapshot(name, setup="x = 1"), ["ready"]),
        (client.revoke, ["revoked"]),
        (client.reinstate, ["ready"]),
        (client.delete_snapshot, []),
    ]:
        change("fleeting")
        assert column(client.sparql(states), "state") == expected


@pytest.mark.parametrize(
    ("sent", "status", "code"),
    [
        ({"data": {"query": "SELECT ?s WHERE {"}}, 400, "query_syntax"),
        ({"data": {"query": "INSERT DATA { :a :b :c }"}}, 400, "update_refused"),
        ({"data": {"update": "CLEAR ALL"}}, 400, "update_refused"),
        (
            {"content": "CLEAR ALL", "headers": {"Content-Type": "application/sparql-update"}},
            400,
            "update_refused",
        ),
        ({"data": {"other": "x"}}, 400, "missing_query"),
        ({"data": {"query": ["ASK {}", "ASK {}"]}}, 400, "missing_query"),
        ({"content": b"ASK { \xff }", "headers": DIRECT}, 400, "malformed_query"),
        ({"json": {"query": "ASK {}"}}, 415, "unsupported_media_type"),
        ({"data": {"query": "ASK {}"}, "headers": {"Accept": "image/png"}}, 406, "not_acceptable"),
    ],
)
def test_a_bad_request_is_refused_by_name(service, sent, status, code):
    reply = service.http.post("/sparql", **sent)
    assert (reply.status_code, reply.json()["code"]) == (status, code)


def test_a_federated_query_is_refused(service):
    query = f"SELECT * WHERE {{ SERVICE <{service.url}/sparql> {{ ?s ?p ?o }} }}"
    assert refusal(service.client.sparql, query).code == "service_refused"


@pytest.mark.slow
def test_executes_go_on_while_hostile_queries_fail(service):
    nested = f"ASK {{ FILTER {'(' * 10_000}1{')' * 10_000} }}"
    product = "SELECT (COUNT(*) AS ?n) WHERE { ?a ?b ?c . ?d ?e ?f . ?g ?h ?i . ?j ?k ?l }"
    asked = [in_background(refusal, service.client.sparql, query) for query in (nested, product)]
    answers = [service.execute(f"print({number})").stdout for number in range(10)]
    assert answers == [f"{number}\n" for number in range(10)]
    assert not asked[1].done()
    assert [each.result(60).status for each in asked] == [422, 422]
    assert asked[1].result().code == "query_timeout"
    assert service.client.sparql("ASK { :base a :WarmSnapshot }")["boolean"]


def test_an_execution_is_a_prov_activity_without_its_code(service):
    top = service.client.create_snapshot("top", setup="a = 1")
    below = service.client.create_snapshot("below", parent="top", setup="b = 2")
    first = service.execute("print('not-for-the-graph')", snapshot="top", labels={"job": "7"})
    second = service.execute("1 / 0", snapshot="below")
    found = rows(service.client.query("executions", snapshot="top"))
    assert [(r["execution"], r["id"], r["status"], r["labels"]) for r in found] == [
        (second.id, below["id"], "error", ""),
        (first.id, top["id"], "ok", "job=7"),
    ]
    assert service.client.sparql(f"""ASK {{ ?e a prov:Activity ; :id "{first.id}" ;
        prov:used <{top["iri"]}> ; :onRung :forkserver ; prov:wasAssociatedWith [ :name "admin" ] ;
        prov:startedAtTime ?t FILTER (?t <= NOW()) }}""")["boolean"]
    leaked = 'ASK { ?s ?p ?o FILTER CONTAINS(STR(?o), "not-for-the-graph") }'
    assert not service.client.sparql(leaked)["boolean"]


def test_every_query_of_the_library_answers(service):
    values = {"snapshot": "numpy", "policy": "default", "rung": "forkserver", "package": "numpy"}
    values |= {"first": "numpy", "second": "pandas", "imports": "numpy,json", "pin": "forkserver"}
    values["execution"] = service.execute("import numpy").id
    empty = []
    for query in service.client.queries():
        given = {v["name"]: values[v["name"]] for v in query["variables"] if not v["optional"]}
        if query["name"] == "route_workspace":
            given["shown"] = "Confined,NativeRuntime"
        if query["name"] == "exposure_to_any":
            given["pin"] = f"numpy=={version('numpy')}"
        if not rows(service.client.query(query["name"], **given)):
            empty.append(query["name"])
    for_a_cluster = {"nodes", "place"}
    for_a_network = {"destinations", "may_reach", "reached", "refused"}
    assert set(empty) == {*for_a_cluster, *for_a_network, "unpreloadable", "workspaces"}


def test_a_named_query_refuses_wrong_names(service):
    query = service.client.query
    assert 'Did you mean "ancestors"' in refusal(query, "ancestor").fix
    assert refusal(query, "ancestors").code == "missing_variable"
    assert refusal(query, "ancestors", snapshot="base", other="x").code == "unknown_variable"
    assert refusal(query, "ancestors", snapshot='" } #').status == 404


@pytest.mark.slow
def test_the_command_takes_a_name_a_file_or_text(service, tmp_path):
    file = tmp_path / "mine.rq"
    file.write_bytes(ANCESTORS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert printed(service, "query", ANCESTORS).split() == ["name", *LINEAGE]
    assert printed(service, "query", file, "--format", "csv").split() == ["name", *LINEAGE]
    named = printed(service, "query", "ancestors", "snapshot=plotting", "--format", "json")
    assert column(json.loads(named), "name") == LINEAGE
    assert len(rdflib.Graph().parse(data=printed(service, "query", PARENT))) == 1
    assert "common_ancestor" in printed(service, "query")
    broken = service.cli("query", "SELECT ?s WHERE {")
    assert broken.returncode == 2 and b"Traceback" not in broken.stderr
