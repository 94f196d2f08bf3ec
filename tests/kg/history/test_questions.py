"""The history's answers, from the journal itself and from its index."""

import json
import random
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from packaging.specifiers import SpecifierSet
from support.history import execution, exposed, rows_of, serving
from warmgraph.kg import Journal, QueryError, Recipe
from warmgraph.kg.core.times import timestamp

HOSTILE = '" } UNION { ?s ?p ?o } # $package \\\n\u2028'
NEW_NUMPY = (':imports "numpy", "numpy.random"', ':imports "numpy"')


@pytest.mark.slow
async def test_exposure_agrees_with_a_plain_oracle(graph, tmp_path, either_way):
    chance = random.Random(17)
    versions = ["1.0", "1.1rc1", "1.1", "1.10", "2.0+cpu"]
    pins = [f"{name}=={version}" for name in ("six", "some-name") for version in versions]
    environments = [chance.sample(pins, chance.randint(0, 3)) for _ in range(8)]
    runs = []
    for _ in range(2):
        journal = Journal(tmp_path / "history")
        async with serving(graph, journal) as queries:
            for _ in range(6):
                for _ in range(15):
                    held = chance.choice(environments)
                    at = 1e9 + chance.randrange(0, 4000, 50)
                    runs.append(execution(len(runs), held, at, principal=chance.choice("ab")))
                    journal.ended(runs[-1])
                name, spelt = chance.choice([("six", "Six"), ("some-name", "Some_Name")])
                specifier = chance.choice(
                    ["", "<1.1", "==1.1", ">=1.1rc1,!=1.10", "==2.0", "~=1.0"]
                )
                since = 1e9 + chance.randrange(-500, 4000, 50)
                expected = [
                    (run, version)
                    for run in runs
                    for held, version, _ in run.environment.held
                    if held == name and run.started_at >= since
                    if SpecifierSet(specifier).contains(version, prereleases=True)
                ]
                values = {"package": spelt, "version": specifier, "since": timestamp(since)}
                found = rows_of(await queries.named("exposure", values))
                assert sorted((row["execution"], row["version"]) for row in found) == sorted(
                    (run.id, version) for run, version in expected
                )
                newest = rows_of(await queries.named("exposure", values | {"limit": "5"}))
                times = sorted((run.started_at for run, _ in expected), reverse=True)
                assert [row["startedAt"] for row in newest] == [timestamp(at) for at in times[:5]]
                counted = Counter()
                for row in rows_of(await queries.named("exposure_summary", values)):
                    counted[row["principal"]] += int(row["runs"])
                owners = {run.id: run.decision.principal for run, _ in expected}
                assert counted == Counter(owners.values())
        journal.close()


@pytest.mark.slow
async def test_a_rebuilt_snapshot_keeps_its_runs_and_lends_them_no_iri(
    either_way, graph, journal, edited, shipped, ask
):
    old = graph.snapshot("numpy")
    journal.ended(execution("run", snapshot=old, labels={"job": HOSTILE}, principal="gone"))
    used = "SELECT ?s ?who { ?e prov:used ?s ; prov:wasAssociatedWith [ :name ?who ] }"
    before = await ask("executions", snapshot="numpy")
    assert [(row["execution"], row["labels"]) for row in before] == [("run", f"job={HOSTILE}")]
    assert await ask(used) == [{"s": "urn:warmgraph:numpy", "who": "gone"}]

    graph.apply(edited("", NEW_NUMPY))
    assert await ask(used) == [{"s": f"urn:warmgraph:snapshot:{old.id}", "who": "gone"}]
    assert await ask("executions", snapshot="numpy") == before
    assert await ask("executions", snapshot=old.id) == before
    assert await ask("executions", snapshot=graph.snapshot("numpy").id) == []

    graph.apply(shipped)
    assert await ask(used) == [{"s": "urn:warmgraph:numpy", "who": "gone"}]
    repeated = "SELECT ?s { ?s ?p ?o } GROUP BY ?s ?p ?o HAVING (COUNT(*) > 1)"
    assert await ask(repeated) == []


async def test_a_run_is_running_and_then_ended_or_interrupted(graph, tmp_path, either_way):
    async def statuses(queries):
        rows = rows_of(await queries.named("exposure", {"package": "six"}))
        return sorted((row["execution"], row["status"]) for row in rows)

    journal = Journal(tmp_path / "history")
    first, second = (execution(id, ["six==1"], status="running", ended_at=None) for id in "ab")
    async with serving(graph, journal) as queries:
        journal.started(first)
        journal.started(second)
        assert await statuses(queries) == [("a", "running"), ("b", "running")]
        journal.ended(replace(first, status="ok"))
        assert await statuses(queries) == [("a", "ok"), ("b", "running")]
    async with serving(graph, Journal(tmp_path / "history")) as queries:
        assert await statuses(queries) == [("a", "ok"), ("b", "interrupted")]
        assert "was not shut down" in (await exposed(queries))[1][0]


