"""The graph's answers are remembered, and the very next run sees any write that changes one."""

import pytest
from support.in_process import SHOWN, scripted_service
from warmgraph.kg import Ontology
from warmgraph.kg.core import store
from warmgraph.service.schema.refusals import Refusal


@pytest.fixture
async def scripted(tmp_path, monkeypatch):
    """A service that has run once, with a list of the queries that it has evaluated since."""
    async with scripted_service(tmp_path) as scripted:
        await scripted.execute()
        assert (await scripted.execute())["rung"] == "first"
        scripted.asked, named_query = [], store.named_query
        monkeypatch.setattr(
            store, "named_query", lambda name: scripted.asked.append(name) or named_query(name)
        )
        yield scripted


async def test_a_like_run_evaluates_no_query_until_the_graph_is_written(scripted):
    await scripted.execute("print('other code')")
    assert scripted.asked == []
    scripted.service.graph.routes.set_reward("second", 0.9)
    await scripted.execute()
    assert scripted.asked[:2] == ["route", "superset"]


async def test_an_edit_is_seen_at_once(scripted, tmp_path):
    text = (tmp_path / "ontology.ttl").read_text()
    edited = text.replace('"first" ; :rank 1 ', '"first" ; :rank 99 ')
    scripted.service.graph.apply(Ontology.parse(edited))
    assert (await scripted.execute())["rung"] == "second"


async def test_a_probe_is_seen_at_once(scripted):
    routes = scripted.service.graph.routes
    routes.set_probe("first", True, SHOWN - {"Confined"})
    assert (await scripted.execute())["rung"] == "second"
    routes.set_probe("second", False, frozenset())
    with pytest.raises(Refusal, match="Confined"):
        await scripted.execute()


async def test_a_reward_is_seen_at_once(scripted):
    scores = []
    for reward in (1, 0.5):
        scripted.service.graph.routes.set_reward("first", reward)
        scores.append((await scripted.plan())["chain"][0]["score"])
    assert scores == [-4, 1]


async def test_a_new_parent_and_its_end_are_seen_at_once(scripted):
    async def chosen():
        return (await scripted.execute("import wave"))["snapshot"]

    before = await chosen()
    made = await scripted.snapshot(imports=["wave"])
    assert await chosen() == made.id != before
    scripted.service.rungs.parents.retire([made.id], "the test ends it")
    assert await chosen() == before
