import pytest
from support.history import rows_of
from warmgraph.kg import Journal, KnowledgeGraph, Ontology, QueryService, shipped_text
from warmgraph.service.state import cache_directory


@pytest.fixture(scope="session")
def shipped():
    return Ontology.parse(shipped_text(), cache_directory())


@pytest.fixture(scope="session")
def edited():
    """The shipped ontology with text added and replaced. Each distinct edit is checked once."""
    known = {}

    def edit(added="", *replacements):
        text = shipped_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new, 1)
        text += added
        if text not in known:
            known[text] = Ontology.parse(text)
        return known[text]

    return edit


@pytest.fixture
def graph(shipped):
    """The shipped graph on a host where the jail works."""
    graph = KnowledgeGraph(shipped)
    everything = frozenset(graph.routes.capabilities())
    graph.routes.set_probe("forkserver", True, everything)
    graph.routes.set_probe("local", True, everything - {"Confined"})
    return graph


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "history")


@pytest.fixture
async def queries(graph, journal):
    service = QueryService(graph, journal)
    yield service
    await service.close()


@pytest.fixture
def ask(queries):
    """Rows as dictionaries of strings, for a query's text or for a named query and its values."""

    async def ask(query, **values):
        if " " in query:
            answer = await queries.query(query, **values)
        else:
            answer = await queries.named(query, values)
        return rows_of(answer)

    return ask