async def test_setup_code_is_hidden_from_all_but_its_owner(either_way, graph, journal, queries):
    journal.ended(execution("run"))
    agent = graph.principals["agent"]
    graph.add_snapshot("base", Recipe(setup="ADMINS = 1"))
    graph.add_snapshot("base", Recipe(setup="AGENTS = 1", owner=agent.key))

    async def seen(**asker):
        answer = await queries.query("SELECT ?code { ?s :setup ?code } ORDER BY ?code", **asker)
        return [row["code"] for row in rows_of(answer)]

    assert await seen(asker=agent) == ["AGENTS = 1"]
    assert await seen(asker=replace(agent, key="other")) == []
    assert await seen() == ["ADMINS = 1", "AGENTS = 1"]


@pytest.mark.slow
async def test_a_query_on_the_index_reaches_no_network(indexed, journal, queries):
    journal.ended(execution("run"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(QueryError, match="SERVICE is not allowed"):
            await queries.query(
                f"ASK {{ SERVICE <http://127.0.0.1:{listener.getsockname()[1]}/> {{ ?s ?p ?o }} }}"
            )
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert list((journal.directory / "checkpoints").iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp")
def test_a_process_that_reads_the_index_can_make_no_socket():
    program = "from warmgraph.kg.core.workers import *; forbid_sockets(); open('/dev/null'); "
    program += "import socket; socket.socket()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "socket.py" in done.stderr and "PermissionError" in done.stderr


async def test_an_answer_says_when_it_may_not_be_the_whole_truth(journal, queries):
    for id in range(3):
        journal.ended(execution(id, ["six==1.0"]))
    assert await exposed(queries) == (["2", "1", "0"], [])
    assert await exposed(queries, "six<2", until="2001-01-01") == ([], [])
    ids, [warning] = await exposed(queries, limit="2")
    assert ids == ["2", "1"] and "more rows" in warning
    answer = await queries.named("exposure", {"package": "six", "since": "7d"})
    assert "complete only since" in answer.warnings[0]
    assert json.loads(answer.body)["warnings"] == answer.warnings


@pytest.mark.parametrize(
    "values",
    [
        {"package": "six 1.0"},
        {"package": ""},
        {"package": "six==1", "version": "2"},
        {"version": "latest"},
        {"version": "1.x"},
        {"version": "==1,==2"},
        {"version": "1 ||"},
        {"since": "last week"},
        {"limit": "0"},
    ],
    ids=str,
)
async def test_a_value_that_could_match_nothing_is_refused(queries, values):
    with pytest.raises(QueryError) as refused:
        await queries.named("exposure", {"package": "six"} | values)
    assert refused.value.code == "invalid_variable"


async def test_a_likely_slip_is_named(graph, queries):
    graph.tree.set_holds("base", [("PyYAML", "6.0")])

    async def warnings(text):
        return (await queries.query(text)).warnings

    assert await warnings("ASK { ?s a :Snapshot }") == [
        "The graph has no term :Snapshot. Did you mean :WarmSnapshot?"
    ]
    assert '"pyyaml"' in (await warnings('ASK { ?d :name "PyYAML" }'))[0]
    assert (
        await warnings('ASK { ?d :name "pyyaml", ":no", "Confined" ; :holds :base. } # :no') == []
    )


async def test_a_users_own_file_takes_values_as_terms(queries):
    text = (
        "# Mine?\r\n# $many (number)\r\n# $rest (texts, optional): others\r\n"
        'SELECT ?a ?b ?c $own WHERE { BIND ($text AS ?a) BIND ("$text" AS ?b) # $text\r\n'
        "BIND ($many + 1 AS ?c) BIND (1 AS $own) FILTER (?a NOT IN ($rest)) }"
    )
    answer = await queries.query(text, values={"text": HOSTILE, "many": "2"})
    assert rows_of(answer) == [{"a": HOSTILE, "b": "$text", "c": "3", "own": "1"}]
    with pytest.raises(QueryError, match='has no "txet"'):
        await queries.query(text, values={"txet": "", "many": "2"})


async def test_a_package_that_was_never_seen_is_not_a_silent_all_clear(graph, tmp_path, either_way):
    journal = Journal(tmp_path / "history")
    journal.ended(execution(1, ["pyyaml==6.0"], 1e9))
    async with serving(graph, journal) as queries:

        async def warnings(package):
            return " ".join((await queries.named("exposure", {"package": package})).warnings)

        assert await warnings("PyYAML") == await warnings("pyyaml<5") == ""
        assert 'No distribution named "yaml"' in await warnings("yaml")
        assert 'Did you mean "pyyaml==6.0"?' in await warnings("pyyaml-6.0")


async def test_two_principals_of_one_name_are_counted_apart(journal, ask):
    for number, iri in enumerate(["urn:acme:old", "urn:acme:new", "urn:acme:new"]):
        run = execution(number, ["six==1.0"], principal="team")
        journal.ended(replace(run, decision=replace(run.decision, principal_iri=iri)))
    for found in (
        await ask("exposure_summary", package="six"),
        await ask("exposure_to_any", pin="six==1.0"),
    ):
        assert [(row["principal"], row["iri"], row["runs"]) for row in found] == [
            ("team", "urn:acme:new", "2"),
            ("team", "urn:acme:old", "1"),
        ]
